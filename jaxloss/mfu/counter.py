"""Matmul and convolution FLOPs of any function, from its jaxpr."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
from jax import lax

from jaxloss.core import jaxprs
from jaxloss.core.jaxprs import Equation, Program, shape_of
from jaxloss.core.types import PyTree
from jaxloss.mfu.scalars import as_count

# Kernels, host callbacks, foreign calls, and matmuls that have no rule: what they compute cannot be seen.
_OPAQUE = re.compile(r"call|core_map|mpmd_map|dot|matmul")
_Shape = tuple[int, ...]


def count_flops(
    fn: Callable[..., object],
    /,
    *args: PyTree,
    kernel_flops: Mapping[str, int | Callable[..., int]] | None = None,
    **kwargs: PyTree,
) -> int:
    """FLOPs of the matmuls and convolutions in `fn(*args, **kwargs)`, at two per multiply-add. Nothing is run.

    It counts all devices together: a `scan` body once per iteration, a `shard_map` body once per device, and what
    `remat` recomputes a second time. Attention scores count whether they are masked or not. Work that no result depends
    on is left out, but a gradient is charged its whole forward pass even if the loss is dropped.

    Args:
        fn: any function that JAX can trace. For training FLOPs, pass its gradient.
        *args: pytrees of arrays or `jax.ShapeDtypeStruct`s. Other leaves reach `fn` untraced.
        kernel_flops: the FLOPs of one launch of each kernel, by the kernel's name. A figure is a number, or a function
            that gets the kernel's operands, which have a `shape` and a `dtype`. A launch under `vmap` covers the whole
            batch. A Pallas kernel that is not named here is charged its `cost_estimate`.
        **kwargs: like `args`.

    Raises:
        ValueError: naming each part whose FLOPs cannot be known from shapes: a kernel or callback with no figure, a
            `while` loop around a matmul, or a `cond` whose branches differ.

    Examples:
        >>> x, w = jax.ShapeDtypeStruct((8, 16), "float32"), jax.ShapeDtypeStruct((16, 4), "float32")
        >>> count_flops(lambda x, w: x @ w, x, w)
        1024
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")
    if not isinstance(kernel_flops, Mapping | None):
        raise TypeError(f"kernel_flops must map kernels' names to their FLOPs, got {type(kernel_flops).__name__}")
    jaxpr, results_are_known = _trace(fn, args, kwargs)
    counter = _Counter(kernel_flops or {})
    flops = counter.count(jaxpr, _Scope(keeps_dead_code=not results_are_known))
    if counter.unknown:
        raise ValueError(
            f"cannot count {'; '.join(counter.unknown)}. Give a kernel's FLOPs as kernel_flops={{name: flops}}, write "
            "a loop with scan, or use compute_flops_per_token."
        )
    if unused := sorted(set(kernel_flops or ()) - counter.kernels):
        raise ValueError(f"kernel_flops names {unused}, but the kernels that fn runs are {sorted(counter.kernels)}")
    return flops


