"""Lowering a primitive as ordinary JAX, written for the target that JAX's lowering context shows."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, cast

import jax
from jax._src import config
from jax._src.core import Primitive, ShapedArray  # importing jax.extend would import Pallas
from jax.interpreters import mlir
from jaxlib.mlir import ir

from jaxloss.core import mesh


class Target(NamedTuple):
    """The device, and how the program is spread over several."""

    platform: str
    """``"cpu"``, ``"cuda"``, ``"rocm"``, or ``"other"`` for TPUs and the rest."""
    gpu: str | None = None
    """The name of the NVIDIA GPU. It is unknown in an export, or when lowering on a host without one."""
    generation: int | None = None
    """The major part of its compute capability: 9 for Hopper, and 8 for Ampere and Ada."""
    multiprocessors: int = 132
    """Its number of multiprocessors, or else an H100's."""
    devices: int = 1
    """How many devices run the program."""
    auto_axes: tuple[int, ...] = ()
    """The sizes of the mesh axes over which XLA splits arrays by itself. Empty if types tell all that is split."""
    has_custom_partitioning: bool = False
    """Whether XLA can call back with the shardings that it chose. Exports and TPUs cannot."""

    @property
    def reaches_shards(self) -> bool:
        """Whether code can be given each device's shard, to run there alone."""
        return not self.auto_axes or self.has_custom_partitioning


pretend = jax.make_user_context()
"""For tests: under ``pretend(target)``, operations choose their implementations as they would on that device.

``None`` is the real one. The mesh is still the program's own. It is part of ``jit``'s key, so nothing is reused.
"""


def register_lowering(primitive: Primitive, lower: Callable[..., Sequence[jax.Array]]) -> None:
    """Has `primitive` lowered as ``lower(target, *arrays, **parameters)``, on every platform."""

    def rule(platform: str, context: mlir.LoweringRuleContext, *values: ir.Value, **parameters: Hashable) -> Sequence:
        # Nothing is differentiated from here on, so an implementation need not say what varies over which axis.
        given = cast(list[ShapedArray], context.avals_in)
        types = [x.update(manual_axis_type=type(x.manual_axis_type)()) for x in given]
        target, module = _target_of(platform, context.module_context, types)
        kept = len(module.keepalives)
        with config._check_vma(False):
            emit = mlir.lower_fun(functools.partial(lower, target, **parameters))
            results = emit(context.replace(module_context=module, avals_in=types), *values)
        module.keepalives[kept:] = map(_UntilCompiled, module.keepalives[kept:])
        return results

    for platform in (None, "cpu", "cuda", "rocm"):
        mlir.register_lowering(primitive, functools.partial(rule, platform or "other"), platform=platform)


class _UntilCompiled:
    """Holds the callbacks of ``custom_partitioning``, which a serialised executable neither needs nor could take."""

    def __init__(self, callbacks: object) -> None:
        self.callbacks = callbacks

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()


def _target_of(
    platform: str, module: mlir.ModuleContext, types: list[ShapedArray]
) -> tuple[Target, mlir.ModuleContext]:
    """The target, and the context of the module to lower into."""
    devices = module.backend.devices() if module.backend and not module.lowering_parameters.for_export else []
    target, device_mesh = pretend.value or _device(platform, devices), mesh.mesh_of(*types)
    outer = module.axis_context if isinstance(module.axis_context, mlir.ShardingContext) else None  # as in shard_map
    if outer and device_mesh.size != outer.num_devices:  # the types do not name the mesh
        device_mesh = jax.sharding.AbstractMesh((outer.num_devices,), ("devices",))
    target = target._replace(devices=max(device_mesh.size, 1))
    if mesh.has_auto_axes(device_mesh):
        sizes = (size for axis, size in device_mesh.shape.items() if size > 1 and axis not in device_mesh.manual_axes)
        target = target._replace(auto_axes=tuple(sizes))
        calls_back = target.platform != "other" and getattr(config.use_shardy_partitioner, "value", True)
        if calls_back and outer and (outer := _with_devices(outer, devices, types[0].sharding.mesh)):
            target, module = target._replace(has_custom_partitioning=True), module.replace(axis_context=outer)
    return target, module


def _device(platform: str, devices: list[jax.Device]) -> Target:
    target = Target(platform)
    if platform != "cuda" or not devices or not hasattr(gpu := devices[0], "compute_capability"):
        return target
    generation = int(gpu.compute_capability.split(".")[0])
    return Target(platform, gpu.device_kind, generation, getattr(gpu, "core_count", target.multiprocessors))


def _with_devices(
    axes: mlir.ShardingContext, devices: list[jax.Device], typed_mesh: jax.sharding.AbstractMesh
) -> mlir.ShardingContext | None:
    """`axes` with the devices and mesh that ``custom_partitioning`` asks for, or ``None`` if they cannot be had.

    JAX provides them only to programs that it then restricts to one concrete mesh. But they serve just to read
    shardings in terms of logical device numbers, for which any devices and any fine enough mesh will do.
    """
    if axes.abstract_mesh is not None:
        return axes
    count, device_mesh = axes.num_devices, typed_mesh
    if count.bit_count() == 1:
        bits = range(count.bit_length() - 1)
        device_mesh = jax.sharding.AbstractMesh((2,) * len(bits), tuple(f"bit{i}" for i in bits))
    if len(devices) < count or device_mesh.size != count:
        return None
    return mlir.ShardingContext(count, tuple(devices[:count]), device_mesh)


def without_mesh(function: Callable[..., Sequence[jax.Array]]) -> Callable[..., Sequence[jax.Array]]:
    """`function` of arrays, which sees no mesh in their types or in scope, wherever it is traced.

    XLA calls for the body of ``custom_partitioning`` when it compiles. Under a mesh with an Explicit axis, JAX 0.12
    would fill that body with sharding constraints, which nothing removes any more.
    """

    def call(*arrays: jax.Array) -> Sequence[jax.Array]:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return function(*map(_without_mesh_p.bind, arrays))

    return call


_without_mesh_p = Primitive("jaxloss_without_mesh")
_without_mesh_p.def_abstract_eval(lambda x: ShapedArray(x.shape, x.dtype))
mlir.register_lowering(_without_mesh_p, lambda context, x: [x])
