"""Checking the arguments that describe a router's decisions."""

from typing import Any, TypeAlias

import jax
import numpy as np

from jaxloss.core.checks import as_array, as_int, check_rank, check_shape, concrete
from jaxloss.ops.op import check_implementation_name
from jaxloss.ops.router.op import MOST_EXPERTS, kernels_can_take

Stacks: TypeAlias = tuple[jax.Array, ...]
"""One array per layer, or a single array with all layers along ``layer_axis``."""


def check_implementation(implementation: Any, name: str, x: jax.Array) -> None:
    """Refuse a kernel that cannot take `x`, the argument called `name`: a named implementation never falls back."""
    check_implementation_name(implementation)
    if implementation in ("pallas", "interpret") and not kernels_can_take(x):
        raise ValueError(
            f"implementation is {implementation!r}, which takes up to {MOST_EXPERTS} experts and floats of 16 bits or "
            f"more, but {name} is {x.dtype}{list(x.shape)}. Pass None or 'xla'."
        )


def as_logits(router_logits: Any, layer_axis: Any) -> tuple[Stacks, int | None]:
    """The layers' logits, and `layer_axis` counted from the front."""
    layers = _named_layers("router_logits", router_logits, layer_axis)
    stacks = {name: as_array(name, layer, "floating-point") for name, layer in layers.items()}
    first_name, first = next(iter(stacks.items()))
    for name, stack in stacks.items():
        check_shape(name, stack, first.shape, f"the tokens and experts of {first_name}")
    check_rank(first_name, first, 2, "[tokens, experts] or [batch, length, experts]")
    if first.shape[-1] == 0:
        raise ValueError(f"{first_name} has shape {first.shape}, but must have at least one expert.")
    if layer_axis is None:
        if first.ndim > 3:
            raise ValueError(
                f"{first_name} has shape {first.shape}, but one layer is [tokens, experts] or [batch, length, experts]."
                " If it is a stack of layers, pass layer_axis: pooling them would hide their imbalance."
            )
        return tuple(stacks.values()), None
    check_rank(first_name, first, 3, "[layers, ..., tokens, experts] when layer_axis is given")
    axis = as_int("layer_axis", layer_axis)
    if not -first.ndim <= axis < first.ndim - 1 or axis == -1:
        raise ValueError(f"layer_axis is {axis}, but must be an axis of shape {first.shape} other than the last.")
    if first.shape[axis] == 0:
        raise ValueError(f"{first_name} has shape {first.shape}, but must hold at least one layer along axis {axis}.")
    return (first,), axis % first.ndim


def token_shape(logits: Stacks, layer_axis: int | None) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(logits[0].shape[:-1]) if axis != layer_axis)


def as_mask(mask: Any, shape: tuple[int, ...]) -> jax.Array | None:
    """Booleans, or numbers that are 0 or 1. Traced numbers are checked by the losses."""
    if mask is None:
        return None
    mask = as_array("mask", mask)
    check_shape("mask", mask, shape, "one entry per token of router_logits")
    if (
        mask.dtype != bool
        and (known := concrete(mask)) is not None
        and (bad := known[(known != 0) & (known != 1)]).size
    ):
        raise ValueError(f"mask holds {bad[0]}, but must be boolean, or 1 for real tokens and 0 for padding.")
    return mask


def as_choices(indices: Any, logits: Stacks, layer_axis: int | None, top_k: int, mask: jax.Array | None) -> Stacks:
    """`expert_indices`, arranged like `logits`. Traced indices are checked by the loss."""
    layers = _named_layers("expert_indices", indices, layer_axis)
    if len(layers) != len(logits):
        raise ValueError(f"expert_indices holds {len(layers)} layer(s), but must be a list of {len(logits)}, one each.")
    *tokens, experts = logits[0].shape
    stacks = {name: as_array(name, layer, "integer") for name, layer in layers.items()}
    for name, stack in stacks.items():
        check_shape(name, stack, (*tokens, top_k), "top_k experts per token of router_logits")
        if (known := concrete(stack)) is None or (real := True if mask is None else concrete(mask)) is None:
            continue
        known = known[None] if layer_axis is None else np.moveaxis(known, layer_axis, 0)
        if (bad := known[((known < 0) | (known >= experts)) & np.asarray(real, bool)[..., None]]).size:
            raise ValueError(f"{name} holds {bad[0]}, but an unmasked token's experts must be from 0 to {experts - 1}.")
    return tuple(stacks.values())


def _named_layers(name: str, value: Any, layer_axis: Any) -> dict[str, Any]:
    if not isinstance(value, list | tuple):
        return {name: value}
    if not value:
        raise ValueError(f"{name} is an empty {type(value).__name__}, but must hold at least one layer.")
    is_literal = not any(isinstance(item, jax.Array | np.ndarray | None) for item in value)
    if is_literal and (layer_axis is not None or as_array(name, value).ndim <= 2):
        return {name: value}
    if layer_axis is not None:
        raise ValueError(f"layer_axis is {layer_axis}, but must be None when {name} is a list of layers.")
    return {f"{name}[{index}]": layer for index, layer in enumerate(value)}
