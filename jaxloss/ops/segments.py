"""Looking along a sequence that may be packed with documents and split over devices."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.core.mesh import Axes
from jaxloss.ops.partition import Dims, on_shards, token_dims

_BLOCK = 8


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
    totals = _weigh_documents(weights, document)
    if axes:
        closed = jnp.concatenate([document[..., -1:] != 0, is_last[..., -1:]], axis=-1).astype(jnp.int32)
        parts, closed = lax.all_gather((_edge_parts(totals, document), closed), axes, axis=weights.ndim - 1, tiled=True)
        edges = _group_totals(parts, jnp.cumsum(closed, axis=-1) - closed)
        totals = _with_edges(totals, document, lax.dynamic_slice_in_dim(edges, 2 * lax.axis_index(axes), 2, axis=-1))
    return totals, is_last


def _weigh_documents(weights: jax.Array, document: jax.Array) -> jax.Array:
    def count() -> jax.Array:
        return _group_totals(weights.astype(jnp.int32), document)

    if weights.dtype == bool:
        return count()
    # Masks often come as floats or integers, and counting is several times faster than adding floats.
    is_mask = jnp.all((weights == 0) | (weights == 1))
    return lax.cond(is_mask, lambda: count().astype(weights.dtype), lambda: _group_totals(weights, document))


def _group_totals(values: jax.Array, groups: jax.Array) -> jax.Array:
    """For each entry, the sum of its group's, where `groups` ascend from 0 along the last axis."""
    if jnp.issubdtype(values.dtype, jnp.integer):
        return jnp.vectorize(lambda v, g: jnp.zeros_like(v).at[g].add(v)[g], signature="(n),(n)->(n)")(values, groups)

    # A scatter-add of floats would drift over a long document, and its atomics would make the bits vary on a GPU. So
    # small blocks are summed densely, and then joined like shards.
    *rows, length = values.shape
    if length <= _BLOCK:
        return jnp.where(groups[..., :, None] == groups[..., None, :], values[..., None, :], 0).sum(-1)
    padding = [(0, 0)] * len(rows) + [(0, -length % _BLOCK)]
    values = jnp.pad(values, padding).reshape(*rows, -1, _BLOCK)
    groups = jnp.pad(groups, padding, constant_values=-1).reshape(values.shape)
    totals = _group_totals(values, groups)
    edge_groups = jnp.stack([groups[..., 0], groups[..., -1]], axis=-1)
    edges = _group_totals(_edge_parts(totals, groups).reshape(*rows, -1), edge_groups.reshape(*rows, -1))
    return _with_edges(totals, groups, edges.reshape(edge_groups.shape)).reshape(*rows, -1)[..., :length]


def _edge_parts(totals: jax.Array, groups: jax.Array) -> jax.Array:
    """What a block holds of its first and last group, the only ones that can continue outside it."""
    return jnp.concatenate([totals[..., :1], jnp.where(groups[..., :1] == groups[..., -1:], 0, totals[..., -1:])], -1)


def _with_edges(totals: jax.Array, groups: jax.Array, edges: jax.Array) -> jax.Array:
    """A block's `totals`, with those of its first and last group replaced by `edges`."""
    totals = jnp.where(groups == groups[..., -1:], edges[..., 1:], totals)
    return jnp.where(groups == groups[..., :1], edges[..., :1], totals)


def _dims(x: jax.Array) -> Dims:
    return (*token_dims(x.ndim - 1), "length")
