"""The statistics in plain jnp: their definition, which XLA can partition and JAX can differentiate.

`groups` is the number of leading dimensions that are not summed over.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.core.checks import wide
from jaxloss.moe import formulas
from jaxloss.moe.contract import Request, Statistics, Tokens


def statistics(request: Request, tokens: Tokens, *, groups: int) -> Statistics:
    x = _masked(tokens.logits.astype(wide(tokens.logits.dtype)), tokens.mask)

    def total(values: jax.Array) -> jax.Array:
        return column_sums(_masked(values, tokens.mask), groups=groups)

    counts = None
    if tokens.choices is not None:
        counts = count_choices(tokens, groups=groups)
    elif request.top_k:
        expert = lax.broadcasted_iota(jnp.int32, (1,) * (x.ndim - 1) + x.shape[-1:], x.ndim - 1)
        counts = total(formulas.is_top_k(lax.stop_gradient(x), expert, request.top_k, _over_experts))
    return Statistics(
        total(formulas.probabilities(x, request.score, _over_experts)) if request.score else None,
        counts,
        total(formulas.z(x, _over_experts)) if request.z else None,
    )


def gradient(request: Request, tokens: Tokens, cotangent: Statistics, *, groups: int) -> jax.Array:
    logits, mask, _ = tokens
    d_probabilities, _, d_z = jax.tree.map(lambda d: jnp.expand_dims(d, range(groups, logits.ndim - 1)), cotangent)
    x = _masked(logits.astype(wide(logits.dtype)), mask)
    return _masked(formulas.gradient(request, x, d_probabilities, d_z, _over_experts), mask).astype(logits.dtype)


def count_choices(tokens: Tokens, *, groups: int) -> jax.Array:
    """How often each expert was chosen. An index that names no expert counts nowhere."""
    logits, mask, choices = tokens
    assert choices is not None
    choices = choices if mask is None else jnp.where(mask, choices, -1)
    expert = jnp.expand_dims(jnp.arange(logits.shape[-1], dtype=choices.dtype), range(choices.ndim))
    return column_sums(choices[..., None] == expert, groups=groups)


def column_sums(rows: jax.Array, *, groups: int) -> jax.Array:
    return rows.sum(range(groups, rows.ndim - 1), dtype=sum_dtype(rows.dtype))


def sum_dtype(dtype: jnp.dtype) -> jnp.dtype:
    if jnp.issubdtype(dtype, jnp.floating):
        return wide(dtype)
    return dtype if dtype.itemsize >= 4 else jnp.dtype(jnp.int32)


def _over_experts(reduction: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
    # Maxima only shift exponents, which changes no result, so they need no derivative.
    return reduction(lax.stop_gradient(x) if reduction is jnp.max else x, axis=-1, keepdims=True)


def _masked(values: jax.Array, mask: jax.Array | None) -> jax.Array:
    return values if mask is None else jnp.where(mask, values, jnp.zeros((), values.dtype))
