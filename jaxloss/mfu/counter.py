"""Matmul and convolution FLOPs of any function, from its jaxpr."""

import math
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
from jax.interpreters import partial_eval

if TYPE_CHECKING:
    from jax.extend.core import Jaxpr, JaxprEqn

# These run their sub-jaxpr exactly once.
_CALLS = {
    *("jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint", "remat_opt", "run_state"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "custom_partitioning", "linear_call"),
    *("composite", "compute_on", "xla_metadata_call", "cudnn_fusion"),
}
# Kernels, host callbacks, foreign calls, and matmuls that have no rule here: what they compute cannot be seen.
_OPAQUE = re.compile(r"call|core_map|mpmd_map|dot|matmul")
# Opaque, but known to multiply no matrices. The second is the primitive of jaxloss's router losses.
_FREE = {"debug_callback", "router_operation"}


def count_flops(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> int:
    """FLOPs of the matmuls and convolutions in `fn(*args, **kwargs)`, at two per multiply-add. Nothing is run.

    It counts `fn` as written, on all devices together: a `scan` body once per iteration, a `shard_map` body once per
    device, what `remat` recomputes again, and attention scores whether masked or not. Only in a `scan` body is work
    left out that no result depends on.

    Args:
        fn: any function that JAX can trace. For training FLOPs, pass its gradient.
        *args, **kwargs: pytrees of arrays or `jax.ShapeDtypeStruct`s. Other leaves reach `fn` untraced.

    Raises:
        ValueError: naming each part whose FLOPs cannot be known from shapes: an opaque kernel or callback, a `while`
            loop around a matmul, or a `cond` whose branches differ.

    >>> x, w = jax.ShapeDtypeStruct((8, 16), "float32"), jax.ShapeDtypeStruct((16, 4), "float32")
    >>> count_flops(lambda x, w: x @ w, x, w)
    1024
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape") and not isinstance(leaf, type)}

    def call(traced: dict[int, Any]) -> None:
        args, kwargs = jax.tree.unflatten(tree, [traced.get(i, leaf) for i, leaf in enumerate(leaves)])
        fn(*args, **kwargs)

    counter = _Counter()
    flops = counter.count(jax.make_jaxpr(call)(arrays).jaxpr)
    if counter.unknown:
        raise ValueError(
            f"cannot count {'; '.join(counter.unknown)}. Count a version of the function in plain JAX operations, "
            "with scan for its loops, or use compute_flops_per_token."
        )
    return flops


class _Counter:
    """Walks jaxprs, and keeps a list of what it could not count."""

    def __init__(self) -> None:
        self.unknown: dict[str, None] = {}
        self._counts: dict[Jaxpr, int] = {}  # The layers of a model often share one jaxpr.
        self._jax_primitives = _jax_primitives()

    def count(self, jaxpr: "Jaxpr") -> int:
        if jaxpr not in self._counts:
            self._counts[jaxpr] = sum(map(self._equation, jaxpr.eqns))
        return self._counts[jaxpr]

    def _equation(self, eqn: "JaxprEqn") -> int:
        from jax.extend.core import jaxprs_in_params  # Importing jax does not import jax.extend.

        name, params = eqn.primitive.name, eqn.params
        if name in _MULTIPLY_ADDS and not _is_paged_attention(eqn):
            return 2 * _MULTIPLY_ADDS[name](eqn, *_shapes(eqn.invars))
        if name == "jaxloss_op":  # jaxloss's own operations say what they cost.
            return params["call"].flops(*(variable.aval for variable in eqn.invars))
        if name in _FREE:
            return 0
        if name == "cond":
            return self._cond(eqn)
        if name == "scan":
            return params["length"] * self.count(_without_dead_code(params["jaxpr"].jaxpr))
        if name not in _CALLS and (_OPAQUE.search(name) or eqn.primitive not in self._jax_primitives):
            return self._report(eqn, f"the opaque operation {name}")
        inner = sum(map(self.count, jaxprs_in_params(params)))
        if name == "shard_map":
            return math.prod(params["mesh"].shape[axis] for axis in params["newly_manual_axes"]) * inner
        if name in _CALLS or not inner:
            return inner
        return self._report(eqn, f"a {name} that runs its {inner:,} FLOPs an unknown number of times")

    def _cond(self, eqn: "JaxprEqn") -> int:
        branches, platforms = eqn.params["branches"], eqn.params.get("branches_platforms") or ()
        if None in platforms:
            # lax.platform_dependent computes one thing in several ways, and its default is the portable one.
            branches = [branches[platforms.index(None)]]
        counts = {self.count(getattr(branch, "jaxpr", branch)) for branch in branches}
        if len(counts) > 1:
            return self._report(eqn, f"a cond whose branches take {min(counts):,} to {max(counts):,} FLOPs")
        return counts.pop()

    def _report(self, eqn: "JaxprEqn", what: str) -> int:
        from jax.extend.source_info_util import summarize

        self.unknown[f"{what} at {summarize(eqn.source_info)}"] = None
        return 0


def _without_dead_code(body: "Jaxpr") -> "Jaxpr":
    """A loop that only counts labels, as `jaxloss.value_and_grad`'s first does, traces a model that never runs.

    Outside loops dead code stays, so that `jax.grad` is charged its whole forward pass although it drops the loss.
    """
    return partial_eval.dce_jaxpr(body, [True] * len(body.outvars))[0]


def _jax_primitives() -> set[Any]:
    """JAX's own primitives. One from another library, such as Transformer Engine, may hide any number of matmuls."""
    from jax.extend.core import Primitive

    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax._src.")]
    return {value for module in modules for value in vars(module).values() if issubclass(type(value), Primitive)}


_Shape = tuple[int, ...]


def _shapes(variables: Any) -> list[_Shape]:
    return [variable.aval.shape for variable in variables]


def _contraction(lhs: _Shape, rhs: _Shape, dimension_numbers: Any, groups: Any = ()) -> int:
    (_, contracted), (_, batch) = dimension_numbers
    return math.prod(lhs) * math.prod(n for axis, n in enumerate(rhs) if axis not in (*contracted, *batch, *groups))


def _dot(eqn: "JaxprEqn", lhs: _Shape, rhs: _Shape, *_: _Shape) -> int:
    return _contraction(lhs, rhs, eqn.params["dimension_numbers"])


def _ragged_dot(eqn: "JaxprEqn", lhs: _Shape, rhs: _Shape, *_: _Shape) -> int:
    """Each row meets the matrix of one group only."""
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    return _contraction(lhs, rhs, numbers.dot_dimension_numbers, numbers.rhs_group_dimensions)


def _convolution(eqn: "JaxprEqn", lhs: _Shape, rhs: _Shape) -> int:
    """Along each spatial axis, the two smallest of the input, kernel and output sizes multiply.

    That is kernel × output for a usual convolution and kernel × input for a transposed one. Gradients only permute the
    three sizes, so each costs what the forward pass did, and the zeros that dilate their operands are not charged.
    """
    shapes = lhs, rhs, *_shapes(eqn.outvars)
    specs = zip(shapes, eqn.params["dimension_numbers"], strict=True)
    (_, _, *inputs), (_, in_features, *kernel), (batch, out_features, *outputs) = (
        [shape[axis] for axis in spec] for shape, spec in specs
    )
    taps = math.prod(math.prod(sorted(sizes)[:2]) for sizes in zip(inputs, kernel, outputs, strict=True))
    return batch * in_features * out_features * taps


def _is_paged_attention(eqn: "JaxprEqn") -> bool:
    """With a page table, its ninth operand, the shape of cuDNN's keys does not give their number."""
    return eqn.primitive.name.startswith("dot_product_attention") and math.prod(_shapes(eqn.invars)[8]) > 0


def _cudnn_attention(eqn: "JaxprEqn", query: _Shape, key: _Shape, value: _Shape, *_: _Shape) -> int:
    keys = key[2 if eqn.params["layout"] else 1]  # Layout 0 is BTNH and 1 is BNTH.
    return math.prod(query[:-1]) * keys * (query[-1] + value[-1])


_MULTIPLY_ADDS: dict[str, Callable[..., int]] = {
    "dot_general": _dot,
    "scaled_dot": _dot,
    "ragged_dot_general": _ragged_dot,
    "conv_general_dilated": _convolution,
    "dot_product_attention_fwd_wrapper": _cudnn_attention,
    "dot_product_attention_bwd_wrapper": lambda *args: 2 * _cudnn_attention(*args),
}
