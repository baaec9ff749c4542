"""How a kernel moves rows between device memory and the registers of its 128 threads.

A few neighbouring lanes of a warp share each row, and hold up to 16 of its values each. So reductions along a row never
leave the warp, accesses are coalesced, and the number of registers is the same from 8 experts to 512.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss.core.checks import accumulation_dtype
from jaxloss.ops.mosaic import Layout, Mosaic, tiled_layout
from jaxloss.ops.router.axis import ExpertAxis

_WARPS, _LANES = 4, 32
_VALUES_PER_THREAD = 16
_VECTOR_BYTES, _SECTOR_BYTES = 16, 32


class Tile(ExpertAxis):
    """A block of `shape` in registers: rows of `columns` values, padded to a width that their lanes divide."""

    log = staticmethod(jnp.log)  # Mosaic cannot be asked for an accuracy

    def __init__(self, columns: int, dtype: np.dtype, mosaic: Mosaic) -> None:
        self.columns, self.dtype, self.mosaic = columns, dtype, mosaic
        widest = min(_VECTOR_BYTES // dtype.itemsize, 8)
        lanes = pl.next_power_of_2(pl.cdiv(columns, _VALUES_PER_THREAD))
        self.lanes = lanes = min(max(lanes, 2 if columns > widest else 1), _LANES)
        vector = math.gcd(columns // lanes, widest)
        # Rows that do not split into runs of a whole sector are regrouped in shared memory, in the `stage`.
        direct = columns % lanes == 0 and lanes * vector >= min(_SECTOR_BYTES // dtype.itemsize, max(columns, 2))
        self.vector = vector = vector if direct else widest
        width = pl.cdiv(columns, lanes * vector) * lanes * vector
        self.shape = _WARPS * _LANES // lanes * max(_VALUES_PER_THREAD * lanes // width, 1), width
        self.layout = _layout(lanes, vector)
        self.stage = None if direct else plgpu.SMEM(self.shape, dtype)
        self.copy_vector = math.gcd(columns, widest)
        self.copy_lanes = min(2 ** int(math.log2(columns // self.copy_vector)), _LANES)

    def exp(self, x: jax.Array) -> jax.Array:
        return jnp.exp2(x * math.log2(math.e))  # Mosaic's exp spends three more instructions on subnormal results

    def sqrt(self, x: jax.Array) -> jax.Array:
        """Of positive numbers."""
        return x * lax.rsqrt(x)  # Mosaic has no sqrt before JAX 0.11.2

    def index(self, like: jax.Array) -> jax.Array:
        return self.iota(1).astype(like.dtype)

    def reduce(self, reduction: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        return self.mosaic.spread(reduction(x, axis=1), 0, self.shape, self.layout)

    def bits(self, logits: jax.Array) -> jax.Array:
        return super().bits(logits.astype(accumulation_dtype(logits.dtype)))  # the scores need them widened anyway

    def next_below(self, keys: jax.Array, last: jax.Array) -> jax.Array:
        # Of distinct keys. This addition wraps around so that `last` becomes the lowest integer, and the key below it
        # the highest. With the maximum, it is a single instruction on Hopper.
        shift = jnp.iinfo(keys.dtype).min - last
        return self.reduce(jnp.max, keys + shift) - shift

    def narrow(self, candidates: jax.Array, k: int, exactly: Callable[[], jax.Array]) -> jax.Array:
        # Few tiles have a token whose logits nearly tie at its threshold. All 128 threads take the same branch.
        ones = candidates.astype(jnp.int32)
        total = ones.sum(1, dtype=jnp.int32).sum(dtype=jnp.int32)  # Mosaic reduces one axis at a time
        return lax.cond(total == k * self.shape[0], lambda: ones, lambda: exactly().astype(jnp.int32))

    def iota(self, axis: int) -> jax.Array:
        return self.mosaic.lay_out(lax.broadcasted_iota(jnp.int32, self.shape, axis), self.layout)

    def read(self, ref: jax.Ref, stage: jax.Ref | None, fill: float) -> jax.Array:
        """The rows in `ref`, padded with `fill`."""
        if stage is None:
            return self.mosaic.load(ref, self.layout)
        self._copy(ref, stage)
        values = _computable(self.mosaic.load(stage, self.layout))
        return jnp.where(self.iota(1) < self.columns, values, fill)

    def read_vector(self, ref: jax.Ref, axis: int) -> jax.Array:
        """A tile that repeats `ref`, which has one value for each index of `axis`."""
        values = self.mosaic.load(ref, self.layout.reduce(1 - axis))
        return self.mosaic.spread(_computable(values), axis, self.shape, self.layout)

    def write(self, ref: jax.Ref, stage: jax.Ref | None, values: jax.Array) -> None:
        self.mosaic.store(ref if stage is None else stage, values)
        if stage is not None:
            self._copy(stage, ref)

    def write_column_sums(self, ref: jax.Ref, sum_stage: jax.Ref, values: jax.Array) -> None:
        if (widest := _VECTOR_BYTES // values.dtype.itemsize) < self.vector:  # Mosaic adds no more across warps
            self.mosaic.store(sum_stage, values)
            values = self.mosaic.load(sum_stage, _layout(self.lanes, widest))
        self.mosaic.store(ref, values.sum(0, dtype=values.dtype))

    def _copy(self, source: jax.Ref, target: jax.Ref) -> None:
        """Loads have no masks, so a row is covered by as many whole runs as fit, and one more that overlaps them."""
        lanes, vector = self.copy_lanes, self.copy_vector
        run = lanes * vector
        parts = [pl.ds(0, self.columns // run * run)] + [pl.ds(self.columns - run, run)] * (self.columns % run != 0)
        # Mosaic moves 4-byte vectors of neighbouring lanes with ldmatrix, which faults unless 16-byte aligned.
        layout = _layout(lanes, vector, interleaved=vector * self.dtype.itemsize == 4 and lanes >= 4)
        loaded = [self.mosaic.load(source.at[:, part], layout) for part in parts]
        for part, values in zip(parts, loaded, strict=True):
            self.mosaic.store(target.at[:, part], values)


def _computable(values: jax.Array) -> jax.Array:
    """Mosaic has no 8-bit arithmetic."""
    return values.astype(jnp.int32) if values.dtype.itemsize == 1 else values


def _layout(lanes: int, vector: int, interleaved: bool = False) -> Layout:
    """Each of `lanes` lanes takes `vector` values of a row in turn. Rows go to the other lanes, then to the warps."""
    rows, run = _LANES // lanes, lanes * vector
    tiles = (_WARPS * rows, run), (rows, run), (run // 2 if interleaved else run,), (vector,)
    lane_dims = (-4, -2, -3) if interleaved else (-4, -2)  # interleaved, neighbours take different halves of a run
    return tiled_layout(tiles, warp_dims=(-6,), lane_dims=lane_dims)
