"""How the parameters and the terms lie along each mesh axis: read from types, or else from ``loss_fn``'s jaxpr."""

import functools
import operator
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec

from jaxloss.core import mesh
from jaxloss.step import exchanges
from jaxloss.step.exchanges import Flow
from jaxloss.step.probe import Probe


class Layout(NamedTuple):
    """What lies along one axis that JAX does not track."""

    sharded: list[bool]
    """For each parameter, whether the axis splits it."""
    varying: frozenset[str]
    """The terms that may differ along it."""
    splits_batch: bool
    has_exchanges: bool
    """Whether gradients cross it, so that no device has the whole of a replicated parameter's."""
    is_pipeline: bool


def read_untracked(probe: Probe, axis: Hashable, is_named: bool, param_specs: Any) -> Layout:
    """The layout along an axis of ``pmap`` or ``check_vma=False``. One that `is_named` is said to split the batch."""
    count = len(jax.tree.leaves(probe.inputs.params))
    found = _of_loss(probe, exchanges.follow(probe, axis, [False] * count, is_named))
    if param_specs is not None:
        sharded = [_splits(spec, axis) for spec in _spec_of_each(param_specs, probe.inputs.params)]
    else:
        shards = found.gathered | found.vocabulary
        if found.ambiguous or (not is_named and (found.unexplained or found.summed & ~shards)):
            raise ValueError(
                f"loss_fn sends values along {axis!r}, and under pmap or check_vma=False JAX cannot tell which "
                "parameters that axis splits. Use check_vma=True, or give value_and_grad the parameters' in_specs as "
                "param_specs=. axis_name must name the axes that split the batch, and no others."
            )
        sharded = [bool(shards >> i & 1) for i in range(count)]
    if found.handwritten and (found.exchanged or is_named):
        raise ValueError(
            f"loss_fn has a psum over {axis!r} with a custom gradient, which the step cannot combine with its own sum "
            "over that axis. Use a plain psum, with check_vma=True or param_specs=."
        )
    splits_batch = is_named and not found.head_of_own_rows
    flows = exchanges.follow(probe, axis, sharded, splits_batch)
    if splits_batch:
        _refuse_copies(probe, axis, sharded, _of_loss(probe, flows))
    has_stages = any(flag and not found.gathered >> i & 1 for i, flag in enumerate(sharded))
    if splits_batch and (others := flows.keys() - probe.reads_batch):
        # An array of unknown origin does not make a term without the batch vary: the step compares its copies instead.
        without_batch = exchanges.follow(probe, axis, sharded, False)
        flows |= {name: without_batch[name] for name in others}
    varying = frozenset(name for name, flow in flows.items() if flow.varies)
    return Layout(sharded, varying, splits_batch, found.exchanged, has_stages and found.handed_on)


def read_tracked(probe: Probe, axis: Hashable, splits_batch: bool) -> frozenset[str]:
    """The terms that may differ along a tracked axis. Types say so too of the copies from ``all_gather``."""
    varying = [axis in mesh.varying_axes(leaf) for leaf in jax.tree.leaves(probe.inputs.params)]
    flows = exchanges.follow(probe, axis, varying, splits_batch)
    if splits_batch and jax.lax.axis_size(axis) > 1:
        _refuse_copies(probe, axis, varying, _of_loss(probe, flows))
    return frozenset(name for name, flow in flows.items() if flow.varies)


def _refuse_copies(probe: Probe, axis: Hashable, varying: list[bool], flow: Flow) -> None:
    """Refuse parameters that vary over an axis of the batch, but are used as if they were whole."""
    suspects = flow.unshared & ~flow.gathered
    for_stages = (
        f" But if {axis!r} runs over a pipeline's stages, leave it out of axis_name. Join the stages in loss_fn, with "
        f"term.over_layers({axis!r}) for a router's loss and term.all_reduce({axis!r}) for any other."
    )
    for i, (path, _) in enumerate(jax.tree.leaves_with_path(probe.inputs.params)):
        if varying[i] and suspects >> i & 1:
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} varies over {axis!r}, which splits the batch, but meets only this "
                "device's rows, so its gradient would miss the others'. Pass the shards to the step and all_gather "
                'them inside loss_fn. Or gather them beforehand with all_gather(..., to="invarying"), and slice the '
                f"whole gradient that the step then returns.{for_stages if flow.handed_on else ''}"
            )


def _of_loss(probe: Probe, flows: dict[str, Flow]) -> Flow:
    return functools.reduce(operator.or_, (flows[name] for name in probe.types.terms))


def _spec_of_each(param_specs: Any, params: Any) -> Iterable[PartitionSpec]:
    structure: Any
    specs, structure = jax.tree.flatten(param_specs, is_leaf=lambda node: node is None)
    try:
        parts = structure.flatten_up_to(params)
    except (TypeError, ValueError) as error:
        raise ValueError(f"param_specs must be a prefix of the gradients' tree: {error}") from None
    for spec, part in zip(specs, parts, strict=True):
        if not isinstance(spec, PartitionSpec | None):
            raise TypeError(f"param_specs holds {spec!r}, but must hold PartitionSpecs.")
        yield from [spec or PartitionSpec()] * len(jax.tree.leaves(part))


def _splits(spec: PartitionSpec, axis: Hashable) -> bool:
    return axis in jax.tree.leaves(tuple(spec))
