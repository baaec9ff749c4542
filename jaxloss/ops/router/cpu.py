"""The statistics, taken over chunks that stay in a CPU's cache. Arrays are ``[groups, tokens, ...]``."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.ops.router import reference
from jaxloss.ops.router.axis import ExpertAxis, IgnoringTies, Vectorized
from jaxloss.ops.router.contract import Request, Routing, Statistics

# In logits. Smaller chunks cost more in overhead than they save, and larger ones leave the L2 cache.
_SMALLEST_CHUNK, _LARGEST_CHUNK = 2**16, 2**18


def statistics(request: Request, routing: Routing) -> Statistics:
    groups, tokens, experts = routing.logits.shape
    rows = max(min(max(routing.logits.size // 4, _SMALLEST_CHUNK), _LARGEST_CHUNK) // experts, 1)
    # Chunks are equal blocks of [groups, tokens]. The last along each axis is moved back to fit.
    grid = -(-groups // max(rows // tokens, 1)), -(-tokens // rows)
    size = -(-groups // grid[0]), -(-tokens // grid[1])

    def of_chunk(step: jax.Array) -> Statistics:
        logits, mask = _read_chunk(routing, step, grid, size)
        unranked = request._replace(top_k=None)
        sums = jax.vmap(lambda group: reference.statistics(unranked, group, Vectorized()))(Routing(logits, mask))
        return sums._replace(counts=_counts(request.top_k, logits, mask) if request.top_k else None)

    def total(parts: jax.Array) -> jax.Array:
        sums = parts.reshape(*grid, *parts.shape[1:]).sum(1, dtype=parts.dtype)
        repeated = grid[0] * size[0] - groups
        return jnp.concatenate([sums[:-1].reshape(-1, sums.shape[-1]), sums[-1, repeated:]])

    sums = jax.tree.map(total, lax.map(of_chunk, jnp.arange(grid[0] * grid[1], dtype=jnp.int32)))
    if routing.choices is None:
        return sums
    choices, zeros = reference.masked(routing.choices, routing.mask, -1), jnp.zeros(experts, jnp.int32)
    assignments = jax.vmap(lambda chosen: zeros.at[chosen].add(1, mode="drop", wrap_negative_indices=False))(choices)
    return sums._replace(counts=assignments)


def _read_chunk(
    routing: Routing, step: jax.Array, grid: tuple[int, int], size: tuple[int, int]
) -> tuple[jax.Array, jax.Array]:
    """A chunk's logits, and a mask that also leaves out the tokens that it shares with the one before."""
    due = [index * length for index, length in zip(divmod(step, grid[1]), size, strict=True)]
    start = [jnp.minimum(at, end - length) for at, end, length in zip(due, routing.logits.shape[:2], size, strict=True)]
    # Without the barrier, XLA widens all 16-bit logits ahead of the loop.
    whole, start = lax.optimization_barrier((routing[:2], [*start, 0 * step]))
    logits, mask = jax.tree.map(
        lambda x: lax.dynamic_slice(x, start, (*size, x.shape[2]), allow_negative_indices=False), whole
    )
    fresh = start[1] + lax.broadcasted_iota(jnp.int32, (*size, 1), 1) >= due[1]
    return logits, fresh if mask is None else mask & fresh


def _counts(top_k: int, logits: jax.Array, mask: jax.Array) -> jax.Array:
    """Ranking 32 bits exactly takes two passes. A single one that ignores ties is right if it finds none."""

    def count(experts: ExpertAxis) -> jax.Array:
        return jax.vmap(reference.column_sums)(experts.is_top_k(logits, top_k) & mask)

    if logits.dtype.itemsize < 4:
        return count(Vectorized())
    # Logits that were widened from 16 bits tie in every chunk, and one row is enough to tell.
    row = logits[0, 0]
    was_narrow = (lax.reduce_precision(row, exponent_bits=8, mantissa_bits=10) == row).all()
    none = jnp.zeros((len(logits), logits.shape[-1]), jnp.int32)
    counts = lax.cond(was_narrow, lambda: none, lambda: count(IgnoringTies()))
    return lax.cond(counts.sum() == top_k * mask.sum(), lambda: counts, lambda: count(Vectorized()))
