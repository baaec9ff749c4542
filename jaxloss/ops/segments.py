"""Sums over the documents of a row, whose tokens may come in any order and be split over devices.

A *document* is all of a row's tokens that share an id, and a *run* is a stretch of neighbours that do. Runs are summed
first. Where ids ascend, as they usually do, each run is a document. Elsewhere a loop adds up the runs that share an id.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Final, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxloss.core import mesh
from jaxloss.core.checks import as_array, as_int, check_shape, concrete
from jaxloss.core.tokens import signed
from jaxloss.core.types import Axes
from jaxloss.ops.mapping import vectorized
from jaxloss.ops.partition import Arrays, on_shards, token_dims

PaddingId: TypeAlias = int | Literal["trailing"] | None
TRAILING: Final = "trailing"

# Each token is compared with every other of its block. Sixteen float32 values fill a CPU's widest vector.
_BLOCK = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Segments:
    """A caller's ``segment_ids`` and ``padding_id``, as `as_segments` returns them. Read them inside ``jit``."""

    given: jax.Array
    padding_id: int | None = dataclasses.field(metadata={"static": True})
    only_trailing: bool = dataclasses.field(metadata={"static": True})

    @property
    def ids(self) -> jax.Array:
        """The ids in their order, with 0 for padding and for nothing else."""
        ids, padding = signed(self.given), self.padding_id
        moves_up = (ids >= 0) & (padding is None or padding < 0 or ids < padding)
        moved = ids + moves_up.astype(ids.dtype)
        return ids if padding == 0 else moved if padding is None else jnp.where(ids == padding, 0, moved)

    def valid_rows(self, axes: Axes) -> jax.Array:
        """``[...]``: whether a row, which `axes` split, has no id that `as_segments` would refuse.

        Such an id shows that the caller numbers padding in another way, so that the whole row has been misread. The
        caller's mask usually covers the id itself, and must not hide the fault.
        """
        ids = self.ids
        bad = (self.given < 0) & (ids != 0)
        return _count(bad | (ids == 0) & (following(ids, 0, axes) != 0) if self.only_trailing else bad, axes) == 0

    def check_reading_order(self) -> None:
        """Refuses a document of several runs, if the ids are concrete. Traced ones need `only_in_reading_order`."""
        if (known := concrete(self.given)) is None or not known.size:
            return
        ids = known.reshape(-1, known.shape[-1])
        starts = ids != self.padding_id
        starts[:, 1:] &= ids[:, 1:] != ids[:, :-1]
        rows, columns = np.divmod(np.flatnonzero(starts), ids.shape[1])
        order = np.lexsort((names := ids[rows, columns], rows))
        if (again := order[1:][(np.diff(rows[order]) == 0) & (np.diff(names[order]) == 0)]).size:
            raise ValueError(
                f"segment_ids returns to {names[again[0]]} at position {columns[again[0]]} of row {rows[again[0]]}, so "
                "the next token of a document is not its neighbour. Call shift_labels before permuting the row, and "
                "permute the targets with it. If these are different documents, give each an id of its own."
            )

    def only_in_reading_order(self, x: jax.Array, otherwise: int, axes: Axes) -> jax.Array:
        """`x`, with `otherwise` throughout each row that is not valid, or has a document of several runs."""

        def look_closely(x: jax.Array, given: jax.Array, axes: Axes) -> Arrays:
            shard = dataclasses.replace(self, given=given)
            ends = (_following(ids := shard.ids, 0, axes) != ids) & (ids != 0)
            resumed = _count(ends & ~_join_runs(ids, ends, ids, axes)[1], axes)
            return (jnp.where((shard.valid_rows(axes) & (resumed == 0))[..., None], x, otherwise),)

        def local(x: jax.Array, given: jax.Array, ids: jax.Array, axes: Axes) -> Arrays:
            return _unless(_is_usual(ids, axes), functools.partial(look_closely, axes=axes), (x,), given)

        return _along_rows(local, [x, self.given, self.ids], axes, 1)[0] if x.size != 0 else x


