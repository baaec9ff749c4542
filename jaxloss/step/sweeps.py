"""One step's passes over its micro-batches: counts first, then gradients."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.core import mesh
from jaxloss.core.checks import accumulation_dtype, nan_unless
from jaxloss.core.mesh import Axes, AxisName
from jaxloss.core.partial_loss import PartialLoss, is_term
from jaxloss.step.cut import FIRST, sweep
from jaxloss.step.devices import Reduction
from jaxloss.step.models import Model
from jaxloss.step.terms import Terms, map_named, named
from jaxloss.step.totals import check_alike, counts_from, refuse_impossible


class Outcome(NamedTuple):
    """What one call of ``loss_fn`` leaves."""

    terms: Terms
    aux: Any
    state: Any
    params: Any


class Sweeps:
    """`evaluate(params, state, index)` calls ``loss_fn`` on one micro-batch, and `axes` split the batch."""

    def __init__(
        self, model: Model, evaluate: Callable[..., Outcome], microbatches: int, axes: Axes, axis_name: AxisName
    ) -> None:
        self.model, self.microbatches, self.batch_axes = model, microbatches, axes
        # Under jit, the passes share one trace of the model.
        self.evaluate = jax.jit(evaluate) if microbatches > 1 else evaluate
        self.reduction = Reduction()
        self.probe: Outcome | None = None
        if mesh.manual_axes() or axes:
            self.probe = jax.eval_shape(self.evaluate, model.params, model.state, FIRST)
            self.reduction = Reduction.plan(self.probe.terms | named("aux", self.probe.aux), axes, axis_name)

    def run(self, totals: Terms | None) -> tuple[jax.Array, Any, Any]:
        counts = None  # a single micro-batch is counted as it is differentiated
        if totals is not None:
            counts = counts_from(totals, self.reduction.axes, self.count)
        elif self.microbatches > 1:
            counts = self.count()
        grads, state, stacked, aux = self.accumulate(counts)

        terms = {name: self.total(name, term) for name, term in stacked.items()}
        loss = _sum_of_shares(terms, counts or terms)
        if checks := [self.agrees(term) for term in stacked.values() if term.same_in_every_piece]:
            valid = jnp.stack(checks).all()
            loss, grads = jax.tree.map(lambda x: x * nan_unless(valid, x.dtype), (loss, grads))
        if totals is not None and counts is not None:
            loss = refuse_impossible(loss, terms, counts, self.reduction.axes)
        aux = map_named(self.total, "aux", aux)
        if self.probe is not None:
            # What varies only because the parameters were typed so, such as their norm or moving average, is one value.
            settled = mesh.settle(lambda s: self.evaluate(self.model.params, s, FIRST).state, self.model.state)
            aux, state = jax.tree.map(
                lambda x, like: x if is_term(x) else mesh.one_copy(x, like),
                (aux, state),
                (self.probe.aux, settled),
                is_leaf=is_term,
            )
        self.commit(state)
        return loss, aux, grads

    def count(self) -> Terms:
        """The first sweep. It keeps nothing but counts, so whatever they do not depend on is dead code."""

        def counts_of(state: Any, index: jax.Array) -> tuple[Any, Terms]:
            outcome = self.evaluate(self.model.params, state, index)
            return outcome.state, {name: _counts_only(term) for name, term in outcome.terms.items()}

        _, stacked = sweep(counts_of, self.settled_state(self.model.params), self.microbatches)
        return lax.stop_gradient({name: self.total(name, term) for name, term in stacked.items()})

    def accumulate(self, counts: Terms | None) -> tuple[Any, Any, Terms, Any]:
        """The second sweep: reduced gradients, the final state, and each micro-batch's terms and ``aux``."""
        params = mesh.vary(self.model.params, self.batch_axes)

        def share(params: Any, state: Any, index: jax.Array) -> tuple[jax.Array, Outcome]:
            outcome = self.evaluate(params, state, index)
            if counts is None:
                whole = {name: self.reduction.total(name, _counts_only(t)) for name, t in outcome.terms.items()}
            else:
                check_alike(outcome.terms, whole := counts)
            own = {name: self.reduction.own_part(name, term) for name, term in outcome.terms.items()}
            return _sum_of_shares(own, whole), outcome._replace(params=())

        def add_gradient(carry: tuple[Any, Any], index: jax.Array) -> tuple[Any, Any]:
            total, state = carry
            grads, outcome = jax.grad(share, has_aux=True)(params, state, index)
            grads = jax.tree.map(lambda g: g.astype(accumulation_dtype(g.dtype)), grads)
            total = grads if total is None else jax.tree.map(operator.add, total, grads)
            return (total, outcome.state), (outcome.terms, outcome.aux)

        zeros = jax.tree.map(_wide_zeros, params) if self.microbatches > 1 else None
        (grads, state), (terms, aux) = sweep(add_gradient, (zeros, self.settled_state(params)), self.microbatches)
        grads = self.reduction.total_gradients(grads, self.model.params, self.batch_axes)
        return jax.tree.map(lambda g, p: g.astype(jax.typeof(p).dtype), grads, params), state, terms, aux

    def total(self, name: str, stacked: PartialLoss) -> PartialLoss:
        return self.reduction.total(name, _unstack(stacked))

    def agrees(self, stacked: PartialLoss) -> jax.Array:
        return mesh.nearly_equal(jax.vmap(lambda term: term.share_of(term))(stacked), self.reduction.axes)

    def settled_state(self, params: Any) -> Any:
        """The model's state, typed as varying over every axis that calls will make it, as a scan's carry must be."""
        if self.microbatches == 1:
            return self.model.state
        return mesh.settle(lambda state: self.evaluate(params, state, FIRST).state, self.model.state)

    def commit(self, state: Any) -> None:
        def replay(carry: tuple[Any, Any], index: Any) -> tuple[Any, None]:
            outcome = self.evaluate(*carry, index)
            return (outcome.params, outcome.state), None

        params = self.model.params
        if self.model.rewrites_params:
            # The second sweep's parameters are typed as varying. Where this pass only hands them on, XLA removes it.
            start = mesh.settle(lambda carry: replay(carry, FIRST)[0], (params, self.model.state))
            (params, _), _ = sweep(replay, start, self.microbatches)
        self.model.commit(state, params, mesh.untracked(self.reduction.axes))


def _counts_only(term: PartialLoss) -> PartialLoss:
    return dataclasses.replace(term, tallies={name: term.tallies[name] for name in term.counts})


def _sum_of_shares(terms: Terms, whole: Terms) -> jax.Array:
    shares = [term.share_of(whole[name]) for name, term in terms.items()]
    dtype = accumulation_dtype(*(share.dtype for share in shares))
    return functools.reduce(operator.add, (share.astype(dtype) for share in shares))


@jax.jit
def _unstack(stacked: PartialLoss) -> PartialLoss:
    return stacked.map_tallies(lambda tally: tally.sum())


def _wide_zeros(param: jax.Array) -> jax.Array:
    return jnp.zeros_like(param, accumulation_dtype(jax.typeof(param).dtype))
