"""Looking along a sequence that may be packed with documents and split over devices."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxloss.core import mesh
from jaxloss.core.checks import as_array, as_int, check_shape, concrete
from jaxloss.core.mesh import Axes
from jaxloss.core.tokens import signed
from jaxloss.ops.partition import Dims, on_shards, token_dims

# Each token is compared with every other of its block. Sixteen float32 values fill a CPU's widest vector.
_BLOCK = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Segments:
    """A caller's ``segment_ids`` and ``padding_id``, as `as_segments` returns them. Read them inside ``jit``."""

    given: jax.Array
    padding_id: int = dataclasses.field(metadata={"static": True})

    @property
    def ids(self) -> jax.Array:
        """The ids, with 0 for padding and for nothing else."""
        ids = signed(self.given)
        return jnp.where(ids == self.padding_id, 0, jnp.where(ids == 0, self.padding_id, ids))

    def valid_rows(self, axes: Axes) -> jax.Array:
        """``[...]``: whether a row, which `axes` split, has no negative id other than the padding's.

        Such an id shows that the caller numbers padding in another way, so that the whole row has been misread. The
        caller's mask usually covers the id itself, and must not hide the fault.
        """
        bad = (self.given < 0) & (self.ids != 0)
        return mesh.psum(bad.sum(-1, dtype=jnp.float32), axes) == 0


def as_segments(segment_ids: ArrayLike | None, padding_id: int, shape: tuple[int, ...]) -> Segments | None:
    """One id per token, refused if concrete and wrong. `Segments.valid_rows` deals with traced ones."""
    padding_id = as_int("padding_id", padding_id)
    if not -(2**31) <= padding_id < 2**31:
        raise ValueError(f"padding_id is {padding_id}, but must fit int32.")
    if segment_ids is None:
        return None
    ids = as_array("segment_ids", segment_ids, "integer")
    check_shape("segment_ids", ids, shape, "one entry per token")
    if (known := concrete(ids)) is not None and known.min(initial=0) < 0:
        bad = known[(known < 0) & (known != padding_id)]
        if bad.size:
            raise ValueError(
                f"segment_ids holds {bad[0]}, but an id must be non-negative or equal padding_id={padding_id}. "
                f"If {bad[0]} marks padding, pass padding_id={bad[0]}."
            )
    return Segments(ids, padding_id)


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

    A document is a run of one id along the last axis, which `axes` split. `segment_ids` are `Segments.ids`.

    A scatter-add of floats would drift over a long document, and its atomics would make the bits vary on a GPU. So
    each small block is summed densely, and documents that cross blocks, and then shards, are summed as a tree.
    """
    if weights.size == 0:
        return weights, segment_ids != 0
    return on_shards(
        lambda split, weights, ids: _document_totals(weights, ids, split["length"]),
        [weights, segment_ids],
        in_dims=[_dims(weights)] * 2,
        out_dims=[_dims(weights)] * 2,
        manual={"length": axes},
    )


def _document_totals(weights: jax.Array, segment_ids: jax.Array, axes: Axes) -> tuple[jax.Array, jax.Array]:
    is_last = _following(segment_ids, 0, axes) != segment_ids
    totals = _totals_in_shard(weights, is_last)
    if axes:
        document = jnp.cumsum(is_last, axis=-1, dtype=jnp.int32) - is_last.astype(jnp.int32)
        edges = lax.all_gather(_edges(totals, document, is_last), axes, axis=weights.ndim - 1)
        outside = (lax.dynamic_index_in_dim(x, lax.axis_index(axes), -1, keepdims=False) for x in _outside(*edges))
        totals = _add_at_edges(totals, document, *outside)
    return totals, is_last


def _totals_in_shard(weights: jax.Array, is_last: jax.Array) -> jax.Array:
    *rows, length = weights.shape
    blocks = -(-length // _BLOCK)
    padding = [(0, 0)] * len(rows) + [(0, blocks * _BLOCK - length)]
    weights, is_last = (jnp.pad(x, padding).reshape(*rows, blocks, _BLOCK) for x in (weights, is_last))

    # The number of documents that end before each token. Unlike a cumulative sum and a reduction, these fuse.
    bit = 1 << lax.broadcasted_iota(jnp.int32, is_last.shape, is_last.ndim - 1)
    document = lax.population_count(jnp.where(is_last, bit, 0).sum(-1, keepdims=True, dtype=jnp.int32) & (bit - 1))
    totals = jnp.zeros_like(weights)
    for i in range(_BLOCK):
        totals += jnp.where(document == document[..., i : i + 1], weights[..., i : i + 1], 0)

    totals = _add_at_edges(totals, document, *_outside(*_edges(totals, document, is_last)))
    return totals.reshape(*rows, blocks * _BLOCK)[..., :length]


def _edges(totals: jax.Array, document: jax.Array, is_last: jax.Array) -> tuple[jax.Array, ...]:
    """What `_outside` needs to know of a block or shard, whose documents are numbered from 0."""
    return totals[..., 0], totals[..., -1], document[..., -1] == 0, ~is_last[..., -1]


def _outside(first: jax.Array, last: jax.Array, is_whole: jax.Array, runs_on: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each block: its first document's weight in earlier blocks, and its last document's in later ones.

    Args:
      first: ``[..., blocks]``, the weight that a block holds of its first document.
      last: the same for its last document.
      is_whole: whether those are one document.
      runs_on: whether the last document continues in the next block.
    """
    # Looking ahead is looking back along the reversed row, so one loop does both.
    parts = jnp.stack(
        [_delay(jnp.where(runs_on, last, 0), 1), jnp.where(runs_on[..., ::-1], _delay(first[..., ::-1], 1), 0)]
    )
    reaches = jnp.stack([_delay(runs_on & is_whole, 1), runs_on[..., ::-1] & _delay(is_whole[..., ::-1], 1)])

    def double_reach(step: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        parts, reaches = state
        return parts + jnp.where(reaches, _delay(parts, 1 << step), 0), reaches & _delay(reaches, 1 << step)

    parts, _ = lax.fori_loop(0, (first.shape[-1] - 1).bit_length(), double_reach, (parts, reaches))
    return parts[0], parts[1, ..., ::-1]


def _delay(x: jax.Array, distance: ArrayLike) -> jax.Array:
    """`x` moved right by at most its length, with zeros coming in."""
    length = x.shape[-1]
    padded = jnp.concatenate([jnp.zeros_like(x), x], axis=-1)
    return lax.dynamic_slice_in_dim(padded, length - distance, length, axis=-1, allow_negative_indices=False)


def _add_at_edges(totals: jax.Array, document: jax.Array, before: jax.Array, after: jax.Array) -> jax.Array:
    totals += jnp.where(document == 0, before[..., None], 0)
    return totals + jnp.where(document == document[..., -1:], after[..., None], 0)


def _dims(x: jax.Array) -> Dims:
    return (*token_dims(x.ndim - 1), "length")
