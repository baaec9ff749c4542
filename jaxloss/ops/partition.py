"""Running a function on each device's shard of its arguments, however the caller has sharded them.

XLA cannot partition a kernel or a data-dependent loop, and would gather their inputs on every device.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.custom_batching import custom_vmap
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from jaxloss.core import mesh
from jaxloss.core.mesh import Axes

Dims: TypeAlias = tuple[str | None, ...]
Split: TypeAlias = Mapping[str, Axes]
Arrays: TypeAlias = tuple[jax.Array, ...]


def on_shards(
    local: Callable[..., Sequence[jax.Array]],
    args: Sequence[Any],
    *,
    in_dims: Sequence[Dims],
    out_dims: Sequence[Dims],
    manual: Split | None = None,
    opaque: bool = True,
) -> Arrays:
    """Call ``local(split, *shards)`` on every device, and put its results together.

    Unless `opaque` is false it is not differentiable: call it from the rules of a ``custom_jvp`` or ``custom_vjp``.

    Args:
      local: returns a tuple of arrays, and closes over none. ``split[dim]`` are the mesh axes that split ``dim``. Its
        arguments all vary over the same axes, and its results are made to. An argument may also be ``None``, or a
        pytree of arrays that share their dimensions.
      in_dims: a name for each dimension of each argument, or ``None`` for one that `local` needs whole. Where two
        dimensions ask for one mesh axis, the first gets it.
      out_dims: the same for the results. Each result is summed over the split dimensions that it lacks.
      manual: dimensions that the caller's own ``shard_map`` has split. They reach `local` in ``split``, and sums over
        them are left to the caller.
      opaque: false if XLA can partition `local` over Auto axes by itself. It has to inside a partly manual
        ``shard_map``, where ``custom_partitioning`` does not work.
    """
    names = {dim for dims in in_dims for dim in dims if dim}
    outer = {dim: (manual or {}).get(dim, ()) for dim in names}
    args = mesh.vary_alike(tuple(args), sum(outer.values(), ()))
    leaves, structure = jax.tree.flatten(args)
    leaf_dims = [dims for dims, arg in zip(in_dims, args, strict=True) for _ in jax.tree.leaves(arg)]

    def of_leaves(split: Split, *shards: jax.Array) -> Sequence[jax.Array]:
        return local(split, *jax.tree.unflatten(structure, shards))

    return _on_shards(of_leaves, leaf_dims, out_dims, outer, opaque, *leaves)


def token_dims(rank: int) -> Dims:
    """Names for the leading dimensions, which `local` treats alike."""
    return tuple(f"tokens{i}" for i in range(rank))


def mesh_of(*arrays: jax.Array) -> jax.sharding.AbstractMesh:
    """The mesh in the arrays' types, or else the one in scope, which may be empty."""
    grids = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((grid for grid in grids if not grid.empty), jax.sharding.get_abstract_mesh())


def sharded_like(array: jax.Array, model: jax.Array) -> jax.Array:
    """`array` with the Explicit sharding of `model`, as a gradient must have its input's."""
    sharding = jax.typeof(model).sharding
    return jax.reshard(array, sharding) if jax.typeof(array).sharding.spec != sharding.spec else array


