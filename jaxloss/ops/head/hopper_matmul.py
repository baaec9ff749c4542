"""One persistent matmul on Hopper's tensor cores, which hands each finished tile to an epilogue.

Two warpgroups compute and a third loads. Neither the interpreter nor the compiler notices a race or a misaligned
access, so run any change to the pipeline, the tiles or the stores in the simulator.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxloss.core.types import PyTree
from jaxloss.ops.mosaic import Mosaic

ROWS, COLUMNS, DEPTH = 128, 256, 64  # a block's tile
HALF = ROWS // 2  # a warpgroup's rows
_STAGES = 4
_BAND = 16  # row tiles that run side by side, so that both operands stay in L2
_MOST_SPLITS, _ENOUGH_WAVES = 16, 8  # a wave is one tile on each multiprocessor
_STEPS_PER_PART = 15  # writing a tile and reading it back moves 256 KiB, which on an H100 is worth this many steps
_T = TypeVar("_T")
Count: TypeAlias = int | jax.Array


class Operand(NamedTuple):
    """A matrix where it lies. The tensor cores read either orientation."""

    array: jax.Array
    depth_axis: int
    """The axis that the matmul contracts."""

    @property
    def size(self) -> int:
        """The length of its other axis."""
        return self.array.shape[1 - self.depth_axis]

    def ordered(self, other: _T, depth: _T) -> tuple[_T, _T]:
        return (other, depth) if self.depth_axis else (depth, other)


class Extent(NamedTuple):
    """How much of a matmul to run. Each may be traced."""

    rows: Count
    depth: Count
    splits: Count = 1
    """Into how many parts to cut the contraction. Their rows of tiles follow one another."""


class ProductTile(NamedTuple):
    """A warpgroup's ``[HALF, COLUMNS]`` of the product, in float32 registers."""

    values: jax.Array
    row: jax.Array
    column_tile: jax.Array
    stage: jax.Ref
    """Shared memory for two `pieces` of each warpgroup."""

    def store(
        self, ref: jax.Ref, values_at: Callable[[slice], jax.Array] | None = None, add: bool | jax.Array = False
    ) -> None:
        """Writes the tile, or ``values_at(columns)`` in its place, to `ref`. If `add`, it adds to what is there."""
        for i, columns in enumerate(pieces(ref.dtype)):
            values = values_at(columns) if values_at else self.values[:, columns]
            slot = self.stage.at[lax.axis_index("warpgroup"), i % 2]
            plgpu.wait_smem_to_gmem(1, wait_read_only=True)
            slot[...] = values.astype(ref.dtype)
            plgpu.commit_smem()
            target = ref.at[pl.ds(self.row, HALF), pl.ds(self.column_tile * COLUMNS + columns.start, values.shape[1])]
            copy = functools.partial(plgpu.copy_smem_to_gmem, slot, target)  # clipped at the array's edge
            if add is False:
                copy()
            else:
                lax.cond(add, functools.partial(copy, reduction_op="add"), copy)


def pieces(dtype: DTypeLike) -> list[slice]:
    """The columns of a tile, in runs of 128 bytes."""
    width = 128 // jnp.dtype(dtype).itemsize
    return [slice(start, start + width) for start in range(0, COLUMNS, width)]


def matmul(
    mosaic: Mosaic,
    epilogue: Callable[[ProductTile, PyTree, PyTree], None],
    operands: tuple[Operand, Operand],
    extent: Extent,
    extras: PyTree,
    outputs: PyTree,
    dtype: DTypeLike,
) -> PyTree:
    """`outputs`, after ``epilogue(tile, extra_refs, output_refs)`` for each tile of the product of `operands`.

    Args:
      outputs: as in `Mosaic.launch`.
      dtype: of what `ProductTile.store` writes.
    """

    @functools.wraps(epilogue)  # which names the kernel
    def body(inputs: PyTree, out: PyTree, _: None) -> None:
        refs, extent, extras = inputs
        a, b = (operand._replace(array=ref) for operand, ref in zip(operands, refs, strict=True))
        _multiply(lambda tile: epilogue(tile, extras, out), a, b, Extent(*(ref[0] for ref in extent)), dtype)

    def launch(inputs: PyTree, updated: PyTree, mosaic: Mosaic) -> PyTree:
        out = outputs if updated is None else updated
        with jax.enable_x64(False):  # Python integers must become int32, like the indices that they meet
            return mosaic.launch(body, mosaic.multiprocessors, inputs, out, warpgroups=3)

    # Each number is an argument of its own, since XLA would join them in a launch.
    inputs = [a.array for a in operands], [jnp.asarray(x, jnp.int32).reshape(1) for x in extent], extras
    in_place = isinstance(jax.tree.leaves(outputs)[0], jax.Array)
    return mosaic.run(launch, inputs, outputs if in_place else None)


