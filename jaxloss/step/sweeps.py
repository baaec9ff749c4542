"""One step's passes over its micro-batches: counts first, then gradients."""

import functools
import operator
from typing import Any

import jax
from jax import lax

from jaxloss.core import mesh
from jaxloss.core.mesh import Axes, AxisName
from jaxloss.core.partial_loss import PartialLoss, is_term
from jaxloss.step.cut import FIRST, Cut, stack_of_one
from jaxloss.step.devices import Reduction
from jaxloss.step.gradients import Accumulator, overwritten, spoil
from jaxloss.step.models import Model
from jaxloss.step.probe import Evaluate, Inputs, Outcome, Probe
from jaxloss.step.rows import in_row_order
from jaxloss.step.terms import Normaliser, Terms, counts_only, map_named
from jaxloss.step.totals import Totals


class Sweeps:
    """One step, in which `evaluate` calls ``loss_fn`` on a micro-batch of `cut`."""

    def __init__(self, model: Model, cut: Cut, evaluate: Evaluate) -> None:
        self.model, self.cut = model, cut
        # Under jit, the passes share one trace of the model.
        self._evaluate = jax.jit(evaluate) if cut.microbatches > 1 else evaluate
        self.reduction = Reduction()
        self.reads_batch: frozenset[str] = frozenset()
        self.counts_first_late = False
        """Whether the first micro-batch is counted as it is differentiated, and left out of the first sweep."""

    @functools.cached_property
    def probe(self) -> Probe:
        return Probe(self._evaluate, self.model.params, self.model.state, self.cut.rows(FIRST))

    def plan(self, batch_axes: Axes, axis_name: AxisName, param_specs: Any, *, has_totals: bool) -> None:
        """Work out how pieces add up, unless there is only one."""
        on_mesh = bool(mesh.manual_axes() or batch_axes)
        if not (on_mesh or has_totals or self.cut.microbatches > 1):
            return
        try:
            self.reduction = Reduction.plan(self.probe, batch_axes, axis_name, param_specs)
            self.reads_batch = self.probe.reads_batch
            # Inside shard_map that would put an all-reduce, and a wait for the slowest device, into every micro-batch.
            self.counts_first_late = not (on_mesh or has_totals) and self.probe.counts_need_params
        except jax.errors.JAXTypeError:
            if on_mesh:
                raise
            # An eager step may branch on values. Only the terms that say so are then known not to depend on the batch.
            terms = self.evaluate(self.model.params, self.model.state, FIRST).all_terms
            self.reduction = Reduction(batch_free=frozenset(n for n, t in terms.items() if t.same_in_every_piece))

    def evaluate(self, params: Any, state: Any, index: Any) -> Outcome:
        return self._evaluate(Inputs(params, state, self.cut.rows(index), index))

    def run(self, given: Terms | None) -> tuple[jax.Array, Any, Any]:
        """The loss, ``aux`` and the gradient. With `given` totals, they are this piece's share."""
        reduction, params = self.reduction, self.model.params
        totals = None if given is None else Totals(given, reduction)
        normaliser = None  # a single micro-batch is counted as it is differentiated
        if totals is not None:
            if any(overwritten(params)):
                raise ValueError(
                    "params holds FP8 scaling state, whose next value is a maximum over pieces and not a sum of shares."
                    " Pad the pieces to one shape, and use microbatches= in place of totals=."
                )
            normaliser = totals.normaliser(self.count)
        elif self.cut.microbatches > 1:
            normaliser = Normaliser(self.count(), {})
        accumulator = Accumulator(params, reduction.batch_axes, reduction.axes)
        grads, state, normaliser, stacked = self.accumulate(accumulator, normaliser, totals)

        terms = {name: reduction.total(name, term) for name, term in stacked.terms.items()}
        checks = [reduction.copies_agree(name, term) for name, term in stacked.terms.items()]
        checks += [reduction.inputs_agree(params, self.cut.arrays)]
        checks += [] if totals is None else [totals.cover(terms, self.reads_batch)]
        valid = functools.reduce(operator.and_, checks)
        loss = spoil(normaliser.share(terms), valid)
        grads = accumulator.finish(grads, reduction.gradient_axes(params), valid)

        aux, state = self.as_caller_typed(map_named(self.total_metric, "aux", stacked.aux), state)
        self.commit(state, stacked.params)
        return loss, in_row_order(aux), grads

    def count(self) -> Terms:
        """The first sweep. It keeps nothing but counts, so whatever they do not depend on is dead code."""

        def counts_of(state: Any, index: jax.Array) -> tuple[Any, Terms]:
            outcome = self.evaluate(self.model.params, state, index)
            return outcome.state, counts_only(outcome.terms)

        _, stacked = self.cut.sweep(counts_of, self.settled_state(self.model.params), int(self.counts_first_late))
        return lax.stop_gradient({name: self.reduction.total(name, term) for name, term in stacked.items()})

    def accumulate(
        self, accumulator: Accumulator, normaliser: Normaliser | None, totals: Totals | None
    ) -> tuple[Any, Any, Normaliser, Outcome]:
        """The second sweep: this device's gradient, the final state and counts, and the stacked outcomes."""

        def share(params: Any, state: Any, known: Normaliser | None, index: jax.Array) -> tuple[jax.Array, Any]:
            outcome = self.evaluate(params, state, index)
            if totals is not None:
                totals.check_alike(outcome.terms)
            own = {name: self.reduction.own_part(name, term, index) for name, term in outcome.terms.items()}
            whole = self.complete(known, outcome.terms, index)
            return whole.share(own), (whole, outcome._replace(params=()) if self.replays else outcome)

        def add_gradient(carry: tuple, index: jax.Array) -> tuple[tuple, Outcome]:
            total, state, known = carry
            grads, (whole, outcome) = jax.grad(share, has_aux=True)(accumulator.params, state, known, index)
            return (accumulator.add(total, grads), outcome.state, whole), outcome._replace(state=())

        start = accumulator.start() if self.cut.microbatches > 1 else None
        carry, stacked = self.cut.sweep(add_gradient, (start, self.settled_state(accumulator.params), normaliser))
        return *carry, stacked

    def complete(self, known: Normaliser | None, terms: Terms, index: jax.Array) -> Normaliser:
        """The whole batch's counts: the `known` ones, with those of micro-batch `index` if no sweep has counted it."""
        counts = counts_only(terms)
        if known is None:
            return Normaliser({name: self.reduction.total(name, t) for name, t in stack_of_one(counts).items()}, {})
        if not self.counts_first_late:
            return known
        late = {
            name: known.counts[name].merge(term.map_tallies(lambda tally: tally.only_if(index == 0)))
            for name, term in counts.items()
            if name not in self.reduction.batch_free
        }
        return Normaliser(known.counts | late, {})

    def total_metric(self, name: str, stacked: PartialLoss) -> PartialLoss:
        valid = self.reduction.copies_agree(name, stacked)
        return jax.tree.map(lambda word: spoil(word, valid), self.reduction.total(name, stacked))

    def as_caller_typed(self, aux: Any, state: Any) -> tuple[Any, Any]:
        """What varies only because the parameters were typed so, such as their norm or moving average, is one value."""
        if not mesh.manual_axes():
            return aux, state
        settled = mesh.settle(lambda state: self.evaluate(self.model.params, state, FIRST).state, self.model.state)
        return jax.tree.map(
            lambda x, like: x if is_term(x) else mesh.one_copy(x, like),
            (aux, state),
            (self.probe.types.aux, settled),
            is_leaf=is_term,
        )

    def settled_state(self, params: Any) -> Any:
        """The model's state, typed as varying over every axis that calls will make it, as a scan's carry must be."""
        if self.cut.microbatches == 1:
            return self.model.state
        return mesh.settle(lambda state: self.evaluate(params, state, FIRST).state, self.model.state)

    @property
    def replays(self) -> bool:
        """Whether assignments to parameters need a sweep of their own, so that each micro-batch sees the last's."""
        return self.cut.microbatches > 1 or bool(self.reduction.batch_axes)

    def commit(self, state: Any, stacked_params: Any) -> None:
        def replay(carry: tuple[Any, Any], index: Any) -> tuple[Any, None]:
            outcome = self.evaluate(*carry, index)
            return (outcome.params, outcome.state), None

        params = None
        if self.model.assigns_params and not self.replays:
            params = jax.tree.map(lambda x: x[0], stacked_params)
        elif self.model.assigns_params and any(jax.tree.leaves(self.probe.changed.params)):
            start = mesh.settle(lambda carry: replay(carry, FIRST)[0], (self.model.params, self.model.state))
            (params, _), _ = self.cut.sweep(replay, start)
        untracked = mesh.among(self.reduction.batch_axes, tuple(self.reduction.layouts))
        self.model.commit(state, params, untracked, lambda: self.probe.changed)
