"""The statistics in plain jnp: their definition, which XLA can partition and JAX can differentiate."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.core.means import count_true
from jaxloss.ops.router import formulas
from jaxloss.ops.router.axis import ExpertAxis, one_hot
from jaxloss.ops.router.contract import Request, Routing, Statistics, sum_dtype


def statistics(request: Request, routing: Routing, experts: ExpertAxis) -> Statistics:
    terms = formulas.statistics(request, as_rounded(routing.logits), experts)
    return with_choices_counted(masked_sums(terms, routing.mask), routing)


def gradient(request: Request, routing: Routing, cotangent: Statistics, experts: ExpertAxis) -> jax.Array:
    logits, mask, _ = routing
    cotangent = jax.tree.map(lambda d: jnp.expand_dims(d, range(logits.ndim - 1)), cotangent)
    result = formulas.gradient(request, as_rounded(logits), cotangent, experts).astype(logits.dtype)
    if mask is None or result.dtype.itemsize >= 4:
        return masked(result, mask)
    # As floats, XLA's CPU backend would hold the whole result in float32 to mask it.
    return masked(result.view(f"uint{8 * result.dtype.itemsize}"), mask).view(result.dtype)


def tangent(request: Request, routing: Routing, d_logits: jax.Array, experts: ExpertAxis) -> Statistics:
    def forward(logits: jax.Array) -> Statistics:
        # Masking a result keeps NaNs in masked logits out of its value, but not out of JAX's own derivatives.
        return statistics(request, routing._replace(logits=masked(logits, routing.mask)), experts)

    return jax.jvp(forward, (routing.logits,), (d_logits,))[1]


def as_rounded(x: jax.Array) -> jax.Array:
    """`x`, whose rounding to a narrow type XLA may then not skip. A model's ``top_k`` ranks the rounded values."""
    return x if x.dtype.itemsize >= 4 else lax.optimization_barrier(x)


def masked_sums(terms: Statistics, mask: jax.Array | None) -> Statistics:
    return jax.tree.map(lambda term: column_sums(masked(term, mask)), terms)


def column_sums(rows: jax.Array) -> jax.Array:
    leading = rows.ndim - 1
    return count_true(rows, leading) if rows.dtype == bool else rows.sum(range(leading), sum_dtype(rows.dtype))


def with_choices_counted(sums: Statistics, routing: Routing) -> Statistics:
    """`sums`, with the counts of ``routing.choices`` if there are any. An index that names no expert counts nowhere."""
    logits, mask, choices = routing
    if choices is None:
        return sums
    return sums._replace(counts=column_sums(one_hot(masked(choices, mask, -1), logits.shape[-1])))


def masked(values: jax.Array, mask: jax.Array | None, fill: int = 0) -> jax.Array:
    return values if mask is None else jnp.where(mask, values, jnp.asarray(fill, values.dtype))
