"""The statistics in plain jnp: their definition, which XLA can partition and JAX can differentiate.

`groups` is the number of leading dimensions that are not summed over.
"""

import math

import jax
import jax.numpy as jnp

from jaxloss.moe import formulas
from jaxloss.moe.contract import Request, Statistics, Tokens, sum_dtype

_LAST_AXIS = formulas.Experts()


def statistics(request: Request, tokens: Tokens, *, groups: int, experts: formulas.Experts = _LAST_AXIS) -> Statistics:
    terms = formulas.statistics(request, tokens.logits, experts)
    sums = jax.tree.map(lambda term: column_sums(masked(term, tokens.mask), groups=groups), terms)
    return with_choices_counted(sums, tokens, groups=groups)


def gradient(request: Request, tokens: Tokens, cotangent: Statistics, *, groups: int) -> jax.Array:
    logits, mask, _ = tokens
    cotangent = jax.tree.map(lambda d: jnp.expand_dims(d, range(groups, logits.ndim - 1)), cotangent)
    result = formulas.gradient(request, logits, cotangent, _LAST_AXIS).astype(logits.dtype)
    if mask is None or result.dtype.itemsize >= 4:
        return masked(result, mask)
    # As floats, XLA's CPU backend would hold the whole result in float32 to mask it.
    return masked(result.view(f"uint{8 * result.dtype.itemsize}"), mask).view(result.dtype)


def column_sums(rows: jax.Array, *, groups: int) -> jax.Array:
    axes = range(groups, rows.ndim - 1)
    if rows.dtype == bool and math.prod(rows.shape[groups:-1]) <= 2**24:
        return rows.sum(axes, dtype=jnp.float32).astype(jnp.int32)  # exact, and XLA's CPU backend vectorises it
    return rows.sum(axes, dtype=sum_dtype(rows.dtype))


def with_choices_counted(sums: Statistics, tokens: Tokens, *, groups: int) -> Statistics:
    """`sums`, with the counts of ``tokens.choices`` if there are any. An index that names no expert counts nowhere."""
    if (choices := real_choices(tokens)) is None:
        return sums
    expert = jnp.expand_dims(jnp.arange(tokens.logits.shape[-1], dtype=choices.dtype), range(choices.ndim))
    return sums._replace(counts=column_sums(choices[..., None] == expert, groups=groups))


def real_choices(tokens: Tokens) -> jax.Array | None:
    return None if tokens.choices is None else masked(tokens.choices, tokens.mask, -1)


def masked(values: jax.Array, mask: jax.Array | None, fill: int = 0) -> jax.Array:
    return values if mask is None else jnp.where(mask, values, jnp.asarray(fill, values.dtype))
