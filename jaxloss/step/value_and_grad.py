"""The loss and gradient of a whole batch, from its pieces."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.core import mesh
from jaxloss.core.checks import as_int, wide
from jaxloss.core.means import Regularizer
from jaxloss.core.mesh import Axes, AxisName
from jaxloss.core.partial_loss import PartialLoss, is_term, map_terms
from jaxloss.step.cut import FIRST, cut, sweep
from jaxloss.step.devices import Reduction, batch_axes
from jaxloss.step.models import Model, as_model
from jaxloss.step.totals import Terms, check_alike, counts_from, refuse_excess


def value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    microbatches: int = 1,
    axis_name: AxisName = None,
    has_aux: bool = False,
    wrt: Any = None,
) -> Callable[..., Any]:
    """Like ``jax.value_and_grad``, with a result that does not depend on the cut into micro-batches and devices.

    A first sweep over the micro-batches gathers the counts, and compiles to almost nothing when they depend only on
    labels. A second accumulates gradients in float32. With one micro-batch there is one sweep.

    Args:
      loss_fn: ``loss_fn(params, microbatch, *args)`` returns a `PartialLoss` or a pytree of them, whose sum is the loss.
      microbatches: how many pieces to cut each device's rows into.
      axis_name: the mesh axes to average over; by default, the ``shard_map`` axes that split the batch. ``pmap`` and
        ``check_vma=False`` need them named, and the parameters replicated over them. ``()`` gives the local result.
      has_aux: `loss_fn` returns ``(terms, aux)``. `PartialLoss` leaves of ``aux`` come back merged over the whole
        batch, and other leaves stacked per micro-batch.
      wrt: for a Flax NNX module, the filter of variables to differentiate; ``nnx.Param`` by default.

    Returns:
      ``step(params, batch, *args, rng=None, totals=None)``, which returns ``(loss, grads)`` or ``((loss, aux), grads)``.
      Every leaf of ``batch`` is cut on axis 0; ``args`` are neither cut nor differentiated. Given ``rng``, `loss_fn`
      gets ``rng=``, a key of its own per micro-batch and batch shard. Given ``totals``, the terms merged over a larger
      batch, the step returns this piece's share of that batch's loss and gradient.

    >>> import jaxloss
    >>> def loss_fn(w, batch):
    ...     return jaxloss.masked_mean(w * batch, batch > 0)
    >>> batch = jnp.array([[4.0, 0.0, 0.0], [1.0, 1.0, 1.0]])
    >>> print(*value_and_grad(loss_fn, microbatches=2)(1.0, batch))
    1.75 1.75
    """
    microbatches = as_int("microbatches", microbatches, minimum=1)

    def step(params: Any, batch: Any, *args: Any, rng: jax.Array | None = None, totals: Any = None) -> Any:
        model = as_model(params, wrt)
        axes = batch_axes(batch, axis_name)
        piece = cut(batch, microbatches)

        def evaluate(params: Any, state: Any, index: jax.Array) -> _Outcome:
            def own_key(key: jax.Array) -> jax.Array:
                key = jax.random.fold_in(key, index)
                return jax.random.fold_in(key, lax.axis_index(axes)) if axes else key

            options = {} if rng is None else {"rng": own_key(rng)}
            output, *after = model.call(lambda p: loss_fn(p, piece(index), *args, **options), params, state, own_key)
            if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
                raise TypeError(f"With has_aux, loss_fn must return (terms, aux), not a {type(output).__name__}.")
            terms, aux = output if has_aux else (output, None)
            return _Outcome(_loss_terms("loss_fn's result", terms), aux, *after)

        given = None if totals is None else _loss_terms("totals", totals)
        loss, aux, grads = _Sweeps(model, evaluate, microbatches, axes, axis_name).run(given)
        return ((loss, aux) if has_aux else loss), grads

    return step


class _Outcome(NamedTuple):
    """What one call of ``loss_fn`` leaves."""

    terms: Terms
    aux: Any
    state: Any
    params: Any


class _Sweeps:
    """One step's passes over its micro-batches."""

    def __init__(
        self, model: Model, evaluate: Callable[..., _Outcome], microbatches: int, axes: Axes, axis_name: AxisName
    ) -> None:
        self.model, self.microbatches, self.batch_axes = model, microbatches, axes
        # Under jit, the passes share one trace of the model.
        self.evaluate = jax.jit(evaluate) if microbatches > 1 else evaluate
        self.reduction = Reduction()
        self.probe: _Outcome | None = None
        if mesh.manual_axes() or axes:
            self.probe = jax.eval_shape(self.evaluate, model.params, model.state, FIRST)
            self.reduction = Reduction.plan(self.probe.terms | _named("aux", self.probe.aux), axes, axis_name)

    def run(self, totals: Terms | None) -> tuple[jax.Array, Any, Any]:
        if totals is not None:
            counts = counts_from(totals, self.reduction.axes, self.count)
        else:
            counts = self.count() if self.microbatches > 1 else None
        grads, state, stacked, aux = self.accumulate(counts)

        terms = {name: self.total(name, term) for name, term in stacked.items()}
        loss = _sum_of_shares(terms, counts or terms)
        if totals is not None and counts is not None:
            loss = refuse_excess(loss, terms, counts)
        aux = _map_named(self.total, "aux", aux)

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

        def share(params: Any, state: Any, index: jax.Array) -> tuple[jax.Array, _Outcome]:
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
            grads = jax.tree.map(lambda g: g.astype(wide(g.dtype)), grads)
            total = grads if total is None else jax.tree.map(operator.add, total, grads)
            return (total, outcome.state), (outcome.terms, outcome.aux)

        zeros = jax.tree.map(_wide_zeros, params) if self.microbatches > 1 else None
        (grads, state), (terms, aux) = sweep(add_gradient, (zeros, self.settled_state(params)), self.microbatches)
        grads = self.reduction.total_gradients(grads, self.model.params, self.batch_axes)
        return jax.tree.map(lambda g, p: g.astype(jax.typeof(p).dtype), grads, params), state, terms, aux

    def total(self, name: str, stacked: PartialLoss) -> PartialLoss:
        return self.reduction.total(name, _unstack(stacked))

    def settled_state(self, params: Any) -> Any:
        """The model's state, typed as varying over every axis that calls will make it, as a scan's carry must be."""
        if self.microbatches == 1:
            return self.model.state
        return mesh.settle(lambda state: self.evaluate(params, state, FIRST).state, self.model.state)

    def commit(self, state: Any) -> None:
        def replay(carry: tuple[Any, Any], index: jax.Array) -> tuple[Any, None]:
            outcome = self.evaluate(*carry, index)
            return (outcome.params, outcome.state), None

        params = self.model.params
        if self.model.rewrites_params:
            # The second sweep's parameters are typed as varying. Where this pass only hands them on, XLA removes it.
            start = mesh.settle(lambda carry: replay(carry, FIRST)[0], (params, self.model.state))
            (params, _), _ = sweep(replay, start, self.microbatches)
        if self.probe is not None:
            # State that varies only because the parameters were typed so, such as their moving average, is one value.
            settled = mesh.settle(lambda s: self.evaluate(self.model.params, s, FIRST).state, self.model.state)
            state = jax.tree.map(mesh.one_copy, state, settled)
        self.model.commit(state, params, mesh.untracked(self.reduction.axes))


