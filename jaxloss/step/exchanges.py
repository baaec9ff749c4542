"""What ``loss_fn`` exchanges along one mesh axis, read from the collectives in its jaxpr.

Types do not say which parameters are shards under ``check_vma=False``, nor ever whether a varying parameter is a shard
or a gathered copy. How a parameter is used often does.
"""

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxloss.core import mesh
from jaxloss.step.dataflow import Analysis, JaxprEqn, equations_in
from jaxloss.step.probe import Probe

_MOVES = ("all_gather", "all_to_all", "ppermute")
_LEAVES_COPIES = ("all_gather", "psum", "pmax", "pmin")


class Flow(NamedTuple):
    """What went into one value. An ``int`` is a set of parameters, with a bit for each leaf."""

    varies: bool = False
    """Whether it may differ along the axis."""
    from_batch: bool = False
    own_rows: bool = False
    """Whether this device's rows reach it through no collective."""
    from_position: bool = False
    """Whether the device's index on the axis does."""
    leaves: int = 0
    """The parameters that its gradient reaches."""
    last: int = 0
    """Those of them, scalars aside, that entered at its last matmul or later."""
    blended: int = 0
    """Those that were combined with another before they met the batch."""
    unshared: int = 0
    """Those that met this device's own rows, with no collective since."""
    from_split_head: bool = False
    """Whether it is a device's part of a sum over a vocabulary."""

    # What the collectives on its gradient's path have shown:
    gathered: int = 0
    """Parameters that were sent to other devices as they are, and so are shards."""
    vocabulary: int = 0
    """Parameters of a head whose vocabulary the axis splits."""
    ambiguous: bool = False
    """Whether what was gathered, or the head, was a blend, of which only some parameters may be shards."""
    summed: int = 0
    """Parameters that were reduced before they met the batch, as for a penalty on shards."""
    head_of_own_rows: bool = False
    """Whether such a head took rows that were not gathered, so that the axis cannot split the batch too."""
    exchanged: bool = False
    """Whether there was any collective whose gradient autodiff takes."""
    unexplained: bool = False
    """Whether there was one other than a head's sum, among values that came from the batch."""
    handwritten: bool = False
    """Whether there was a ``psum`` with a gradient of its own, as in Megatron's tensor parallelism."""
    handed_on: bool = False
    """Whether activations went to a neighbour, as in a pipeline."""

    def __or__(self, other: "Flow") -> "Flow":
        return Flow._make(map(operator.or_, self, other))


def follow(probe: Probe, axis: Hashable, sharded: Sequence[bool], splits_batch: bool) -> dict[str, Flow]:
    """The `Flow` of each term, given which parameters are known to be `sharded` along `axis`."""
    leaves = jax.tree.leaves(probe.inputs.params)
    exchanges = _Exchanges(axis, splits_batch, single=sum(1 << i for i, x in enumerate(leaves) if jnp.size(x) == 1))
    params = [
        Flow(varies=flag, leaves=1 << i, last=1 << i if jnp.ndim(leaf) else 0)
        for i, (leaf, flag) in enumerate(zip(leaves, sharded, strict=True))
    ]
    state = [exchanges.unknown(jax.typeof(leaf)) for leaf in jax.tree.leaves(probe.inputs.state)]
    rows = Flow(varies=splits_batch, from_batch=True, own_rows=True)
    flows = probe.follow(exchanges, params, state, rows).all_terms
    return {
        name: exchanges.join(jax.tree.leaves(term, is_leaf=lambda node: isinstance(node, Flow)))
        for name, term in flows.items()
    }


