"""The router's operations, and which implementation of each runs where."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.core.checks import accumulation_dtype
from jaxloss.core.types import PyTree
from jaxloss.ops import mapping
from jaxloss.ops.op import Implementation, ImplementationName, Op, Site, has_work, tangent_of
from jaxloss.ops.partition import sharded_like
from jaxloss.ops.primitive import apply
from jaxloss.ops.router import axis, cpu, reference
from jaxloss.ops.router.contract import Request, Routing, Statistics, sum_dtype

_Inputs: TypeAlias = tuple[PyTree, ...]

# What the kernels hold in registers without spilling, and so where they are the default.
_SERVED_EXPERTS, _SERVED_TOP_K = range(8, 513), range(17)
MOST_EXPERTS = 2048  # for a kernel that is asked for by name
_FEW_LOGITS = 2**13  # too few for chunks to pay


def router_statistics(
    request: Request, implementation: ImplementationName, groups: int, routing: Routing
) -> Statistics:
    """The statistics of `routing`, whose first `groups` dimensions are summed apart."""
    if groups:
        return jax.vmap(functools.partial(router_statistics, request, implementation, groups - 1))(routing)
    return apply(RouterStatistics(implementation, request), (routing,))


def top_k_mask(logits: jax.Array, top_k: int | None) -> jax.Array:
    """Whether each logit is among its token's `top_k` largest."""
    return apply(TopKMask(None, Request(top_k=top_k)), (lax.stop_gradient(logits),))


def column_sums(rows: jax.Array, implementation: ImplementationName) -> jax.Array:
    """``rows.sum(0)``, in 32 bits or more."""
    return apply(ColumnSums(implementation), (rows,))


def kernels_can_take(x: jax.Array) -> bool:
    loadable = x.dtype.kind in "biu" or x.dtype.name in ("bfloat16", "float16", "float32", "float64")
    return loadable and x.shape[-1] <= MOST_EXPERTS


@dataclasses.dataclass(frozen=True)
class _RouterOp(Op):
    """An operation whose first array is ``[*tokens, experts]``. Unless it says otherwise, it gives `Statistics`."""

    definition: ClassVar[Callable[..., PyTree]]
    """``definition(request, *inputs, experts)``, in jnp."""
    kernel: ClassVar[str]
    """The name of ``kernel(request, *inputs, mosaic)`` in `mosaic_gpu`, which is slow to import."""

    request: Request = Request()  # noqa: RUF009

    def result_types(self, inputs: _Inputs) -> PyTree:
        (logits, _, choices), (score, top_k, z) = inputs[0], self.request
        experts, dtype = logits.shape[-1:], accumulation_dtype(logits.dtype)
        probabilities = jax.ShapeDtypeStruct(experts, dtype) if score else None
        counts = jax.ShapeDtypeStruct(experts, jnp.int32) if top_k or choices is not None else None
        return Statistics._make([probabilities, counts, jax.ShapeDtypeStruct((1,), dtype) if z else None])

    def dims(self, inputs: _Inputs) -> tuple[PyTree, PyTree]:
        return "... _", "... _"  # sums and their cotangents have no dimensions for the dots

    def jvp(self, inputs: _Inputs, tangents: _Inputs) -> tuple[PyTree, PyTree]:
        results, found = apply(self, inputs), tangent_of(self.in_jnp, inputs, tangents)
        return results, jax.tree.map(lambda tangent, x: sharded_like(tangent, jax.typeof(x)), found, results)

    def in_jnp(self, *inputs: PyTree) -> PyTree:
        """The definition, in a form that JAX can differentiate."""
        return self.definition(self.request, *inputs, axis.ExpertAxis())


def _with_flat_tokens(function: Callable[..., PyTree], inputs: _Inputs) -> PyTree:
    """`function` of arrays that are ``[groups, tokens, ...]``. Those of the first one's rank have a row per token."""
    shape = jax.tree.leaves(inputs)[0].shape
    flat = jax.tree.map(lambda x: x.reshape(len(x), -1, x.shape[-1]) if x.ndim == len(shape) else x, inputs)
    return jax.tree.map(lambda x: x.reshape(shape) if x.ndim == 3 else x, function(*flat))


def _run_reference(op: _RouterOp, site: Site, inputs: _Inputs) -> PyTree:
    """With the way to find the top k that is the least work for XLA on this platform."""
    ranking: axis.ExpertAxis = axis.TwoPasses()
    if site.target.platform == "cpu":  # XLA would gather the input of its top_k
        ranking = axis.Sorted() if _is_few(site, inputs) and not site.target.auto_axes else axis.Vectorized()
    return op.definition(op.request, *inputs, ranking if op.request.top_k else axis.ExpertAxis())


def _run_in_chunks(op: _RouterOp, site: Site, inputs: tuple[Routing]) -> Statistics:
    return _with_flat_tokens(functools.partial(cpu.statistics, op.request), inputs)


