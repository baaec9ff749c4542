"""The arithmetic of one token, written once for jnp and for the kernels.

Implementations lay tokens out differently, so each supplies `over_experts`, which applies a reduction such as
``jnp.max`` along the experts and returns something that combines with its input.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxloss.moe.contract import Request, Score

OverExperts: TypeAlias = Callable[[Callable[..., jax.Array], jax.Array], jax.Array]


def softmax(x: jax.Array, over_experts: OverExperts) -> tuple[jax.Array, jax.Array]:
    """The softmax of `x`, and its logsumexp."""
    top = over_experts(jnp.max, x)
    scores = jnp.exp(x - top)
    total = over_experts(jnp.sum, scores)
    return scores * (1 / total), top + jnp.log(total)


def normalized_sigmoid(x: jax.Array, over_experts: OverExperts) -> tuple[jax.Array, jax.Array]:
    """``sigmoid(x) / Σ sigmoid(x)``, and the derivative of ``log sigmoid(x)``."""
    # Scores are sigmoid(x) / exp(shift), which does not underflow to 0 / 0 when all logits are very negative.
    shift = jnp.minimum(over_experts(jnp.max, x), 0.0)
    odds_against = jnp.exp(jnp.minimum(shift - x, math.log(jnp.finfo(x.dtype).max) - 2))
    scores = 1 / (jnp.exp(shift) + odds_against)
    return scores * (1 / over_experts(jnp.sum, scores)), scores * odds_against


def probabilities(x: jax.Array, score: Score, over_experts: OverExperts) -> jax.Array:
    return (softmax if score == "softmax" else normalized_sigmoid)(x, over_experts)[0]


def z(x: jax.Array, over_experts: OverExperts) -> jax.Array:
    return jnp.square(softmax(x, over_experts)[1])


def gradient(
    request: Request, x: jax.Array, d_probabilities: jax.Array | None, d_z: jax.Array | None, over_experts: OverExperts
) -> jax.Array:
    """The gradient of ``Σ d_probabilities · probabilities(x) + d_z · z(x)``."""
    terms = []
    if d_probabilities is not None:
        p, slope = normalized_sigmoid(x, over_experts) if request.score == "sigmoid" else (None, None)
        p = softmax(x, over_experts)[0] if p is None else p
        centred = p * (d_probabilities - over_experts(jnp.sum, p * d_probabilities))
        terms.append(centred if slope is None else centred * slope)
    if d_z is not None:
        p, logsumexp = softmax(x, over_experts)
        terms.append(p * (2 * d_z * logsumexp))
    return sum(terms[1:], terms[0])


def is_top_k(x: jax.Array, expert: jax.Array, top_k: int, over_experts: OverExperts) -> jax.Array:
    """Whether each logit is among its token's `top_k` largest, with ties going to the lower `expert` index.

    It walks down the order with a cursor. Overwriting each pick with -inf instead would confuse picks with logits that
    are -inf already, and would write the whole array every round.
    """

    def best_among(left: jax.Array | bool) -> tuple[jax.Array, jax.Array]:
        value = over_experts(jnp.max, jnp.where(left, x, -jnp.inf))
        return value, over_experts(jnp.min, jnp.where(left & (x == value), expert, jnp.iinfo(expert.dtype).max))

    def advance(_: jax.Array, cursor: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        value, index = cursor
        return best_among((x < value) | ((x == value) & (expert > index)))

    value, index = jax.lax.fori_loop(1, top_k, advance, best_among(True))
    return (x > value) | ((x == value) & (expert <= index))