def as_segments(segment_ids: ArrayLike | None, padding_id: PaddingId, shape: tuple[int, ...]) -> Segments | None:
    """One id per token, refused if concrete and wrong. `Segments.valid_rows` deals with traced ones."""
    trailing = isinstance(padding_id, str) and padding_id == TRAILING
    padding = 0 if trailing else None if padding_id is None else as_int("padding_id", padding_id)
    if not -(2**31) <= (padding or 0) < 2**31:
        raise ValueError(f"padding_id is {padding}, but must fit int32.")
    if segment_ids is None:
        return None
    ids = as_array("segment_ids", segment_ids, "integer")
    check_shape("segment_ids", ids, shape, "one entry per token")
    if (known := concrete(ids)) is not None and known.min(initial=1) <= 0:
        if (bad := known[(known < 0) & (known != padding)]).size:
            raise ValueError(
                f"segment_ids holds {bad[0]}, but an id must be non-negative or equal padding_id={padding_id!r}. "
                f"If {bad[0]} marks padding, pass padding_id={bad[0]}."
            )
        if trailing and ((known[..., :-1] == 0) & (known[..., 1:] != 0)).any():
            raise ValueError(
                "segment_ids has a 0 before another id of its row, so 0 may be a document or padding. Pass "
                "padding_id=None if documents are numbered from 0, or padding_id=0 if 0 marks padding."
            )
    return Segments(ids, padding, trailing)


def following(x: jax.Array, fill: int, axes: Axes) -> jax.Array:
    """Each position's successor along the last axis, which `axes` split, and `fill` at the very end."""
    return _along_rows(lambda x, axes: (_following(x, fill, axes),), [x], axes, 1)[0] if x.shape[-1] else x


