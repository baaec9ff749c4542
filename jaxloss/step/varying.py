"""Which terms differ along one mesh axis, given which parameters and which leaves of the batch do."""

from collections.abc import Hashable

import jax

from jaxloss.core import jaxprs, mesh
from jaxloss.core.jaxprs import Analysis, Atom, Equation, Facts, is_float, shape_of
from jaxloss.step.probe import Probe, is_read_off

# A fact is a set of bits. The first say why a value may differ between devices.
BY_SHARDS, BY_ROWS, BY_KEYS, BY_POSITION, BY_OWN_VALUE, UNDECLARED = (1 << i for i in range(6))
VARIES = UNDECLARED - 1
HAS_ROWS, HAS_GRADIENT, IN_CUSTOM_GRADIENT, MIXED = (1 << i for i in range(6, 10))
LOCAL = 10
"""From this bit up there is one for each parameter that reaches the value through no collective."""

_LEAVE_COPIES = ("psum", "pmax", "pmin", "all_gather", "unreduced_p")


class Varying(Analysis):
    """JAX's rules for varying axes, except that the result of ``all_gather`` is known to be the same everywhere.

    Attributes:
      terms: the fact of each term.
      sends: the name of each collective over the axis, with its operand's shape and fact.
      in_place: the facts of the values that meet the batch or the device's index.
    """

    def __init__(self, axis: Hashable, probe: Probe, shards: list[bool], split_rows: list[bool]) -> None:
        super().__init__()
        self.axis, self.is_tracked, self.in_place = axis, not mesh.untracked([axis]), 0
        self.sends: set[tuple[str, tuple[int, ...], int]] = set()
        params = [BY_SHARDS * flag | HAS_GRADIENT | 1 << LOCAL + i for i, flag in enumerate(shards)]
        state = [self._from_elsewhere(jax.typeof(leaf)) for leaf in jax.tree.leaves(probe.piece.state)]
        rows = [BY_ROWS * flag | HAS_ROWS for flag in split_rows]
        self.terms = probe.follow(self, params, state, rows, 0, BY_KEYS * any(split_rows)).of_terms()

    def constant(self, var: Atom) -> int:
        return 0 if jaxprs.is_literal(var) else self._from_elsewhere(var.aval)

    def equation(self, eqn: Equation, inputs: Facts) -> Facts:
        before = self.join(inputs)
        if before & (HAS_GRADIENT | IN_CUSTOM_GRADIENT) != HAS_GRADIENT or not jaxprs.has_custom_gradient(eqn):
            return super().equation(eqn, inputs)
        results = super().equation(eqn, [fact | IN_CUSTOM_GRADIENT for fact in inputs])
        return [fact & ~IN_CUSTOM_GRADIENT | HAS_GRADIENT for fact in results]  # which may pass through integers

    def primitive(self, eqn: Equation, inputs: Facts) -> Facts:
        name, fact = eqn.primitive.name, self.join(inputs)
        if fact & (HAS_ROWS | BY_POSITION):
            self.in_place |= fact
        if jaxprs.is_collective(eqn, self.axis):
            self.sends.add((name, shape_of(eqn.invars[0]), fact))
            leaves_copies = name.startswith(_LEAVE_COPIES) and not eqn.params.get("axis_index_groups")
            fact = fact & (HAS_ROWS | HAS_GRADIENT | IN_CUSTOM_GRADIENT | MIXED) | BY_POSITION * (not leaves_copies)
        elif name == "axis_index" and self.axis in jaxprs.named_axes(eqn):
            fact = BY_POSITION
        elif name == "stop_gradient":
            fact &= (1 << LOCAL) - 1 - HAS_GRADIENT
        elif is_read_off(eqn) and fact & BY_ROWS:
            fact |= BY_OWN_VALUE
        elif fact & BY_SHARDS and (
            name in ("concatenate", "stack") or (name == "add" and not shape_of(eqn.outvars[0]))
        ):
            fact |= MIXED * any(x & (HAS_GRADIENT | BY_SHARDS) == HAS_GRADIENT for x in inputs)
        return [fact if is_float(var) else fact & ~HAS_GRADIENT for var in eqn.outvars]

    def _from_elsewhere(self, aval: jax.core.AbstractValue) -> int:
        """An argument after the batch varies as its type says. With none, it is whole, which is checked at run time."""
        return BY_ROWS * (self.axis in mesh.varying_axes(aval)) if self.is_tracked else UNDECLARED
