"""How the terms and gradients of one step add up over micro-batches and devices."""

import dataclasses
from collections.abc import Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxloss.core import agreement, mesh
from jaxloss.core.mesh import Axes, AxisName
from jaxloss.core.partial_loss import PartialLoss
from jaxloss.step import layout
from jaxloss.step.layout import Layout
from jaxloss.step.probe import Probe


def batch_axes(batch: Any, axis_name: AxisName) -> Axes:
    """The axes that split the batch: those that JAX sees, and those that the caller names where it cannot."""
    if axis_name is None:
        return mesh.split_axes(batch, None)
    return mesh.varying_axes(batch) + _untracked(mesh.named_axes(axis_name))


@dataclasses.dataclass(frozen=True)
class Reduction:
    """The sum over pieces, in which whatever several of them hold is counted once.

    A step types its parameters as varying over the batch axes, so that each device accumulates a gradient of its own
    and one all-reduce ends the step. That also hides which terms are mere copies along some axis, so `plan` reads this
    off a trace with the parameters as the caller typed them.
    """

    batch_axes: Axes = ()
    axes: Axes = ()
    """The axes that terms are summed over."""
    copies: dict[str, Axes] = dataclasses.field(default_factory=dict)
    """For each term, those of `axes` along which every device holds the same value."""
    batch_free: frozenset[str] = frozenset()
    """The terms that do not depend on the batch, so that every micro-batch holds the same value."""
    layouts: dict[Hashable, Layout] = dataclasses.field(default_factory=dict)
    """Those of `axes` that JAX does not track."""

    @classmethod
    def plan(cls, probe: Probe, batch_axes: Axes, axis_name: AxisName, param_specs: Any) -> Self:
        named = batch_axes if axis_name is None else mesh.named_axes(axis_name)
        named = mesh.without(named, mesh.untracked(named)) + _untracked(named)
        layouts = _untracked_layouts(probe, named, param_specs)
        batch_axes = tuple(axis for axis in batch_axes if axis not in layouts or layouts[axis].splits_batch)
        stages = tuple(axis for axis, along in layouts.items() if along.is_pipeline)
        differ = {
            axis: layouts[axis].varying if axis in layouts else layout.read_tracked(probe, axis, axis in batch_axes)
            for axis in (*named, *layouts)
        }

        terms = probe.types.all_terms
        summed, own = mesh.among(batch_axes, named), {}
        in_use = summed
        for name, term in terms.items():
            typed = mesh.among(mesh.varying_axes(term), mesh.manual_axes() if axis_name is None else named)
            varying = mesh.without(typed + tuple(axis for axis in layouts if name in differ[axis]), term.shared_axes)
            if stray := mesh.without(varying, named):
                raise ValueError(f"{name} varies over {stray}, which the batch does not. {term.stray_axis_advice}")
            if others := mesh.without(varying, mesh.without(batch_axes, stages)):
                term.refuse_sum_over(name, others)
            in_use += varying
            own[name] = tuple(axis for axis in varying if name in differ[axis])
            if name in probe.reads_size:
                own[name] += mesh.without(summed, term.shared_axes)

        axes = mesh.union(mesh.among(named, in_use), layouts)
        copies = {name: axes if terms[name].same_in_every_piece else mesh.without(axes, own[name]) for name in terms}
        reads_batch = probe.reads_batch | probe.reads_size
        free = frozenset(name for name, term in terms.items() if term.same_in_every_piece or name not in reads_batch)
        return cls(batch_axes, axes, copies, free, layouts)

    def own_part(self, name: str, term: PartialLoss, microbatch: Any) -> PartialLoss:
        """What one micro-batch of this device contributes, such that a plain sum counts everything once."""
        term = mesh.vary(dataclasses.replace(term, shared_axes=()), self.axes)
        kept = mesh.is_first(self.copies.get(name, ()))
        if name in self.batch_free:
            kept &= microbatch == 0
        return term if kept is True else term.map_tallies(lambda tally: tally.only_if(kept))

    def total(self, name: str, stacked: PartialLoss) -> PartialLoss:
        """The whole batch's term, from this device's stack of one term for each micro-batch."""
        merged = _first(stacked) if name in self.batch_free else _unstack(stacked)
        return self.own_part(name, merged, 0).map_tallies(lambda tally: tally.sum_over(self.axes))

    def copies_agree(self, name: str, stacked: PartialLoss) -> jax.Array | bool:
        """Whether the pieces that `total` takes for copies are, where neither types nor the jaxpr guarantee it."""
        axes = self.copies.get(name, ())
        if not stacked.same_in_every_piece:
            axes = mesh.among(axes, tuple(self.layouts))
            if name not in self.batch_free or not axes:
                return True
        agree = agreement.nearly_equal(jax.vmap(lambda term: term.share_of(term))(stacked), axes)
        return agreement.everywhere(agree, mesh.without(self.axes, axes))

    def inputs_agree(self, params: Any, batch: Any) -> jax.Array | bool:
        """Whether what is taken to be replicated along an untracked axis is, as far as a few values show."""
        checks = []
        for axis, along in self.layouts.items():
            if along.has_exchanges:
                leaves = zip(jax.tree.leaves(params), along.sharded, strict=True)
                checks.append(agreement.samples_agree([leaf for leaf, sharded in leaves if not sharded], (axis,)))
            if not along.splits_batch:
                checks.append(agreement.sums_agree(batch, (axis,)))
        return agreement.everywhere(jnp.stack(checks).all(), self.axes) if checks else True

    def gradient_axes(self, params: Any) -> list[Axes]:
        """For each parameter, the axes over which its gradient is still to be summed. Autodiff covers the others."""
        tracked = mesh.without(mesh.among(self.axes, self.batch_axes), tuple(self.layouts))
        return [
            mesh.without(tracked, mesh.varying_axes(leaf))
            + tuple(axis for axis, along in self.layouts.items() if not along.sharded[i])
            for i, leaf in enumerate(jax.tree.leaves(params))
        ]


def _untracked(axes: Axes) -> Axes:
    """The untracked `axes`, less those of one device, along which there is nothing to work out."""
    return tuple(axis for axis in mesh.untracked(axes) if jax.lax.axis_size(axis) > 1)


def _untracked_layouts(probe: Probe, named: Axes, param_specs: Any) -> dict[Hashable, Layout]:
    """The untracked axes that the step must sum over: those that are named, and those that gradients cross."""
    axes = _untracked(mesh.union(named, mesh.manual_axes()))
    layouts = {axis: layout.read_untracked(probe, axis, axis in named, param_specs) for axis in axes}
    return {axis: along for axis, along in layouts.items() if axis in named or along.has_exchanges}


@jax.jit
def _unstack(stacked: PartialLoss) -> PartialLoss:
    return stacked.map_tallies(lambda tally: tally.sum())


def _first(stacked: PartialLoss) -> PartialLoss:
    return jax.tree.map(lambda word: word[0], stacked)
