"""The JAX primitive that carries every `Op`, and chooses its implementation when the program is lowered.

``lax.platform_dependent`` would trace every kernel for every user and cannot see the GPU's generation, and
``custom_vjp`` would rule out forward mode. Here transformations see only what an operation declares.
"""

import dataclasses
import functools
import hashlib
import inspect
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import jax
from jax._src import dispatch
from jax._src.core import JaxprEqn, Primitive, ShapedArray  # importing jax.extend would import Pallas
from jax.interpreters import ad, batching, partial_eval
from jax.tree_util import PyTreeDef

from jaxloss.core import mesh
from jaxloss.core.types import PyTree
from jaxloss.ops import mapping, partition
from jaxloss.ops.mapping import Shaped
from jaxloss.ops.op import Op, Site
from jaxloss.ops.partition import Arrays, Dims, Split
from jaxloss.ops.target import Target, register_lowering

_Leaves: TypeAlias = Sequence[jax.Array | None]
_Tangents: TypeAlias = Sequence[jax.Array | ad.Zero]


def apply(op: Op, inputs: PyTree) -> PyTree:
    """The results of `op`, under any transformation and on any mesh."""
    inputs = jax.tree.map(jax.numpy.asarray, inputs)  # under disable_jit, Python scalars get this far
    leaves, tree = jax.tree.flatten(mesh.vary_alike(inputs, sum(op.manual_split().values(), ())))
    call = Call(op, tree)
    return call.result_tree(leaves).unflatten(_op_p.bind(*leaves, call=call))


@dataclasses.dataclass(frozen=True)
class Call:
    """The primitive's parameter: an operation, the structure of its inputs, and the ``vmap`` axes around it."""

    op: Op
    tree: PyTreeDef
    levels: mapping.Levels = ()

    def element_types(self, leaves: Sequence[Shaped]) -> PyTree:
        """The inputs' shapes and dtypes, without the axes of ``vmap``."""
        depths = (sum(level[i] for level in self.levels) for i in range(len(leaves)))
        types = (jax.ShapeDtypeStruct(x.shape[depth:], x.dtype) for x, depth in zip(leaves, depths, strict=True))
        return self.tree.unflatten(types)

    def result_tree(self, leaves: Sequence[Shaped]) -> PyTreeDef:
        return jax.tree.structure(self.op.result_types(self.element_types(leaves)))

    def dims(self, leaves: Sequence[Shaped]) -> tuple[list[Dims], list[Dims]]:
        """The dimensions of each input and each result, with those of ``vmap``."""
        inputs = self.element_types(leaves)
        in_dims, out_dims = map(_parse, self.op.dims(inputs), (inputs, self.op.result_types(inputs)))
        batch = {f"batch{depth}": level for depth, level in enumerate(self.levels)}
        in_dims = [(*(name for name, level in batch.items() if level[i]), *dims) for i, dims in enumerate(in_dims)]
        return in_dims, [(*batch, *dims) for dims in out_dims]

    def flops(self, *types: Shaped) -> int:
        """What `jaxloss.count_flops` charges."""
        return math.prod(mapping.batch_shape(self.levels, types)) * self.op.flops(self.element_types(types))


def _parse(names: PyTree, types: PyTree) -> list[Dims]:
    def of_leaf(text: str, leaf: Shaped) -> Dims:
        words = text.split()
        tokens = partition.token_dims(leaf.ndim - len(words) + 1) if words[:1] == ["..."] else ()
        return (*tokens, *(None if word == "_" else word for word in words if word != "..."))

    return list(map(of_leaf, _for_each_leaf(names, types), jax.tree.leaves(types)))


def _for_each_leaf(prefix: PyTree, tree: PyTree) -> list:
    """What `prefix` has for each leaf of `tree`, ``None`` included."""
    structure: PyTreeDef = jax.tree.structure(tree)
    return structure.flatten_up_to(jax.tree.broadcast(prefix, tree, is_leaf=lambda x: x is None))


def _result_types(*types: ShapedArray, call: Call) -> list[ShapedArray]:
    in_dims, out_dims = call.dims(types)
    batch = mapping.batch_shape(call.levels, types)
    results = jax.tree.leaves(call.op.result_types(call.element_types(types)))
    shardings = partition.shardings(mesh.mesh_of(*types), out_dims, partition.explicit_split(in_dims, types))
    return [
        types[0].update(shape=(*batch, *result.shape), dtype=result.dtype, weak_type=False, sharding=sharding)
        for result, sharding in zip(results, shardings, strict=True)
    ]


