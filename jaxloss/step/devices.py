"""How the terms and gradients of one step add up over micro-batches and devices."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp

from jaxloss.core import agreement, mesh
from jaxloss.core.checks import spoil
from jaxloss.core.partial_loss import PartialLoss, map_tallies, replicated_over, share_of
from jaxloss.core.types import Axes, PyTree
from jaxloss.step.axes import Along
from jaxloss.step.cut import Index
from jaxloss.step.passes import Passes
from jaxloss.step.probe import ROWS, Probe
from jaxloss.step.refusals import check_terms
from jaxloss.step.varying import BY_SHARDS, UNDECLARED


class Reduction:
    """The sum over pieces, in which whatever several devices hold is counted once.

    A step types its parameters as varying over the batch axes, so that each device accumulates a gradient of its own
    and one all-reduce ends the step. That also hides which terms are mere copies along some axis, so that is read off
    the `probe`, whose parameters are as the caller typed them. Only a step of one piece, on no mesh, can do without it.

    Attributes:
      axes: the axes that terms are summed over.
      along: what lies along each of them.
      copies: for each term, those of them along which every device holds the same value.
    """

    def __init__(self, passes: Passes, probe: Probe | None, *, has_totals: bool = False) -> None:
        self.placement = placement = passes.placement
        self.axes: Axes = ()
        self.along: dict[Hashable, Along] = {}
        self.copies: dict[str, Axes] = {}
        if probe is None:
            return
        check_terms(passes, has_totals=has_totals)
        named, untracked, by_default = placement.named, placement.untracked, placement.axis_name is None
        along = {axis: Along(axis, probe, placement) for axis in mesh.union(named, untracked, mesh.manual_axes())}
        in_use = mesh.union(mesh.among(named, placement.batch_axes + untracked), mesh.varying_axes(probe.terms))
        self.axes = axes = mesh.union(mesh.among(named, in_use), [a for a in along if along[a].sends_gradients])
        self.along = {axis: along[axis] for axis in axes}
        watched = mesh.union(axes, mesh.manual_axes() if by_default else ())

        for name, term in probe.terms.items():
            unseen = tuple(axis for axis in untracked if along[axis].differs(name))
            varying = mesh.among(mesh.varying_axes(term) + unseen, watched)
            if stray := mesh.without(varying, named):
                raise ValueError(f"{name} varies over {stray}, which the batch does not. {term.stray_axis_advice}")
            if others := mesh.without(varying, placement.batch_axes):
                term.refuse_sum_over(name, others)
            parts = tuple(axis for axis in varying if along[axis].differs(name))
            if not probe.sources[name] & ROWS:  # it may have read their number
                parts += mesh.without(placement.batch_axes, term.shared_axes)
            self.copies[name] = axes if term.same_in_every_piece else mesh.without(axes, parts)

    def own_part(self, name: str, term: PartialLoss, microbatch: Index) -> PartialLoss:
        """What one micro-batch of this device contributes, such that a plain sum counts everything once."""
        term = mesh.vary(dataclasses.replace(term, shared_axes=()), self.axes)
        kept = mesh.is_first(self.copies.get(name, ()))
        if term.same_in_every_piece:
            kept &= microbatch == 0
        return term if kept is True else map_tallies(term, lambda tally: tally.only_if(kept))

    def total(self, name: str, stacked: PartialLoss) -> PartialLoss:
        """The whole batch's term, from this device's stack of one term for each micro-batch."""
        return map_tallies(self.own_part(name, _merged(stacked), 0), lambda tally: tally.sum_over(self.axes))

    def total_metric(self, name: str, stacked: PartialLoss) -> PartialLoss:
        """The `total` of a term of ``aux``, which no later reduction sums again. It is NaN unless `copies_agree`."""
        return replicated_over(spoil(self.total(name, stacked), self.copies_agree(name, stacked)), self.axes)

    def copies_agree(self, name: str, stacked: PartialLoss) -> jax.Array | bool:
        """Whether the pieces that `total` takes for copies are, where neither types nor the jaxpr guarantee it."""
        axes = self.copies.get(name, ())
        if stacked.same_in_every_piece:
            if any(self.along[axis].facts[name] & BY_SHARDS and jax.lax.axis_size(axis) > 1 for axis in axes):
                return False  # even while the shards happen to be equal
            values = jax.vmap(share_of)(stacked, stacked)
        elif axes := tuple(axis for axis in axes if self.along[axis].facts[name] & UNDECLARED):
            values = share_of(term := _merged(stacked), term)
        else:
            return True
        return agreement.everywhere(agreement.nearly_equal(values, axes), mesh.without(self.axes, axes))

    def inputs_agree(self, params: PyTree, batch: PyTree) -> jax.Array | bool:
        """Whether what is said to be whole along an axis is, where types cannot confirm it and a few values can."""
        placement, checks = self.placement, []
        for axis in self.axes:
            if copies := [x for i, x in enumerate(jax.tree.leaves(params)) if axis in placement.unconfirmed[i]]:
                checks.append(agreement.samples_agree(copies, (axis,)))
        # Along any other axis, a caller who passes batch_specs or axis_name=() has asked for each device's own result.
        says_all = placement.batch_specs is None and mesh.named_axes(placement.axis_name)
        whole = mesh.without(placement.untracked, placement.batch_axes)
        if whole := whole if says_all else mesh.among(whole, self.axes):
            checks.append(agreement.sums_agree(batch, whole))
        return agreement.everywhere(jnp.stack(checks).all(), mesh.union(self.axes, whole)) if checks else True

    def gradient_axes(self, params: PyTree) -> list[Axes]:
        """For each parameter, the axes over which its gradient is still to be summed. Autodiff covers the others."""
        cast = mesh.without(mesh.among(self.axes, self.placement.batch_axes), self.placement.untracked)
        return [
            mesh.without(cast, mesh.varying_axes(leaf)) + mesh.among(self.axes, unconfirmed)
            for leaf, unconfirmed in zip(jax.tree.leaves(params), self.placement.unconfirmed, strict=True)
        ]


@jax.jit
def _merged(stacked: PartialLoss) -> PartialLoss:
    if stacked.same_in_every_piece:
        return jax.tree.map(lambda word: word[0], stacked)
    return map_tallies(stacked, lambda tally: tally.sum())
