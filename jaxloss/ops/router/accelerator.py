"""Ranking in jnp for GPUs and TPUs, where each reduction along the experts is another pass over device memory."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxloss.core.checks import accumulation_dtype
from jaxloss.ops.router.axis import ExpertAxis

_MOST_MERGED = 16  # beyond this the merging network takes long to compile
_WORD = 32


class TwoPasses(ExpertAxis):
    """One pass finds each token's k largest logits. The next sums its scores, and finds the ties with the k-th."""

    def reduce(self, reduction: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        if reduction is not jnp.sum:
            return super().reduce(reduction, x)
        # Summed as `_earlier` sums, the two share a pass. Without the barrier, XLA's GPU backend finds a softmax and
        # writes it out in float32.
        return lax.optimization_barrier(_in_words(x).sum(-1)).sum(-1, keepdims=True)

    def maximum(self, x: jax.Array, top_k: int | None) -> jax.Array:
        return _largest(x, top_k)[0] if top_k else super().maximum(x, top_k)  # XLA computes that once

    def is_top_k(self, logits: jax.Array, k: int) -> jax.Array:
        x = logits.astype(accumulation_dtype(logits.dtype))
        largest = _largest(x, k)
        threshold = largest[-1]
        places = sum((value == threshold).astype(jnp.int32) for value in largest)
        tied = x == threshold
        return (x > threshold) | (tied & (_earlier(tied) < places))


def _largest(x: jax.Array, k: int) -> Sequence[jax.Array]:
    """The `k` largest values along the last axis, in descending order and with repeats. Each is ``[..., 1]``."""
    if k > _MOST_MERGED:
        return jnp.split(lax.top_k(x, k)[0], k, axis=-1)
    # A plain maximum would be shared with the backward pass, which XLA then no longer fuses into one.
    lowest, length = jnp.array(-jnp.inf, x.dtype), max(k, 2)
    lists = (x, *[jnp.full_like(x, lowest)] * (length - 1))
    return [value[..., None] for value in lax.reduce(lists, (lowest,) * length, _merge, (x.ndim - 1,))[:k]]


def _merge(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """The larger half of two descending lists, by Batcher's bitonic merge."""
    values = list(map(lax.max, a, reversed(b)))  # these fall and then rise
    for distance in (2**n for n in reversed(range((len(values) - 1).bit_length()))):
        for i in range(len(values) - distance):
            if not i & distance:
                pair = values[i], values[i + distance]
                values[i], values[i + distance] = lax.min(*pair), lax.max(*pair)
    return tuple(reversed(values))


def _earlier(flags: jax.Array) -> jax.Array:
    """How many `flags` precede each along the last axis. As bits of words, they need no cumulative sum at full size."""
    words = _in_words(flags)
    bit = np.expand_dims(1 << np.arange(words.shape[-1], dtype=np.uint32), tuple(range(flags.ndim)))
    stored = np.min_scalar_type(bit.max())  # the words reach memory between two passes
    word = jnp.where(words, bit.astype(stored), 0).sum(-1, keepdims=True, dtype=stored).astype(jnp.uint32)
    ones = lax.population_count(word)
    earlier = jnp.cumsum(ones, axis=-2, dtype=jnp.uint32) - ones + lax.population_count(word & (bit - 1))
    return lax.collapse(earlier, flags.ndim - 1)[..., : flags.shape[-1]].astype(jnp.int32)


def _in_words(x: jax.Array) -> jax.Array:
    """`x` as ``[..., words, up to 32]``, padded with zeros."""
    *tokens, experts = x.shape
    width = min(experts, _WORD)
    words = -(-experts // width)
    return jnp.pad(x, [(0, 0)] * len(tokens) + [(0, words * width - experts)]).reshape(*tokens, words, width)