def _on_shards(
    local: Callable, in_dims: Sequence[Dims], out_dims: Sequence[Dims], outer: Split, opaque: bool, *args: jax.Array
) -> Arrays:
    def whole(split: Split, *shards: jax.Array) -> Arrays:
        axes = mesh.varying_axes(shards)
        real = {dim: tuple(a for a in outer[dim] + split.get(dim, ()) if jax.lax.axis_size(a) > 1) for dim in outer}
        results = local(real, *mesh.vary(shards, axes))
        return tuple(
            mesh.psum(result, sum((split[dim] for dim in split if dim not in dims), ()))
            for result, dims in zip(mesh.vary(tuple(results), axes), out_dims, strict=True)
        )

    def call(*args: jax.Array) -> Arrays:
        shardings = [jax.typeof(arg).sharding for arg in args]
        if any(any(sharding.spec) for sharding in shardings):
            return _over_explicit_axes(whole, in_dims, out_dims, _assign(in_dims, args, shardings), args)
        if not opaque or mesh.manual_axes() or mesh_of(*args).are_all_axes_explicit:
            return whole({}, *args)
        return _over_auto_axes(whole, in_dims, out_dims, args)

    def batched(size: int, is_batched: list[bool], *args: jax.Array) -> tuple[Arrays, tuple[bool, ...]]:
        def each(split: Split, *shards: jax.Array) -> Arrays:
            return jax.vmap(functools.partial(local, split), [0 if b else None for b in is_batched])(*shards)

        dim = f"batch{len(outer)}"
        new_in = [(dim, *dims) if b else dims for dims, b in zip(in_dims, is_batched, strict=True)]
        new_out = [(dim, *dims) for dims in out_dims]
        return _on_shards(each, new_in, new_out, {**outer, dim: ()}, opaque, *args), (True,) * len(out_dims)

    if not opaque:
        return call(*args)
    mappable = custom_vmap(call)  # custom_partitioning has no vmap rule
    mappable.def_vmap(batched)
    return mappable(*args)


def _assign(in_dims: Sequence[Dims], args: Sequence[Any], shardings: Sequence[Any]) -> Split:
    """The mesh axes of each dimension that is split, and evenly so."""
    split: dict[str, Axes] = {}
    for dims, arg, sharding in zip(in_dims, args, shardings, strict=True):
        for dim, size, entry in zip(dims, arg.shape, getattr(sharding, "spec", ()), strict=False):
            if dim and entry and dim not in split:
                axes = mesh.without(entry if isinstance(entry, tuple) else (entry,), sum(split.values(), ()))
                if axes and size % math.prod(sharding.mesh.shape[axis] for axis in axes) == 0:
                    split[dim] = axes
    return split


def _specs(all_dims: Sequence[Dims], split: Split) -> tuple[PartitionSpec, ...]:
    return tuple(PartitionSpec(*(split.get(dim) if dim else None for dim in dims)) for dims in all_dims)


def _over_explicit_axes(
    whole: Callable, in_dims: Sequence[Dims], out_dims: Sequence[Dims], split: Split, args: Arrays
) -> Arrays:
    grid = mesh_of(*args)
    in_specs = _specs(in_dims, split)
    args = tuple(jax.reshard(arg, NamedSharding(grid, spec)) for arg, spec in zip(args, in_specs, strict=True))
    return jax.shard_map(
        functools.partial(whole, split),
        mesh=grid,
        in_specs=in_specs,
        out_specs=_specs(out_dims, split),
        # Naming every axis would clash with a vmap over one of them.
        axis_names=set() if grid.are_all_axes_explicit else set(grid.explicit_axes),
        check_vma=not mesh.untracked(mesh.manual_axes()),
    )(*args)


def _over_auto_axes(whole: Callable, in_dims: Sequence[Dims], out_dims: Sequence[Dims], args: Arrays) -> Arrays:
    def partition(grid: jax.sharding.Mesh, shapes: Any, results: Any) -> tuple[Any, ...]:
        split = _assign(in_dims, shapes, [shape.sharding for shape in shapes])
        results, shapes = (
            tuple(NamedSharding(grid, spec) for spec in _specs(dims, split)) for dims in (out_dims, in_dims)
        )
        return grid, functools.partial(whole, split), results, shapes

    unnamed = (f"whole{i}" for i in itertools.count())
    factors = [[[dim or next(unnamed) for dim in dims] for dims in side] for side in (in_dims, out_dims)]
    rule = " -> ".join(", ".join(" ".join(dims) for dims in side) for side in factors)
    call = custom_partitioning(lambda *args: whole({}, *args))
    call.def_partition(partition, sharding_rule=rule)
    return call(*args)
