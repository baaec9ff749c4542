"""Every private JAX API and every version test. `tests/ops/test_compat.py` fails when JAX changes one of them."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax._src import config
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxloss.core import mesh

_Primitive = type(lax.add_p)  # jax.extend.core.Primitive, but importing jax.extend imports Pallas
_JAX_0_10 = jax.__version_info__ < (0, 11)
KERNELS_TAKE_REFS = not _JAX_0_10
"""Whether ``plgpu.kernel`` can update an array in place."""
INTERPRETER_HAS_LAYOUTS = not _JAX_0_10


# Primitives


def new_primitive(
    name: str, *, result_types: Callable, batch: Callable, jvp: Callable, transpose: Callable, lower: Callable
) -> Any:
    """A primitive with several results, and one parameter, ``call``. Its rules take that first.

    Args:
      result_types: ``(call, types)``.
      batch: ``(call, arrays, axes)``, giving results that are mapped on axis 0.
      jvp: ``(call, arrays, tangents)``, giving the results and their tangents. A tangent of zero is ``None``.
      transpose: ``(call, types, arrays, cotangents)``, giving the cotangents of the linear arguments, which are
        ``None`` in `arrays`.
      lower: ``(call, target, *arrays)``, giving the results in ordinary JAX.
    """
    primitive = _Primitive(name)
    primitive.multiple_results = True
    jitted = jax.jit(primitive.bind, static_argnames="call")

    def run_eagerly(*arrays: jax.Array, call: Any) -> Any:
        with jax.disable_jit(False):
            return jitted(*arrays, call=call)

    def batch_rule(arrays: Any, axes: Any, *, call: Any) -> Any:
        results = batch(call, arrays, axes)
        return results, [0] * len(results)

    def jvp_rule(arrays: Any, tangents: Any, *, call: Any) -> Any:
        results, tangents = jvp(call, arrays, list(map(_none_if_zero, tangents)))
        zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
        return results, [zero if t is None else t for t, zero in zip(tangents, zeros, strict=True)]

    def transpose_rule(cotangents: Any, *args: Any, call: Any) -> Any:
        types = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in args]
        arrays = [None if ad.is_undefined_primal(x) else x for x in args]
        return transpose(call, types, arrays, list(map(_none_if_zero, cotangents)))

    primitive.def_impl(run_eagerly)
    primitive.def_abstract_eval(lambda *types, call: result_types(call, types))
    batching.primitive_batchers[primitive] = batch_rule
    ad.primitive_jvps[primitive] = jvp_rule
    ad.primitive_transposes[primitive] = transpose_rule
    mlir.register_lowering(primitive, functools.partial(_lower, lower, "other"))
    for platform in ("cpu", "cuda", "rocm"):
        mlir.register_lowering(primitive, functools.partial(_lower, lower, platform), platform=platform)
    return primitive


def _none_if_zero(tangent: Any) -> Any:
    return None if isinstance(tangent, ad.Zero) else tangent


# Lowering


class Target(NamedTuple):
    """What an operation is being lowered for."""

    platform: str
    """``"cpu"``, ``"cuda"``, ``"rocm"``, or ``"other"`` for TPUs and the rest."""
    gpu: str | None = None
    """The name of the NVIDIA GPU. It is unknown in an export, or when lowering on a host without one."""
    generation: int | None = None
    """The major part of its compute capability: 9 for Hopper."""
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


def _lower(lower: Callable, platform: str, context: Any, *values: Any, call: Any) -> Any:
    target, module = _target_of(platform, context)
    # Nothing is differentiated from here on, so an implementation need not say what varies over which axis.
    types = [aval.update(manual_axis_type=type(aval.manual_axis_type)()) for aval in context.avals_in]
    kept = len(module.keepalives)
    with config._check_vma(False):
        rule = mlir.lower_fun(functools.partial(lower, call, target))
        results = rule(context.replace(module_context=module, avals_in=types), *values)
    module.keepalives[kept:] = map(_UntilCompiled, module.keepalives[kept:])
    return results


def _target_of(platform: str, context: Any) -> tuple[Target, Any]:
    """The target, and the context of the module to lower into."""
    module, axes = context.module_context, context.module_context.axis_context
    for_export = module.lowering_parameters.for_export
    devices = module.backend.devices() if module.backend and not for_export else []
    target = Target(platform)
    if platform == "cuda" and devices and hasattr(gpu := devices[0], "compute_capability"):
        generation = int(gpu.compute_capability.split(".")[0])
        target = Target(platform, gpu.device_kind, generation, getattr(gpu, "core_count", target.multiprocessors))

    device_mesh = mesh.mesh_of(*context.avals_in)
    in_shard_map = not isinstance(axes, mlir.ShardingContext)
    if not in_shard_map and device_mesh.size != axes.num_devices:  # the types do not name the mesh
        device_mesh = jax.sharding.AbstractMesh((axes.num_devices,), ("devices",))
    target = target._replace(devices=max(device_mesh.size, 1))
    if mesh.has_auto_axes(device_mesh):
        sizes = (size for axis, size in device_mesh.shape.items() if size > 1 and axis not in device_mesh.manual_axes)
        target = target._replace(auto_axes=tuple(sizes))
        calls_back = platform != "other" and not in_shard_map and getattr(config.use_shardy_partitioner, "value", True)
        if calls_back and (axes := _with_devices(axes, devices, context.avals_in[0].sharding.mesh)):
            target, module = target._replace(has_custom_partitioning=True), module.replace(axis_context=axes)
    return target, module


def _with_devices(axes: Any, devices: list[Any], typed_mesh: Any) -> Any:
    """`axes` with the devices and mesh that ``custom_partitioning`` asks for, or ``None`` if they cannot be had.

    JAX provides them only to programs that it then restricts to one concrete mesh. But they serve just to read
    shardings in terms of logical device numbers, for which any devices and any fine enough mesh will do.
    """
    if axes.abstract_mesh is not None:
        return axes
    count, device_mesh = axes.num_devices, typed_mesh
    if count.bit_count() == 1:
        bits = range(int(math.log2(count)))
        device_mesh = jax.sharding.AbstractMesh((2,) * len(bits), tuple(f"bit{i}" for i in bits))
    if len(devices) < count or device_mesh.size != count:
        return None
    return mlir.ShardingContext(count, tuple(devices[:count]), device_mesh)


class _UntilCompiled:
    """Holds the callbacks of ``custom_partitioning``, which a serialised executable neither needs nor could take."""

    def __init__(self, callbacks: Any) -> None:
        self.callbacks = callbacks

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def without_mesh(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of arrays, which sees no mesh in their types or in scope, wherever it is traced.

    XLA calls for the body of ``custom_partitioning`` when it compiles. Under a mesh with an Explicit axis, JAX 0.12
    would fill that body with sharding constraints, which nothing removes any more.
    """

    def call(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        with jax.sharding.use_abstract_mesh(_NO_MESH):
            types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
            jaxpr = jax.make_jaxpr(function)(*types)
        return tuple(_traced_p.bind(*arrays, body=jaxpr))

    return call


def _lower_traced(context: Any, *values: Any, body: Any) -> Any:
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        rule = mlir.lower_fun(functools.partial(jax.core.eval_jaxpr, body.jaxpr, body.consts))
        return rule(context.replace(avals_in=body.in_avals), *values)


_NO_MESH = jax.sharding.AbstractMesh((), ())
_traced_p = _Primitive("jaxloss_traced")
_traced_p.multiple_results = True
_traced_p.def_abstract_eval(lambda *types, body: body.out_avals)
mlir.register_lowering(_traced_p, _lower_traced)


def fusion_boundary(x: jax.Array) -> jax.Array:
    """`x`, which XLA's CPU backend then computes once instead of inside each operation that reads it."""
    can_scatter = x.dtype.itemsize >= 4 and not any(jax.typeof(x).sharding.spec)
    if not _JAX_0_10 or not can_scatter or not all(isinstance(n, int) and n for n in x.shape) or x.shape[-1] < 2:
        return lax.optimization_barrier(x)
    # JAX 0.10 fuses across barriers, but not across a scatter, even one that changes nothing. In 16 bits that costs
    # a float32 copy.
    two_entries = (*[np.array([0, 0])] * (x.ndim - 1), np.array([0, 1]))
    return x.at[two_entries].multiply(1, unique_indices=True)


# Jaxprs


def without_dead_code(jaxpr: Any) -> Any:
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def expanded(equation: Any) -> Any:
    """The jaxpr that a high-level primitive, such as `searchsorted` from JAX 0.12 on, stands for."""
    with equation.ctx.manager:
        expand = functools.partial(equation.primitive.to_lojax, **equation.params)
        return jax.make_jaxpr(expand)(*(var.aval for var in equation.invars)).jaxpr


def jax_primitives() -> set[Any]:
    """JAX's own primitives, as opposed to those of other libraries."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax._src.")]
    return {value for module in modules for value in vars(module).values() if issubclass(type(value), _Primitive)}


# Mosaic GPU. Importing Pallas is slow, so only a kernel's own code does it.


def load(ref: Any, layout: Any) -> jax.Array:
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return plgpu.load(ref, *([()] if _JAX_0_10 else []), layout=layout, optimized=False)


def store(ref: Any, value: jax.Array) -> None:
    from jax.experimental.pallas import mosaic_gpu as plgpu

    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def tiled_layout(tiles: tuple[tuple[int, ...], ...], *, warp_dims: tuple[int, ...], lane_dims: tuple[int, ...]) -> Any:
    """A register layout whose last tile is a thread's vector. Its dimensions may have size 1."""
    from jax.experimental.mosaic.gpu import TiledLayout
    from jax.experimental.pallas import mosaic_gpu as plgpu

    layout = TiledLayout(plgpu.Tiling(tiles), warp_dims, lane_dims, vector_dim=-1, _check_canonical=False)
    layout = layout.canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def interpreter_params() -> Any:
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams  # public from JAX 0.11

    return InterpretGPUParams()
