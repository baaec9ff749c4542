"""Argument checks whose errors name the argument, what it was and what is wanted."""

import functools
import numbers
from collections.abc import Callable
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxloss.core.linearity import constant
from jaxloss.core.types import Tree

Values = TypeVar("Values", jax.Array, np.ndarray)
Kind = Literal["boolean", "integer", "floating-point"]
Rule = Callable[[np.ndarray], np.ndarray]
_ALL = np.array(True)
_DTYPES = {"boolean": jnp.bool_, "integer": jnp.integer, "floating-point": jnp.floating}


def as_array(name: str, value: object, *kinds: Kind) -> jax.Array:
    """`value` as a JAX array whose dtype is of one of `kinds`, or of any of the three if none is given."""
    if not isinstance(value, jax.Array):
        value = _from_host(name, value)
    kinds = kinds or ("boolean", "integer", "floating-point")
    if not any(jnp.issubdtype(value.dtype, _DTYPES[kind]) for kind in kinds):
        raise TypeError(f"{name} has dtype {value.dtype}, but must be {' or '.join(kinds)}.")
    return value


def _from_host(name: str, value: object) -> jax.Array:
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        kind = type(value).__name__
        raise TypeError(f"{name} is a {kind}, but must be an array of numbers: {error!s:.200}") from None
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iu" or value.dtype == array.dtype:
        return array
    if not np.array_equal(value, value.astype(array.dtype)):
        raise ValueError(f"{name} holds values from {value.min()} to {value.max()}, which do not fit {array.dtype}.")
    return array


def check_shape(name: str, array: jax.Array, shape: tuple[int, ...], meaning: str) -> None:
    """Refuse any shape but `shape`, since broadcasting would change what is counted."""
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but must have shape {shape}: {meaning}.")


def check_rank(name: str, array: jax.Array, minimum: int, layout: str) -> None:
    if array.ndim < minimum:
        raise ValueError(f"{name} has shape {array.shape}, but must have shape {layout}.")


def check_option(name: str, value: object, options: tuple[str | None, ...]) -> None:
    if not isinstance(value, str | None) or value not in options:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, options))}.")


def check_values(name: str, array: ArrayLike, is_valid: Rule, wanted: str, counted: np.ndarray | None = _ALL) -> None:
    """Refuse an invalid entry where `counted`, if both can be read now. A traced one is left to `nan_unless`."""
    if counted is None or (known := concrete(array)) is None or (valid := is_valid(known)).all():
        return  # NumPy is slow to broadcast booleans, so `counted` is read only if it may matter
    if (is_bad := ~valid & counted).any():
        raise ValueError(f"{name} holds {np.broadcast_to(known, is_bad.shape)[is_bad][0]}, but must be {wanted}.")


def known_to_count(*masks: ArrayLike | None) -> np.ndarray | None:
    """Where none of the given `masks` is 0, if they can all be read now."""
    known: list = [concrete(mask) for mask in masks if mask is not None]
    if any(x is None for x in known):
        return None
    return functools.reduce(np.logical_and, [x.astype(bool) for x in known] or [_ALL])


def is_amount(x: Values) -> Values:
    """Whether each entry is finite and non-negative, as weights and counts are."""
    return (x >= 0) & (jnp if isinstance(x, jax.Array) else np).isfinite(x)


def as_int(name: str, value: object, *, minimum: int | None = None) -> int:
    """`value` as a Python integer that is known when tracing."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}, but must be a Python integer (static under jit).")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} is {value}, but must be at least {minimum}.")
    return int(value)


def as_scalar(name: str, value: object) -> jax.Array:
    """`value`, traced or not, as a 0-d array of float32 or wider."""
    scalar = as_array(name, float(value) if isinstance(value, numbers.Integral) else value)
    check_shape(name, scalar, (), "a scalar")
    return scalar.astype(accumulation_dtype(scalar.dtype))


def as_weights(name: str, value: object, shape: tuple[int, ...]) -> jax.Array:
    """A boolean mask or non-negative weights, one per token. `sanitize_weights` deals with traced ones."""
    weights = as_array(name, value)
    check_shape(name, weights, shape, "one entry per token")
    if weights.dtype != bool:
        check_values(name, weights, is_amount, "finite and non-negative")
    return weights


def as_mask(mask: object, shape: tuple[int, ...]) -> jax.Array | None:
    """Booleans, or numbers that are 0 or 1. Traced numbers are the caller's to check."""
    if mask is None:
        return None
    array = as_array("mask", mask)
    check_shape("mask", array, shape, "one entry per token")
    if array.dtype != bool:
        check_values("mask", array, lambda x: (x == 0) | (x == 1), "boolean, or 1 where a token counts and otherwise 0")
    return array


def sanitize_weights(weights: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Boolean weights as they are, and others as `dtype`, with NaN for negative ones and an error for a gradient."""
    if weights.dtype == bool:
        return weights
    is_integer = jnp.issubdtype(weights.dtype, jnp.integer)
    weights = weights.astype(dtype) if is_integer else constant(weights.astype(dtype))
    return weights * nan_unless(is_amount(weights), dtype)


def concrete(array: ArrayLike) -> np.ndarray | None:
    """The values of `array`, if this process can read them now."""
    if isinstance(array, jax.core.Tracer):
        return None
    is_remote = isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated)
    return None if is_remote else np.asarray(array)


def is_inexact(x: object) -> bool:
    """Whether `x` is an array that can have a gradient."""
    return hasattr(x, "dtype") and hasattr(x, "ndim") and jnp.issubdtype(x.dtype, jnp.inexact)


def accumulation_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The dtype that values of `dtypes` are summed in: float32, or the widest of their floats if that is wider."""
    floats = (np.dtype(dtype) for dtype in dtypes if np.dtype(dtype).kind in "fc")
    return max((np.dtype(np.float32), *floats), key=lambda dtype: dtype.itemsize)


def nan_unless(valid: jax.Array | bool, dtype: DTypeLike) -> jax.Array:
    """A factor of 1, or NaN where a traced argument turns out to be invalid, which spoils a loss and its gradient."""
    # Selecting from a NaN constant would trip jax_debug_nans on valid input.
    one_or_zero = jnp.asarray(valid, dtype)
    return one_or_zero / one_or_zero


def spoil(tree: Tree, valid: jax.Array | bool) -> Tree:
    """`tree`, with NaN for every float unless `valid`."""
    return jax.tree.map(lambda x: x * nan_unless(valid, x.dtype) if valid is not True and is_inexact(x) else x, tree)
