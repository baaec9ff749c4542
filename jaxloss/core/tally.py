"""Running totals that neither wrap nor drift, without 64-bit types."""

import dataclasses
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike, DTypeLike

from jaxloss.core import mesh, pytrees
from jaxloss.core.checks import accumulation_dtype, concrete
from jaxloss.core.types import Axes

# Low words this small can be summed over 32,768 devices, and the pair counts to 2⁴⁷.
_LOW_BITS = 16
_BASE = 2**_LOW_BITS

READ_OFF = "jaxloss.read_off_a_term"
"""The name that `read_off` leaves in a jaxpr, as the parameter of a ``name`` equation."""
Number = TypeVar("Number", bound=jax.Array | np.ndarray)


def read_off(value: Number) -> Number:
    """A `value` of the tokens that a term holds so far, marked so that a step can refuse to train on a piece's own."""
    return checkpoint_name(value, READ_OFF) if isinstance(value, jax.core.Tracer) else value


@dataclasses.dataclass(frozen=True)
class Tally:
    """A total in two words: ``high * 65536 + low`` for integers, and ``high + low`` for floats.

    The low word of a float holds the rounding errors of the additions so far. Both forms add word by word, so a tally
    can go through ``psum``.
    """

    high: jax.Array
    low: jax.Array

    def __post_init__(self) -> None:
        pytrees.introduce_to_flax(type(self), ("high", "low"))

    @classmethod
    def of(cls, value: ArrayLike) -> Self:
        if not isinstance(value, int):
            value = jnp.asarray(value)
            if jnp.issubdtype(value.dtype, jnp.floating):
                value = value.astype(accumulation_dtype(value.dtype))
                return cls(value, jnp.zeros_like(value))
        return cls(jnp.asarray(value >> _LOW_BITS, jnp.int32), jnp.asarray(value & (_BASE - 1), jnp.int32))

    @property
    def is_integer(self) -> bool:
        return jnp.issubdtype(self.high.dtype, jnp.integer)

    def __add__(self, other: "Tally") -> "Tally":
        low = jnp.add(self.low, other.low)
        if self.is_integer:
            return _carried(jnp.add(self.high, other.high), low)
        high, error = _two_sum(self.high, other.high)
        return Tally(*_two_sum(high, low + error))

    def sum(self) -> "Tally":
        """The sum of up to 32,768 tallies that are stacked along axis 0."""
        high, low = (word.sum(0, dtype=word.dtype) for word in (self.high, self.low))
        return _carried(high, low) if self.is_integer else Tally(high, low)

    def sum_over(self, axes: Axes) -> "Tally":
        """The sum of the tallies that the devices along `axes` hold."""
        return mesh.psum(self, axes)

    def only_if(self, kept: jax.Array | bool) -> "Tally":
        """This tally if `kept`, and otherwise one that changes no sum."""
        return jax.tree.map(lambda word: jnp.where(kept, word, 0), self)

    def to_float(self, dtype: DTypeLike) -> jax.Array:
        high, low = jnp.asarray(self.high, dtype), jnp.asarray(self.low, dtype)
        return (high * _BASE if self.is_integer else high) + low

    def read(self) -> jax.Array | np.ndarray:
        """The total: as 64-bit NumPy where it is concrete. Traced integers that overflow JAX's widest read -1."""
        high, low = jnp.asarray(self.high), jnp.asarray(self.low)
        known_high, known_low = concrete(high), concrete(low)
        if known_high is not None and known_low is not None:
            return known_high * (np.int64(_BASE) if self.is_integer else np.float64(1)) + known_low
        if not self.is_integer:
            return high + low
        exact = _carried(high.astype(int), low.astype(int))
        return jnp.where(exact.high <= jnp.iinfo(exact.high.dtype).max // _BASE, exact.high * _BASE + exact.low, -1)


class Peak(Tally):
    """A float tally whose "sum" is the maximum. The low word is 0, or NaN if any value was: ``pmax`` may lose a NaN."""

    @classmethod
    def of(cls, value: ArrayLike) -> Self:
        value = lax.stop_gradient(jnp.asarray(value))
        return cls(value, jnp.where(jnp.isnan(value), value, 0))

    def __add__(self, other: Tally) -> "Peak":
        return Peak(jnp.maximum(self.high, other.high), jnp.add(self.low, other.low))

    def sum(self) -> "Peak":
        return Peak(self.high.max(0), self.low.sum(0))

    def sum_over(self, axes: Axes) -> "Peak":
        return Peak(lax.pmax(mesh.vary(self.high, axes), axes), mesh.psum(self.low, axes)) if axes else self

    def only_if(self, kept: jax.Array | bool) -> "Peak":
        kept = jnp.expand_dims(kept, range(jnp.ndim(kept), self.high.ndim))
        return Peak(jnp.where(kept, self.high, -jnp.inf), jnp.where(kept, self.low, 0))


for _kind in (Tally, Peak):
    pytrees.register(_kind, ("high", "low"))


def _carried(high: jax.Array, low: jax.Array) -> Tally:
    return Tally(high + (low >> _LOW_BITS), low & (_BASE - 1))


def _two_sum(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rounded sum and its exact error (Knuth's TwoSum)."""
    total = jnp.add(a, b)
    # The barrier keeps XLA from folding constants through the subtractions, which would cancel the error.
    a, b, rounded = lax.optimization_barrier(lax.stop_gradient((a, b, total)))
    b_part = rounded - a
    error = (a - (rounded - b_part)) + (b - b_part)
    return total, jnp.where(jnp.isfinite(rounded), error, 0)
