"""Checking the arguments that describe a router's decisions."""

import dataclasses
from collections.abc import Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxloss.core import checks
from jaxloss.core.checks import as_array, as_int, as_mask, check_rank, check_shape, check_values
from jaxloss.core.types import Axes
from jaxloss.ops.op import ImplementationName, check_implementation_name
from jaxloss.ops.router.op import MOST_EXPERTS, kernels_can_take
from jaxloss.ops.segments import PaddingId, Segments, as_segments

Stacks: TypeAlias = tuple[jax.Array, ...]
"""One array per layer, or a single array with all layers along ``layer_axis``."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Router:
    """The checked arguments of a router's loss."""

    logits: Stacks
    mask: jax.Array | None
    segments: Segments | None
    choices: Stacks | None
    is_list: bool = dataclasses.field(metadata={"static": True})
    layer_axis: int | None = dataclasses.field(metadata={"static": True})
    implementation: ImplementationName = dataclasses.field(metadata={"static": True})

    @property
    def layers(self) -> int:
        return len(self.logits) if self.layer_axis is None else self.logits[0].shape[self.layer_axis]

    @property
    def token_shape(self) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(self.logits[0].shape[:-1]) if axis != self.layer_axis)

    @property
    def experts(self) -> int:
        return self.logits[0].shape[-1]


def as_router(
    router_logits: object,
    mask: object,
    segment_ids: ArrayLike | None,
    padding_id: PaddingId,
    layer_axis: object,
    implementation: ImplementationName,
) -> Router:
    layers = _as_layers("router_logits", router_logits, layer_axis, "floating-point")
    first_name, first = next(iter(layers.items()))
    axis = _as_layer_axis(layer_axis, first_name, first)
    for name, stack in layers.items():
        check_shape(name, stack, first.shape, f"the tokens and experts of {first_name}")
        check_implementation(implementation, "router_logits", stack)
    is_list = isinstance(router_logits, list | tuple)
    router = Router(tuple(layers.values()), None, None, None, is_list, axis, implementation)
    shape = router.token_shape
    return dataclasses.replace(router, mask=as_mask(mask, shape), segments=as_segments(segment_ids, padding_id, shape))


def check_declared(router: Router) -> None:
    """Refuse logits whose first axis could be either the batch's or the layers'."""
    is_bare = not router.is_list and router.mask is None and router.segments is None and router.layer_axis is None
    if is_bare and router.logits[0].ndim == 3:
        raise ValueError(
            f"router_logits has shape {router.logits[0].shape}, which could be one layer's [batch, length, experts] or "
            "a stack of [layers, tokens, experts]. For one layer, pass [router_logits] as a list, or give its mask. For"
            " a stack, pass layer_axis=0."
        )


def check_implementation(implementation: object, name: str, x: jax.Array) -> None:
    """Refuse a kernel that cannot take `x`, the argument called `name`: a named implementation never falls back."""
    check_implementation_name(implementation)
    if implementation in ("pallas", "interpret") and not kernels_can_take(x):
        raise ValueError(
            f"implementation is {implementation!r}, which takes up to {MOST_EXPERTS} experts and floats of 16 bits or "
            f"more, but {name} is {x.dtype}{list(x.shape)}. Pass None or 'xla'."
        )


def _as_layer_axis(layer_axis: object, name: str, logits: jax.Array) -> int | None:
    """`layer_axis` counted from the front, if it suits the shape of `logits`."""
    check_rank(name, logits, 2, "[tokens, experts] or [batch, length, experts]")
    if logits.shape[-1] == 0:
        raise ValueError(f"{name} has shape {logits.shape}, but must have at least one expert.")
    if layer_axis is None:
        if logits.ndim > 3:
            raise ValueError(
                f"{name} has shape {logits.shape}, but one layer is [tokens, experts] or [batch, length, experts]."
                " If it is a stack of layers, pass layer_axis: pooling them would hide their imbalance."
            )
        return None
    check_rank(name, logits, 3, "[layers, ..., tokens, experts] when layer_axis is given")
    axis = as_int("layer_axis", layer_axis)
    if not -logits.ndim <= axis < logits.ndim - 1 or axis == -1:
        raise ValueError(f"layer_axis is {axis}, but must be an axis of shape {logits.shape} other than the last.")
    if logits.shape[axis] == 0:
        raise ValueError(f"{name} has shape {logits.shape}, but must hold at least one layer along axis {axis}.")
    return axis % logits.ndim


