"""A JAX primitive for operations on tokens whose implementation is chosen when they are lowered.

``lax.platform_dependent`` would trace every kernel for every user and cannot see the GPU's generation, and
``custom_vjp`` would rule out forward mode. Here transformations see only an operation's plain definition.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


class Operation:
    """A hashable function of pytrees of arrays, which all start with the same `groups` independent dimensions."""

    def plain(self, *args: Any, groups: int) -> Any:
        """The definition, which gives the result's type and its derivatives."""
        raise NotImplementedError

    def lowered(self, platform: str, *args: Any, groups: int) -> Any:
        """What runs on `platform`."""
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
    return _traced_in(jax.sharding.get_abstract_mesh(), *key)


def _result_types(*types: Any, operation: Operation, tree: Any, groups: int) -> list[Any]:
    return _trace(operation, tree, groups, *types)[0]


def _lower(platform: str, context: Any, *leaves: Any, operation: Operation, tree: Any, groups: int) -> Any:
    return mlir.lower_fun(_flat(functools.partial(operation.lowered, platform), tree, groups))(context, *leaves)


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


_operation_p = Primitive("router_operation")
_operation_p.multiple_results = True
_operation_p.def_impl(lambda *leaves, **params: jax.jit(functools.partial(_operation_p.bind, **params))(*leaves))
_operation_p.def_abstract_eval(_result_types)
batching.primitive_batchers[_operation_p] = _batch
ad.primitive_jvps[_operation_p] = _jvp
ad.primitive_transposes[_operation_p] = _transpose
mlir.register_lowering(_operation_p, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_operation_p, functools.partial(_lower, _platform), platform=_platform)
