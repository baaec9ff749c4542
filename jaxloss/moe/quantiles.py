"""Quantile balancing: the next expert bias, from histograms that add up across the pieces of a batch.

A margin ``α − score`` is measured in *reaches* from the middle of the bias. Scores from 0 to 1 keep it within one
reach, where the bins are even. Beyond that a *tail* of widening bins on each side covers every other number.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxloss.core import checks, means
from jaxloss.core.checks import as_array, as_int, as_mask, check_rank, check_shape, check_values, nan_unless
from jaxloss.core.tally import Peak, Tally
from jaxloss.moe.arguments import real_tokens
from jaxloss.moe.terms import LoadTerm, Tallies
from jaxloss.ops.partition import on_shards, token_dims
from jaxloss.ops.router.op import top_k_mask
from jaxloss.ops.router.reference import as_rounded

_TAIL = 64  # bins


class QuantileBias(LoadTerm):
    """What `quantile_bias` returns: a metric whose ``compute()`` is ``[E]``, or ``[layers, E]`` after `over_layers`."""

    sums = ()
    counts = ("pieces", "assignments", "histogram", "bounds")

    @property
    def count(self) -> jax.Array | np.ndarray:
        """The tokens that the first layer has counted so far."""
        return self.read("count")

    @staticmethod
    def formula(  # type: ignore[override]
        pieces: jax.Array, assignments: jax.Array, histogram: jax.Array, bounds: jax.Array
    ) -> jax.Array:
        """`bounds` are the maxima of the `pieces`' biases and of their negatives, so they show any disagreement."""
        experts, width = histogram.shape[-2:]
        # Each bin adds the part of its width that lies below the quantile, as if its margins were spread evenly.
        missing = assignments[..., None, None] - (jnp.cumsum(histogram, axis=-1) - histogram) * experts
        place = jnp.clip(missing / jnp.maximum(histogram * experts, 1), 0, 1).sum(-1)
        bias, lowest = jnp.where(pieces == 0, 0, bounds[..., 0, :]), jnp.where(pieces == 0, 0, -bounds[..., 1, :])
        margin = _from_place(jnp.clip(place, 1, width - 1), width - 2 * _TAIL) * _reach(bias)
        is_empty = assignments[..., None] == 0
        valid = ((bias == lowest) & (is_empty | ((place > 1) & (place < width - 1)))).all(-1, keepdims=True)
        return jnp.where(is_empty, bias, margin - margin.mean(-1, keepdims=True)) * nan_unless(valid, bias.dtype)

    def _with_layer_axis(self) -> Tallies:
        depth = self.tallies["count"].high.ndim
        if self.tallies["assignments"].high.ndim > depth:
            return self.tallies
        of_layer = {name: self.tallies[name] for name in self.counts[1:]}
        return self.tallies | jax.tree.map(lambda word: jnp.expand_dims(word, depth), of_layer)


