"""Running a function on each device's shard of its arguments, however the caller has sharded them.

| The mesh's axes are | The shards come from |
|---|---|
| manual | the caller's own ``shard_map`` |
| Explicit | a ``shard_map``, laid out as the arguments' types say |
| Auto, or some of them are | XLA: it partitions plain jnp by itself, and the rest through ``custom_partitioning`` |
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxloss.core import mesh
from jaxloss.core.types import Axes, PyTree
from jaxloss.ops.mapping import Shaped
from jaxloss.ops.target import without_mesh

Dims: TypeAlias = tuple[str | None, ...]
Split: TypeAlias = Mapping[str, Axes]
Arrays: TypeAlias = tuple[jax.Array, ...]


def on_shards(
    local: Callable[..., Sequence[jax.Array]],
    args: Sequence[PyTree],
    *,
    in_dims: Sequence[Dims],
    out_dims: Sequence[Dims],
    manual: Split | None = None,
    check_vma: bool = True,
    identity: str | None = None,
) -> Arrays:
    """Call ``local(split, *shards)`` on every device, and put its results together.

    Args:
      local: returns a tuple of arrays, and closes over no tracer. ``split[dim]`` are the mesh axes that split ``dim``.
        Its arguments all vary over the same axes, and its results are made to. An argument may also be ``None``, or a
        pytree of arrays that share their dimensions.
      in_dims: a name for each dimension of each argument, or ``None`` for one that `local` needs whole. Where two
        dimensions ask for one mesh axis, the first gets it.
      out_dims: the same for the results. Each result is summed over the split dimensions that it lacks.
      manual: dimensions that the caller's own ``shard_map`` has split. They reach `local` in ``split``, and sums over
        them are left to the caller.
      check_vma: false if nothing is differentiated, so that `local` need not say what varies over which axis.
      identity: given, Auto axes go through ``custom_partitioning``, and this text stands for `local` in the key of
        the compilation cache. Only a primitive's lowering can ask for that.
    """
    outer = {dim: (manual or {}).get(dim, ()) for dims in in_dims for dim in dims if dim}
    args = mesh.vary_alike(tuple(args), sum(outer.values(), ()))
    leaves, structure = jax.tree.flatten(args)
    leaf_dims = [dims for dims, arg in zip(in_dims, args, strict=True) for _ in jax.tree.leaves(arg)]

    def summed(split: Split, *shards: jax.Array) -> Arrays:
        axes = mesh.varying_axes(shards)
        real = {dim: tuple(a for a in outer[dim] + split.get(dim, ()) if jax.lax.axis_size(a) > 1) for dim in outer}
        results = local(real, *jax.tree.unflatten(structure, mesh.vary(shards, axes)))
        return tuple(
            mesh.psum(result, sum((split[dim] for dim in split if dim not in dims), ()))
            for result, dims in zip(mesh.vary(tuple(results), axes), out_dims, strict=True)
        )

    over_auto_axes: Callable[..., Arrays] = functools.partial(summed, {})
    if identity is not None:
        over_auto_axes = functools.partial(_custom_partitioned, summed, leaf_dims, out_dims, identity)
    types = [jax.typeof(leaf) for leaf in leaves]
    if not any(type_.sharding.spec.reduced or any(type_.sharding.spec) for type_ in types):
        return over_auto_axes(*leaves)

    device_mesh, split = mesh.mesh_of(*types), explicit_split(leaf_dims, types)
    operands, results = shardings(device_mesh, leaf_dims, split), shardings(device_mesh, out_dims, split)
    if mesh.has_auto_axes(device_mesh):
        # A shard_map over the Explicit axes alone would be partly manual, where XLA aborts on some gathers.
        return jax.sharding.auto_axes(over_auto_axes, axes=device_mesh.explicit_axes, out_sharding=results)(*leaves)
    return jax.shard_map(
        functools.partial(summed, split),
        mesh=device_mesh,
        in_specs=tuple(sharding.spec for sharding in operands),
        out_specs=tuple(sharding.spec for sharding in results),
        # Naming every axis would clash with a vmap over one of them.
        axis_names=set(mesh.without(device_mesh.axis_names, device_mesh.manual_axes)) if mesh.manual_axes() else set(),
        check_vma=check_vma and not mesh.untracked(mesh.manual_axes()),
    )(*map(jax.reshard, leaves, operands))


def token_dims(rank: int) -> Dims:
    """Names for the leading dimensions, which `local` treats alike."""
    return tuple(f"tokens{i}" for i in range(rank))


def sharded_like(array: jax.Array, type_: jax.core.ShapedArray) -> jax.Array:
    """`array` with the Explicit sharding of `type_`, as a gradient must have its input's."""
    return jax.reshard(array, type_.sharding) if jax.typeof(array).sharding.spec != type_.sharding.spec else array


def explicit_split(in_dims: Sequence[Dims], types: Sequence[Shaped]) -> Split:
    """The mesh axes of each dimension that `types` show to be split, and evenly so."""
    split: dict[str, Axes] = {}
    for dims, type_ in zip(in_dims, types, strict=True):
        if not isinstance(sharding := type_.sharding, NamedSharding):
            continue
        for dim, size, entry in zip(dims, type_.shape, sharding.spec.partitions, strict=False):
            if dim and entry and dim not in split:
                axes = mesh.without(entry if isinstance(entry, tuple) else (entry,), sum(split.values(), ()))
                if axes and size % math.prod(sharding.mesh.shape[axis] for axis in axes) == 0:
                    split[dim] = axes
    return split


def shardings(device_mesh: Mesh | AbstractMesh, all_dims: Sequence[Dims], split: Split) -> tuple[NamedSharding, ...]:
    specs = (PartitionSpec(*(split.get(dim) if dim else None for dim in dims)) for dims in all_dims)
    return tuple(NamedSharding(device_mesh, spec) for spec in specs)


def _custom_partitioned(
    summed: Callable, in_dims: Sequence[Dims], out_dims: Sequence[Dims], identity: str, *args: jax.Array
) -> Arrays:
    # XLA is given only the address of the body, and the flag that makes such a program cacheable removes even that.
    # So a digest of the body's identity travels as one more operand, which nothing reads.
    in_dims = [*in_dims, (None,)]

    def body(split: Split, *shards: jax.Array) -> Arrays:
        return summed(split, *shards[:-1])

    def partition(device_mesh: Mesh, types: Sequence[Shaped], _: object) -> tuple[object, ...]:
        split = explicit_split(in_dims, types)
        results, operands = shardings(device_mesh, out_dims, split), shardings(device_mesh, in_dims, split)
        return device_mesh, without_mesh(functools.partial(body, split)), results, operands

    unnamed = (f"whole{i}" for i in itertools.count())
    factors = [[[dim or next(unnamed) for dim in dims] for dims in side] for side in (in_dims, out_dims)]
    rule = " -> ".join(", ".join(" ".join(dims) for dims in side) for side in factors)
    # custom_partitioning refuses a body with constants, and jit keeps them inside.
    call = custom_partitioning(jax.jit(lambda *args: body({}, *args)))
    call.def_partition(partition, sharding_rule=rule)
    return call(*args, jax.numpy.asarray(np.frombuffer(hashlib.sha256(identity.encode()).digest(), np.uint32)))