def _trace(fn: Callable[..., object], args: PyTree, kwargs: PyTree) -> tuple[Program, bool]:
    """`fn`'s jaxpr, and whether its results are all of `fn`'s, which they are not if an object hides some."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape") and not isinstance(leaf, type)}
    returned: list[object] = []

    def call(traced: dict[int, object]) -> list[object]:
        args, kwargs = jax.tree.unflatten(tree, [traced.get(i, leaf) for i, leaf in enumerate(leaves)])
        returned.extend(jax.tree.leaves(fn(*args, **kwargs)))
        given = set(map(id, traced.values()))
        changed = [x for x in jax.tree.leaves((args, kwargs)) if id(x) not in given]  # as an NNX step does in place
        return [x for x in returned + changed if isinstance(x, jax.core.Tracer)]

    jaxpr = jax.make_jaxpr(call)(arrays).jaxpr
    return jaxpr, bool(jaxpr.outvars) and all(hasattr(x, "dtype") or isinstance(x, int | float | str) for x in returned)


class _Scope(NamedTuple):
    """What follows from the transformations that an equation was traced under."""

    keeps_dead_code: bool  # under differentiation
    mapped: bool = False

    def of(self, eqn: Equation) -> "_Scope":
        names = str(eqn.source_info.name_stack)
        # A custom_vmap rule has dealt with the batch already.
        mapped = (self.mapped or "vmap(" in names) and eqn.primitive.name != "custom_vmap_call"
        return _Scope(self.keeps_dead_code or "jvp(" in names, mapped)


class _Counter:
    """Walks jaxprs, and keeps a list of what it could not count."""

    def __init__(self, kernel_flops: Mapping[str, int | Callable[..., int]]) -> None:
        self.unknown: dict[str, None] = {}
        self.kernels: set[str] = set()
        self._kernel_flops = kernel_flops
        self._jax_primitives = jaxprs.jax_primitives()
        self._walk = functools.cache(self._walk_backwards)  # The layers of a model often share one jaxpr.

    def count(self, jaxpr: Program, scope: _Scope) -> int:
        return self._walk(jaxpr, (True,) * len(jaxpr.outvars), scope)[0]

    def _walk_backwards(self, jaxpr: Program, used: tuple[bool, ...], outer: _Scope) -> tuple[int, list[bool]]:
        """The FLOPs that the `used` results need, and which operands they need.

        JAX's own removal of dead code would not do: under `jax.grad` it drops the loss, and the last matmul with it.
        """
        flops, live = 0, {id(var) for var, is_used in zip(jaxpr.outvars, used, strict=True) if is_used}
        for eqn in reversed(jaxpr.eqns):
            scope = outer.of(eqn)
            needed = tuple(scope.keeps_dead_code or id(var) in live for var in eqn.outvars)
            if not any(needed) and not _has_side_effects(eqn):
                continue
            if eqn.primitive.name in jaxprs.PLAIN_CALLS or eqn.primitive.name == "call_hi_primitive":
                (body,) = jaxprs.bodies(eqn)
                inner, is_read = self._walk(body, needed, scope)
                axes = eqn.params["newly_manual_axes"] if eqn.primitive.name == "shard_map" else ()
                flops += inner * math.prod(eqn.params["mesh"].shape[axis] for axis in axes)  # once on each device
                live.update(id(var) for var, read in zip(eqn.invars, is_read, strict=True) if read)
                continue
            for part in [eqn] if all(needed) or _has_side_effects(eqn) else _narrowed(eqn, needed, jaxpr):
                flops += self._equation(part, scope)
                live.update(map(id, part.invars))
        return flops, [id(var) in live for var in jaxpr.invars]

    def _equation(self, eqn: Equation, scope: _Scope) -> int:
        name, params = eqn.primitive.name, eqn.params
        if (flops := _matmul(eqn)) is not None:
            return flops
        if name == "jaxloss_op":  # jaxloss's own operations say what they cost.
            return params["call"].flops(*(var.aval for var in eqn.invars))
        if name == "debug_callback":  # opaque, but no result depends on it
            return 0
        if name == "cond":
            return self._cond(eqn, scope)
        if name == "scan":
            (body,) = jaxprs.bodies(eqn)
            return params["length"] * self.count(jaxprs.without_dead_code(body), scope)
        if name not in jaxprs.CALLS and (_OPAQUE.search(name) or eqn.primitive not in self._jax_primitives):
            return self._kernel(eqn, scope)
        inner = sum(self.count(body, scope) for body in jaxprs.bodies(eqn))
        if name in jaxprs.CALLS or not inner:
            return inner
        return self._report(eqn, f"a {name} that runs its {inner:,} FLOPs an unknown number of times")

    def _cond(self, eqn: Equation, scope: _Scope) -> int:
        branches, platforms = jaxprs.bodies(eqn), eqn.params.get("branches_platforms") or ()
        if None in platforms:
            # lax.platform_dependent computes one thing in several ways, and its default is the portable one.
            branches = [branches[platforms.index(None)]]
        counts = {self.count(branch, scope) for branch in branches}
        if len(counts) > 1:
            return self._report(eqn, f"a cond whose branches take {min(counts):,} to {max(counts):,} FLOPs")
        return counts.pop()

    def _kernel(self, eqn: Equation, scope: _Scope) -> int:
        primitive, operands = eqn.primitive.name, [var.aval for var in eqn.invars]
        name = eqn.params["target_name"] if primitive == "ffi_call" else primitive
        if primitive in jaxprs.KERNELS:
            name = eqn.params.get("name") or jaxprs.bodies(eqn)[0].debug_info.func_name
        self.kernels.add(name)
        if name in self._kernel_flops:
            figure = self._kernel_flops[name]
            return as_count(f"kernel_flops[{name!r}]", figure(*operands) if callable(figure) else figure, minimum=0)
        # vmap scales the estimate of a pallas_call, but not that of a pl.kernel.
        is_stale = scope.mapped and primitive != "pallas_call"
        if primitive in jaxprs.KERNELS and (estimate := eqn.params.get("cost_estimate")) and not is_stale:
            return int(estimate.flops)
        called = "" if name == primitive else f" named {name!r}"
        shapes = ", ".join(str(shape_of(var)) for var in eqn.invars)
        return self._report(eqn, f"the opaque operation {primitive}{called} on [{shapes}]")

    def _report(self, eqn: Equation, what: str) -> int:
        from jax.extend.source_info_util import summarize

        place = summarize(eqn.source_info)
        self.unknown[f"{what} at {place}" if place else what] = None
        return 0


def _has_side_effects(eqn: Equation) -> bool:
    """JAX also records the use of a mesh axis as an effect, which does not keep an equation alive."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def _narrowed(eqn: Equation, needed: tuple[bool, ...], parent: Program) -> list[Equation]:
    """What is left of `eqn` once JAX has removed the results that are not `needed`."""
    operands = list(dict.fromkeys(var for var in eqn.invars if not jaxprs.is_literal(var)))
    results = [var for var, is_needed in zip(eqn.outvars, needed, strict=True) if is_needed]
    alone = parent.replace(
        constvars=[],
        invars=operands,
        outvars=results,
        eqns=[eqn],
        effects=eqn.effects,
        debug_info=parent.debug_info.with_unknown_names(),
    )
    return jaxprs.without_dead_code(alone).eqns


