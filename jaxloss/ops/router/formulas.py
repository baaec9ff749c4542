"""The arithmetic of one token, written once for jnp and for the kernels."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.core.checks import accumulation_dtype
from jaxloss.ops.router.contract import Request, Score, Statistics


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
    scores = _Scores(logits, experts)
    return Statistics(
        probabilities=scores.normalized(request.score)[0] if request.score else None,
        counts=_is_top_k(logits, request.top_k, experts) if request.top_k else None,
        z=jnp.square(scores.logsumexp()) if request.z else None,
    )


def gradient(request: Request, logits: jax.Array, cotangent: Statistics, experts: ExpertAxis) -> jax.Array:
    """The gradient of ``Σ cotangent · statistics`` with respect to `logits`."""
    scores, terms = _Scores(logits, experts), []
    if (d := cotangent.probabilities) is not None:
        p, d_log_score = scores.normalized(request.score)
        terms.append(p * (d - experts.reduce(jnp.sum, p * d)) * d_log_score)
    if cotangent.z is not None:
        terms.append(scores.normalized("softmax")[0] * (2 * cotangent.z * scores.logsumexp()))
    return sum(terms[1:], terms[0])


class _Scores:
    """The scores of some logits. Each is divided by a factor of its token's, so that none overflows or sums to 0."""

    def __init__(self, logits: jax.Array, experts: ExpertAxis) -> None:
        self.x, self.experts = logits.astype(accumulation_dtype(logits.dtype)), experts
        self.top = experts.reduce(jnp.max, self.x)

    def normalized(self, score: Score | None) -> tuple[jax.Array, jax.Array | float]:
        """The scores over their sum, and the derivative of each one's logarithm."""
        if score == "softmax":
            return self._exponentials[0] * (1 / self._exponentials[1]), 1.0
        scores, d_log_score = self._sigmoid() if score == "sigmoid" else self._sqrtsoftplus()
        return scores * (1 / self.experts.reduce(jnp.sum, scores)), d_log_score

    def logsumexp(self) -> jax.Array:
        return self.top + jnp.log(self._exponentials[1])

    @functools.cached_property
    def _exponentials(self) -> tuple[jax.Array, jax.Array]:
        scores = self.experts.exp(self.x - self.top)
        return scores, self.experts.reduce(jnp.sum, scores)

    def _sigmoid(self) -> tuple[jax.Array, jax.Array]:
        shift, exp = jnp.minimum(self.top, 0.0), self.experts.exp
        odds_against = exp(jnp.minimum(shift - self.x, math.log(jnp.finfo(self.x.dtype).max) - 2))
        scores = 1 / (exp(shift) + odds_against)
        return scores, scores * odds_against

    def _sqrtsoftplus(self) -> tuple[jax.Array, jax.Array]:
        """With ``u = exp(−|x|)``, softplus is ``x + log1p(u)`` above 0, and ``exp(x) · log1p(u) / u`` below."""
        x, exp, negative = self.x, self.experts.exp, self.x < 0
        u = exp(jnp.where(negative, x, -x))
        ratio = _log1p_ratio(u)
        root = jnp.sqrt(rest := jnp.where(negative, ratio, x + u * ratio))
        return exp(0.5 * (jnp.where(negative, x, 0.0) - jnp.minimum(self.top, 0.0))) * root, 0.5 / ((1 + u) * rest)


def _log1p_ratio(u: jax.Array) -> jax.Array:
    """``log1p(u) / u`` on [0, 1], by the series of ``2·atanh(u / (2 + u))``. A GPU's quick log is too coarse near 1."""
    inverse = 1 / (2 + u)
    square = jnp.square(u * inverse)  # at most 1/9, so each term gives three more bits
    series: Any = 0.0
    for n in reversed(range(jnp.finfo(u.dtype).nmant // 3)):
        series = series * square + 2 / (2 * n + 1)
    return series * inverse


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
