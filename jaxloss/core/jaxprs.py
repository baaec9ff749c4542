"""Reading jaxprs: what an equation holds, and how facts about values flow through calls, branches and loops."""

import functools
import operator
import sys
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import jax
from jax.interpreters import partial_eval

if TYPE_CHECKING:  # importing jax.extend imports Pallas
    from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var

Equation: TypeAlias = "JaxprEqn"
Program: TypeAlias = "Jaxpr"
Atom: TypeAlias = "Var | Literal"
Facts: TypeAlias = list[int]

PLAIN_CALLS = frozenset({"jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint", "shard_map"})
"""Primitives that run their one body once on each device, and whose operands and results are exactly the body's."""
CALLS = PLAIN_CALLS | {
    *("call_hi_primitive", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "custom_partitioning"),
    *("remat_opt", "run_state", "linear_call", "composite", "compute_on", "xla_metadata_call", "cudnn_fusion"),
}
"""All that run their body once. The others may have rules of their own, or operands that the body does not take."""
KERNELS = frozenset({"pallas_call", "core_map", "mpmd_map"})
_REPEATS = frozenset({"custom_linear_solve", "reduce", "reduce_window", "select_and_scatter"})


def bodies(eqn: Equation) -> list[Program]:
    """The jaxprs that `eqn` holds, or the one that it stands for.

    A high-level primitive holds none in its parameters. ``checkpoint`` is one under ``jax_remat3``, and so is
    ``custom_vjp`` under ``jax_custom_vjp3``.
    """
    if eqn.primitive.name == "call_hi_primitive":
        with eqn.ctx.manager:
            expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
            return [jax.make_jaxpr(expand)(*(var.aval for var in eqn.invars)).jaxpr]
    values = (x for value in eqn.params.values() for x in (value if isinstance(value, tuple) else (value,)))
    return [getattr(x, "jaxpr", x) for x in values if hasattr(x, "eqns")]


def has_custom_gradient(eqn: Equation) -> bool:
    """Whether the backward pass of `eqn` is written by hand, and so need not be the transpose of anything."""
    if eqn.primitive.name != "call_hi_primitive":
        return eqn.primitive.name in ("custom_vjp_call", "remat_opt", "linear_call")
    rules = eqn.params["_prim"]
    while type(rules).__name__ == "VmapOf":
        rules = rules.prim
    return type(rules).__name__ not in ("RematTraced", "CustomJVPTraced")


def named_axes(eqn: Equation) -> tuple[Hashable, ...]:
    """The axes that a collective, a cast or ``axis_index`` names."""
    axes = eqn.params.get("axis_name", eqn.params.get("axes", ()))
    return tuple(axes) if isinstance(axes, tuple | list | frozenset) else (axes,)


def is_collective(eqn: Equation, axis: Hashable) -> bool:
    """Whether `eqn` sends values along `axis`."""
    local = ("axis_index", "pvary", "preduced", "reduced_vary_cast", "vary_unreduced_cast")
    return axis in named_axes(eqn) and not eqn.primitive.name.startswith(local)


def without_dead_code(jaxpr: Program) -> Program:
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def arguments_read(jaxpr: Program) -> list[bool]:
    """For each argument, whether a result depends on it."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]


def jax_primitives() -> set["Primitive"]:
    """JAX's own primitives, as opposed to those of other libraries."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax._src.")]
    primitive = type(jax.lax.add_p)
    return {value for module in modules for value in vars(module).values() if issubclass(type(value), primitive)}


def is_literal(var: Atom) -> bool:
    return hasattr(var, "val")


def is_ref(var: Atom) -> bool:
    return hasattr(var.aval, "inner_aval")


def is_float(var: Atom) -> bool:
    return hasattr(var.aval, "dtype") and jax.dtypes.issubdtype(var.aval.dtype, jax.numpy.inexact)


def shape_of(var: Atom) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