def _run_kernel(op: _RouterOp, site: Site, inputs: _Inputs) -> PyTree:
    from jaxloss.ops.mosaic import Mosaic  # importing Pallas is slow
    from jaxloss.ops.router import mosaic_gpu

    mosaic = Mosaic.on(site.target, op.implementation)
    if jax.tree.leaves(inputs)[0].size == 0:  # there is nothing to launch
        return jax.vmap(op.in_jnp)(*inputs)
    kernel = functools.partial(getattr(mosaic_gpu, op.kernel), op.request)
    return _with_flat_tokens(functools.partial(mosaic.run, kernel), inputs)


def _kernel_suits(op: _RouterOp, site: Site, inputs: _Inputs) -> bool:
    x = jax.tree.leaves(inputs)[0]
    if site.target.generation != 9 or not has_work(site, x) or not kernels_can_take(x):
        return False
    # A group is padded to a whole tile, which would multiply the work on many short sequences.
    many_short = math.prod(site.batch) > 256 and x.size < 1024
    fits = x.shape[-1] in _SERVED_EXPERTS and (op.request.top_k or 0) in _SERVED_TOP_K
    return fits and not many_short and x.dtype.itemsize <= 4


def _chunks_suit(op: _RouterOp, site: Site, inputs: tuple[Routing]) -> bool:
    # Chunks pay for counting. XLA takes scores alone at least as fast by itself.
    counts = op.result_types(inputs).counts is not None
    return site.target.platform == "cpu" and counts and has_work(site, inputs[0].logits) and not _is_few(site, inputs)


def _is_few(site: Site, inputs: _Inputs) -> bool:
    logits = jax.tree.leaves(inputs)[0]
    return has_work(site, logits) and math.prod(site.batch) * logits.size <= _FEW_LOGITS


_KERNEL = Implementation("pallas", _run_kernel, _kernel_suits, needs_shards=True, vmap=mapping.as_groups)
_INTERPRETED_KERNEL = Implementation("interpret", _run_kernel, vmap=mapping.as_groups)
_CPU_CHUNKS = Implementation("xla", _run_in_chunks, _chunks_suit, needs_shards=True, vmap=mapping.as_groups)
_REFERENCE = Implementation("xla", _run_reference)


class RouterStatistics(_RouterOp):
    """From `Routing` to `Statistics`."""

    definition, kernel = staticmethod(reference.statistics), "statistics"
    implementations = _KERNEL, _CPU_CHUNKS, _REFERENCE, _INTERPRETED_KERNEL

    def pruned(self, used: Statistics) -> "RouterStatistics":
        """A step's first sweep needs only the counts, and a loss against a given load only the probabilities."""
        score, top_k, _ = self.request
        request = Request(score if used.probabilities else None, top_k if used.counts else None, bool(used.z))
        return RouterStatistics(self.implementation if any(request) else "xla", request)  # no kernel counts choices

    def jvp(self, inputs: _Inputs, tangents: _Inputs) -> tuple[Statistics, Statistics]:
        derivative = _RouterTangent(self.implementation, self.request._replace(top_k=None))
        return apply(self, inputs), apply(derivative, (inputs[0]._replace(choices=None), tangents[0].logits))


class _RouterTangent(_RouterOp):
    """Forward mode, which runs in jnp. Reverse mode transposes it to the gradient, and so saves only the logits."""

    definition = staticmethod(reference.tangent)
    implementations = (_REFERENCE._replace(name=None),)  # `implementation` is kept for the gradient

    def transpose(self, inputs: _Inputs, cotangents: Statistics) -> _Inputs:
        return None, apply(_RouterGradient(self.implementation, self.request), (inputs[0], cotangents))


class _RouterGradient(_RouterOp):
    """From `Routing` and the cotangent of its `Statistics` to that of the logits."""

    definition, kernel = staticmethod(reference.gradient), "gradient"
    implementations = _KERNEL, _REFERENCE, _INTERPRETED_KERNEL

    def result_types(self, inputs: _Inputs) -> jax.Array:
        return inputs[0].logits

    def in_jnp(self, *inputs: PyTree) -> jax.Array:
        # The mask is applied here, because the reference may apply it to bits, which have no derivative.
        (logits, mask, _), cotangent = inputs
        return reference.masked(super().in_jnp(Routing(reference.masked(logits, mask)), cotangent), mask)


class TopKMask(_RouterOp):
    """From logits to booleans of their shape."""

    definition = staticmethod(lambda request, x, experts: experts.is_top_k(reference.as_rounded(x), request.top_k))
    implementations = (_REFERENCE,)

    def result_types(self, inputs: _Inputs) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(inputs[0].shape, bool)


class ColumnSums(_RouterOp):
    """From ``[rows, columns]`` to ``[columns]``."""

    definition, kernel = staticmethod(lambda request, rows, experts: reference.column_sums(rows)), "column_sums"
    # On an H100, XLA's own reduction was the faster at every size.
    implementations = _REFERENCE, _KERNEL, _INTERPRETED_KERNEL

    def result_types(self, inputs: _Inputs) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(inputs[0].shape[-1:], sum_dtype(inputs[0].dtype))
