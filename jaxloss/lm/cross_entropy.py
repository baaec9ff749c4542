"""Cross-entropy from logits, and the term that every cross-entropy returns."""

import functools
from collections.abc import Callable
from typing import Literal, ParamSpec, Protocol, cast, overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxloss.core import mesh
from jaxloss.core.checks import accumulation_dtype, as_array, check_rank
from jaxloss.core.groups import Groups
from jaxloss.core.means import Mean, divide, total_weight, with_groups
from jaxloss.core.partial_loss import refuse_stacked, replicated_over
from jaxloss.core.tally import read_off
from jaxloss.core.types import Axes, AxisName
from jaxloss.lm.arguments import Classes, Targets, as_classes, as_options, as_targets, weighed
from jaxloss.ops import partition
from jaxloss.ops.fusion import fusion_boundary
from jaxloss.ops.head import formulas, reference
from jaxloss.ops.head.contract import HeadRequest, Options, SoftmaxStatistics, TokenInputs
from jaxloss.ops.head.op import refuse_option_gradients
from jaxloss.ops.head.vocabulary import Vocabulary, can_gather_classes

_P = ParamSpec("_P")


class CrossEntropy(Mean):
    """A mean cross-entropy with metrics, which are merged and reduced with it and which no coefficient scales.

    Each is a weighted mean over the tokens that the term holds so far. Inside ``shard_map``, call `all_reduce` first.
    """

    @property
    def accuracy(self) -> jax.Array:
        """The share of tokens whose label's logit is above every other."""
        return self._mean("correct")

    @property
    def nll(self) -> jax.Array:
        """The mean negative log-likelihood, without label smoothing or z-loss. Its ``exp`` is the perplexity."""
        return self._mean("nll")

    @property
    def z(self) -> jax.Array:
        """The mean of ``logsumexp²``."""
        return self._mean("z")

    def _mean(self, name: str) -> jax.Array:
        refuse_stacked(self)
        dtype = self.tallies[name].high.dtype
        return read_off(divide(self.tallies[name].to_float(dtype), self.tallies["weight"].to_float(dtype)))


class _ByMetrics(Protocol[_P]):
    @overload
    def __call__(self, *args: object, metrics: Literal[True], **options: object) -> CrossEntropy: ...
    @overload
    def __call__(self, *args: _P.args, **options: _P.kwargs) -> Mean: ...


def typed_by_metrics(function: Callable[_P, Mean]) -> _ByMetrics[_P]:
    """`function` itself, of which type checkers then know that ``metrics=True`` gives a `CrossEntropy`."""
    return cast(_ByMetrics[_P], function)


def mean_totals(loss: jax.Array, counted: jax.Array, axes: Axes) -> dict[str, jax.Array]:
    """Those of a `Mean`, from a `loss` that is a part to be summed over the vocabulary's `axes`."""
    total = mesh.psum(loss, axes)
    # Gathered labels are typed as if they differed.
    return {"total": total, "weight": mesh.one_copy(total_weight(counted), like=total)}


def cross_entropy_term(
    loss: jax.Array, found: SoftmaxStatistics, weights: jax.Array, counted: jax.Array, groups: Groups | None, axes: Axes
) -> Mean:
    """What was `found` is in parts too. It gives the term its metrics, if it holds what is `correct`."""
    totals, found = mean_totals(loss, counted, axes), jax.lax.stop_gradient(found)
    nll = -found.log_probs[..., 0] + 0 * weights  # with the NaN of a bad argument
    if found.correct is not None:
        per_token = {"correct": found.correct, "nll": nll, "z": found.log_normalizer**2}
        # 0·nll carries a NaN into the accuracy, which a comparison would have turned into a plausible miss.
        totals |= mesh.psum({name: (weights * (x + 0 * nll)).sum() for name, x in per_token.items()}, axes)
    term = (Mean if found.correct is None else CrossEntropy).of(**totals)
    if groups is None:
        return term
    groups, counted = jax.tree.map(lambda x: mesh.one_copy(x, like=totals["total"]), (groups, counted))
    return with_groups(term, groups, mesh.psum(nll, axes), counted)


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
