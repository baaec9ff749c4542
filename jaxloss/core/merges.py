"""Refusing a merge of two terms that nothing shows to hold different tokens.

A merge of two layers' terms and a merge of two chunks' are the same arithmetic. But chunks have masks of their own,
and layers share one. So a jaxpr's values are numbered, alike where they are provably equal, and counts are compared.
"""

from collections.abc import Hashable, Sequence

import jax
import numpy as np

from jaxloss.core import jaxprs
from jaxloss.core.jaxprs import Equation, Facts, Program

_FOLLOWED = jaxprs.CALLS | {"cond", "scan"}
_ZEROS = 0  # the number of all zeros, which count no token


@jax.jit
def note_merged_counts(first: jax.Array, second: jax.Array, merged: jax.Array) -> None:
    """Leaves an equation for `refuse_same_tokens` to find. It computes nothing."""


def refuse_same_tokens(jaxpr: Program) -> None:
    """Raise a ``ValueError`` if `jaxpr`, with its dead code, notes a merge of counts from one mask, or from none."""
    numbering = _Numbering()
    numbering.run(jaxpr, [numbering.number(var) for var in jaxpr.invars])


def is_merge_note(eqn: Equation) -> bool:
    return eqn.params.get("name") == "note_merged_counts"


class _Numbering(jaxprs.Analysis):
    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[Hashable, int] = {}
        self._parts: dict[int, set[int]] = {}  # the counts that a merged one holds

    def number(self, *origin: Hashable) -> int:
        return self._numbers.setdefault(origin, len(self._numbers) + 1)

    def constant(self, var: jaxprs.Atom) -> int:
        if not jaxprs.is_literal(var) or jaxprs.shape_of(var):
            return self.number(id(getattr(var, "val", var)))
        value = np.asarray(getattr(var, "val", None)).item()
        return self.number("literal", value) if value else _ZEROS

    def join(self, facts: Sequence[int]) -> int:
        joined = self.number("any of", *facts)
        self._parts[joined] = {joined}.union(*(self._parts.get(fact, ()) for fact in facts))
        return joined

    def primitive(self, eqn: Equation, inputs: Facts) -> Facts:
        name = eqn.primitive.name
        if name == "pvary" or (name in ("broadcast_in_dim", "convert_element_type") and inputs == [_ZEROS]):
            return inputs
        origin = self.number(eqn.primitive, *eqn.params.items(), *inputs, object() if eqn.effects else None)
        return [self.number(origin, index) for index in range(len(eqn.outvars))]

    def equation(self, eqn: Equation, inputs: Facts) -> Facts:
        if not is_merge_note(eqn):
            return (super().equation if eqn.primitive.name in _FOLLOWED else self.primitive)(eqn, inputs)
        first, second = (self._parts.get(count, {count} - {_ZEROS}) for count in inputs[:2])
        if first & second:
            raise ValueError(
                "loss_fn merges balance losses that have the same mask, or none, so they may be different layers. One "
                "layer's imbalance would then cancel another's. For layers, return each term from the scan, or stack "
                "them, and call stack.over_layers(). For different tokens of the same layers, make one call on all of "
                "them, or give each call its own slice of a mask."
            )
        self._parts[inputs[2]] = first | second
        return []

    def _scan(self, eqn: Equation, body: Program, constants: Facts, carry: Facts, stacks: Facts) -> Facts:
        """Two iterations show what every one shares."""
        seen = []
        for iteration in range(min(length := eqn.params["length"], 2)):
            seen.append(self.run(body, constants + carry + [self.number("row", iteration, x) for x in stacks]))
            carry = seen[-1][: len(carry)]
        steps = self.number("steps", length, eqn.params["reverse"])
        return [self.join([steps, *(results[i] for results in seen)]) for i in range(len(eqn.outvars))]
