"""What a backward pass that is partly written by hand does with the loss's cotangent."""

from collections.abc import Hashable

import numpy as np

from jaxloss.core.jaxprs import Analysis, Atom, Equation, Facts, Program, is_collective, is_float, shape_of

# What a float holds. With no bit set, it is zero. A local cotangent has come through no collective.
COTANGENT, LOCAL_COTANGENT, OTHER = 1, 2, 4

_SIDE_BY_SIDE = ("add", "add_any", "concatenate", "dynamic_update_slice", "scatter")
_CHOICES = ("sub", "max", "min", "select_n")


class Backward(Analysis):
    """A true gradient is a multiple of the cotangent, so it holds nothing `OTHER`.

    Attributes:
      gradients: the fact of each parameter's gradient.
      sends: the name of each collective over `axis` that takes a cotangent, with its operand's shape.
    """

    def __init__(self, jaxpr: Program, axis: Hashable = None) -> None:
        super().__init__()
        self.axis = axis
        self.sends: set[tuple[str, tuple[int, ...]]] = set()
        self.gradients = self.run(jaxpr, [COTANGENT | LOCAL_COTANGENT])

    def constant(self, var: Atom) -> int:
        return OTHER * (is_float(var) and bool(np.any(getattr(var, "val", 1) != 0)))

    def primitive(self, eqn: Equation, inputs: Facts) -> Facts:
        name = eqn.primitive.name
        floats = [fact for var, fact in zip(eqn.invars, inputs, strict=True) if is_float(var)]
        found = self.join(inputs) & ~OTHER | self.join(floats)
        is_product = found & COTANGENT or (0 in floats and name not in _CHOICES)
        if is_product and len(floats) > 1 and name not in _SIDE_BY_SIDE:
            found &= ~OTHER  # a multiple of the cotangent, or of zero
        if is_collective(eqn, self.axis):
            found &= ~LOCAL_COTANGENT
            if found & COTANGENT:
                self.sends.update((name, shape_of(var)) for var in eqn.invars)
        return [found if is_float(var) else found & ~OTHER for var in eqn.outvars]
