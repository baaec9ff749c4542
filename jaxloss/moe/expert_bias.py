"""Balancing without a loss, by nudging a bias that only the choice of experts sees."""

import numbers
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxloss.core import checks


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
    bias = checks.as_array("bias", bias, "floating-point")
    if bias.ndim == 0 or bias.shape[-1] == 0:
        raise ValueError(f"bias has shape {bias.shape}, but must have shape [experts] or [layers, experts].")
    # Counts that were read outside jit are int64, and may not fit JAX's integers.
    on_host = isinstance(expert_counts, np.ndarray) and expert_counts.dtype == np.int64
    counts = cast(jax.Array, expert_counts)
    if not on_host:
        counts = checks.as_array("expert_counts", expert_counts, "integer", "floating-point")
    if counts.shape != (1, *bias.shape):
        checks.check_shape("expert_counts", counts, bias.shape, "one count per entry of bias")
    rate = float(rate) if isinstance(rate, numbers.Real) else checks.as_scalar("rate", rate)
    for name, value in (("expert_counts", counts), ("rate", rate)):
        checks.check_values(name, value, checks.is_amount, "finite and non-negative")
    if on_host and counts.max(initial=0) > np.iinfo(np.int32).max:
        exact = counts.astype(object)
        return _step(bias, np.sign(exact.sum(-1, keepdims=True) - exact * bias.shape[-1]).astype(np.int8), rate)
    return _update_expert_bias(bias, counts, rate)


@jax.jit
def _update_expert_bias(bias: jax.Array, counts: jax.Array, rate: jax.Array) -> jax.Array:
    """The direction is the sign of ``total − experts · count``, because a mean would be rounded."""
    counts = jnp.asarray(counts)  # which is still NumPy's under disable_jit
    floats = lax.stop_gradient(counts).astype(f"float{max(8 * counts.dtype.itemsize, 32)}")
    floats = jnp.where(floats < 0, jnp.inf, floats)
    is_float = jnp.issubdtype(counts.dtype, jnp.floating)
    direction = _of_floats(floats) if is_float else _of_integers(counts, floats)
    return _step(bias, direction, rate, jnp.isfinite(floats.sum(-1, keepdims=True)))


def _of_floats(counts: jax.Array) -> jax.Array:
    excess = counts - counts.min(-1, keepdims=True)  # so that equal counts equal their mean, whatever the rounding
    scaled, total = excess * counts.shape[-1], excess.sum(-1, keepdims=True)
    return (scaled < total).astype(counts.dtype) - (scaled > total).astype(counts.dtype)  # a difference may be fused


def _of_integers(counts: jax.Array, floats: jax.Array) -> jax.Array:
    """Integers give the difference exactly unless it overflows, and then that of the `floats` has the right sign."""
    experts, counts = counts.shape[-1], counts.astype(f"int{8 * floats.dtype.itemsize}")
    rounded = floats.sum(-1, keepdims=True)
    # A CPU takes this product in half the time of a sum of integers.
    total = jnp.dot(counts, jnp.ones((experts, 1), counts.dtype), out_sharding=jax.typeof(rounded).sharding)
    exact, rough = (total - experts * counts).astype(floats.dtype), rounded - experts * floats
    return jnp.sign(jnp.where(jnp.abs(rough) < jnp.iinfo(counts.dtype).max / 2, exact, rough))


def _step(bias: jax.Array, direction: ArrayLike, rate: ArrayLike, valid: jax.Array | bool = True) -> jax.Array:
    dtype = checks.accumulation_dtype(bias.dtype)
    direction = jnp.asarray(direction, dtype) * checks.nan_unless(valid & checks.is_amount(jnp.asarray(rate)), dtype)
    return bias.astype(dtype) + jnp.asarray(rate, dtype) * direction.reshape(bias.shape)