def _matmul(eqn: Equation) -> int | None:
    """The FLOPs of `eqn`, or `None` if it is not a matmul or convolution whose shapes give them."""
    name, params, shapes = eqn.primitive.name, eqn.params, [shape_of(var) for var in eqn.invars]
    if name in ("dot_general", "dot_general_ext", "scaled_dot"):
        return _dot(shapes[0], shapes[1], params["dimension_numbers"])
    if name == "ragged_dot_general":  # Each row meets the matrix of one group only.
        numbers = params["ragged_dot_dimension_numbers"]
        return _dot(shapes[0], shapes[1], numbers.dot_dimension_numbers, numbers.rhs_group_dimensions)
    if name == "scaled_matmul_wrapper":  # [B, M, K] and [B, N, K]
        return 2 * math.prod(shapes[0]) * shapes[1][1]
    if name == "conv_general_dilated":
        return _convolution([*shapes, *map(shape_of, eqn.outvars)], params["dimension_numbers"])
    # With a page table, its ninth operand, the shape of cuDNN's keys does not give their number.
    if name in ("dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper") and not math.prod(shapes[8]):
        query, key, value = shapes[:3]
        keys = key[2 if params["layout"] else 1]  # Layout 0 is BTNH and 1 is BNTH.
        return (4 if "bwd" in name else 2) * math.prod(query[:-1]) * keys * (query[-1] + value[-1])
    return None


def _dot(lhs: _Shape, rhs: _Shape, dimension_numbers: lax.DotDimensionNumbers, groups: Sequence[int] = ()) -> int:
    (_, contracted), (_, batch) = dimension_numbers
    return 2 * math.prod(lhs) * math.prod(n for axis, n in enumerate(rhs) if axis not in (*contracted, *batch, *groups))


def _convolution(shapes: Sequence[_Shape], dimension_numbers: lax.ConvDimensionNumbers) -> int:
    """Along each spatial axis, the two smallest of the input, kernel and output sizes multiply.

    That is kernel × output for a usual convolution and kernel × input for a transposed one. Gradients only permute the
    three sizes, so each costs what the forward pass did, and the zeros that dilate their operands are not charged.
    """
    (_, _, *inputs), (_, in_features, *kernel), (batch, out_features, *outputs) = (
        [shape[axis] for axis in axes] for shape, axes in zip(shapes, dimension_numbers, strict=True)
    )
    taps = math.prod(math.prod(sorted(sizes)[:2]) for sizes in zip(inputs, kernel, outputs, strict=True))
    return 2 * batch * in_features * out_features * taps
