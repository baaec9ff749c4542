"""The head on full logits, in plain jnp: its definition, which XLA can partition and JAX can differentiate."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.core.checks import accumulation_dtype, nan_unless
from jaxloss.ops import accurate
from jaxloss.ops.head import formulas
from jaxloss.ops.head.contract import Derivatives, HeadRequest, Options, SoftmaxStatistics, TokenInputs
from jaxloss.ops.head.vocabulary import Vocabulary

_PerToken = TypeVar("_PerToken", SoftmaxStatistics, Derivatives)


def statistics(
    request: HeadRequest, logits: jax.Array, labels: jax.Array, options: Options, vocabulary: Vocabulary
) -> tuple[SoftmaxStatistics, jax.Array, jax.Array | None]:
    """Each token's statistics, which are NaN if a label is absent; its shift; and its number of classes, if needed."""
    dtype, columns = accumulation_dtype(logits.dtype), vocabulary.columns(labels)
    raw, picked = logits.astype(dtype), vocabulary.pick(logits, columns).astype(dtype)
    shift = lax.stop_gradient(formulas.scores_of(vocabulary.max(lax.stop_gradient(raw).max(-1)), options)[0])
    classes = None if options.label_smoothing is None else (raw != -jnp.inf).sum(-1, dtype=dtype)
    sums, picked, classes = vocabulary.sum((formulas.odds_and_sums(raw, shift, request, options)[1], picked, classes))
    log_total = accurate.log(sums.odds) * nan_unless((picked != -jnp.inf).all(-1), dtype)
    found = formulas.statistics_of(sums, log_total, shift, formulas.scores_of(picked, options)[0], classes)
    if request.metrics:
        others = jnp.where(vocabulary.one_hot(columns, raw), -jnp.inf, lax.stop_gradient(raw))
        found = found._replace(correct=(picked[..., 0] > vocabulary.max(others.max(-1))).astype(dtype))
    return found, shift, classes


def cross_entropy(
    request: HeadRequest, tokens: TokenInputs, options: Options, vocabulary: Vocabulary
) -> tuple[jax.Array, jax.Array, SoftmaxStatistics]:
    """The gradient by the logits, which are the `tokens`' hidden states; each token's loss; and its statistics.

    A caller that drops the gradient does not pay for it.
    """
    logits, labels = tokens.hidden, tokens.labels
    found, shift, classes = statistics(request, logits, labels, options, vocabulary)
    cotangent = formulas.cross_entropy_cotangent(found, tokens, options)
    terms, own = formulas.gradient_terms(labels, found, cotangent, options, classes)
    # The barrier keeps XLA from working these out again for every logit.
    columns, terms, own = lax.optimization_barrier((vocabulary.columns(labels), terms, own))
    gradients = formulas.logit_gradients(logits.astype(shift.dtype), shift, terms, options)
    gradients = jnp.where(vocabulary.one_hot(columns, logits), own, gradients)
    losses = formulas.cross_entropy(found, tokens.weights, options)
    return formulas.only_where(tokens.weights != 0, (gradients, losses, found._replace(mean_log_prob=None)))


def masked(found: _PerToken, labels: jax.Array, weights: jax.Array) -> _PerToken:
    """`found`, with 0 for ignored tokens and labels, and NaN for tokens with bad arguments."""
    valid = nan_unless(weights == weights, weights.dtype)
    found = formulas.only_where(weights != 0, jax.tree.map(lambda x: x * formulas.for_each(valid, x), found))
    return found._replace(log_probs=formulas.only_where(labels >= 0, found.log_probs))
