"""Checking the labels, weights and options that every head takes."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxloss.core import agreement, mesh
from jaxloss.core.checks import (
    as_array,
    as_int,
    as_scalar,
    as_weights,
    check_shape,
    concrete,
    is_amount,
    nan_unless,
    sanitize_weights,
)
from jaxloss.core.mesh import Axes, AxisName
from jaxloss.core.tokens import signed
from jaxloss.ops.head.contract import Options

_POSITIVE = "finite and positive", lambda x: (x > 0) & (x < jnp.inf)
_RULES: dict[str, tuple[str, Callable[[Any], Any], float | None]] = {  # what is wanted, its test, and what is "off"
    "label_smoothing": ("between 0 and 1", lambda x: (x >= 0) & (x <= 1), 0),
    "z_loss": ("finite and non-negative", is_amount, 0),
    "softcap": (*_POSITIVE, None),
    "temperature": (*_POSITIVE, 1),
}


def as_options(prefix: str = "", **values: Any) -> Options:
    return Options(**{name: _as_option(prefix + name, value, *_RULES[name]) for name, value in values.items()})


def _as_option(name: str, value: Any, wanted: str, is_valid: Callable[[Any], Any], off: float | None) -> Any:
    if value is None:
        return None
    option: Any = float(value) if isinstance(value, numbers.Real) else as_scalar(name, value)
    known = option if isinstance(option, float) else concrete(option)
    if known is None:
        return option * nan_unless(is_valid(option), option.dtype)
    if not is_valid(known):
        raise ValueError(f"{name} is {value}, but must be {wanted}.")
    return None if known == off else option


class Classes(NamedTuple):
    """What is known of the vocabulary when tracing."""

    size: int
    """The number of real classes, on all devices."""
    is_padded: bool
    axes: Axes
    ignore_index: int

    @property
    def vocab_size(self) -> int | None:
        return self.size if self.is_padded else None


def as_classes(width: int, vocab_size: Any, vocab_axis_name: AxisName, ignore_index: Any = -100) -> Classes:
    """For logits or a kernel with `width` columns on this device."""
    axes = mesh.named_axes(vocab_axis_name, "vocab_axis_name")
    if not (columns := width * lax.axis_size(axes)):
        raise ValueError("The vocabulary, which is the last axis of logits or kernel, is empty.")
    size = columns if vocab_size is None else as_int("vocab_size", vocab_size, minimum=1)
    if size > columns:
        raise ValueError(f"vocab_size is {size}, but must be at most the {columns} columns of logits or kernel.")
    return Classes(size, size < columns, axes, as_int("ignore_index", ignore_index))


def as_targets(labels: Any, weights: Any, shape: tuple[int, ...], classes: Classes) -> tuple[jax.Array, Any]:
    """`labels` and `weights` as arrays of `shape`, refused if they are concrete and wrong."""
    labels = as_array("labels", labels, "integer")
    check_shape("labels", labels, shape, "one class index per token")
    weights = None if weights is None else as_weights("weights", weights, shape)
    known, known_weights = concrete(labels), True if weights is None else concrete(weights)
    if known is not None and known_weights is not None:
        size, ignore_index = classes.size, classes.ignore_index
        if (bad := known[((known < 0) | (known >= size)) & (known != ignore_index) & (known_weights != 0)]).size:
            raise ValueError(f"labels holds {bad[0]}, but must be in [0, {size}) or equal ignore_index={ignore_index}.")
    return labels, weights


def weigh_labels(labels: jax.Array, weights: Any, classes: Classes, dtype: DTypeLike) -> tuple[jax.Array, ...]:
    """For `labels` that are ``[*tokens, k]``.

    Returns:
      The labels in int32, with -1 for the ignored ones; each token's weight in the denominator; and its weight in the
      loss, which is NaN if a label is bad.
    """
    labels = signed(labels)
    given, in_range = labels != classes.ignore_index, (labels >= 0) & (labels < classes.size)
    counted = given.any(-1)
    if weights is not None:
        weights = sanitize_weights(weights, dtype)
        counted = jnp.where(counted, weights, jnp.zeros((), weights.dtype))
    labels = jnp.where(given, jnp.where(in_range, labels, 0), -1).astype(jnp.int32)
    scale = counted.astype(dtype)
    scale *= nan_unless((scale == 0) | (in_range | ~given).all(-1), dtype)
    return labels, counted, scale * nan_unless_same_tokens((labels, scale), classes.axes, dtype)


def nan_unless_same_tokens(per_token: Any, axes: Axes, dtype: DTypeLike) -> jax.Array:
    """A factor of 1 if the devices that share out the vocabulary hold the same tokens, and otherwise NaN.

    Types cannot tell gathered copies from different tokens, so the values are compared. NaN weights also make every
    token count, so that all devices run as many chunks.
    """
    axes = mesh.among(axes, mesh.varying_axes(per_token) + mesh.untracked(axes))
    return nan_unless(agreement.identical(per_token, axes) if axes else True, dtype)
