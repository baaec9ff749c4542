"""How the terms and gradients of one step add up over devices."""

import dataclasses
from typing import Any, Self

import jax

from jaxloss.core import mesh
from jaxloss.core.mesh import Axes, AxisName
from jaxloss.core.partial_loss import PartialLoss


def batch_axes(batch: Any, axis_name: AxisName) -> Axes:
    """The axes that split the batch: those that JAX sees, and those that the caller names where it cannot."""
    if axis_name is None:
        return mesh.split_axes(batch, None)
    return mesh.varying_axes(batch) + mesh.untracked(mesh.named_axes(axis_name))


@dataclasses.dataclass(frozen=True)
class Reduction:
    """The sum over devices.

    A step types its parameters as varying over the batch axes, so that each device accumulates a gradient of its own
    and one all-reduce ends the step. That also hides which terms are mere copies along some axis, so `plan` reads this
    off a trace with the parameters as the caller typed them.
    """

    axes: Axes = ()
    copies: dict[str, Axes] = dataclasses.field(default_factory=dict)
    """For each term, those of `axes` along which every device holds the same value."""

    @classmethod
    def plan(cls, terms: dict[str, PartialLoss], batch_axes: Axes, axis_name: AxisName) -> Self:
        allowed = batch_axes if axis_name is None else mesh.named_axes(axis_name)
        own = {name: mesh.split_axes(term, axis_name) for name, term in terms.items()}
        for name, term in terms.items():
            if stray := mesh.without(own[name], allowed):
                raise ValueError(f"{name} varies over {stray}, which the batch does not. {term.stray_axis_advice}")
            if others := mesh.without(own[name], batch_axes + term.shared_axes):
                term.refuse_sum_over(name, others)
            if stray := mesh.without(term.shared_axes, allowed):
                raise ValueError(
                    f"{name} is split over {stray}, where JAX cannot tell which parameters are replicated. Use "
                    "check_vma=True."
                )
        axes = tuple(axis for axis in allowed if axis in batch_axes + sum(own.values(), ()))
        return cls(axes, {name: mesh.without(axes, own[name]) + term.shared_axes for name, term in terms.items()})

    def own_part(self, name: str, term: PartialLoss) -> PartialLoss:
        """What this device contributes, such that a plain sum over `axes` counts everything once."""
        if not self.axes:
            return term
        term = mesh.vary(dataclasses.replace(term, shared_axes=()), self.axes)
        copies = self.axes if term.same_in_every_piece else self.copies[name]
        return term.map_tallies(lambda tally: tally.only_if(mesh.is_first(copies))) if copies else term

    def total(self, name: str, term: PartialLoss) -> PartialLoss:
        return self.own_part(name, term).map_tallies(lambda tally: tally.sum_over(self.axes))

    def total_gradients(self, grads: Any, params: Any, batch_axes: Axes) -> Any:
        """Each gradient summed over the batch axes that its parameter lacks. Autodiff has summed over the others."""
        axes = [axis for axis in self.axes if axis in batch_axes]
        return jax.tree.map(lambda g, p: mesh.psum(g, mesh.without(axes, mesh.varying_axes(p))), grads, params)
