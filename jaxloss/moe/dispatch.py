"""Choosing the implementation that runs, and running it on each device's shard."""

import math
from collections.abc import Callable
from typing import Any

import jax

from jaxloss.moe.arguments import check_option
from jaxloss.moe.contract import Implementation, Request
from jaxloss.moe.primitive import Target
from jaxloss.ops.partition import mesh_of, on_shards, token_dims

# What the kernels hold in registers without spilling, and so where they are the default.
_SERVED_EXPERTS, _SERVED_TOP_K = range(8, 513), range(17)
_MOST_EXPERTS = 2048  # for a kernel that is asked for by name
_FEW_LOGITS = 2**13  # too few for chunks to pay


def check_implementation(implementation: Any, name: str, x: jax.Array) -> None:
    """Refuse a kernel that cannot take `x`, the argument called `name`: a named implementation never falls back."""
    check_option("implementation", implementation, (None, "pallas", "xla", "interpret"))
    if implementation in ("pallas", "interpret") and (x.shape[-1] > _MOST_EXPERTS or not _loadable(x)):
        raise ValueError(
            f"implementation is {implementation!r}, which takes up to {_MOST_EXPERTS} experts and floats of 16 bits or "
            f"more, but {name} is {x.dtype}{list(x.shape)}. Pass None or 'xla'."
        )


def _loadable(x: jax.Array) -> bool:
    return x.dtype.kind in "biu" or x.dtype.name in ("bfloat16", "float16", "float32", "float64")


def choose(implementation: Implementation, target: Target, request: Request | None, x: jax.Array, groups: int) -> str:
    """``"pallas"``, ``"interpret"``, ``"cpu"`` or ``"plain"``, for an operation on the rows of `x`."""
    generation = _gpu_generation(target)
    if implementation == "pallas" and generation < 9:
        found = target.device.device_kind if target.platform == "cuda" else "a platform other than CUDA"
        raise ValueError(
            f"implementation is 'pallas', which needs an NVIDIA Hopper GPU or newer, but this is compiled for {found}. "
            "Pass 'interpret' to run the kernel in Pallas's interpreter, or None for the fastest that can run."
        )
    if x.size == 0:
        return "plain"
    if implementation in ("pallas", "interpret"):
        return implementation
    if not target.partitionable or _partly_automatic(x):
        return "plain"
    if implementation is None and generation == 9 and _served(request, x, groups):
        return "pallas"
    # Without probabilities there is one number per token, which XLA fuses into a single pass by itself.
    chunked = target.platform == "cpu" and request is not None and request.score and x.size > _FEW_LOGITS
    return "cpu" if chunked else "plain"


def _gpu_generation(target: Target) -> int:
    if target.platform != "cuda":
        return 0
    # With no GPU at hand, as when exporting, Mosaic compiles for Hopper.
    return int(getattr(target.device, "compute_capability", "9.0").split(".")[0])


def _served(request: Request | None, x: jax.Array, groups: int) -> bool:
    top_k = (request and request.top_k) or 0
    # A group is padded to a whole tile, which would multiply the work on many short sequences.
    many_short = math.prod(x.shape[:groups]) > 256 and math.prod(x.shape[groups:]) < 1024
    fits = x.shape[-1] in _SERVED_EXPERTS and top_k in _SERVED_TOP_K and (request is None or x.dtype.itemsize <= 4)
    return fits and _loadable(x) and not many_short


def _partly_automatic(x: jax.Array) -> bool:
    """Whether XLA will partition `x` inside a ``shard_map``, where only plain jnp keeps it from gathering."""
    grid = mesh_of(x)
    return not grid.are_all_axes_auto and any(grid.shape[axis] > 1 for axis in grid.auto_axes)


def on_each_shard(local: Callable[..., Any], args: tuple[Any, ...], result: Any, groups: int, opaque: bool) -> Any:
    """``local(*args)`` on every device, with groups and tokens flattened to one axis each.

    An array of the first one's rank has a row per token, and any other a row per group. `result` gives the shapes.
    """
    leaves, tree = jax.tree.flatten(args)
    results, result_tree = jax.tree.flatten(result)
    rank = leaves[0].ndim

    def flattened(_: Any, *shards: jax.Array) -> list[jax.Array]:
        shape = shards[0].shape
        rows = math.prod(shape[:groups]), math.prod(shape[groups:-1])
        flat = [x.reshape(*rows[: 1 + (x.ndim == rank)], x.shape[-1]) for x in shards]
        outputs = zip(jax.tree.leaves(local(*jax.tree.unflatten(tree, flat))), results, strict=True)
        return [x.reshape(*shape[: like.ndim - 1], x.shape[-1]) for x, like in outputs]

    in_dims, out_dims = ([(*token_dims(x.ndim - 1), None) for x in side] for side in (leaves, results))
    outputs = on_shards(flattened, leaves, in_dims=in_dims, out_dims=out_dims, opaque=opaque)
    return jax.tree.unflatten(result_tree, outputs)