def real_tokens(
    mask: jax.Array | None, segments: Segments | None, axes: Axes
) -> tuple[jax.Array | None, jax.Array | bool]:
    """Which tokens count, or ``None`` if all do; and whether a traced mask and traced ids are valid."""
    real = None if mask is None else mask.astype(bool)
    valid = True if mask is None or mask.dtype == bool else jnp.all((mask == 0) | (mask == 1))
    if segments is None:
        return real, valid
    valid_ids = segments.valid_rows(axes).all()
    real = segments.ids != 0 if real is None else real & (segments.ids != 0)
    # With bad ids every token counts, so that no mask keeps the NaN from the loss or the gradient.
    return real | ~valid_ids, valid & valid_ids


def check_scores(router: Router) -> None:
    """For ``score="identity"``. Traced scores are checked by the loss."""
    wanted = "non-negative under score='identity'. For logits, name the function that makes the scores"
    for stack in router.logits:
        _check_real_tokens("router_logits", stack, router, lambda x: ~(x < 0) | (x == -np.inf), wanted)


def as_choices(indices: object, router: Router, top_k: int) -> Stacks:
    """`expert_indices`, arranged like the logits. Traced indices are checked by the loss."""
    layers, wanted = _as_layers("expert_indices", indices, router.layer_axis, "integer"), len(router.logits)
    if len(layers) != wanted:
        raise ValueError(f"expert_indices holds {len(layers)} layer(s), but must be a list of {wanted}, one each.")
    rule = f"from 0 to {router.experts - 1} for an unmasked token"
    for name, stack in layers.items():
        check_shape(name, stack, (*router.logits[0].shape[:-1], top_k), "top_k experts per token of router_logits")
        _check_real_tokens(name, stack, router, lambda x: (x >= 0) & (x < router.experts), rule)
    return tuple(layers.values())


def _check_real_tokens(name: str, stack: jax.Array, router: Router, is_valid: checks.Rule, wanted: str) -> None:
    """Refuse a real token's invalid entry, as far as that can be read now."""
    segments = router.segments
    ids, padding = (1, 0) if segments is None else (checks.concrete(segments.given), segments.padding_id)
    if ids is not None and (real := checks.known_to_count(router.mask, ids != padding)) is not None:
        axes = (-1,) if router.layer_axis is None else (router.layer_axis, -1)
        check_values(name, stack, is_valid, wanted, np.expand_dims(real, axes) if real.ndim else real)


def as_load(load: object, router: Router) -> jax.Array:
    """Counts for each layer and expert. Traced ones are checked by the loss."""
    if isinstance(load, np.ndarray) and load.dtype.kind in "iu":
        load = load.astype(float)  # counts that were read outside jit are int64, and may not fit JAX's integers
    counts = as_array("load", load, "integer", "floating-point")
    if (router.layers, *counts.shape) != (1, router.experts):
        check_shape("load", counts, (router.layers, router.experts), "a count for each layer and expert of this call")
    check_values("load", counts, checks.is_amount, "finite and non-negative")
    return counts


def _as_layers(name: str, value: object, layer_axis: object, kind: checks.Kind) -> dict[str, jax.Array]:
    if isinstance(value, Mapping):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be one layer's array or a list of layers.")
    if not isinstance(value, list | tuple):
        return {name: as_array(name, value, kind)}
    if not value:
        raise ValueError(f"{name} is an empty {type(value).__name__}, but must hold at least one layer.")
    is_literal = not any(isinstance(item, jax.Array | np.ndarray | None) for item in value)
    if is_literal and (layer_axis is not None or as_array(name, value).ndim <= 2):
        return {name: as_array(name, value, kind)}
    if layer_axis is not None:
        raise ValueError(f"layer_axis is {layer_axis}, but must be None when {name} is a list of layers.")
    if gaps := [index for index, layer in enumerate(value) if layer is None]:
        raise TypeError(f"{name}[{gaps[0]}] is a NoneType, but must be an array. Leave out layers that have no router.")
    return {f"{name}[{index}]": as_array(f"{name}[{index}]", layer, kind) for index, layer in enumerate(value)}
