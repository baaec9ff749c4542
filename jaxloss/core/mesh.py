"""Which mesh axes a value varies over, and reductions that take that into account.

Inside ``shard_map``, JAX tracks the manual axes that each value differs along. Under ``check_vma=False``, ``pmap`` and
a named ``vmap`` it does not: those axes are *untracked*, and the caller has to name them.
"""

from collections.abc import Callable, Hashable, Iterable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh

from jaxloss.core.types import Axes, AxisName, PyTree, Tree


def manual_axes() -> Axes:
    """The axes of the enclosing ``shard_map`` or ``pmap``."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def mesh_of(*types: jax.core.ShapedArray) -> AbstractMesh:
    """The mesh in these types, or else the one in scope, which may be empty."""
    meshes = (type_.sharding.mesh for type_ in types)
    return next((found for found in meshes if not found.empty), jax.sharding.get_abstract_mesh())


def has_auto_axes(device_mesh: AbstractMesh) -> bool:
    """Whether XLA may split arrays in ways that their types do not show."""
    return any(device_mesh.shape[axis] > 1 for axis in device_mesh.auto_axes)


def varying_axes(tree: PyTree) -> Axes:
    """The tracked axes that any leaf, an array or a type, varies over, in mesh order."""
    if not (manual := manual_axes()):
        return ()
    # jax.typeof fails on what eval_shape returns inside a partly manual shard_map.
    abstract = jax.ShapeDtypeStruct, jax.core.AbstractValue
    types = (x if isinstance(x, abstract) else jax.typeof(x) for x in jax.tree.leaves(tree))
    found = {axis for t in types if (known := getattr(t, "manual_axis_type", None)) for axis in known.varying}
    return tuple(axis for axis in manual if axis in found)


def untracked(axes: Iterable[Hashable]) -> Axes:
    """Those of `axes` for which JAX cannot tell what varies."""
    return tuple(axis for axis in axes if axis not in varying_axes(lax.axis_index(axis)))


def without(axes: Iterable[Hashable], removed: Axes) -> Axes:
    return tuple(axis for axis in axes if axis not in removed)


def among(axes: Iterable[Hashable], kept: Axes) -> Axes:
    return tuple(axis for axis in axes if axis in kept)


def union(*groups: Iterable[Hashable]) -> Axes:
    return tuple(dict.fromkeys(axis for axes in groups for axis in axes))


def named_axes(axis_name: AxisName, argument: str = "axis_name") -> Axes:
    """The axes that a caller named, less Auto and Explicit ones, over which arrays are global already."""
    if axis_name is None:
        return ()
    names = dict.fromkeys(axis_name if isinstance(axis_name, tuple | list | set | frozenset) else (axis_name,))
    axes = without(names, without(jax.sharding.get_abstract_mesh().axis_names, manual_axes()))
    if unknown := without(axes, in_scope(axes)):
        raise ValueError(
            f"{argument} names {unknown[0]!r}, but the axes in scope are {manual_axes()}. "
            f"Outside shard_map and pmap, arrays are global already: leave {argument} out."
        )
    return axes


def in_scope(axes: Axes) -> Axes:
    """Those of `axes` that a ``shard_map``, ``pmap`` or ``vmap`` around the caller has named."""

    def is_bound(axis: Hashable) -> bool:
        try:
            return lax.axis_size(axis) > 0
        except NameError:
            return False

    return tuple(filter(is_bound, axes))


def split_axes(tree: PyTree, axis_name: AxisName, shared: Axes = ()) -> Axes:
    """The axes over which `tree` holds different pieces of a whole: among the named ones, or else among all.

    It is known to be the same along the `shared` ones.
    """
    varying = varying_axes(tree)
    if axis_name is not None:
        named = without(named_axes(axis_name), shared)
        return among(named, varying + untracked(named))
    if unknown := untracked(without(manual_axes(), shared)):
        raise ValueError(
            f"JAX cannot tell what varies over {unknown} under pmap or check_vma=False. Pass axis_name=, naming the "
            "axes that split the batch, or axis_name=() for this device's own value."
        )
    return varying


def vary(tree: Tree, axes: Axes) -> Tree:
    """`tree`, with every leaf typed as varying over `axes`. This moves no data."""
    tracked = without(axes, untracked(axes))

    def cast(leaf: jax.Array) -> jax.Array:
        missing = without(tracked, varying_axes(leaf))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree) if tracked else tree


def vary_alike(tree: Tree, axes: Axes = ()) -> Tree:
    """`tree`, with every leaf varying over `axes` and all that any leaf does.

    Put before a custom derivative, it has autodiff sum each gradient over the axes that its input lacked.
    """
    return vary(tree, union(varying_axes(tree), axes))


def psum(tree: Tree, axes: Axes) -> Tree:
    """The sum of every device's `tree`, constant leaves included."""
    return lax.psum(vary(tree, axes), axes) if axes else tree


def is_first(axes: Axes) -> jax.Array | bool:
    """Whether this device is the first along `axes`: the one that speaks for a value that all of them hold."""
    return lax.axis_index(axes) == 0 if axes else True


def settle(update: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """`tree`, typed as varying over every axis that repeating `update` would make it vary over."""
    while manual_axes() and jax.tree.leaves(tree):
        axes = [varying_axes(leaf) for leaf in jax.tree.leaves(jax.eval_shape(update, tree))]
        leaves, structure = jax.tree.flatten(tree)
        if not any(map(without, axes, map(varying_axes, leaves))):
            break
        tree = jax.tree.unflatten(structure, map(vary, leaves, axes))
    return tree


def one_copy(copies: jax.Array, like: jax.Array) -> jax.Array:
    """`copies`, typed as varying over no more axes than `like`. Its values must be equal along the others."""
    axes = without(varying_axes(copies), varying_axes(like))
    if not axes:
        return copies
    # A sum, because pmax may lose a NaN.
    return lax.psum(jnp.where(is_first(axes), copies, jnp.zeros_like(copies)), axes).astype(copies.dtype)
