"""The arithmetic of one token, written once for jnp and for the kernels."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.core.checks import accumulation_dtype
from jaxloss.ops.router.contract import Request, Statistics


class ExpertAxis:
    """Operations along the experts, for arrays that have them last. Results combine elementwise with arguments."""

    def exp(self, x: jax.Array) -> jax.Array:
        return jnp.exp(x)

    def index(self, like: jax.Array) -> jax.Array:
        """Each expert's number, in the dtype of `like`."""
        return jnp.expand_dims(jnp.arange(like.shape[-1], dtype=like.dtype), range(like.ndim - 1))

    def reduce(self, reduction: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        # Maxima only shift exponents, which changes no result, so they need no derivative.
        return reduction(lax.stop_gradient(x) if reduction is jnp.max else x, axis=-1, keepdims=True)

    def kth_largest(self, keys: jax.Array, k: int) -> jax.Array:
        """Of distinct signed integers whose top two bits are to spare."""

        def next_below(last: jax.Array) -> jax.Array:
            # This addition wraps around so that `last` becomes the lowest integer, and the key below it the highest.
            # With the maximum, it is a single instruction on Hopper.
            shift = jnp.iinfo(keys.dtype).min - last
            return self.reduce(jnp.max, keys + shift) - shift

        return repeat(next_below, k - 1, self.reduce(jnp.max, keys))


def repeat(step: Callable[[jax.Array], jax.Array], times: int, value: jax.Array) -> jax.Array:
    """`step` applied `times` times: unrolled, unless that would take long to compile."""
    if times > 16:
        return lax.fori_loop(0, times, lambda _, value: step(value), value)
    for _ in range(times):
        value = step(value)
    return value


def statistics(request: Request, logits: jax.Array, experts: ExpertAxis) -> Statistics:
    """What each token adds to the sums. Its counts are boolean."""
    x = logits.astype(accumulation_dtype(logits.dtype))
    normalize = _normalized_sigmoid if request.score == "sigmoid" else _softmax
    return Statistics(
        probabilities=normalize(x, experts)[0] if request.score else None,
        counts=_is_top_k(logits, request.top_k, experts) if request.top_k else None,
        z=jnp.square(_softmax(x, experts)[1]) if request.z else None,
    )


def gradient(request: Request, logits: jax.Array, cotangent: Statistics, experts: ExpertAxis) -> jax.Array:
    """The gradient of ``Σ cotangent · statistics`` with respect to `logits`."""
    x = logits.astype(accumulation_dtype(logits.dtype))
    terms = []
    if (d := cotangent.probabilities) is not None:
        p, slope = _normalized_sigmoid(x, experts) if request.score == "sigmoid" else (_softmax(x, experts)[0], 1.0)
        terms.append(p * (d - experts.reduce(jnp.sum, p * d)) * slope)
    if cotangent.z is not None:
        p, logsumexp = _softmax(x, experts)
        terms.append(p * (2 * cotangent.z * logsumexp))
    return sum(terms[1:], terms[0])


def _softmax(x: jax.Array, experts: ExpertAxis) -> tuple[jax.Array, jax.Array]:
    """The softmax of `x`, and its logsumexp."""
    top = experts.reduce(jnp.max, x)
    scores = experts.exp(x - top)
    total = experts.reduce(jnp.sum, scores)
    return scores * (1 / total), top + jnp.log(total)


def _normalized_sigmoid(x: jax.Array, experts: ExpertAxis) -> tuple[jax.Array, jax.Array]:
    """``sigmoid(x) / Σ sigmoid(x)``, and the derivative of ``log sigmoid(x)``."""
    # Scores are sigmoid(x) / exp(shift), which does not underflow to 0 / 0 when all logits are very negative.
    shift = jnp.minimum(experts.reduce(jnp.max, x), 0.0)
    odds_against = experts.exp(jnp.minimum(shift - x, math.log(jnp.finfo(x.dtype).max) - 2))
    scores = 1 / (experts.exp(shift) + odds_against)
    return scores * (1 / experts.reduce(jnp.sum, scores)), scores * odds_against


def _is_top_k(logits: jax.Array, top_k: int, experts: ExpertAxis) -> jax.Array:
    """Whether each logit is among its token's `top_k` largest, with ties going to the lower index.

    Logits become integers in the same order. With the expert's index in their low bits they are distinct, and the k-th
    largest is a threshold. If their dtype leaves no room for the index, a first pass ranks the high bits, and a second
    ranks the low bits of those logits whose high bits equal the threshold's.
    """
    key_bits, index_bits = 8 * logits.dtype.itemsize, (logits.shape[-1] - 1).bit_length()
    size = max(key_bits, 32)
    bits = lax.bitcast_convert_type(logits, jnp.dtype(f"int{key_bits}")).astype(f"int{size}")
    keys = jnp.where(bits < 0, -(2 ** (key_bits - 1)) - bits, bits)  # from sign and magnitude; -0.0 ties with 0.0
    tiebreak = logits.shape[-1] - 1 - experts.index(keys)
    while True:
        deferred = max(key_bits + index_bits - (size - 2), 0)
        distinct = (keys >> deferred << index_bits) | tiebreak
        threshold = experts.kth_largest(distinct, top_k)
        if not deferred:
            return distinct >= threshold
        floor = threshold >> index_bits << deferred
        keys, key_bits = jnp.minimum(jnp.maximum(keys, floor - 1), floor + 2**deferred) - floor, deferred + 2
