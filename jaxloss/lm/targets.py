"""Checking the labels, weights and options that every cross-entropy takes."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxloss.core.checks import as_array, as_scalar, as_weights, check_shape, concrete, sanitize_weights
from jaxloss.core.tokens import signed
from jaxloss.lm.per_token import Options

_RULES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "label_smoothing": ("between 0 and 1", lambda x: (x >= 0) & (x <= 1)),
    "z_loss": ("finite and non-negative", lambda x: (x >= 0) & (x < jnp.inf)),
    "softcap": ("finite and positive, or None", lambda x: (x > 0) & (x < jnp.inf)),
}


def as_options(label_smoothing: ArrayLike, z_loss: ArrayLike, softcap: ArrayLike | None) -> Options:
    return Options(*map(_as_option, _RULES, (label_smoothing, z_loss, softcap)))


def _as_option(name: str, value: Any) -> Any:
    wanted, is_valid = _RULES[name]
    if value is None:
        return None
    option: Any = float(value) if isinstance(value, numbers.Real) else as_scalar(name, value)
    known = option if isinstance(option, float) else concrete(option)
    if known is None:
        return jnp.where(is_valid(option), option, jnp.nan)
    if not is_valid(known):
        raise ValueError(f"{name} is {value}, but must be {wanted}.")
    return None if known == 0 else option


def as_targets(
    labels: ArrayLike, weights: ArrayLike | None, shape: tuple[int, ...], vocab_size: int, ignore_index: int
) -> tuple[jax.Array, jax.Array | None]:
    """`labels` and `weights` as arrays of `shape`, refused if they are concrete and wrong."""
    if vocab_size == 0:
        raise ValueError("The vocabulary, which is the last axis of logits or kernel, is empty.")
    labels = as_array("labels", labels, "integer")
    check_shape("labels", labels, shape, "one class index per token")
    weights = None if weights is None else as_weights("weights", weights, shape)
    known, known_weights = concrete(labels), True if weights is None else concrete(weights)
    if known is not None and known_weights is not None:
        bad = known[((known < 0) | (known >= vocab_size)) & (known != ignore_index) & (known_weights != 0)]
        if bad.size:
            raise ValueError(
                f"labels holds {bad[0]}, but must be in [0, {vocab_size}) or equal ignore_index={ignore_index}."
            )
    return labels, weights


def token_weights(
    labels: jax.Array, weights: jax.Array | None, vocab_size: int, ignore_index: int, dtype: DTypeLike
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Signed labels; each token's weight in the denominator; and in the loss, where a bad label's is NaN."""
    labels = signed(labels)
    counted = labels != ignore_index
    if weights is not None:
        weights = sanitize_weights(weights, dtype)
        counted = jnp.where(counted, weights, jnp.zeros((), weights.dtype))
    scale = counted.astype(dtype)
    return labels, counted, jnp.where((scale == 0) | ((labels >= 0) & (labels < vocab_size)), scale, jnp.nan)