def _batch(arrays: Arrays, axes: Sequence[int | None], *, call: Call) -> tuple[Arrays, list[int]]:
    mapped = tuple(axis is not None for axis in axes)
    levels = (mapped, *call.levels)
    if call.op.treats_tokens_apart() and not call.levels:
        inputs = call.tree.unflatten(arrays)
        names = _for_each_leaf(call.op.dims(inputs)[0], inputs)
        if all(name.startswith("...") for name in itertools.compress(names, mapped)):  # only more tokens
            mapped, levels = tuple(name.startswith("...") for name in names), ()
    in_front = jax.vmap(lambda *arrays: arrays, tuple(axes), tuple(0 if flag else None for flag in mapped))(*arrays)
    results = _op_p.bind(*in_front, call=Call(call.op, call.tree, levels))
    return results, [0] * len(results)


def _jvp(arrays: Arrays, tangents: _Tangents, *, call: Call) -> tuple[Arrays, _Tangents]:
    def element(*leaves: jax.Array | None) -> tuple[_Leaves, _Leaves]:
        results, found = call.op.jvp(*map(call.tree.unflatten, (leaves[: len(arrays)], leaves[len(arrays) :])))
        return jax.tree.leaves(results), _for_each_leaf(found, results)

    given = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    results, found = mapping.vectorized(element, tuple(level + level for level in call.levels))(*arrays, *given)
    zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [zero if tangent is None else tangent for tangent, zero in zip(found, zeros, strict=True)]


def _transpose(cotangents: _Tangents, *args: jax.Array | ad.UndefinedPrimal, call: Call) -> _Leaves:
    count, types = len(args), [x.aval if isinstance(x, ad.UndefinedPrimal) else jax.typeof(x) for x in args]
    arrays = [None if isinstance(x, ad.UndefinedPrimal) else x for x in args]
    given = [None if isinstance(cotangent, ad.Zero) else cotangent for cotangent in cotangents]
    if not jax.tree.leaves(given):
        return [None] * count

    def element(*leaves: jax.Array | None) -> _Leaves:
        inputs, results = call.tree.unflatten(leaves[:count]), call.result_tree(types).unflatten(leaves[count:])
        return _for_each_leaf(call.op.transpose(inputs, results), call.element_types(types))

    def finish(index: int, cotangent: jax.Array) -> jax.Array:
        shared = tuple(depth for depth, level in enumerate(call.levels) if not level[index])
        return partition.sharded_like(cotangent.sum(shared).astype(types[index].dtype), types[index])

    found = mapping.vectorized(element, tuple(level + (True,) * len(given) for level in call.levels))(*arrays, *given)
    return [None if cotangent is None else finish(index, cotangent) for index, cotangent in enumerate(found)]


def _prune(used: list[bool], *rest: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    eqn = rest[-1]  # JAX 0.12.2 passes the live inputs before it
    call, types = eqn.params["call"], [var.aval for var in eqn.invars]
    if not any(used):
        return [False] * len(types), None
    op = call.op.pruned((results := call.result_tree(types)).unflatten(used))
    kept = [result is not None for result in results.flatten_up_to(op.result_types(call.element_types(types)))]
    outvars = list(itertools.compress(eqn.outvars, kept))
    return [True] * len(types), eqn.replace(params={"call": Call(op, call.tree, call.levels)}, outvars=outvars)


def _lower(target: Target, *arrays: jax.Array, call: Call) -> Arrays:
    site = Site(target, mapping.batch_shape(call.levels, arrays), split={})
    row = call.op.choose(site, call.element_types(arrays))

    def on_device(split: Split, *shards: jax.Array) -> list[jax.Array]:
        run = functools.partial(row.run, call.op, site._replace(split=split))
        return jax.tree.leaves(row.vmap(lambda *leaves: run(call.tree.unflatten(leaves)), call.levels)(*shards))

    (in_dims, out_dims), manual = call.dims(arrays), call.op.manual_split()
    asks_xla = row.needs_shards and target.has_custom_partitioning
    identity = repr((call, target, _source_digest(inspect.getfile(type(call.op))))) if asks_xla else None
    return partition.on_shards(
        on_device, arrays, in_dims=in_dims, out_dims=out_dims, manual=manual, check_vma=False, identity=identity
    )


@functools.cache
def _source_digest(operation: str) -> bytes:
    """Tells the code beside an `operation`'s file from another release's, in a compilation cache that both use."""
    folders = Path(operation).parent, Path(__file__).parent, Path(__file__).parents[1] / "core"
    sources = sorted(path for folder in folders for path in folder.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


_op_p = Primitive("jaxloss_op")
_op_p.multiple_results = True
_op_p.def_abstract_eval(_result_types)
dispatch.simple_impl(_op_p)
batching.primitive_batchers[_op_p] = _batch
ad.primitive_jvps[_op_p] = _jvp
ad.primitive_transposes[_op_p] = _transpose
partial_eval.dce_rules[_op_p] = _prune
register_lowering(_op_p, _lower)