def quantile_bias(
    scores: ArrayLike, bias: ArrayLike, *, top_k: int, mask: ArrayLike | None = None, bins: int = 1000
) -> QuantileBias:
    """The bias that would have given each expert an even share of the whole batch, as in Kimi K3.

    With ``α`` each token's (k+1)-th largest of ``scores + bias``, it is each expert's ``k/E`` quantile of
    ``α − score``, less the mean of those. Return the term in ``aux``, and call ``compute()`` after the step.

    Args:
      scores: one layer's ``[tokens, E]`` or ``[batch, length, E]``, as the router adds them to the bias. For several
        layers, make a term in each and join them with ``over_layers``.
      bias: ``[E]``, the bias that this step routes with.
      top_k: how many experts each token goes to, which is fewer than ``E``.
      mask: true or 1 for real tokens, shaped like `scores` without ``E``.
      bins: for scores from 0 to 1, each quantile is right to within ``(max(bias) − min(bias) + 2) / bins``. Other
        scores may put it in a wider bin.

    Returns:
      A metric. Its ``compute()`` is the next bias, in float32 or wider, or `bias` itself if no token was counted. It is
      NaN if a real token has a NaN score, if pieces had different biases, or if a quantile is beyond the widest bins.

    >>> scores = jnp.array([[0.9, 0.1], [0.8, 0.2], [0.7, 0.3], [0.6, 0.4]])  # every token prefers expert 0
    >>> first, second = (quantile_bias(half, jnp.zeros(2), top_k=1) for half in (scores[:2], scores[2:]))
    >>> print("{:.2f} {:.2f}".format(*first.merge(second).compute()))
    -0.30 0.30
    """
    scores, bias = as_array("scores", scores, "floating-point"), as_array("bias", bias, "floating-point")
    check_rank("scores", scores, 2, "[tokens, experts] or [batch, length, experts]")
    check_shape("bias", bias, scores.shape[-1:], "one layer's. For a stack, vmap this call and use over_layers()")
    check_values("bias", bias, np.isfinite, "finite")
    if (top_k := as_int("top_k", top_k, minimum=1)) >= len(bias):
        raise ValueError(f"top_k is {top_k}, but must be less than the {len(bias)} experts of scores.")
    return _quantile_bias(scores, bias, as_mask(mask, scores.shape[:-1]), top_k, as_int("bins", bins, minimum=1))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _quantile_bias(scores: jax.Array, bias: jax.Array, mask: jax.Array | None, top_k: int, bins: int) -> QuantileBias:
    scores, bias = (as_rounded(lax.stop_gradient(x)) for x in (scores, bias))
    dtype, tokens = checks.accumulation_dtype(scores.dtype, bias.dtype), token_dims(scores.ndim - 1)
    real, valid = real_tokens(mask, None, ())
    real = jnp.ones_like(scores, bool, scores.shape[:-1]) if real is None else real
    (histogram,) = on_shards(
        lambda _, scores, bias, real: (_histogram(scores, bias, real, top_k, bins),),
        [scores.astype(dtype), bias := bias.astype(dtype), real],
        in_dims=[(*tokens, None), (None,), tokens],
        out_dims=[(None, None)],
    )
    count = means.total_weight(real)
    valid &= (histogram.sum(-1, dtype=count.dtype) == count).all() & jnp.isfinite(bias).all()
    totals = {"pieces": jnp.int32(1), "count": count, "assignments": count * top_k, "histogram": histogram}
    bounds = Peak.of(jnp.stack([bias, -bias]) * nan_unless(valid, dtype))
    return QuantileBias({name: Tally.of(total) for name, total in totals.items()} | {"bounds": bounds})


def _histogram(scores: jax.Array, bias: jax.Array, real: jax.Array, top_k: int, bins: int) -> jax.Array:
    """``[E, bins and tails]``: how many real tokens have their margin in each. A NaN is counted nowhere."""
    experts, width = len(bias), bins + 2 * _TAIL
    scores, bias = jnp.where(real[..., None], scores, 0), jnp.expand_dims(bias, range(real.ndim))
    biased = scores + bias
    cutoff = jnp.where(top_k_mask(biased, top_k), -jnp.inf, biased).max(-1, keepdims=True)
    margin = (cutoff - scores - (bias.max() + bias.min()) / 2) / _reach(bias)
    place = jnp.clip(_to_place(margin, bins), 0, width - 1).astype(jnp.int32)
    index = place + width * lax.broadcasted_iota(jnp.int32, (*[1] * real.ndim, experts), real.ndim)
    counted = (real[..., None] & ~jnp.isnan(margin)).astype(jnp.int32)
    counts = jnp.zeros(experts * width, jnp.int32).at[index].add(counted, mode="clip", wrap_negative_indices=False)
    return counts.reshape(experts, width)


def _reach(bias: jax.Array) -> jax.Array:
    return 1 + (bias.max(-1, keepdims=True) - bias.min(-1, keepdims=True)) / 2


def _to_place(margin: jax.Array, bins: int) -> jax.Array:
    """Where a `margin` lies in the histogram, in bins from its start."""
    tail = jnp.sign(margin) * (1 - 1 / jnp.maximum(jnp.abs(margin), 1))
    return (jnp.clip(margin, -1, 1) + 1) * (bins / 2) + (tail + 1) * _TAIL


def _from_place(place: jax.Array, bins: int) -> jax.Array:
    even = jnp.clip(place - _TAIL, 0, bins)
    tail = (place - even) / _TAIL - 1
    return (2 * even / bins - 1) / (1 - jnp.abs(tail))
