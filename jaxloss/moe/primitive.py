"""A JAX primitive for operations on tokens whose implementation is chosen when they are lowered.

``lax.platform_dependent`` would trace every kernel for every user and cannot see the GPU's generation, and
``custom_vjp`` would rule out forward mode. Here transformations see only an operation's plain definition.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.interpreters import ad, batching, mlir


class Target(NamedTuple):
    """What an operation is being lowered for."""

    platform: str  # "cpu", "cuda" or "other"
    device: Any  # None, or of another platform, when lowering for one that is not at hand
    partitionable: bool  # false where XLA splits arrays over devices and `custom_partitioning` cannot follow


class Operation:
    """A hashable function of pytrees of arrays, which all start with the same `groups` independent dimensions."""

    def plain(self, *args: Any, groups: int) -> Any:
        """The definition, which gives the result's type and its derivatives."""
        raise NotImplementedError

    def lowered(self, target: Target, *args: Any, groups: int) -> Any:
        """What runs on `target`."""
        return self.plain(*args, groups=groups)

    def tangent(self, args: tuple[Any, ...], tangents: tuple[Any, ...], *, groups: int) -> Any:
        """The tangent of the result. That of an integer may be left out."""
        return jax.jvp(functools.partial(self.plain, groups=groups), args, tangents)[1]

    def transposed(self, cotangent: Any, *args: Any, groups: int) -> jax.Array:
        """For an operation that is linear in its last argument: that argument's cotangent, given the others."""
        raise NotImplementedError

    def __call__(self, *args: Any, groups: int) -> Any:
        leaves, tree = jax.tree.flatten(args)
        results = _operation_p.bind(*leaves, operation=self, tree=tree, groups=groups)
        return _trace(self, tree, groups, *map(jax.typeof, leaves))[1].unflatten(results)


def _flat(function: Callable[..., Any], tree: Any, groups: int) -> Callable[..., list[jax.Array]]:
    return lambda *leaves: jax.tree.leaves(function(*tree.unflatten(leaves), groups=groups))


@functools.lru_cache(maxsize=1024)
def _traced_in(context: Any, operation: Operation, tree: Any, groups: int, *types: Any) -> tuple[list[Any], Any]:
    plain = functools.partial(operation.plain, groups=groups)
    jaxpr, shapes = jax.make_jaxpr(plain, return_shape=True)(*tree.unflatten(types))
    return jaxpr.out_avals, jax.tree.structure(shapes)


def _trace(*key: Any) -> tuple[list[Any], Any]:
    """The types and the structure of an operation's result."""
    return _traced_in(jax.sharding.get_abstract_mesh(), *key)


def _result_types(*types: Any, operation: Operation, tree: Any, groups: int) -> list[Any]:
    return _trace(operation, tree, groups, *types)[0]


def _run_eagerly(*leaves: jax.Array, **params: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _jitted(*leaves, **params)


def _lower(platform: str, context: Any, *leaves: Any, operation: Operation, tree: Any, groups: int) -> Any:
    context, partitionable = _with_devices(context)
    backend = context.module_context.backend
    target = Target(platform, backend and backend.devices()[0], partitionable)
    return mlir.lower_fun(_flat(functools.partial(operation.lowered, target), tree, groups))(context, *leaves)


def _with_devices(context: Any) -> tuple[Any, bool]:
    """`context` with the devices and mesh that ``custom_partitioning`` needs, and whether it has them.

    JAX provides them only to programs that it then restricts to one concrete mesh. But they serve just to read
    shardings in terms of logical device numbers, for which any devices and any fine enough mesh will do.
    """
    module, axes = context.module_context, context.module_context.axis_context
    if not isinstance(axes, mlir.ShardingContext) or axes.abstract_mesh is not None:
        return context, True
    count, grid = axes.num_devices, context.avals_in[0].sharding.mesh
    devices = tuple(module.backend.devices()[:count]) if module.backend else (None,)
    if count.bit_count() == 1:
        bits = range(count.bit_length() - 1)
        grid = jax.sharding.AbstractMesh((2,) * len(bits), tuple(f"bit{i}" for i in bits))
    if len(devices) != count or (count > 1 and (grid.size != count or module.lowering_parameters.for_export)):
        return context, False
    axes = mlir.ShardingContext(count, devices, grid if count > 1 else None)
    return context.replace(module_context=module.replace(axis_context=axes)), True


def _batch(leaves: Sequence[jax.Array], axes: Sequence[int | None], *, groups: int, **params: Any) -> Any:
    in_front = jax.vmap(lambda *leaves: leaves, tuple(axes))(*leaves)
    results = _operation_p.bind(*in_front, groups=groups + 1, **params)
    return results, [0] * len(results)


def _jvp(leaves: Sequence[jax.Array], tangents: Sequence[Any], *, operation: Operation, tree: Any, groups: int) -> Any:
    results = _operation_p.bind(*leaves, operation=operation, tree=tree, groups=groups)
    out = operation.tangent(tree.unflatten(leaves), tree.unflatten(map(ad.instantiate_zeros, tangents)), groups=groups)
    floats = (tangent for tangent in jax.tree.leaves(out) if tangent.dtype != jax.dtypes.float0)
    types = [jax.typeof(result).to_tangent_aval() for result in results]
    return results, [ad.Zero(type_) if type_.dtype == jax.dtypes.float0 else next(floats) for type_ in types]


def _transpose(cotangents: Sequence[Any], *leaves: Any, operation: Operation, tree: Any, groups: int) -> list[Any]:
    *known, linear = leaves
    out_tree = _trace(operation, tree, groups, *map(jax.typeof, known), linear.aval)[1]
    cotangent = out_tree.unflatten(ad.instantiate_zeros(c) for c in cotangents)
    return [None] * len(known) + [operation.transposed(cotangent, *tree.unflatten(leaves)[:-1], groups=groups)]


# The class is jax.extend.core.Primitive, but importing jax.extend imports Pallas.
_operation_p = type(jax.lax.add_p)("router_operation")
_operation_p.multiple_results = True
_jitted = jax.jit(_operation_p.bind, static_argnames=("operation", "tree", "groups"))
_operation_p.def_impl(_run_eagerly)
_operation_p.def_abstract_eval(_result_types)
batching.primitive_batchers[_operation_p] = _batch
ad.primitive_jvps[_operation_p] = _jvp
ad.primitive_transposes[_operation_p] = _transpose
mlir.register_lowering(_operation_p, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_operation_p, functools.partial(_lower, _platform), platform=_platform)