def _map_named(function: Callable[[str, PartialLoss], Any], prefix: str, tree: Any) -> Any:
    def visit(path: Any, node: Any) -> Any:
        return function(prefix + jax.tree_util.keystr(path), node) if is_term(node) else node

    return jax.tree.map_with_path(visit, tree, is_leaf=is_term)


def _named(prefix: str, tree: Any) -> Terms:
    terms: Terms = {}
    _map_named(terms.__setitem__, prefix, tree)
    return terms


def _loss_terms(name: str, tree: Any) -> Terms:
    map_terms(PartialLoss.refuse_stacked, name, tree)
    if not (terms := _named("loss", tree)):
        raise ValueError(f"{name} is {tree!r}, but must hold at least one PartialLoss.")
    return terms


def _counts_only(term: PartialLoss) -> PartialLoss:
    if isinstance(term, Regularizer):  # its reduction reads its value
        return lax.stop_gradient(term)
    return dataclasses.replace(term, tallies={name: term.tallies[name] for name in term.counts})


def _sum_of_shares(terms: Terms, whole: Terms) -> jax.Array:
    shares = [term.share_of(whole[name]) for name, term in terms.items()]
    dtype = max((share.dtype for share in shares), key=lambda dtype: dtype.itemsize)
    return functools.reduce(operator.add, (share.astype(dtype) for share in shares))


@jax.jit
def _unstack(stacked: PartialLoss) -> PartialLoss:
    return dataclasses.replace(stacked, tallies={name: tally.sum() for name, tally in stacked.tallies.items()})


def _wide_zeros(param: jax.Array) -> jax.Array:
    return jnp.zeros_like(param, wide(jax.typeof(param).dtype))
