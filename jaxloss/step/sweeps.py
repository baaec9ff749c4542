"""One step's passes over its micro-batches: counts first, then gradients."""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.core import mesh
from jaxloss.core.checks import accumulation_dtype, spoil
from jaxloss.core.means import Regularizer, regularizer
from jaxloss.core.partial_loss import map_tallies, refuse_nonlinear, share_of
from jaxloss.core.term_trees import Terms, counts_only, map_named, merge
from jaxloss.core.types import PyTree
from jaxloss.step.cut import FIRST, Index, in_row_order, stack_of_one
from jaxloss.step.devices import Reduction
from jaxloss.step.gradients import Accumulator
from jaxloss.step.passes import Passes
from jaxloss.step.probe import PARAMS, ROWS, Outcome, Probe
from jaxloss.step.totals import Totals
from jaxloss.step.varying import VARIES


class Sweeps:
    """One step. With `given` totals, its loss and gradient are this piece's share of a larger batch's."""

    def __init__(self, passes: Passes, given: Terms | None) -> None:
        self.passes, self.model, self.cut = passes, passes.model, passes.cut
        on_mesh = passes.placement.on_mesh
        self.probe: Probe | None = None
        """The trace that is checked, except in an eager step of one piece."""
        try:
            self.probe = passes.probe if on_mesh or given is not None or passes.is_traced else None
        except jax.errors.JAXTypeError:  # a step of one piece may branch on values that are not traced
            if on_mesh or self.cut.microbatches > 1:
                raise
        self.reduction = Reduction(passes, self.probe, has_totals=given is not None)
        self.totals = None if given is None else Totals(given, self.reduction)
        self.fractions: dict[str, jax.Array] = {}
        """The part that this step takes of each term that other steps hold too."""
        # Inside shard_map this would put an all-reduce, and a wait for the slowest device, into every micro-batch.
        self.counts_first_late = bool(self.probe and not on_mesh and given is None and self.probe.counts_need_params)
        """Whether the first micro-batch is counted as it is differentiated, and left out of the first sweep."""

    def evaluate(self, params: PyTree, state: PyTree, index: Index) -> Outcome:
        """One call, with the regularizers of parameters alone as one term, so that a thousand compile like one."""
        outcome = self.passes.evaluate(params, state, index)
        for name, term in outcome.terms.items():
            refuse_nonlinear(name, term, as_share=self.totals is not None)
        if self.totals is not None:
            self.totals.check_alike(outcome.terms)
        names = [name for name, term in outcome.terms.items() if type(term) is Regularizer and self._is_fixed(name)]
        if len(names) < 2:
            return outcome
        terms = dict(outcome.terms)
        terms[names[0]] = _summed([terms.pop(name) for name in names])
        return outcome._replace(terms=terms)

    def _is_fixed(self, name: str) -> bool:
        differs = any(along.facts[name] & VARIES for along in self.reduction.along.values())
        return not (self.probe is None or self.totals or differs or self.probe.sources[name] & ~PARAMS)

    def run(self, overwrite: PyTree) -> tuple[jax.Array, PyTree, PyTree]:
        """The loss, ``aux`` and the gradient."""
        reduction, params, totals = self.reduction, self.model.params, self.totals
        accumulator = Accumulator(params, self.passes.batch_axes, reduction.axes, overwrite)
        if self.probe is not None and (reduction.axes or totals or self.cut.microbatches > 1):
            accumulator.check(self.probe)
        counts = None  # a single micro-batch is counted as it is differentiated
        if totals is not None:
            if any(accumulator.overwritten):
                raise ValueError(
                    "params holds FP8 scaling state, whose next value is a maximum over pieces and not a sum of shares."
                    " Pad the pieces to one shape, and use microbatches= in place of totals=."
                )
            counts, self.fractions = totals.normaliser(self.count)
        elif self.cut.microbatches > 1:
            counts = self.count()
        grads, counts, stacked = self.accumulate(accumulator, counts)

        terms = {name: reduction.total(name, term) for name, term in stacked.terms.items()}
        # A check costs a pass over the gradient, and a term of the parameters alone cannot fail one off a mesh.
        may_differ = reduction.axes or self.probe is None or self.probe.jaxpr.effects
        doubted = (name for name in terms if may_differ or not self._is_fixed(name))
        checks = [reduction.copies_agree(name, stacked.terms[name]) for name in doubted]
        checks += [reduction.inputs_agree(params, self.cut.arrays)]
        if totals is not None:
            checks += [totals.cover(terms, {n for n in terms if self.probe and self.probe.sources[n] & ROWS})]
        valid = functools.reduce(operator.and_, checks)
        loss = spoil(self.share(terms, counts), valid)
        grads = accumulator.finish(grads, reduction.gradient_axes(params), valid)

        aux = map_named(reduction.total_metric, "aux", stacked.aux)
        return loss, in_row_order(self.passes.finish(stacked._replace(aux=aux))), grads

    def count(self) -> Terms:
        """The first sweep. It keeps nothing but counts, so whatever they do not depend on is dead code."""

        def counts_of(state: PyTree, index: Index) -> tuple[PyTree, Terms]:
            outcome = self.evaluate(self.model.params, state, index)
            return outcome.state, counts_only(outcome.terms)

        start = self.passes.settled_state(self.model.params)
        sweep = self.passes.rehearse if self.probe else self.cut.sweep
        _, stacked = sweep(counts_of, start, int(self.counts_first_late))
        return lax.stop_gradient({name: self.reduction.total(name, term) for name, term in stacked.items()})

    def accumulate(self, accumulator: Accumulator, counts: Terms | None) -> tuple[PyTree, Terms, Outcome]:
        """The second sweep: this device's gradient, the final counts, and the stacked outcomes with the last state."""

        def loss_of(params: PyTree, state: PyTree, known: Terms | None, index: Index) -> tuple[jax.Array, tuple]:
            outcome = self.evaluate(params, state, index)
            own = {name: self.reduction.own_part(name, term, index) for name, term in outcome.terms.items()}
            whole = self.complete(known, outcome.terms, index)
            return self.share(own, whole), (whole, outcome._replace(params=()) if self.passes.replays else outcome)

        def add_gradient(carry: tuple, index: Index) -> tuple[tuple, Outcome]:
            total, state, known, metrics = carry
            grads, (whole, outcome) = jax.grad(loss_of, has_aux=True)(accumulator.params, state, known, index)
            metrics = merge(metrics, {name: term for name, term in outcome.all_terms.items() if name in metrics})
            aux = map_named(lambda name, term: type(term)({}) if name in metrics else term, "aux", outcome.aux)
            return (accumulator.add(total, grads), outcome.state, whole, metrics), outcome._replace(aux=aux, state=())

        total, state, metrics = None, self.passes.settled_state(accumulator.params), {}
        if self.cut.microbatches > 1:
            # A metric may be as large as a histogram for each expert, so it is merged as it comes and not stacked.
            for name, term in jax.eval_shape(self.passes.evaluate, accumulator.params, state, FIRST).all_terms.items():
                if not (term.sums or term.same_in_every_piece):
                    metrics[name] = mesh.vary(jax.tree.map(jnp.zeros_like, term), mesh.varying_axes(term))
            total = accumulator.start()
        start: tuple = total, state, counts, metrics
        (grads, state, whole, metrics), stacked = self.cut.sweep(add_gradient, start)
        aux = map_named(lambda name, term: stack_of_one(metrics[name]) if name in metrics else term, "aux", stacked.aux)
        return grads, whole, stacked._replace(aux=aux, state=state)

    def complete(self, known: Terms | None, terms: Terms, index: Index) -> Terms:
        """The whole batch's counts: the `known` ones, with those of micro-batch `index` if no sweep has counted it."""
        if known is not None and not self.counts_first_late:
            return known
        counts = counts_only(terms)
        if known is None:
            return {name: self.reduction.total(name, term) for name, term in stack_of_one(counts).items()}
        return known | {
            name: known[name].merge(map_tallies(term, lambda tally: tally.only_if(index == 0)))
            for name, term in counts.items()
            if not term.same_in_every_piece
        }

    def share(self, terms: Terms, counts: Terms) -> jax.Array:
        """What `terms` add to the loss of a batch that has these `counts`."""
        shares = {name: share_of(term, counts[name]) for name, term in terms.items()}
        shares |= {name: shares[name] * part.astype(shares[name].dtype) for name, part in self.fractions.items()}
        dtype = accumulation_dtype(*(share.dtype for share in shares.values()))
        return functools.reduce(operator.add, (share.astype(dtype) for share in shares.values()))


@jax.jit
def _summed(terms: list[Regularizer]) -> Regularizer:
    dtype = accumulation_dtype(*(word.dtype for word in jax.tree.leaves(terms)))
    return regularizer(sum((t.tallies["total"].high / t.tallies["weight"].high).astype(dtype) for t in terms))
