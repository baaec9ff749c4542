"""Following facts about values through a jaxpr, into its calls, branches and loops."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

# Importing jax.extend, which defines the types of a jaxpr, would import Pallas.
JaxprEqn: TypeAlias = Any
Fact = TypeVar("Fact", bound=Any)


class Analysis(Generic[Fact]):
    """A forward analysis. Facts join with ``|``, and a subclass says what each primitive makes of them."""

    nothing: Fact

    def primitive(self, eqn: JaxprEqn, inputs: list[Fact]) -> list[Fact]:
        """The facts of the results of an equation that holds no jaxpr to follow."""
        raise NotImplementedError

    def constant(self, var: Any) -> Fact:
        """The fact of a literal, or of a value that the traced function closed over."""
        return self.nothing

    def join(self, facts: Sequence[Fact]) -> Fact:
        return functools.reduce(operator.or_, facts, self.nothing)

    def run(self, jaxpr: Any, inputs: Sequence[Fact]) -> list[Fact]:
        """The facts of the results of `jaxpr`, given those of its arguments."""
        jaxpr = _open(jaxpr)
        facts = {var: self.constant(var) for var in jaxpr.constvars} | dict(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> Fact:
            return self.constant(var) if is_literal(var) else facts[var]

        for eqn in jaxpr.eqns:
            operands = list(map(read, eqn.invars))
            if refs := [var for var in eqn.invars if hasattr(var.aval, "inner_aval")]:
                # Any operand may be written to a mutable reference, and read back from it.
                facts |= dict.fromkeys(refs, self.join(operands))
                operands = list(map(read, eqn.invars))
            facts.update(zip(eqn.outvars, self.equation(eqn, operands), strict=True))
        return list(map(read, jaxpr.outvars))

    def equation(self, eqn: JaxprEqn, inputs: list[Fact]) -> list[Fact]:
        match eqn.primitive.name:
            case "optimization_barrier":
                return inputs
            case "cond":
                branches = [self.run(branch, inputs[1:]) for branch in eqn.params["branches"]]
                return [self.join([inputs[0], *results]) for results in zip(*branches, strict=True)]
            case "scan":
                return self._scan(eqn, inputs)
            case "while":
                return self._while(eqn, inputs)
        body = _open(eqn.params.get("jaxpr", eqn.params.get("call_jaxpr")))
        if hasattr(body, "eqns") and (len(body.invars), len(body.outvars)) == (len(inputs), len(eqn.outvars)):
            return self.run(body, inputs)
        return self.primitive(eqn, inputs)

    def _scan(self, eqn: JaxprEqn, inputs: list[Fact]) -> list[Fact]:
        # The parameters that count a scan's operands differ between versions of JAX, but only stacks gain an axis.
        body = _open(eqn.params["jaxpr"])
        carried, end = _same_rank(eqn.outvars, body.outvars), _same_rank(eqn.invars, body.invars)
        constants, carry, stacks = inputs[: end - carried], inputs[end - carried : end], inputs[end:]
        while True:
            results = self.run(body, constants + carry + stacks)
            before, carry = carry, list(map(operator.or_, carry, results))
            if carry == before:
                return carry + results[carried:]

    def _while(self, eqn: JaxprEqn, inputs: list[Fact]) -> list[Fact]:
        start = eqn.params["cond_nconsts"]
        end = start + eqn.params["body_nconsts"]
        carry = inputs[end:]
        while True:
            [proceed] = self.run(eqn.params["cond_jaxpr"], inputs[:start] + carry)
            results = self.run(eqn.params["body_jaxpr"], inputs[start:end] + carry)
            before, carry = carry, [old | new | proceed for old, new in zip(carry, results, strict=True)]
            if carry == before:
                return carry


def is_literal(var: Any) -> bool:
    return hasattr(var, "val")


def equations_in(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """`eqn`, and every equation at any depth inside it."""
    yield eqn
    for value in eqn.params.values():
        for jaxpr in value if isinstance(value, tuple) else (value,):
            for inner in getattr(_open(jaxpr), "eqns", ()):
                yield from equations_in(inner)


def _open(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _same_rank(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(getattr(a.aval, "ndim", 0) == getattr(b.aval, "ndim", 0) for a, b in zip(outer, inner, strict=True))
