"""Paddle's balance-loss operator."""

import functools
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxloss.core.checks import as_array, as_int, as_scalar, as_weights, check_shape, sanitize_weights
from jaxloss.core.means import total_weight
from jaxloss.moe.arguments import check_implementation
from jaxloss.ops.op import ImplementationName
from jaxloss.ops.router.op import column_sums


def cal_aux_loss(
    gate_prob: ArrayLike,
    dispatch_mask: ArrayLike,
    tokens_mask: ArrayLike | None,
    dispatch_tokens_mask: ArrayLike | None,
    num_experts: int,
    use_group: bool,
    moe_k: int,
    clip_min: ArrayLike = 1e-6,
    *,
    implementation: ImplementationName = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Paddle's balance loss of this piece alone, after GShard (Lepikhin et al., 2020, arXiv:2006.16668).

    It is a port for loops that call Paddle's operator, and depends on the cut. In new code, use `load_balancing_loss`.

    ::

        seqlen = Σ dispatch_tokens_mask if given, else Σ tokens_mask if given, else S·E / num_experts
        scale  = seqlen / max(Σ tokens_mask, clip_min) if both masks are given and G ≠ S, else 1
        seqlen = max(seqlen, clip_min)
        ce, me = the column sums of dispatch_mask and of gate_prob, divided by seqlen
        loss   = num_experts · Σ ce·me · scale, divided by moe_k if use_group

    The masks only count: masked rows must be zero already. Only `gate_prob` gets a gradient, and as in Paddle that
    gradient leaves ``scale`` out.

    Args:
      gate_prob: ``[S, E]`` probabilities.
      dispatch_mask: integer assignments, ``[rows, E]`` or summed to ``[E]``.
      tokens_mask: ``[S]``, float or boolean.
      dispatch_tokens_mask: ``[G]``, boolean.
      num_experts: the global number of experts, which may exceed ``E``.
      use_group: whether to divide by `moe_k`, the number of experts per token.
      implementation: as for `load_balancing_loss`, but the default is always jnp, which is the faster here.

    Returns:
      ``(loss, seqlen, ce)``, in float32 unless `gate_prob` is float64.

    >>> loss, seqlen, ce = cal_aux_loss([[0.75, 0.25], [0.75, 0.25]], [2, 0], None, None, 2, False, 1)
    >>> print(loss, seqlen, ce)
    1.5 2.0 [1. 0.]
    """
    gate_prob = as_array("gate_prob", gate_prob, "floating-point")
    if gate_prob.ndim != 2 or gate_prob.shape[1] == 0:
        raise ValueError(f"gate_prob has shape {gate_prob.shape}, but must have shape [tokens, experts].")
    check_implementation(implementation, "gate_prob", gate_prob)
    tokens, experts = gate_prob.shape
    dispatch_mask = as_array("dispatch_mask", dispatch_mask, "integer", "boolean")
    rows = dispatch_mask.shape[:1] if dispatch_mask.ndim > 1 else ()
    check_shape("dispatch_mask", dispatch_mask, (*rows, experts), "[rows, experts] or [experts]")
    if tokens_mask is not None:
        tokens_mask = as_weights("tokens_mask", tokens_mask, (tokens,))
    if dispatch_tokens_mask is not None:
        dispatch_tokens_mask = as_array("dispatch_tokens_mask", dispatch_tokens_mask, "boolean")
        check_shape("dispatch_tokens_mask", dispatch_tokens_mask, (dispatch_tokens_mask.size,), "a vector")
    num_experts, moe_k = as_int("num_experts", num_experts, minimum=experts), as_int("moe_k", moe_k, minimum=1)
    if moe_k > num_experts:
        raise ValueError(f"moe_k is {moe_k}, but must be at most num_experts, which is {num_experts}.")
    if not isinstance(use_group, bool | np.bool_):
        raise TypeError(f"use_group is {use_group!r}, but must be a Python boolean (static under jit).")
    if isinstance(clip_min, numbers.Real) and not float(clip_min) >= 0:
        raise ValueError(f"clip_min is {clip_min}, but must not be negative.")
    clip_min = float(clip_min) if isinstance(clip_min, numbers.Real) else as_scalar("clip_min", clip_min)
    arrays = gate_prob, dispatch_mask, tokens_mask, dispatch_tokens_mask, clip_min
    return _cal_aux_loss(arrays, num_experts, moe_k if use_group else 1, implementation)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _cal_aux_loss(
    arrays: tuple, num_experts: int, divisor: int, implementation: ImplementationName
) -> tuple[jax.Array, jax.Array, jax.Array]:
    gate_prob, dispatch_mask, tokens_mask, dispatch_tokens_mask, clip_min = arrays
    probabilities = column_sums(gate_prob, implementation)
    assignments = column_sums(dispatch_mask, implementation) if dispatch_mask.ndim == 2 else dispatch_mask
    dtype = probabilities.dtype
    floor = lax.stop_gradient(jnp.asarray(clip_min, dtype))

    def count(mask: jax.Array) -> jax.Array:
        return total_weight(sanitize_weights(lax.stop_gradient(mask), dtype)).astype(dtype)

    counted = tokens_mask if dispatch_tokens_mask is None else dispatch_tokens_mask
    tokens = jnp.asarray(gate_prob.size / num_experts, dtype) if counted is None else count(counted)
    seqlen = jnp.maximum(tokens, floor)
    ce = assignments.astype(dtype) / seqlen
    loss = (ce * (probabilities / seqlen)).sum() * (num_experts / divisor)
    if tokens_mask is not None and dispatch_tokens_mask is not None and tokens_mask.size != dispatch_tokens_mask.size:
        constant = lax.stop_gradient(loss)
        loss = constant * (tokens / jnp.maximum(count(tokens_mask), floor)) + (loss - constant)
    return loss, seqlen, ce
