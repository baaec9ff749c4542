"""Checking at run time that devices hold copies, where types cannot show it. Each check is one small all-reduce."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxloss.core import mesh
from jaxloss.core.types import Axes, PyTree

_SAMPLES = 16


def nearly_equal(values: jax.Array, axes: Axes) -> jax.Array:
    """Whether all of `values`, on all devices along `axes`, are one number but for rounding."""
    lowest, highest = _bounds(values.min(), values.max(), axes)
    return (lowest == highest) | (jnp.where(lowest == highest, 0, highest) - lowest <= 1e-5 * jnp.abs(highest))


def samples_agree(arrays: Sequence[ArrayLike], axes: Axes) -> jax.Array:
    """Whether a few entries of each array are about the same along `axes`. It reads too little to cost time."""
    if not (samples := [_sample(x) for x in map(jnp.asarray, arrays) if x.size and _is_number(x)]):
        return jnp.asarray(True)
    lowest, highest = _bounds(stack := jnp.stack(samples), stack, axes)
    return ~(highest - lowest > 1e-3 * jnp.abs(highest).max(-1, keepdims=True)).any()


def sums_agree(tree: PyTree, axes: Axes) -> jax.Array:
    """Whether each array of `tree` has exactly the same sum along `axes`."""
    sums = [jnp.nan_to_num(x).sum(dtype=jnp.float32) for x in jax.tree.leaves(tree) if _is_number(x)]
    return identical(sums, axes) if sums else jnp.asarray(True)


def identical(tree: PyTree, axes: Axes) -> jax.Array:
    """Whether every entry of `tree`, as int32 or float32, has the same bits along `axes`."""
    leaves = map(jnp.ravel, jax.tree.leaves(mesh.vary(tree, axes)))
    words = jnp.concatenate([x if x.dtype == jnp.int32 else x.astype(jnp.float32).view(jnp.int32) for x in leaves])
    highest, inverted_lowest = lax.pmax(jnp.stack([words, ~words]), axes)
    return (highest == ~inverted_lowest).all()


def everywhere(holds: jax.Array, axes: Axes) -> jax.Array:
    """Whether `holds` is true on every device along `axes`."""
    return mesh.psum((~holds).astype(jnp.int32), axes) == 0


def _bounds(lowest: jax.Array, highest: jax.Array, axes: Axes) -> tuple[jax.Array, jax.Array]:
    both = lax.stop_gradient(jnp.stack([-lowest, highest]))
    negated_lowest, highest = lax.pmax(mesh.vary(both, axes), axes) if axes else both
    return -negated_lowest, highest


def _sample(x: jax.Array) -> jax.Array:
    # An Explicit axis cannot be sliced, so it is summed.
    explicit = [i for i, axis in enumerate(jax.typeof(x).sharding.spec) if axis is not None]
    corner = x[tuple(slice(None if i in explicit else 4 if x.ndim > 1 else _SAMPLES) for i in range(x.ndim))]
    corner = corner.real.astype(jnp.float32).sum(explicit)
    return jnp.resize(corner, (_SAMPLES,))


def _is_number(x: object) -> bool:
    return hasattr(x, "dtype") and not jnp.issubdtype(x.dtype, jax.dtypes.extended)