def document_totals(values: jax.Array, ids: jax.Array, axes: Axes) -> Arrays:
    """For each token, the sum of `values` over its document, and whether it is that document's last.

    `ids` are `Segments.ids`, and `axes` split the last axis. Padding is not a document: give it `values` of 0. Under a
    ``vmap`` of `values` alone, the work on `ids` is shared. For a gradient, use `document_sums`.
    """
    return _along_rows(_document_totals, [values, ids], axes, 2) if values.size != 0 else (values, ids != 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def document_sums(values: jax.Array, ids: jax.Array, axes: Axes) -> jax.Array:
    """The sums of `document_totals`, leaving padding out. The map is symmetric, so it is its own transpose."""
    # The stop tells a step that the gathers in here need no transposes of their own.
    return document_totals(jnp.where(ids != 0, lax.stop_gradient(values), 0), ids, axes)[0]


document_sums.defvjp(
    lambda values, ids, axes: (document_sums(values, ids, axes), ids),
    lambda axes, ids, cotangent: (document_sums(cotangent, ids, axes), None),
)


def _along_rows(local: Callable[..., Arrays], args: list[jax.Array], axes: Axes, results: int) -> Arrays:
    """``local(*shards, axes)`` on every device. Its arguments and `results` all have one shape."""
    dims = [(*token_dims(args[0].ndim - 1), "length")]
    on_rows = functools.partial(on_shards, in_dims=dims, out_dims=dims * results, manual={"length": axes})

    def run(*args: jax.Array) -> Arrays:
        return on_rows(lambda split, shards: local(*shards, split["length"]), [args])

    # A scan would split a nested shard_map in two, and JAX cannot lower what passes between the halves.
    nested = mesh.manual_axes() and any(any(jax.typeof(x).sharding.spec) for x in args)
    return (_indivisible(run) if nested else run)(*args)


def _indivisible(function: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """`function` as one operation, which neither a scan nor a checkpoint takes apart."""

    def mapped(_: int, is_mapped: list[bool], *args: jax.Array) -> tuple[Arrays, tuple[bool, ...]]:
        results = _indivisible(vectorized(function, (tuple(is_mapped),)))(*args)
        return results, (True,) * len(results)

    whole = jax.custom_batching.custom_vmap(function)
    whole.def_vmap(mapped)
    return whole


def _count(flags: jax.Array, axes: Axes) -> jax.Array:
    return mesh.psum(flags.sum(-1, dtype=jnp.float32), axes)


def _anywhere(flags: jax.Array, axes: Axes) -> jax.Array:
    """Whether any of `flags` is true along `axes`, as the condition of a loop."""
    # The collectives that XLA adds for Auto axes may wait for every device, so then all must loop alike.
    if mesh.has_auto_axes(jax.sharding.get_abstract_mesh()):
        axes = mesh.union(axes, (axis for axis in mesh.manual_axes() if lax.axis_size(axis) > 1))
    return lax.pmax(mesh.vary(flags.any().astype(jnp.int32), axes), axes) > 0 if axes else flags.any()


def _is_usual(ids: jax.Array, axes: Axes) -> jax.Array:
    """Whether in every row the ids are positive and ascend, until padding fills the rest."""

    def rise(ids: jax.Array, next_ids: jax.Array) -> jax.Array:
        largest = jnp.iinfo(ids.dtype).max  # which padding becomes
        return ((next_ids - 1) & largest) - ((ids - 1) & largest)

    # Only signs matter. On a CPU, slices and a reduction of two operands make one pass that stores nothing.
    pairs, zeros = (ids[..., :-1], rise(ids[..., :-1], ids[..., 1:])), (np.zeros((), ids.dtype),) * 2
    signs, rises = lax.reduce(pairs, zeros, lambda a, b: (a[0] | b[0], a[1] | b[1]), (ids.ndim - 1,))
    edge = ids[..., -1] | rise(ids[..., -1], _following(ids[..., :1], 0, axes)[..., 0])
    return ~_anywhere((signs | rises | edge) < 0, axes)


def _unless(skip: jax.Array, update: Callable[..., Arrays], state: Arrays, ids: jax.Array) -> Arrays:
    """``state if skip else update(*state, ids)``. A ``cond`` would copy `state`, and always update it under vmap."""

    def once(carry: tuple[jax.Array, Arrays]) -> tuple[jax.Array, Arrays]:
        # Without the barrier, XLA moves the work on `ids` out of the loop.
        return jnp.ones_like(skip), update(*lax.optimization_barrier((*carry[1], ids)))

    return lax.while_loop(lambda carry: ~carry[0], once, (skip, state))[1]


def _following(x: jax.Array, fill: int, axes: Axes) -> jax.Array:
    edge = jnp.full_like(x[..., :1], fill)
    if axes:  # A ppermute would wait for every device, and those with other rows may have taken another branch.
        edges = jnp.concatenate([lax.all_gather(x[..., :1], axes, axis=x.ndim - 1, tiled=True), edge], axis=-1)
        edge = lax.dynamic_index_in_dim(edges, lax.axis_index(axes) + 1, -1)
    return jnp.concatenate([x[..., 1:], edge], axis=-1)


def _document_totals(values: jax.Array, ids: jax.Array, axes: Axes) -> Arrays:
    ends = _following(ids, 0, axes) != ids
    totals = _run_totals(values, ends)
    if axes:
        run = jnp.cumsum(ends, axis=-1, dtype=jnp.int32) - ends.astype(jnp.int32)
        totals = _add_outside(totals, run, ends, axes)
    return _unless(_is_usual(ids, axes), functools.partial(_join_runs, axes=axes), (totals, ends), ids)


def _join_runs(totals: jax.Array, ends: jax.Array, ids: jax.Array, axes: Axes) -> Arrays:
    """The totals and last tokens of documents, from those of runs.

    In each round every device lists some of its runs. The lists are gathered and summed by id, and each token looks its
    id up. Together they are shorter than one shard, however many devices there are, and one round is usually enough.
    """
    *rows, length = ids.shape
    listed = -(-length // (4 * lax.axis_size(axes)))
    offset = lax.axis_index(axes) * length if axes else 0

    def add_round(state: Arrays) -> Arrays:
        _, is_first, waiting, sums, is_last = state
        turn = jnp.cumsum(waiting, axis=-1, dtype=jnp.int32)
        places = _last_up_to(turn, lax.broadcasted_iota(jnp.int32, (*rows, listed), len(rows))) + 1
        waiting &= turn > listed
        runs = *(jnp.where(places < length, _take(x, places), 0) for x in (ids, totals)), offset + places
        runs = lax.all_gather(runs, axes, axis=len(rows), tiled=True) if axes else runs
        order = jnp.argsort(runs[0], stable=True)
        names, parts, places = (_take(x, order) for x in runs)
        parts = _run_totals(parts, _following(names, 0, ()) != names)

        last = _last_up_to(names, ids)
        found = _take(names, last) == ids
        sums = jnp.where(is_first, 0, sums) + jnp.where(found, _take(parts, last), 0)
        is_last &= ~found | (_take(places, last) <= offset + lax.broadcasted_iota(jnp.int32, ids.shape, len(rows)))
        return _anywhere(turn[..., -1] > listed, axes), jnp.array(False), waiting, sums, is_last

    # Rows that only begin with padding need no round. A step would refuse a psum under `document_sums`' gradient.
    next_ids = _following(ids, 0, axes)
    ascents = _count((ids != 0) & ((next_ids == 0) | (next_ids < ids)), ())
    ascents = lax.all_gather(ascents, axes).sum(0) if axes else ascents
    start: Arrays = _anywhere(ascents > 1, axes), jnp.array(True), ends, totals, ends
    return lax.while_loop(lambda state: state[0], add_round, start)[3:]


def _last_up_to(ascending: jax.Array, wanted: jax.Array) -> jax.Array:
    """For each of `wanted`, the place of its row's last entry that is no larger, or -1. searchsorted holds far more."""
    length = ascending.shape[-1]

    def try_bit(step: jax.Array, place: jax.Array) -> jax.Array:
        further = jnp.minimum(place + (jnp.int32(1 << length.bit_length() - 1) >> step), length - 1)
        return jnp.where(_take(ascending, further) <= wanted, further, place)

    start = mesh.vary(jnp.full_like(wanted, -1, jnp.int32), mesh.varying_axes(ascending))
    return lax.fori_loop(jnp.int32(0), length.bit_length(), try_bit, start)


def _take(x: jax.Array, places: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, jnp.clip(places, 0, x.shape[-1] - 1), -1, mode="promise_in_bounds")


def _run_totals(values: jax.Array, ends: jax.Array) -> jax.Array:
    """For each token, the sum over its run in this shard.

    A scatter-add of floats would drift over a long run, and its atomics would make the bits vary on a GPU. So each
    small block is summed densely, and runs that cross blocks are summed as a tree.
    """
    *rows, length = values.shape
    blocks = -(-length // _BLOCK)
    padding = [(0, 0)] * len(rows) + [(0, blocks * _BLOCK - length)]
    values, ends = (jnp.pad(x, padding).reshape(*rows, blocks, _BLOCK) for x in (values, ends))

    # The number of runs that end before each token. Unlike a cumulative sum and a reduction, these fuse.
    bit = 1 << lax.broadcasted_iota(jnp.int32, ends.shape, ends.ndim - 1)
    run = lax.population_count(jnp.where(ends, bit, 0).sum(-1, keepdims=True, dtype=jnp.int32) & (bit - 1))
    totals = jnp.zeros_like(values)
    for i in range(_BLOCK):
        totals += jnp.where(run == run[..., i : i + 1], values[..., i : i + 1], 0)

    return _add_outside(totals, run, ends, ()).reshape(*rows, blocks * _BLOCK)[..., :length]


def _add_outside(totals: jax.Array, run: jax.Array, ends: jax.Array, axes: Axes) -> jax.Array:
    """Completes the first and last runs of each block, or of each shard along `axes`. `run` numbers them from 0."""
    edges = totals[..., 0], totals[..., -1], run[..., -1] == 0, ~ends[..., -1]
    before, after = _outside(*(lax.all_gather(edges, axes, axis=totals.ndim - 1) if axes else edges))
    if axes:
        before, after = (lax.dynamic_index_in_dim(x, lax.axis_index(axes), -1, keepdims=False) for x in (before, after))
    totals += jnp.where(run == 0, before[..., None], 0)
    return totals + jnp.where(run == run[..., -1:], after[..., None], 0)


def _outside(first: jax.Array, last: jax.Array, is_whole: jax.Array, goes_on: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each block: its first run's sum in earlier blocks, and its last run's in later ones.

    Args:
      first: ``[..., blocks]``, the sum that a block holds of its first run.
      last: the same for its last run.
      is_whole: whether those are one run.
      goes_on: whether the last run continues in the next block.
    """
    # Looking ahead is looking back along the reversed row, so one loop does both.
    ahead = jnp.where(goes_on[..., ::-1], _delay(first[..., ::-1], 1), 0)
    parts = jnp.stack([_delay(jnp.where(goes_on, last, 0), 1), ahead])
    reaches = jnp.stack([_delay(goes_on & is_whole, 1), goes_on[..., ::-1] & _delay(is_whole[..., ::-1], 1)])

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
