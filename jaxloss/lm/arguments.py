"""Checking the heads' arguments, and putting them as the operation takes them."""

import numbers
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxloss.core import agreement, checks, mesh
from jaxloss.core.checks import as_array, as_int, check_shape, check_values, concrete, known_to_count, nan_unless
from jaxloss.core.groups import Groups, as_groups
from jaxloss.core.tokens import signed
from jaxloss.core.types import Axes, AxisName, PyTree
from jaxloss.ops.head.contract import HeadProjection, HeadRequest, OperandForm, Options, TokenInputs
from jaxloss.ops.head.op import HeadOp, kernel_obstacle
from jaxloss.ops.op import ImplementationName, check_implementation_name

Head: TypeAlias = tuple[jax.Array, HeadProjection]  # with the hidden states


class _Rule(NamedTuple):
    wanted: str
    holds: Callable
    off: float | None = None


_POSITIVE = _Rule("finite and positive", lambda x: (x > 0) & (x < jnp.inf))
_RULES = {
    "label_smoothing": _Rule("between 0 and 1", lambda x: (x >= 0) & (x <= 1), off=0),
    "z_loss": _Rule("finite and non-negative", checks.is_amount, off=0),
    "softcap": _POSITIVE,
    "temperature": _POSITIVE._replace(off=1),
    "coefficients": _Rule("finite", lambda x: abs(x) < jnp.inf),
}


def as_options(prefix: str = "", **values: object) -> Options:
    return Options(**{name: _as_option(prefix + name, value, _RULES[name]) for name, value in values.items()})


def _as_option(name: str, value: object, rule: _Rule) -> jax.Array | None:
    if value is None:
        return None
    option = cast(jax.Array, float(value)) if isinstance(value, numbers.Real) else checks.as_scalar(name, value)
    known = option if isinstance(option, float) else concrete(option)
    if known is None:
        return option * nan_unless(jnp.asarray(rule.holds(option)), option.dtype)
    if not rule.holds(known):
        raise ValueError(f"{name} is {value}, but must be {rule.wanted}.")
    return None if known == rule.off else option


class Classes(NamedTuple):
    """What is known of the vocabulary when tracing."""

    size: int
    """The number of real classes, on all devices."""
    vocab_size: int | None  # the same, but only if there is padding
    axes: Axes
    names_axis: bool
    ignore_index: int


def as_classes(width: int, vocab_size: object, vocab_axis_name: AxisName, ignore_index: object = -100) -> Classes:
    """For logits or a kernel with `width` columns on this device."""
    axes = mesh.named_axes(vocab_axis_name, "vocab_axis_name")
    if not (columns := width * lax.axis_size(axes)):
        raise ValueError("The vocabulary, which is the last axis of logits or kernel, is empty.")
    size = columns if vocab_size is None else as_int("vocab_size", vocab_size, minimum=1)
    if size > columns:
        raise ValueError(f"vocab_size is {size}, but must be at most the {columns} columns of logits or kernel.")
    vocab_size = size if size < columns else None
    return Classes(size, vocab_size, axes, bool(vocab_axis_name), as_int("ignore_index", ignore_index))


def as_head(
    hidden: object, kernel: object, bias: object, dtype: DTypeLike | None, transposed: bool, prefix: str = ""
) -> Head:
    hidden = as_array(f"{prefix}hidden", hidden, "floating-point")
    kernel = as_array(f"{prefix}kernel", kernel, "floating-point")
    checks.check_rank(f"{prefix}hidden", hidden, 1, "[..., width]")
    if not isinstance(transposed, bool | np.bool_):
        raise TypeError(f"{prefix}transposed is {transposed!r}, but must be True or False (static under jit).")
    form, width = OperandForm(_operand_dtype(dtype, hidden.dtype, kernel.dtype), bool(transposed)), hidden.shape[-1]
    if kernel.ndim != 2 or kernel.shape[1 - form.class_axis] != width:
        layouts = f"[{width}, vocabulary]", f"[vocabulary, {width}]"
        raise ValueError(
            f"{prefix}kernel has shape {kernel.shape}, but must be {layouts[form.transposed]} to match "
            f"{prefix}hidden. For a {layouts[not transposed]} matrix, pass {prefix}transposed={not transposed}."
        )
    if bias is not None:
        bias = as_array(f"{prefix}bias", bias, "floating-point")
        check_shape(f"{prefix}bias", bias, (kernel.shape[form.class_axis],), f"one entry per class of {prefix}kernel")
    return hidden, HeadProjection(kernel, bias, form)


def _operand_dtype(dtype: DTypeLike | None, hidden: np.dtype, kernel: np.dtype) -> np.dtype:
    if dtype is None:
        return hidden if hidden == kernel else checks.accumulation_dtype(hidden, kernel)
    try:
        if jnp.issubdtype(found := jax.dtypes.canonicalize_dtype(dtype), jnp.floating):
            return found
    except TypeError:
        pass
    raise TypeError(f"dtype is {dtype!r}, but must be a floating-point dtype, such as jnp.bfloat16, or None.")


