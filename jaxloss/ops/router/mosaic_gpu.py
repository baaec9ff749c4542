"""The statistics as Pallas Mosaic GPU kernels, which read each logit once. Arrays are ``[groups, tokens, ...]``.

Each block sums its own tiles in registers, and XLA adds up the blocks. With no atomics, results are reproducible.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss.core.types import PyTree
from jaxloss.ops.mosaic import Mosaic
from jaxloss.ops.router import formulas, reference
from jaxloss.ops.router.axis import ExpertAxis
from jaxloss.ops.router.contract import Request, Routing, Statistics, sum_dtype
from jaxloss.ops.router.tiles import Tile

_BLOCKS_PER_MULTIPROCESSOR = 8  # more would only write more partial sums


def statistics(request: Request, routing: Routing, mosaic: Mosaic) -> Statistics:
    sums = _sum_rows(functools.partial(formulas.statistics, request), routing, -jnp.inf, mosaic)
    return jax.vmap(reference.with_choices_counted)(sums._replace(z=None if sums.z is None else sums.z[:, :1]), routing)


def column_sums(request: Request, rows: jax.Array, mosaic: Mosaic) -> jax.Array:
    rows = rows.astype(jnp.int8) if rows.dtype == bool else rows
    return _sum_rows(lambda x, _: x, Routing(rows), 0, mosaic)


def gradient(request: Request, routing: Routing, cotangent: Statistics, mosaic: Mosaic) -> jax.Array:
    walk = _Walk(routing, tile := Tile(routing.logits.shape[2], routing.logits.dtype, mosaic))
    cotangent = jax.tree.map(lambda d: jnp.pad(d, ((0, 0), (0, tile.shape[1] - d.shape[1])), "edge"), cotangent)

    def router_gradient(args: PyTree, out: jax.Ref, stage: jax.Ref | None) -> None:
        ((logits, mask, _), d_refs), block = args, lax.axis_index("block")
        group = walk.group(block)
        d = jax.tree.map(lambda ref: tile.read_vector(ref.at[group], 1), d_refs)

        def step(rows: pl.Slice, due: jax.Array, _: None) -> None:
            # The rows that two tiles share are written twice, with the same values.
            result = formulas.gradient(request, tile.read(logits.at[group, rows], stage, -jnp.inf), d, tile)
            if mask is not None:
                result = jnp.where(tile.read_vector(mask.at[group, rows], 0) != 0, result, 0.0)
            tile.write(out.at[group, rows], stage, result.astype(out.dtype))

        walk.loop(block, step, None)

    inputs, out_type = (walk.padded, cotangent), jax.ShapeDtypeStruct(walk.padded.logits.shape, tile.dtype)
    d_logits = mosaic.launch(router_gradient, walk.grid, inputs, out_type, tile.stage)
    return d_logits[:, : routing.logits.shape[1]]


def _sum_rows(
    terms: Callable[[jax.Array, ExpertAxis], PyTree], routing: Routing, fill: float, mosaic: Mosaic
) -> PyTree:
    """The column sums of each array in ``terms(tile)``, over each group's real tokens. `fill` pads the columns."""
    groups, length, columns = routing.logits.shape
    walk = _Walk(routing, tile := Tile(columns, routing.logits.dtype, mosaic))

    def router_sums(args: PyTree, outs: PyTree, scratch: PyTree) -> None:
        (logits, mask, _), (stage, sum_stages), block = args, scratch, lax.axis_index("block")
        group = walk.group(block)

        def step(rows: pl.Slice, due: jax.Array, totals: PyTree) -> PyTree:
            row = tile.iota(0) + rows.start
            real = (row >= due) & (row < length)
            if mask is not None:
                real &= tile.read_vector(mask.at[group, rows], 0) != 0
            new = terms(tile.read(logits.at[group, rows], stage, fill), tile)
            return jax.tree.map(lambda total, x: jnp.where(real, total + x.astype(total.dtype), total), totals, new)

        zeros = jax.tree.map(lambda out: mosaic.lay_out(jnp.zeros(tile.shape, out.dtype), tile.layout), outs)
        totals = walk.loop(block, step, zeros)
        jax.tree.map(lambda out, *rest: tile.write_column_sums(out.at[block], *rest), outs, sum_stages, totals)

    out_type = jax.tree.map(
        lambda term: jax.ShapeDtypeStruct((walk.grid, tile.shape[1]), sum_dtype(term.dtype)),
        jax.eval_shape(lambda x: terms(x, ExpertAxis()), jax.ShapeDtypeStruct(tile.shape, tile.dtype)),
    )
    scratch = tile.stage, jax.tree.map(lambda out: plgpu.SMEM(tile.shape, out.dtype), out_type)
    sums = mosaic.launch(router_sums, walk.grid, walk.padded, out_type, scratch)
    blocks = jax.tree.map(lambda x: x.reshape(groups, -1, x.shape[-1]), sums)
    zeros = jax.tree.map(lambda x: jnp.zeros((), x.dtype), sums)
    totals = lax.reduce(blocks, zeros, functools.partial(jax.tree.map, lax.add), (1,))  # one launch for all the sums
    return jax.tree.map(lambda x: x[:, :columns], totals)


class _Walk:
    """Each group has `blocks` blocks, and each block visits `steps` consecutive tiles of `height` rows."""

    def __init__(self, routing: Routing, tile: Tile) -> None:
        (groups, length, _), self.height = routing.logits.shape, tile.shape[0]
        tiles = pl.cdiv(length, self.height)
        self.steps = pl.cdiv(tiles, max(_BLOCKS_PER_MULTIPROCESSOR * tile.mosaic.multiprocessors // groups, 1))
        self.blocks = pl.cdiv(tiles, self.steps)
        self.grid = groups * self.blocks
        # A kernel needs at least a tile of rows, and cannot load booleans.
        padding = (0, 0), (0, max(self.height - length, 0)), (0, 0)
        logits, mask = jax.tree.map(lambda x: jnp.pad(x, padding), routing[:2])
        self.padded = Routing(logits, None if mask is None else mask[..., 0].astype(jnp.int8))

    def group(self, block: jax.Array) -> jax.Array:
        return lax.div(block, jnp.int32(self.blocks))

    def loop(self, block: jax.Array, step: Callable[..., PyTree], carry: PyTree) -> PyTree:
        """``step(rows, due, carry)`` for each tile of `block`, where `due` is the first row that no earlier one had."""

        def visit(index: jax.Array, carry: PyTree) -> PyTree:
            due = (lax.rem(block, jnp.int32(self.blocks)) * self.steps + index) * self.height
            # Loads have no masks, so a tile that would pass the end is moved back over earlier rows.
            return step(pl.ds(jnp.minimum(due, self.padded.logits.shape[1] - self.height), self.height), due, carry)

        return lax.fori_loop(jnp.int32(0), jnp.int32(self.steps), visit, carry)