class Analysis:
    """A forward analysis. A value's fact is a set of bits, and a subclass says what a primitive makes of them.

    A primitive that holds a jaxpr which this class does not know how to follow is an error.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[Program, tuple[int, ...]], Facts] = {}

    def primitive(self, eqn: Equation, inputs: Facts) -> Facts:
        """The facts of the results of a kernel, or of an equation that holds no jaxpr."""
        return [self.join(inputs)] * len(eqn.outvars)

    def constant(self, var: Atom) -> int:
        """The fact of a literal, or of a value that the traced function closed over."""
        return 0

    def join(self, facts: Sequence[int]) -> int:
        return functools.reduce(operator.or_, facts, 0)

    def run(self, jaxpr: Program, inputs: Sequence[int]) -> Facts:
        """The facts of the results of `jaxpr`, given those of its arguments."""
        if (key := (jaxpr, tuple(inputs))) in self._known:  # the layers of a model often share one jaxpr
            return self._known[key]
        facts: dict[Atom, int] = {var: self.constant(var) for var in jaxpr.constvars}
        facts.update(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Atom) -> int:
            return self.constant(var) if is_literal(var) else facts[var]

        for eqn in jaxpr.eqns:
            operands = list(map(read, eqn.invars))
            if eqn.effects and (refs := list(filter(is_ref, eqn.invars))):
                # Any operand may be written to a mutable reference, and read back from it.
                facts |= dict.fromkeys(refs, self.join(operands))
                operands = list(map(read, eqn.invars))
            facts.update(zip(eqn.outvars, self.equation(eqn, operands), strict=True))
        return self._known.setdefault(key, list(map(read, jaxpr.outvars)))

    def equation(self, eqn: Equation, inputs: Facts) -> Facts:
        name = eqn.primitive.name
        if name == "optimization_barrier":
            return inputs
        if name in KERNELS or name.startswith("scatter") or not (held := bodies(eqn)):
            return self.primitive(eqn, inputs)
        if name == "cond":
            branches = [self.run(branch, inputs[1:]) for branch in held]
            return [self.join([inputs[0], *results]) for results in zip(*branches, strict=True)]
        if name == "scan":
            # The parameters that count a scan's operands differ between versions of JAX, but only stacks gain an axis.
            carried, end = _same_rank(eqn.outvars, held[0].outvars), _same_rank(eqn.invars, held[0].invars)
            return self._scan(eqn, held[0], inputs[: end - carried], inputs[end - carried : end], inputs[end:])
        if name == "while":
            return self._while(eqn, inputs)
        if name not in CALLS | _REPEATS:
            raise TypeError(
                f"jaxloss cannot follow values through the primitive {name!r}, which holds a jaxpr. If it is JAX's "
                f"own, this release of jaxloss does not support JAX {jax.__version__}."
            )
        if name in CALLS and [(len(x.invars), len(x.outvars)) for x in held] == [(len(inputs), len(eqn.outvars))]:
            return self.run(held[0], inputs)
        # Any operand may reach any argument of a body, and any of a body's results any result.
        inner = self.join([fact for body in held for fact in self.run(body, [self.join(inputs)] * len(body.invars))])
        return self.primitive(eqn, [fact | inner for fact in inputs])

    def _scan(self, eqn: Equation, body: Program, constants: Facts, carry: Facts, stacks: Facts) -> Facts:
        while True:
            results = self.run(body, constants + carry + stacks)
            before, carry = carry, list(map(operator.or_, carry, results))
            if carry == before:
                return carry + results[len(carry) :]

    def _while(self, eqn: Equation, inputs: Facts) -> Facts:
        start = eqn.params["cond_nconsts"]
        end = start + eqn.params["body_nconsts"]
        carry = inputs[end:]
        while True:
            [proceed] = self.run(eqn.params["cond_jaxpr"].jaxpr, inputs[:start] + carry)
            results = self.run(eqn.params["body_jaxpr"].jaxpr, inputs[start:end] + carry)
            before, carry = carry, [old | new | proceed for old, new in zip(carry, results, strict=True)]
            if carry == before:
                return carry


def _same_rank(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
    return sum(len(shape_of(a)) == len(shape_of(b)) for a, b in zip(outer, inner, strict=True))