def head_op(
    request: HeadRequest, head: HeadProjection, classes: Classes, chunk_size: object, implementation: ImplementationName
) -> HeadOp:
    """The operation that answers `request`. A named implementation never falls back, so it may be refused here."""
    check_implementation_name(implementation)
    if implementation in ("pallas", "interpret") and (obstacle := kernel_obstacle(request, head.form.dtype)):
        raise ValueError(f"implementation is {implementation!r}, which {obstacle}. Pass None or 'xla'.")
    request = request._replace(
        vocab_size=classes.vocab_size,
        names_vocab_axis=classes.names_axis,
        chunk_size=None if chunk_size is None else as_int("chunk_size", chunk_size, minimum=1),
        # The matmuls are traced later, when a surrounding default_matmul_precision has ended.
        precision=jax.default_matmul_precision.value,
    )
    return HeadOp(implementation, request, classes.axes)


class Targets(NamedTuple):
    """What the caller says of each token. Only the `labels`, ``[*tokens]`` or ``[*tokens, k]``, are always there."""

    labels: jax.Array
    weights: jax.Array | None = None
    temperatures: jax.Array | None = None
    coefficients: jax.Array | None = None
    groups: Groups | None = None


def as_targets(
    tokens: tuple[int, ...],
    classes: Classes,
    labels: object,
    weights: object,
    temperature: object,
    coefficients: object = None,
    groups: object = None,
    num_groups: object = None,
    several: tuple[int, ...] = (),
) -> tuple[Targets, object]:
    """The targets, refused if they are concrete and wrong where a token counts; and `temperature` if it is a scalar."""
    labels = as_array("labels", labels, "integer")
    check_shape("labels", labels, (*tokens, *several), "one class index per token")
    weights = None if weights is None else checks.as_weights("weights", weights, tokens)
    size, ignored, counted = classes.size, classes.ignore_index, None
    if (known := concrete(labels)) is not None and (given := known_to_count(known != ignored, weights)) is not None:
        wanted = f"in [0, {size}) or equal ignore_index={ignored}"
        check_values("labels", known, lambda x: (x >= 0) & (x < size), wanted, given)
        counted = np.asarray(given.any(-1)) if several else given
    temperatures, temperature = as_temperatures(temperature, tokens, counted)
    factors = None if coefficients is None else _for_tokens("coefficients", coefficients, tokens, counted)
    masks = () if groups is None else (signed(labels) != ignored, weights)
    grouping = as_groups(groups, num_groups, tokens, *masks)
    return Targets(labels, weights, temperatures, factors, grouping), temperature


def as_temperatures(
    temperature: object, tokens: tuple[int, ...], counted: np.ndarray | None
) -> tuple[jax.Array | None, object]:
    """`temperature` as an array for the tokens, or else as it is, for `as_options`."""
    if temperature is None or isinstance(temperature, numbers.Real) or not as_array("temperature", temperature).ndim:
        return None, temperature
    return _for_tokens("temperature", temperature, tokens, counted), None


def _for_tokens(name: str, value: object, tokens: tuple[int, ...], counted: np.ndarray | None) -> jax.Array:
    """An array that broadcasts to the `tokens`, with their rank. Its entries matter only where they are `counted`."""
    array = as_array(name, value)
    missing = len(tokens) - array.ndim
    fits = missing >= 0 and all(size in (1, whole) for size, whole in zip(array.shape, tokens[missing:], strict=True))
    if not fits or (missing and array.size != 1 and array.shape == tokens[: array.ndim]):
        raise ValueError(
            f"{name} has shape {array.shape}, but must broadcast to the tokens' shape {tokens} in only one way. Pass "
            f"{name}[:, None] for one in each row, or {name}[None] for one at each position."
        )
    check_values(name, array, lambda x: _RULES[name].holds(x.astype(float)), _RULES[name].wanted, counted)
    return jnp.expand_dims(array, range(missing)) if missing else array


def weighed(hidden: jax.Array, targets: Targets, classes: Classes, dtype: DTypeLike) -> tuple[TokenInputs, jax.Array]:
    """The tokens as an operation takes them, with NaN weights where they are bad; and their part of the denominator."""
    labels = signed(targets.labels if targets.labels.ndim == hidden.ndim else targets.labels[..., None])
    given, in_range = labels != classes.ignore_index, (labels >= 0) & (labels < classes.size)
    counted, is_valid = given.any(-1), (in_range | ~given).all(-1)
    if targets.weights is not None:
        weights = checks.sanitize_weights(targets.weights, dtype)
        counted = jnp.where(counted, weights, jnp.zeros((), weights.dtype))
    labels = jnp.where(given, jnp.where(in_range, labels, 0), -1).astype(jnp.int32)
    scale, factors = lax.stop_gradient(counted).astype(dtype), {}
    for name, values in {"temperature": targets.temperatures, "coefficients": targets.coefficients}.items():
        if values is not None:
            holds = jnp.asarray(_RULES[name].holds(values := values.astype(dtype)))
            is_valid, factors[name] = is_valid & holds, jnp.where((scale != 0) & holds, values, 1)
    scale *= nan_unless((scale == 0) | is_valid, dtype)
    scale *= nan_unless_same_tokens((labels, scale), classes.axes, dtype)
    return TokenInputs(hidden, scale, labels, factors.get("temperature"), factors.get("coefficients")), counted


def nan_unless_same_tokens(per_token: PyTree, axes: Axes, dtype: DTypeLike) -> jax.Array:
    """A factor of 1 if the devices that share out the vocabulary hold the same tokens, and otherwise NaN.

    Types cannot tell gathered copies from different tokens, so the values are compared. NaN weights also make every
    token count, so that all devices run as many chunks.
    """
    axes = mesh.among(axes, mesh.varying_axes(per_token) + mesh.untracked(axes))
    return nan_unless(agreement.identical(per_token, axes) if axes else True, dtype)
