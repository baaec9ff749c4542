"""Cross-entropy from logits."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxloss.core import mesh
from jaxloss.core.checks import accumulation_dtype, as_array, check_rank
from jaxloss.core.means import Mean
from jaxloss.core.partial_loss import replicated_over
from jaxloss.core.types import AxisName
from jaxloss.lm.arguments import Classes, Targets, as_classes, as_options, as_targets, weighed
from jaxloss.lm.terms import cross_entropy_term, typed_by_metrics
from jaxloss.ops import partition
from jaxloss.ops.fusion import fusion_boundary
from jaxloss.ops.head import formulas, reference
from jaxloss.ops.head.contract import HeadRequest, Options, SoftmaxStatistics, TokenInputs
from jaxloss.ops.head.op import refuse_option_gradients
from jaxloss.ops.head.vocabulary import Vocabulary, can_gather_classes


@typed_by_metrics
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    coefficients: ArrayLike | None = None,
    ignore_index: int = -100,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    vocab_size: int | None = None,
    metrics: bool = False,
    groups: ArrayLike | None = None,
    num_groups: int | None = None,
    vocab_axis_name: AxisName = None,
) -> Mean:
    """The mean over tokens of ``logsumexp(z) − (1 − ε)·z[label] − ε·mean(z) + z_loss·logsumexp(z)²``.

    Args:
      logits: ``[..., V]``, of any float dtype. The arithmetic is float32 or wider.
      labels: integers ``[...]``, not shifted here: see `shift_labels`. One outside the vocabulary is a ``ValueError``
        if it is concrete, and makes loss and gradient NaN if it is traced.
      weights: booleans or non-negative weights ``[...]``, which enter the denominator too.
      coefficients: a factor of any sign for each token's loss, which stays out of the denominator and the metrics. It
        broadcasts to ``[...]``, and may be differentiated.
      ignore_index: the label of tokens that count for nothing, whatever their logits hold.
      label_smoothing: ε (Szegedy et al., 2016, arXiv:1512.00567).
      z_loss: the coefficient of PaLM's z-loss (Chowdhery et al., 2022, arXiv:2204.02311).
      softcap: if given, ``z = softcap·tanh(logits / softcap)``; otherwise ``z = logits``.
      temperature: divides the logits in float32, after the soft cap. It is a scalar, or broadcasts to ``[...]``.
      vocab_size: the number of real classes, if `logits` is padded. The rest do not exist, like any class whose logit
        is ``-inf``: they get no probability, no share of ε and no gradient, and a label must not name them.
      metrics: return a `CrossEntropy`, which has ``.accuracy``, ``.nll`` and ``.z`` too.
      groups: an id for each token or for each row, such as its source of data. The term then has ``.by_group``, each
        group's mean negative log-likelihood, and ``.group_counts``. The loss is unchanged.
      num_groups: how many groups there are.
      vocab_axis_name: the ``shard_map`` axis that splits ``V`` into contiguous blocks. All devices along it must
        hold the same tokens; otherwise the loss and gradient are NaN.

    >>> loss = cross_entropy([[2.0, 0.0], [9.0, 9.0]], [0, -100])
    >>> print(f"{loss.compute():.5f}", loss.count)
    0.12693 1
    """
    logits = as_array("logits", logits, "floating-point")
    check_rank("logits", logits, 1, "[..., vocabulary]")
    classes = as_classes(logits.shape[-1], vocab_size, vocab_axis_name, ignore_index)
    tokens = logits.shape[:-1]
    targets, scalar = as_targets(tokens, classes, labels, weights, temperature, coefficients, groups, num_groups)
    options = as_options(label_smoothing=label_smoothing, z_loss=z_loss, softcap=softcap, temperature=scalar)
    return replicated_over(_cross_entropy(classes, bool(metrics), logits, targets, options), classes.axes)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _cross_entropy(classes: Classes, metrics: bool, logits: jax.Array, targets: Targets, options: Options) -> Mean:
    tokens, counted = weighed(logits, targets, classes, accumulation_dtype(logits.dtype))
    loss, statistics = _summed_loss(classes, metrics, *mesh.vary_alike((tokens, options), classes.axes))
    return cross_entropy_term(loss, statistics, tokens.weights, counted, targets.groups, classes.axes)


def _loss_and_derivatives(
    classes: Classes, metrics: bool, tokens: TokenInputs, options: Options
) -> tuple[jax.Array, SoftmaxStatistics, jax.Array, jax.Array]:
    """The loss and the statistics; and its gradients by the logits and by the coefficients.

    Under a split vocabulary, all but the first gradient are parts of a sum over its shards.
    """
    indexable, dtype = can_gather_classes(tokens.hidden), tokens.weights.dtype
    request = HeadRequest("cross_entropy", metrics=metrics)

    def local(split: partition.Split, logits: jax.Array, shard: TokenInputs, options: Options) -> partition.Arrays:
        vocabulary = Vocabulary(logits.shape[-1], split["vocab"], indexable)
        if classes.vocab_size:
            real = jnp.expand_dims(vocabulary.is_real(classes.size), range(logits.ndim - 1))
            logits = jnp.where(real, logits, -jnp.inf)
        shard = shard._replace(hidden=logits)
        gradient, *values = reference.cross_entropy(request, shard, options.for_tokens(shard, dtype), vocabulary)
        return gradient, *jax.tree.leaves(vocabulary.on_first_shard(values))

    dims = partition.token_dims(tokens.weights.ndim)
    gradient, losses, log_probs, log_normalizer, log_total, *correct = partition.on_shards(
        local,
        [tokens.hidden, TokenInputs._make([None, *tokens[1:]]), options],
        in_dims=[(*dims, "vocab"), dims, ()],
        out_dims=[(*dims, "vocab"), *[dims] * (4 + metrics)],
        manual={"vocab": classes.axes},
    )
    statistics = SoftmaxStatistics(log_probs, log_normalizer, log_total, None, *correct)
    return formulas.with_coefficients(losses, tokens.coefficients).sum(), statistics, gradient, losses


_summed_loss = jax.custom_jvp(lambda *args: _loss_and_derivatives(*args)[:2], nondiff_argnums=(0, 1))


@functools.partial(_summed_loss.defjvp, symbolic_zeros=True)
def _summed_loss_jvp(classes: Classes, metrics: bool, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """Autodiff would multiply an ignored token's NaN logits by zero, where the reference selects a zero."""
    moved, moved_options = jax.tree.map(lambda t: None if isinstance(t, SymbolicZero) else t, tangents)
    refuse_option_gradients(moved, moved_options)
    loss, statistics, gradient, losses = _loss_and_derivatives(classes, metrics, *primals)
    tangent = jnp.zeros_like(loss) if moved.coefficients is None else (losses * moved.coefficients).sum()
    if moved.hidden is not None:
        # A CPU would otherwise compute the gradient again for each matmul that reads it.
        d_logits = lax.platform_dependent(moved.hidden, cpu=fusion_boundary, default=lambda tangent: tangent)
        tangent += (gradient * d_logits.astype(loss.dtype)).sum()
    return (loss, statistics), (tangent, jax.tree.map(jnp.zeros_like, statistics))
