"""One mesh axis of a step: what lies along it, and whether the caller has said enough to settle the result."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp

from jaxloss.core import mesh
from jaxloss.core.partial_loss import PartialLoss
from jaxloss.step import varying
from jaxloss.step.backward import LOCAL_COTANGENT, Backward
from jaxloss.step.placement import Placement
from jaxloss.step.probe import KEYS, ROWS, Probe
from jaxloss.step.refusals import COUPLES_ROWS, is_average
from jaxloss.step.varying import HAS_GRADIENT, IN_CUSTOM_GRADIENT, LOCAL, VARIES

_TRANSPOSES = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}  # any other collective is its own


class Along:
    """The step along one `axis`. Building it raises a ``ValueError`` if the result would rest on a guess.

    Attributes:
      shards: for each parameter, whether the axis splits it.
      facts: what `varying.Varying` says of each term.
      sends_rows: whether values of the batch cross the axis, as they do where it splits each row's length.
      sends_gradients: whether autodiff sends cotangents along an untracked axis, which leaves each device with a part
        of a replicated parameter's gradient.
    """

    def __init__(self, axis: Hashable, probe: Probe, placement: Placement) -> None:
        self.axis, self._probe, self.shards = axis, probe, [axis in axes for axes in placement.shards]
        self._found = varying.Varying(axis, probe, self.shards, placement.split_rows(probe.piece.rows, axis))
        self.facts, self._sent = self._found.terms, self._found.join([fact for *_, fact in self._found.sends])
        self.sends_rows = bool(self._sent & varying.HAS_ROWS)
        is_named, is_untracked = axis in placement.named, axis in placement.untracked
        if is_untracked and self._found.sends and placement.param_specs is None:
            self._ask_for("param_specs", "which parameters it splits", "P() if all are replicated")
        if is_untracked and is_named and placement.batch_specs is None and any(map(self._needs_rows_split, self.facts)):
            self._ask_for("batch_specs", "which leaves of the batch it splits", "P('data') if only rows are split")
        self.sends_gradients = is_untracked and self._sends_gradients(is_named)
        if jax.lax.axis_size(axis) > 1 and (is_named or self._found.sends):
            self._check_terms()
            if placement.param_specs is None and axis in mesh.among(placement.batch_axes, placement.named):
                self._require_gathers()

    def differs(self, name: str) -> bool:
        """Whether the devices hold different parts of a term, and not copies."""
        return bool(self.facts[name] & VARIES) and self.axis not in self._probe.terms[name].shared_axes

    def _ask_for(self, option: str, unknown: str, example: str) -> None:
        raise ValueError(
            f"loss_fn sends values along {self.axis!r}, and under pmap or check_vma=False JAX cannot tell {unknown}. "
            f"Use check_vma=True, or pass their in_specs as {option}=, such as {example}."
        )

    def _needs_rows_split(self, name: str) -> bool:
        """Whether a term would be wrong if a leaf of the batch were whole. Where no rows are sent, none is."""
        probe, term = self._probe, self._probe.terms[name]
        if not (collectives := {kind for kind, _, fact in self._found.sends if fact & varying.HAS_ROWS}):
            return False
        may_split_model = any(self.shards) and collectives != {"all_to_all"}
        if probe.sources[name] & KEYS or not self.differs(name):
            return bool(probe.sources[name] & KEYS)
        if self.facts[name] & VARIES != varying.BY_ROWS:  # it is summed either way, if its kind allows that
            return may_split_model and type(term).refuse_sum_over is not PartialLoss.refuse_sum_over
        # Copies of a mean change only its count, which shows in aux.
        leaves_differ = len(set(map(jnp.shape, jax.tree.leaves(probe.piece.rows)))) > 1
        return not is_average(term) or (name not in probe.types.terms and (leaves_differ or may_split_model))

    def _sends_gradients(self, is_named: bool) -> bool:
        """The step's sum completes JAX's untyped transposes. Megatron's custom pair around ``psum`` needs none."""
        sends = [send for send in self._found.sends if not send[0].startswith(("pmax", "pmin"))]
        custom = {kind for kind, _, fact in sends if fact & IN_CUSTOM_GRADIENT}
        plain = {kind for kind, _, fact in sends if fact & (HAS_GRADIENT | IN_CUSTOM_GRADIENT) == HAS_GRADIENT}
        moved = {kind for kind, _, fact in sends if fact & HAS_GRADIENT}
        is_foreign, skips = "psum" in custom or any("invariant" in kind or "reduced" in kind for kind in moved), False
        if (jaxpr := self._probe.backward(self._probe.piece.params)) is not None:
            backward = Backward(jaxpr, self.axis)
            # Under those transposes, the gradient of a parameter that is only ever sent comes back by a collective.
            only_sent = (self._sent & ~self._found.join([self.facts[n] for n in self._probe.types.terms])) >> LOCAL
            skips = any(fact & LOCAL_COTANGENT and only_sent >> i & 1 for i, fact in enumerate(backward.gradients))
            added = {send for send in backward.sends if send[0] == "psum"} - {send[:2] for send in sends}
            dropped = {_TRANSPOSES.get(kind, kind) for kind in moved & custom} - {kind for kind, _ in backward.sends}
            is_foreign |= skips or bool(added or dropped)
        if is_foreign and (is_named or plain or custom != {"psum"} or not skips):
            raise ValueError(
                f'loss_fn has a collective over {self.axis!r} with a custom gradient or with to="invarying", which '
                "under pmap or check_vma=False the step cannot combine with its own sum. Use a plain lax.psum or "
                "lax.all_gather, and sum no gradient by hand."
            )
        return not is_foreign and bool(plain or custom)

    def _check_terms(self) -> None:
        for name, fact in self.facts.items():
            if fact & varying.BY_OWN_VALUE:
                raise ValueError(f"{name} {COUPLES_ROWS}")
            if fact & varying.MIXED and not self._probe.sources[name] & ROWS:
                raise ValueError(
                    f"{name} adds parameters that {self.axis!r} splits to others, which a sum would count once on each "
                    f"device. Write regularizer(lax.psum(on_shards, {self.axis!r}) + on_the_rest)."
                )
            if fact & VARIES == varying.BY_KEYS and not is_average(self._probe.terms[name]):
                raise ValueError(
                    f"{name} sums rows that every device along {self.axis!r} holds, but each draws other noise for "
                    "them. Put a key for each row in the batch, or pass one key after the batch, in place of rng=."
                )

    def _require_gathers(self) -> None:
        """A parameter that varies is a shard if it is only ever sent. Otherwise it might be a gathered copy."""
        parts = [self.facts[name] for name, term in self._probe.types.terms.items() if not term.same_in_every_piece]
        unsure = (self._found.in_place | self._found.join(parts) & ~self._sent) >> LOCAL
        for i, (path, _) in enumerate(jax.tree.leaves_with_path(self._probe.piece.params)):
            if self.shards[i] and unsure >> i & 1:
                raise ValueError(
                    f"params{jax.tree_util.keystr(path)} varies over {self.axis!r}, which splits the batch, but is not "
                    f"gathered inside loss_fn. Say what it is in param_specs=: P({self.axis!r}) for a shard, such as an"
                    " expert, or P() for a copy that was gathered before the step. Or gather it there with "
                    'all_gather(..., to="invarying").'
                )
