"""Looking along a sequence that may be packed with documents and split over devices."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.core import mesh
from jaxloss.core.mesh import Axes
from jaxloss.core.shards import Dims, on_shards, token_dims


def following(x: jax.Array, fill: int, axes: Axes) -> jax.Array:
    """Each position's successor along the last axis, which `axes` split, and `fill` at the very end."""
    if x.shape[-1] == 0:
        return x
    (shifted,) = on_shards(
        lambda split, x: (_following(x, fill, split["length"]),),
        [x],
        in_dims=[_dims(x)],
        out_dims=[_dims(x)],
        manual={"length": axes},
        opaque=False,
    )
    return shifted


def _following(x: jax.Array, fill: int, axes: Axes) -> jax.Array:
    edge = jnp.full_like(x[..., :1], fill)
    if axes:
        shards = lax.axis_size(axes)
        received = lax.ppermute(x[..., :1], axes, [(i, (i - 1) % shards) for i in range(shards)])
        edge = jnp.where(lax.axis_index(axes) == shards - 1, edge, received)
    return jnp.concatenate([x[..., 1:], edge], axis=-1)


def document_totals(weights: jax.Array, segment_ids: jax.Array, axes: Axes) -> tuple[jax.Array, ...]:
    """For each token, the total weight of its document, and whether it is that document's last.

    A document is a run of one segment id along the last axis, which `axes` split.
    """
    if weights.size == 0:
        return weights, segment_ids != 0
    return on_shards(
        lambda split, weights, ids: _document_totals(weights, ids, split["length"]),
        [weights, segment_ids],
        in_dims=[_dims(weights)] * 2,
        out_dims=[_dims(weights)] * 2,
        manual={"length": axes},
        opaque=False,
    )


def _document_totals(weights: jax.Array, segment_ids: jax.Array, axes: Axes) -> tuple[jax.Array, jax.Array]:
    is_last = _following(segment_ids, 0, axes) != segment_ids
    document = jnp.cumsum(is_last, axis=-1, dtype=jnp.int32) - is_last.astype(jnp.int32)
    totals = _group_totals(weights.astype(jnp.int32) if weights.dtype == bool else weights, document)
    if axes:
        # Only a shard's first and last documents can continue on other shards, so only they are exchanged.
        shard, final = lax.axis_index(axes), document[..., -1:]
        mine = jnp.concatenate([totals[..., :1], jnp.where(final == 0, 0, totals[..., -1:])], axis=-1)
        closed = jnp.concatenate([final != 0, is_last[..., -1:]], axis=-1).astype(jnp.int32)
        parts, closed = lax.all_gather(mesh.vary((mine, closed), axes), axes, axis=weights.ndim - 1, tiled=True)
        edges = lax.dynamic_slice_in_dim(_group_totals(parts, jnp.cumsum(closed, axis=-1) - closed), 2 * shard, 2, -1)
        totals = jnp.where(document == 0, edges[..., :1], jnp.where(document == final, edges[..., 1:], totals))
    return totals, is_last


def _group_totals(values: jax.Array, groups: jax.Array) -> jax.Array:
    """For each entry, the sum of its group's, where `groups` ascend from 0 along the last axis."""
    if jnp.issubdtype(values.dtype, jnp.integer):
        per_row = jnp.vectorize(lambda v, g: jnp.zeros_like(v).at[g].add(v)[g], signature="(n),(n)->(n)")
        return per_row(values, groups)

    def combine(left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return jnp.where(left[1] == right[1], left[0], 0) + right[0], right[1]

    # A scatter-add of floats would drift over a long document, and its atomics would make the bits vary on a GPU.
    before, _ = lax.associative_scan(combine, (values, groups), axis=values.ndim - 1)
    after, _ = lax.associative_scan(combine, (values, groups), axis=values.ndim - 1, reverse=True)
    return before + after - values


def _dims(x: jax.Array) -> Dims:
    return (*token_dims(x.ndim - 1), "length")
