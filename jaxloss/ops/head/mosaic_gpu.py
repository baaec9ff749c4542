"""The head's three matmuls as one Pallas kernel with different epilogues. The logits never reach memory.

Each launch reads the number of rows that count, so ignored tokens cost nothing.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike

from jaxloss.core.types import PyTree
from jaxloss.ops.head import formulas, hopper_matmul
from jaxloss.ops.head.contract import HeadProjection, HeadRequest, Options, TokenInputs
from jaxloss.ops.head.formulas import GradientTerms, Sums
from jaxloss.ops.head.hopper_matmul import COLUMNS, HALF, ROWS, Extent, Operand, ProductTile
from jaxloss.ops.head.matmuls import FULL_CHUNK, Logits, Matmuls, Summary, aligned, equal_chunks, lone_chunk, padded
from jaxloss.ops.mapping import Shaped
from jaxloss.ops.mosaic import Mosaic
from jaxloss.ops.op import Site

_LOG2_E = math.log2(math.e)
_WGMMA = plgpu.Layout.WGMMA


class KernelMatmuls(Matmuls):
    skips_rows = True

    def __init__(self, mosaic: Mosaic, projection: HeadProjection, request: HeadRequest, site: Site) -> None:
        self.mosaic = mosaic
        super().__init__(projection, request, site)

    def padded_sizes(self, width: int, classes: int) -> tuple[int, int]:
        """The copy engine needs rows of whole swizzled runs."""
        return max(aligned(width), COLUMNS), max(aligned(classes), COLUMNS)

    def chunk_size(self, tokens: int) -> int:
        limit = self.request.chunk_size or lone_chunk(self.width)
        if tokens > limit and not self.request.chunk_size:
            padded_copy = self.width if (self.width, self.columns) != self.shape else 0  # in rows of odds
            limit = max(FULL_CHUNK - padded_copy, FULL_CHUNK // 2)
        return max(equal_chunks(tokens, limit, ROWS), ROWS)

    def logits(self, chunk: TokenInputs, count: jax.Array) -> Logits:
        return _KernelLogits(self, chunk, count)

    def hidden_gradient(self, d_logits: jax.Array, count: jax.Array) -> jax.Array:
        product = hopper_matmul.split_matmul(self.mosaic, d_logits, Operand(self.kernel, self.form.class_axis), count)
        return product[:, : self.shape[0]]

    def kernel_gradient(
        self, hidden: jax.Array, d_logits: jax.Array, count: jax.Array, total: jax.Array | None, index: ArrayLike
    ) -> jax.Array:
        a, b = self.form.oriented(padded(hidden, (len(hidden), self.width)), d_logits)
        if total is None:
            return self._over_tokens(a, b, count, jax.ShapeDtypeStruct(self.kernel.shape, self.lone_gradient))
        follows = jnp.asarray(index) > 0
        if self.mosaic.interpret:  # the interpreter has no adding store
            return jnp.where(follows, total, 0) + self._over_tokens(a, b, count, total)
        return self._over_tokens(a, b, count, total, follows.astype(jnp.int32).reshape(1))

    def bias_gradient(self, scale: jax.Array, d_logits: jax.Array, count: jax.Array) -> jax.Array:
        # Rows beyond the count hold garbage, which only the kernel leaves out. Two bfloat16 columns carry the scale.
        high = lax.reduce_precision(scale, 8, 7)
        scales = padded(jnp.stack([high, scale - high], 1).astype(self.backward), (len(scale), ROWS))
        out = jax.ShapeDtypeStruct((ROWS, self.columns), jnp.float32)
        return self._over_tokens(scales, d_logits, count, out)[:2].sum(0)

    def _over_tokens(
        self, a: jax.Array, b: jax.Array, count: jax.Array, out: Shaped, add: jax.Array | None = None
    ) -> jax.Array:
        """``a.T @ b`` over the first `count` tokens, written to `out`, or added to it if `add` holds a 1."""

        def head_kernel_gradient(tile: ProductTile, add: jax.Ref | None, out: jax.Ref) -> None:
            tile.store(out, add=add is not None and add[0] != 0)

        operands, extent = (Operand(a, 0), Operand(b, 0)), Extent(a.shape[1], count)
        return hopper_matmul.matmul(self.mosaic, head_kernel_gradient, operands, extent, add, out, out.dtype)


class _KernelLogits(Logits):
    matmuls: KernelMatmuls

    def pick(self, columns: jax.Array) -> jax.Array:
        kernel, bias, vocabulary = self.matmuls.kernel, self.matmuls.bias, self.matmuls.vocabulary
        inside = jnp.clip(columns, 0, vocabulary.width - 1)
        # Gathering single entries fuses with the sum. Asked for whole columns, XLA transposes the kernel first.
        depth = lax.broadcasted_iota(jnp.int32, (*columns.shape, self.matmuls.width), 2)
        at = self.matmuls.form.oriented(depth, inside[..., None])
        entries = kernel.at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)
        picked = (self.hidden[:, None].astype(jnp.float32) * entries.astype(jnp.float32)).sum(-1)
        return jnp.where(columns >= 0, picked if bias is None else picked + bias[inside], 0)

    def summarise(self, column: jax.Array, guess: jax.Array, keep: bool) -> tuple[Summary, jax.Array]:
        matmuls, request = self.matmuls, self.matmuls.request

        def head_odds(logits: _TileLogits, per_token: tuple[jax.Array, jax.Array], out: PyTree) -> None:
            tile, (column, shift), found = logits.tile, per_token, []

            def odds_at(columns: slice) -> jax.Array:
                raw = logits.at(columns)
                is_label = logits.index(columns) == logits.per_token(column - tile.column_tile * COLUMNS, raw)
                others = jnp.where(is_label, -jnp.inf, raw)
                odds, sums = formulas.odds_and_sums(others, shift, request, logits.options, logits)
                own = jnp.where(is_label, raw, 0.0).sum(1) if request.metrics else None
                found.append(((sums, own), others.max(1)))
                return odds

            if keep:
                tile.store(out.odds, odds_at)
            else:
                for columns in hopper_matmul.pieces(matmuls.backward):
                    odds_at(columns)
            sums, own = jax.tree.map(lambda *parts: functools.reduce(jnp.add, parts), *(sums for sums, _ in found))
            top = functools.reduce(jnp.maximum, (top for _, top in found))
            for ref, value in zip(jax.tree.leaves(out[1:]), jax.tree.leaves((sums, top, own)), strict=True):
                ref[tile.column_tile, pl.ds(tile.row, HALF)] = value

        rows, classes = len(self.hidden), matmuls.columns

        def parts(wanted: bool = True) -> PyTree:
            return jax.ShapeDtypeStruct((pl.cdiv(classes, COLUMNS), rows), jnp.float32) if wanted else None

        odds: PyTree = jax.ShapeDtypeStruct((rows, classes), matmuls.backward) if keep else None
        sums = Sums(parts(), parts(request.entropy), parts(self.options.of_a_pass.label_smoothing is not None))
        found = Summary(odds, sums, parts(), parts(request.metrics))
        found = self._launch(head_odds, self.count, (column, guess), found)
        # Where another logit is far above the label's, a second launch repeats the rows up to that one.
        shift = self.shift_for(top := found.top.max(0), guess)
        again = jnp.where(shift > guess, jnp.arange(1, rows + 1, dtype=jnp.int32), 0).max()
        found = self._launch(head_odds, again, (column, shift), found)
        sums, own = jax.tree.map(lambda x: x.sum(0), (found.sums, found.own))
        return Summary(found.odds, sums, top, own), shift

    def gradients(self, shift: jax.Array, terms: GradientTerms, columns: jax.Array, own: jax.Array) -> jax.Array:
        def head_logit_gradients(logits: _TileLogits, per_token: tuple[jax.Array, GradientTerms], out: jax.Ref) -> None:
            tile, options = logits.tile, logits.options
            tile.store(out, lambda columns: formulas.logit_gradients(logits.at(columns), *per_token, options, logits))

        out = jax.ShapeDtypeStruct((len(self.hidden), self.matmuls.columns), self.matmuls.backward)
        gradients = self._launch(head_logit_gradients, self.count, (shift, terms), out)
        return self.matmuls.vocabulary.put(gradients, columns, own)

    def _launch(self, epilogue: Callable[..., None], rows: jax.Array, per_token: PyTree, out: PyTree) -> PyTree:
        """`out`, after ``epilogue(logits, per_token, out_refs)`` for each tile, given its part of `per_token`."""
        matmuls, mosaic = self.matmuls, self.matmuls.mosaic

        @functools.wraps(epilogue)  # which names the kernel
        def on_tile(tile: ProductTile, extras: PyTree, out: PyTree) -> None:
            def read(ref: jax.Ref) -> jax.Array:
                return ref[0] if ref.shape == (1,) else mosaic.load(ref.at[pl.ds(tile.row, HALF)], _WGMMA.reduce(1))

            per_token, bias, options = extras
            per_token, options = jax.tree.map(read, (per_token, options))
            epilogue(_TileLogits(mosaic, tile, bias, options, matmuls.vocabulary.width), per_token, out)

        a, b = Operand(self.hidden, 1), Operand(matmuls.kernel, 1 - matmuls.form.class_axis)
        # A bias is loaded without a mask.
        bias = None if matmuls.bias is None else padded(matmuls.bias, (COLUMNS * pl.cdiv(matmuls.columns, COLUMNS),))
        extras = per_token, bias, jax.tree.map(jnp.atleast_1d, self.options.of_a_pass)
        return hopper_matmul.matmul(mosaic, on_tile, (a, b), Extent(rows, matmuls.width), extras, out, matmuls.backward)


class _TileLogits(formulas.ClassAxis):
    """A tile's raw logits, a piece at a time, and the formulas' operations as the hardware does them best."""

    nats = 1 / _LOG2_E
    exp = staticmethod(jnp.exp2)
    _SHAPE = HALF, 64

    def __init__(self, mosaic: Mosaic, tile: ProductTile, bias: jax.Ref | None, options: Options, classes: int) -> None:
        self.mosaic, self.tile, self.bias, self.options, self.classes = mosaic, tile, bias, options, classes

    def at(self, columns: slice) -> jax.Array:
        raw, first = self.tile.values[:, columns], self.tile.column_tile * COLUMNS
        if self.bias is not None:
            bias = self.mosaic.load(self.bias.at[pl.ds(first + columns.start, self._SHAPE[1])], _WGMMA.reduce(0))
            raw += self.mosaic.spread(bias, 1, self._SHAPE, _WGMMA)
        return jnp.where(self.index(columns) < self.classes - first, raw, -jnp.inf) if self.classes % COLUMNS else raw

    def index(self, columns: slice) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, self._SHAPE, 1, layout=_WGMMA) + columns.start

    def per_token(self, values: jax.Array, like: jax.Array) -> jax.Array:
        return self.mosaic.spread(values, 0, self._SHAPE, _WGMMA) if values.ndim else values

    def exponent(self, scores: jax.Array, shift: jax.Array) -> jax.Array:
        return scores * _LOG2_E - self.per_token(shift * _LOG2_E, scores)

    def finite_log(self, odds: jax.Array, exponent: jax.Array) -> jax.Array:
        return jnp.maximum(exponent, formulas.NEGLIGIBLE)

    def tanh(self, x: jax.Array) -> jax.Array:
        # The hardware's tanh is good to 2⁻¹¹, which a cap of 30 would turn into 0.015 nats.
        square = x * x
        series = x * (1 + square * (square * (2 / 15) - 1 / 3))
        return jnp.where(square < 0.01, series, 1 - 2 / (1 + jnp.exp2(x * (2 * _LOG2_E))))
