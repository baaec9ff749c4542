"""Operations along the experts, which each implementation adapts to its hardware."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxloss.core.checks import accumulation_dtype
from jaxloss.ops import accurate

_MOST_MERGED = 16  # beyond this the merging network takes long to compile
_WORD = 32


class ExpertAxis:
    """For arrays that have the experts last. Results combine elementwise with arguments."""

    spare_bits = 0
    """The high bits of a key that `kth_largest` needs for itself."""
    log: Callable[..., jax.Array] = staticmethod(accurate.log)
    sqrt: Callable[..., jax.Array] = staticmethod(jnp.sqrt)

    def exp(self, x: jax.Array) -> jax.Array:
        return accurate.exp(x) if x.shape[-1] == 1 else jnp.exp(x)

    def index(self, like: jax.Array) -> jax.Array:
        """Each expert's number, in the dtype of `like`."""
        return jnp.expand_dims(jnp.arange(like.shape[-1], dtype=like.dtype), range(like.ndim - 1))

    def reduce(self, reduction: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        # Maxima only shift exponents, which changes no result, so they need no derivative.
        return reduction(lax.stop_gradient(x) if reduction is jnp.max else x, axis=-1, keepdims=True)

    def maximum(self, x: jax.Array, top_k: int | None) -> jax.Array:
        """The largest of each token's `x`, which `is_top_k` is going to rank if `top_k` is given."""
        return self.reduce(jnp.max, x)

    def is_top_k(self, logits: jax.Array, k: int) -> jax.Array:
        """Whether each logit is among its token's `k` largest, with ties going to the lower index."""
        bits, wide = self.bits(logits), accumulation_dtype(logits.dtype)
        keys = jnp.where(bits < 0, jnp.iinfo(bits.dtype).min - bits, bits)  # in the floats' order; -0.0 ties with 0.0
        return self.top_keys(keys, 8 * wide.itemsize, jnp.finfo(wide).nmant - jnp.finfo(logits.dtype).nmant, k)

    def bits(self, logits: jax.Array) -> jax.Array:
        """Each logit's sign and magnitude, at the top of an integer of 32 bits or more."""
        # Widening the floats first would let XLA skip their rounding to 16 bits.
        width = 8 * logits.dtype.itemsize
        size = max(width, 32)
        return lax.bitcast_convert_type(logits, jnp.dtype(f"int{width}")).astype(f"int{size}") << (size - width)

    def top_keys(self, keys: jax.Array, key_bits: int, zero_bits: int, k: int) -> jax.Array:
        """`is_top_k` for signed integers of `key_bits` bits, of which the lowest `zero_bits` are 0.

        With the expert's index in their low bits the keys are distinct, and the k-th largest is a threshold. If that
        leaves no room for some of their own bits, a second pass ranks those among the keys that tie with it.
        """
        index_bits, size = (keys.shape[-1] - 1).bit_length(), 8 * keys.dtype.itemsize
        deferred = max(key_bits + index_bits + self.spare_bits - size, 0)
        high = keys if deferred <= zero_bits else keys & -(2**deferred)
        high = high >> (deferred - index_bits) if deferred > index_bits else high << (index_bits - deferred)
        distinct = high | (keys.shape[-1] - 1 - self.index(keys))
        threshold = self.kth_largest(distinct, k)
        if deferred <= zero_bits:
            return distinct >= threshold
        floor = threshold >> index_bits << deferred

        def second_pass() -> jax.Array:
            low = jnp.minimum(jnp.maximum(keys, floor - 1), floor + 2**deferred) - floor
            return self.top_keys(low, deferred + 2, 0, k)

        return self.narrow(keys >= floor, k, second_pass)

    def narrow(self, candidates: jax.Array, k: int, exactly: Callable[[], jax.Array]) -> jax.Array:
        """``exactly()``. Hardware that can branch returns the `candidates` instead, if no token has more than `k`."""
        return exactly()

    def kth_largest(self, keys: jax.Array, k: int) -> jax.Array:
        """Of signed integers. Those that repeat count once, and if there are fewer than `k` it is below them all."""
        return _repeat(lambda last: self.next_below(keys, last), k - 1, self.reduce(jnp.max, keys))

    def next_below(self, keys: jax.Array, last: jax.Array) -> jax.Array:
        return self.reduce(jnp.max, jnp.where(keys < last, keys, jnp.iinfo(keys.dtype).min))


def _repeat(step: Callable[[jax.Array], jax.Array], times: int, value: jax.Array) -> jax.Array:
    """`step` applied `times` times: unrolled, unless that would take long to compile."""
    if times > 16:
        return lax.fori_loop(0, times, lambda _, value: step(value), value)
    for _ in range(times):
        value = step(value)
    return value


def one_hot(choices: jax.Array, experts: int) -> jax.Array:
    return choices[..., None] == jnp.expand_dims(jnp.arange(experts, dtype=choices.dtype), range(choices.ndim))


class Sorted(ExpertAxis):
    """For few logits on a CPU, where XLA's own ranking is as fast as any, and much the quickest to compile."""

    def is_top_k(self, logits: jax.Array, k: int) -> jax.Array:
        x = logits.astype(accumulation_dtype(logits.dtype))
        return one_hot(lax.top_k(jnp.where(x == 0, 0, x), k)[1], x.shape[-1]).any(-2)  # -0.0 ties with 0.0


class Vectorized(ExpertAxis):
    """XLA's CPU backend fuses and vectorises long reductions of float arithmetic, but not of integers or selects."""

    spare_bits = 2

    def kth_largest(self, keys: jax.Array, k: int) -> jax.Array:
        if keys.shape[-1] <= 32:
            return super().kth_largest(keys, k)
        # The keys become the bits of positive floats that are far from overflow and underflow.
        size = 8 * keys.dtype.itemsize
        floats = lax.bitcast_convert_type(keys + 2 ** (size - 2), jnp.dtype(f"float{size}"))
        top = self.reduce(jnp.max, floats)
        # Any gain above 2 / eps will do. XLA would write a constant one out at full size.
        gain = jnp.maximum(top, 4 / float(jnp.finfo(floats.dtype).eps))

        def next_below(last: jax.Array) -> jax.Array:
            # The product is at least `floats` where they are below `last`, and not positive elsewhere.
            return self.reduce(jnp.max, jnp.minimum(floats, (last - floats) * gain))

        last = jnp.maximum(_repeat(next_below, k - 1, top), 0)
        return lax.bitcast_convert_type(last, keys.dtype) - 2 ** (size - 2)


class IgnoringTies(Vectorized):
    def top_keys(self, keys: jax.Array, key_bits: int, zero_bits: int, k: int) -> jax.Array:
        """At least `k` of each token's keys, and more where some of them are equal but for the spare bits."""
        keys >>= self.spare_bits
        return keys >= self.kth_largest(keys, k)


class TwoPasses(ExpertAxis):
    """For GPUs and TPUs, where each reduction along the experts is another pass over device memory.

    One pass finds each token's k largest logits. The next sums its scores, and finds the ties with the k-th.
    """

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