def split_matmul(mosaic: Mosaic, a: jax.Array, b: Operand, count: jax.Array) -> jax.Array:
    """The first `count` rows of `a` times `b`, in float32.

    Where the result has too few tiles to fill the GPU, the contraction is cut into parts. Fewer rows leave room for
    more parts, so the number is chosen at run time, and the room can be small.
    """
    (rows, depth), width = a.shape, b.size
    row_tiles, column_tiles, steps = rows // ROWS, pl.cdiv(width, COLUMNS), depth // DEPTH
    most = min(_ENOUGH_WAVES * mosaic.multiprocessors // (row_tiles * column_tiles), _MOST_SPLITS, steps)

    def head_hidden_gradient(tile: ProductTile, _: None, out: jax.Ref) -> None:
        tile.store(out)

    def product(room: int, splits: Count) -> jax.Array:
        out = jax.ShapeDtypeStruct((room * ROWS, width), jnp.float32)
        extent = Extent(count, depth, splits)
        return matmul(mosaic, head_hidden_gradient, (Operand(a, 1), b), extent, None, out, out.dtype)

    if most <= 1:
        return product(row_tiles, 1)
    choices = np.arange(1, most + 1, dtype=np.int32)

    def cost(row_tiles: int | jax.Array) -> np.ndarray | jax.Array:
        waves = -(-choices * row_tiles * column_tiles // mosaic.multiprocessors)
        return waves * (steps // choices + _STEPS_PER_PART)

    # In tiles of rows: what a full chunk needs, and at least two waves.
    room = max(int(choices[cost(row_tiles).argmin()]) * row_tiles, 2 * mosaic.multiprocessors // column_tiles)
    used = pl.cdiv(count, jnp.int32(ROWS))
    splits = 1 + lax.argmin(jnp.where(choices * used <= room, cost(used), np.iinfo(np.int32).max), 0, jnp.int32)

    parts = product(room, splits).reshape(room, ROWS, width)
    split, tile = np.indices((most, row_tiles), np.int32)
    places = jnp.where((split < splits) & (tile < used), split * used + tile, room)
    return parts.at[places].get(mode="fill", fill_value=0).sum(0).reshape(rows, width)


def _multiply(
    epilogue: Callable[[ProductTile], None], a: Operand, b: Operand, extent: Extent, dtype: DTypeLike
) -> None:
    row_tiles, column_tiles = pl.cdiv(extent.rows, ROWS), pl.cdiv(b.size, COLUMNS)
    steps, splits, group = pl.cdiv(jnp.maximum(extent.depth, 1), DEPTH), extent.splits, lax.axis_index("warpgroup")

    def blocks(operand: Operand, size: int, tile: Count = 0, first: Count = 0) -> plgpu.BlockSpec:
        shape, transforms = operand.ordered(size, DEPTH), _swizzled(operand.array.dtype)
        return plgpu.BlockSpec(shape, lambda k: operand.ordered(tile, first + k), transforms=transforms)

    def step(_: tuple[jax.Array], a_tile: jax.Ref, b_tile: jax.Ref, acc: jax.Ref) -> jax.Ref:
        half = a_tile.at[a.ordered(pl.ds(group * HALF, HALF), slice(None))]
        left = half if a.depth_axis else half.transpose((1, 0))
        plgpu.wgmma(acc, left, b_tile.transpose((1, 0)) if b.depth_axis else b_tile)  # type: ignore[arg-type, attr-defined]
        plgpu.wgmma_wait(0)  # a delayed release would race with the next tile's first loads
        return acc

    pipeline = functools.partial(
        plgpu.emit_pipeline_warp_specialized,
        step,  # type: ignore[arg-type]
        max_concurrent_steps=_STAGES,
        num_compute_wgs=2,
        wg_axis="warpgroup",
        memory_registers=40,
    )

    def walk(buffers: PyTree, stage: jax.Ref) -> None:
        @plgpu.nd_loop((splits * row_tiles * column_tiles,), collective_axes="block")
        def _(loop: plgpu.NDLoopInfo) -> None:
            split, index = _divide(loop.index[0], row_tiles * column_tiles)
            band, index = _divide(index, _BAND * column_tiles)
            column_tile, offset = _divide(index, jnp.minimum(_BAND, row_tiles - band * _BAND))
            row_tile = band * _BAND + offset
            row = (split * row_tiles + row_tile) * ROWS + group * HALF
            first, last = (_divide(steps * s, splits)[0] for s in (split, split + 1))

            def around(run: Callable[[jax.Ref], jax.Ref]) -> None:
                def accumulate(acc: jax.Ref) -> jax.Array:
                    run(acc)
                    return acc[...]

                values = pl.run_scoped(accumulate, plgpu.ACC((HALF, COLUMNS), jnp.float32))
                epilogue(ProductTile(values, row, column_tile, stage))

            specs = [blocks(a, ROWS, row_tile, first), blocks(b, COLUMNS, column_tile, first)]
            multiply = pipeline(grid=(last - first,), in_specs=specs, compute_context=around)
            multiply(a.array, b.array, allocations=buffers)

        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(
        walk,
        pipeline(grid=(_STAGES,), in_specs=[blocks(a, ROWS), blocks(b, COLUMNS)]).get_allocations(a.array, b.array),
        plgpu.SMEM((2, 2, HALF, pieces(dtype)[0].stop), dtype, transforms=_swizzled(dtype)),
        collective_axes="warpgroup",
    )


def _swizzled(dtype: DTypeLike) -> tuple[plgpu.TilingTransform, plgpu.SwizzleTransform]:
    tile = 8, 128 // jnp.dtype(dtype).itemsize
    return plgpu.TilingTransform(tile), plgpu.SwizzleTransform(128)  # type: ignore[abstract]


def _divide(a: jax.Array, b: Count) -> tuple[jax.Array, jax.Array]:
    return lax.div(a, jnp.int32(b)), lax.rem(a, jnp.int32(b))