class _Exchanges(Analysis[Flow]):
    nothing = Flow()

    def __init__(self, axis: Hashable, splits_batch: bool, single: int) -> None:
        self.axis, self.splits_batch = axis, splits_batch
        self.is_tracked = not mesh.untracked([axis])
        self.custom_depth = 0
        """How many custom derivatives enclose the equation. Their gradients may pass through integers too."""
        self.single = single
        """The parameters of one entry. Beside a larger one, such a parameter is a gain and not a shard."""

    def unknown(self, aval: Any) -> Flow:
        """A value from elsewhere. Unless its type tells, an array may be split like the batch and a scalar is not."""
        if self.is_tracked:
            return Flow(varies=mesh.type_varies(aval, self.axis))
        return Flow(varies=self.splits_batch and getattr(aval, "ndim", 0) > 0)

    def constant(self, var: Any) -> Flow:
        return self.unknown(var.aval)

    def equation(self, eqn: JaxprEqn, inputs: list[Flow]) -> list[Flow]:
        name = eqn.primitive.name
        if (
            name == "custom_jvp_call"
            and not getattr(eqn.outvars[0].aval, "shape", True)
            and "pmax" in self._collectives_in(eqn)
        ):
            # The cross-entropy of split logits: a softmax across the axis that ends in a scalar.
            return [_through_split_head(self.join(inputs))] * len(eqn.outvars)
        if name == "custom_vjp_call" and self._collectives_in(eqn) == ["psum"]:
            return [flow._replace(varies=False, handwritten=True, unshared=0) for flow in self.primitive(eqn, inputs)]
        is_custom = name.startswith("custom_")
        self.custom_depth += is_custom
        results = super().equation(eqn, inputs)
        self.custom_depth -= is_custom
        return results

    def primitive(self, eqn: JaxprEqn, inputs: list[Flow]) -> list[Flow]:
        name, flow = eqn.primitive.name, self._combine(eqn, inputs)
        if name == "jaxloss_op" and self.axis in sum(eqn.params["call"].op.manual_split().values(), ()):
            flow = _through_split_head(flow)
        elif name == "axis_index" and self._is_over_axis(eqn):
            flow = Flow(varies=True, from_position=True)
        elif name != "pvary" and self._is_over_axis(eqn):
            flow = self._collective(eqn, flow)
        if self.custom_depth:
            return [flow] * len(eqn.outvars)
        constant = Flow(flow.varies, flow.from_batch, flow.own_rows, flow.from_position)
        return [flow if name != "stop_gradient" and _has_gradient(var) else constant for var in eqn.outvars]

    def _combine(self, eqn: JaxprEqn, inputs: list[Flow]) -> Flow:
        name, flow = eqn.primitive.name, self.join(inputs)
        weights = [(var, x) for var, x in zip(eqn.invars, inputs, strict=True) if not x.from_batch]
        if flow.own_rows and weights:
            flow |= Flow(unshared=self.join([x for _, x in weights]).leaves)
        if name in ("dynamic_slice", "gather") and any(x.from_position for x in inputs[1:]):
            return flow._replace(last=0)  # each device takes its own part of something whole
        if flow.last & ~self.single and name != "concatenate":
            flow = flow._replace(last=flow.last & ~self.single)
        if not flow.from_batch:
            is_blend = name != "concatenate" and len({x.last & ~self.single for x in inputs} - {0}) > 1
            return flow | Flow(blended=flow.last) if is_blend else flow
        if name in ("dot_general", "jaxloss_op") and any(getattr(var.aval, "ndim", 0) > 1 for var, _ in weights):
            return flow._replace(last=self.join([x for _, x in weights]).last)
        return flow

    def _collective(self, eqn: JaxprEqn, flow: Flow) -> Flow:
        name = eqn.primitive.name
        if flow.leaves:
            is_gather = not flow.from_batch and name.startswith(_MOVES)
            flow |= Flow(
                exchanged=True,
                gathered=flow.last if is_gather else 0,
                ambiguous=is_gather and bool(flow.last & flow.blended),
                summed=0 if is_gather or flow.from_batch else flow.leaves,
                unexplained=flow.from_batch and not flow.from_split_head,
                handed_on=flow.from_batch and name == "ppermute",
            )
        is_partial = "scatter" in name or eqn.params.get("axis_index_groups")
        leaves_copies = name.startswith(_LEAVES_COPIES) and not is_partial
        return flow._replace(
            varies=not leaves_copies, own_rows=False, from_position=False, unshared=0, from_split_head=False
        )

    def _is_over_axis(self, eqn: JaxprEqn) -> bool:
        axes = eqn.params.get("axis_name", eqn.params.get("axes", ()))
        return self.axis in axes if isinstance(axes, tuple | list) else axes == self.axis

    def _collectives_in(self, eqn: JaxprEqn) -> list[str]:
        return [inner.primitive.name for inner in equations_in(eqn) if self._is_over_axis(inner)]


def _through_split_head(flow: Flow) -> Flow:
    ambiguous, exchanged = bool(flow.last & flow.blended), bool(flow.leaves)
    found = Flow(vocabulary=flow.last, ambiguous=ambiguous, head_of_own_rows=flow.own_rows, exchanged=exchanged)
    return (flow | found)._replace(varies=True, from_split_head=True, unshared=0)


def _has_gradient(var: Any) -> bool:
    return hasattr(var.aval, "dtype") and jnp.issubdtype(var.aval.dtype, jnp.inexact)
