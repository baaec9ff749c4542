"""One persistent matmul on Hopper's tensor cores, which hands each finished tile to an epilogue.

Two warpgroups compute and a third loads. The pipeline, the tiles and the stores are those that have run on hardware:
neither the interpreter nor the compiler would notice a race or a misaligned access in changed ones.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxloss.ops.mosaic import Mosaic

ROWS, COLUMNS, DEPTH = 128, 256, 64  # a block's tile
HALF = ROWS // 2  # a warpgroup's rows
_STAGES = 4
_BAND = 16  # row tiles that run side by side, so that both operands stay in L2


class Tile(NamedTuple):
    """A warpgroup's ``[HALF, COLUMNS]`` of the product, in float32 registers."""

    values: jax.Array
    row: jax.Array
    column_tile: jax.Array
    store: Callable[..., None]
    """``store(ref, values_at, add=None)`` writes ``values_at(columns)`` to this tile of `ref`, or adds it if `add`."""


def pieces(dtype: DTypeLike) -> list[slice]:
    """The columns of a tile, in runs of 128 bytes."""
    width = 128 // jnp.dtype(dtype).itemsize
    return [slice(start, start + width) for start in range(0, COLUMNS, width)]


def matmul(
    mosaic: Mosaic,
    epilogue: Callable[[Tile, Any, Any], None],
    operands: tuple[jax.Array, jax.Array],
    extent: tuple[Any, Any],
    extras: Any,
    outputs: Any,
    dtype: DTypeLike,
    *,
    transposed: bool = False,
    splits: Any = 1,
) -> Any:
    """`outputs`, after ``epilogue(tile, extra_refs, output_refs)`` for each tile of ``a @ b``, or of ``a @ b.T``.

    Args:
      extent: how many rows of ``a``, and how much of the contraction, to cover. Both may be traced.
      dtype: of what `Tile.store` writes.
      splits: into how many parts to cut the contraction, which may be traced. Their rows of tiles follow one another.
    """

    def launch(arrays: Any, mosaic: Mosaic) -> Any:
        (*read, extras), outputs = arrays
        tree = jax.tree.structure((extras, outputs))

        def body(a: Any, b: Any, extent: Any, *refs: Any) -> None:
            _multiply(lambda tile: epilogue(tile, *jax.tree.unflatten(tree, refs)), a, b, extent, dtype, transposed)

        options = {"out_type": (), "num_threads": 3, "thread_name": "warpgroup"}
        kernel = mosaic.kernel(body, epilogue.__name__, mosaic.multiprocessors, approx_math=True, **options)

        def update(refs: Any) -> None:
            kernel(*read, *jax.tree.leaves((extras, refs)))

        with jax.enable_x64(False):  # Python integers must become int32, like the indices that they meet
            return pl.run_state(update)(outputs)

    return mosaic.run(launch, ((*operands, jnp.array([*extent, splits], jnp.int32), extras), outputs))


def _multiply(epilogue: Callable, a: Any, b: Any, extent: Any, dtype: DTypeLike, transposed: bool) -> None:
    row_tiles, steps, splits = pl.cdiv(extent[0], ROWS), pl.cdiv(jnp.maximum(extent[1], 1), DEPTH), extent[2]
    column_tiles, group = pl.cdiv(b.shape[0 if transposed else 1], COLUMNS), lax.axis_index("warpgroup")
    piece = pieces(dtype)[0].stop

    def pipeline(
        step: Any, around: Any, row_tile: Any = 0, column_tile: Any = 0, first: Any = 0, count: Any = _STAGES
    ) -> Any:
        def b_index(k: Any) -> tuple[Any, Any]:
            return (column_tile, first + k) if transposed else (first + k, column_tile)

        b_block = (COLUMNS, DEPTH) if transposed else (DEPTH, COLUMNS)
        return plgpu.emit_pipeline_warp_specialized(
            step,
            grid=(count,),
            in_specs=[
                plgpu.BlockSpec((ROWS, DEPTH), lambda k: (row_tile, first + k), transforms=_swizzled(a.dtype)),
                plgpu.BlockSpec(b_block, b_index, transforms=_swizzled(b.dtype)),
            ],
            max_concurrent_steps=_STAGES,
            num_compute_wgs=2,
            wg_axis="warpgroup",
            memory_registers=40,
            compute_context=around,
        )

    def step(_: Any, a_tile: Any, b_tile: Any, acc: Any) -> Any:
        b_tile = b_tile.transpose((1, 0)) if transposed else b_tile
        plgpu.wgmma(acc, a_tile.at[pl.ds(group * HALF, HALF)], b_tile)
        plgpu.wgmma_wait(0)  # a delayed release would race with the next tile's first loads
        return acc

    def walk(buffers: Any, stage: Any) -> None:
        @plgpu.nd_loop((splits * row_tiles * column_tiles,), collective_axes="block")
        def _(loop: Any) -> None:
            split, index = _divide(loop.index[0], row_tiles * column_tiles)
            band, index = _divide(index, _BAND * column_tiles)
            column_tile, offset = _divide(index, jnp.minimum(_BAND, row_tiles - band * _BAND))
            row_tile = band * _BAND + offset
            row = (split * row_tiles + row_tile) * ROWS + group * HALF
            first, last = (_divide(steps * s, splits)[0] for s in (split, split + 1))

            def store(ref: Any, values_at: Callable[[slice], jax.Array], add: Any = None) -> None:
                for i, columns in enumerate(pieces(dtype)):
                    values, slot = values_at(columns), stage.at[group, i % 2]
                    plgpu.wait_smem_to_gmem(1, wait_read_only=True)
                    slot[...] = values.astype(dtype)
                    plgpu.commit_smem()
                    target = ref.at[pl.ds(row, HALF), pl.ds(column_tile * COLUMNS + columns.start, piece)]
                    copy = functools.partial(plgpu.copy_smem_to_gmem, slot, target)  # clipped at the array's edge
                    if add is None:
                        copy()
                    else:
                        lax.cond(add, lambda copy=copy: copy(reduction_op="add"), lambda copy=copy: copy())

            def around(run: Any) -> None:
                def accumulate(acc: Any) -> jax.Array:
                    run(acc)
                    return acc[...]

                values = pl.run_scoped(accumulate, plgpu.ACC((HALF, COLUMNS), jnp.float32))
                epilogue(Tile(values, row, column_tile, store))

            pipeline(step, around, row_tile, column_tile, first, last - first)(a, b, allocations=buffers)

        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(
        walk,
        pipeline(None, None).get_allocations(a, b),
        plgpu.SMEM((2, 2, HALF, piece), dtype, transforms=_swizzled(dtype)),
        collective_axes="warpgroup",
    )


def _swizzled(dtype: DTypeLike) -> Any:
    return plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize)), plgpu.SwizzleTransform(128)


def _divide(a: jax.Array, b: Any) -> tuple[jax.Array, jax.Array]:
    return lax.div(a, jnp.int32(b)), lax.rem(a, jnp.int32(b))
