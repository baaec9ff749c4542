"""Balancing without a loss, by nudging a bias that only the choice of experts sees."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxloss.core.checks import (
    accumulation_dtype,
    as_array,
    as_scalar,
    check_shape,
    check_values,
    is_amount,
    nan_unless,
)


def update_expert_bias(bias: ArrayLike, expert_counts: ArrayLike, *, rate: ArrayLike) -> jax.Array:
    """``bias + rate · sign(mean count − count)``, from Wang et al. (2024, arXiv:2408.15664).

    Args:
      bias: ``[experts]`` or ``[layers, experts]``.
      expert_counts: the whole batch's assignments, such as ``load_balancing_loss(...).all_reduce().expert_counts``, in
        the same shape. One layer's may be ``[1, experts]``.
      rate: the step, a non-negative scalar.

    Returns:
      The new bias, in float32 or wider: bfloat16 would round a step of 0.001 away once the bias reached 0.5.

    >>> print(update_expert_bias(jnp.zeros(3), [5, 3, 1], rate=0.5))
    [-0.5  0.   0.5]
    """
    bias = as_array("bias", bias, "floating-point")
    if bias.ndim == 0 or bias.shape[-1] == 0:
        raise ValueError(f"bias has shape {bias.shape}, but must have shape [experts] or [layers, experts].")
    # Counts that were read outside jit are int64, and may not fit JAX's integers.
    on_host = isinstance(expert_counts, np.ndarray) and expert_counts.dtype.kind == "i"
    counts: Any = expert_counts if on_host else as_array("expert_counts", expert_counts, "integer", "floating-point")
    if counts.shape != (1, *bias.shape):
        check_shape("expert_counts", counts, bias.shape, "one count per entry of bias")
    rate = float(rate) if isinstance(rate, numbers.Real) else as_scalar("rate", rate)
    for name, value in (("expert_counts", counts), ("rate", rate)):
        check_values(name, value, is_amount, "finite and non-negative")
    if on_host and counts.max(initial=0) > np.iinfo(np.int32).max:
        return _step(bias, _direction(counts), rate)
    return _update_expert_bias(bias, counts, rate)


@jax.jit
def _update_expert_bias(bias: jax.Array, counts: jax.Array, rate: jax.Array) -> jax.Array:
    counts = lax.stop_gradient(counts)
    if jnp.issubdtype(counts.dtype, jnp.floating):
        counts = counts.astype(accumulation_dtype(counts.dtype))
        # Differences from one of the counts keep equal counts equal to their mean, whatever the rounding.
        excess = counts - counts.min(-1, keepdims=True)
        # A mean would be rounded, and a difference from it may be fused with its division.
        scaled, total = excess * counts.shape[-1], excess.sum(-1, keepdims=True)
        direction = (scaled < total).astype(jnp.int8) - (scaled > total).astype(jnp.int8)
    else:
        direction = _direction(counts.astype(int) if counts.dtype.itemsize < 4 else counts)
    valid = is_amount(counts).all(-1, keepdims=True) & is_amount(rate)
    dtype = accumulation_dtype(bias.dtype)
    return _step(bias, direction.astype(dtype) * nan_unless(valid, dtype), rate)


def _direction(counts: Any) -> Any:
    """``sign(mean − counts)`` of NumPy or JAX integers, exactly: their sum may overflow, and a float mean rounds."""
    experts = counts.shape[-1]
    carry, remainder = divmod((counts % experts).sum(-1, keepdims=True, dtype=counts.dtype), experts)
    mean = (counts // experts).sum(-1, keepdims=True, dtype=counts.dtype) + carry
    below = (counts < mean) | ((counts == mean) & (remainder > 0))
    return below.astype(np.int8) - (counts > mean).astype(np.int8)


def _step(bias: jax.Array, direction: Any, rate: ArrayLike) -> jax.Array:
    dtype = accumulation_dtype(bias.dtype)
    return bias.astype(dtype) + jnp.asarray(rate, dtype) * jnp.asarray(direction, dtype).reshape(bias.shape)
