"""Calling a function on one micro-batch after another, with the keys and the state that each is due."""

import functools
from collections.abc import Callable

import jax
from jax import lax

from jaxloss.core import mesh
from jaxloss.core.term_trees import Terms, is_term
from jaxloss.core.types import PyTree
from jaxloss.step.cut import FIRST, Cut, Index, Rows
from jaxloss.step.models import Model
from jaxloss.step.placement import Placement
from jaxloss.step.probe import Outcome, Piece, Probe

Split = Callable[[PyTree], tuple[Terms, PyTree]]  # takes what a call returns apart into the loss's terms and the rest


class Passes:
    """Calls of `fn`. Two passes over a micro-batch draw the same keys, and each shard of the batch draws its own."""

    def __init__(self, fn: Callable, model: Model, cut: Cut, placement: Placement, split: Split) -> None:
        self.model, self.cut, self.placement, self.batch_axes = model, cut, placement, placement.batch_axes
        leaves = jax.tree.leaves((model.params, cut.arrays))
        self.is_traced = cut.microbatches > 1 or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        """Whether the calls will be traced in any case, so that the `probe` costs no trace of its own."""
        self.replays = cut.microbatches > 1 or bool(self.batch_axes)
        """Whether assignments to parameters need a pass of their own, so that each micro-batch sees the last's."""

        def evaluate(piece: Piece) -> Outcome:
            def own_key(key: jax.Array) -> jax.Array:
                if key.ndim and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):  # one for each scanned layer
                    return jax.vmap(own_key)(key)
                return functools.reduce(jax.random.fold_in, jax.tree.leaves((piece.microbatch, piece.shard)), key)

            output, state, params = model.call(fn, piece.params, cut.as_batch(piece.rows), piece.state, own_key)
            terms, aux = split(output)
            cut.check_marked(aux)
            return Outcome(terms, aux, state, params)

        self._evaluate = evaluate

    @functools.cached_property
    def probe(self) -> Probe:
        evaluate = jax.jit(self._evaluate) if self.is_traced else self._evaluate
        probe = Probe(evaluate, self._piece(self.model.params, self.model.state, FIRST))
        self._evaluate = evaluate  # from here on the passes share this trace
        return probe

    def evaluate(self, params: PyTree, state: PyTree, index: Index, rows: Rows | None = None) -> Outcome:
        """One call, on micro-batch `index` or on other `rows` in its place."""
        return self._evaluate(self._piece(params, state, index, rows))

    def settled_state(self, params: PyTree) -> PyTree:
        """The model's state, typed as varying over every axis that calls will make it, as a scan's carry must be."""
        if self.cut.microbatches == 1:
            return self.model.state
        return mesh.settle(lambda state: self.evaluate(params, state, FIRST).state, self.model.state)

    def rehearse(self, body: Callable, carry: PyTree, start: int = 0) -> tuple[PyTree, PyTree]:
        """A `Cut.sweep` that is not the one that counts: what it writes to any ``jax.Ref`` is undone."""
        before = [(ref, ref[...]) for ref in self.probe.written_refs]
        results = self.cut.sweep(body, carry, start)
        for ref, value in before:
            ref[...] = value
        return results

    def finish(self, stacked: Outcome) -> PyTree:
        """Write the final state to the caller's modules, and return ``aux``. `params` is read unless `replays`."""

        def replay(carry: tuple[PyTree, PyTree], index: Index) -> tuple[tuple[PyTree, PyTree], None]:
            outcome = self.evaluate(*carry, index)
            return (outcome.params, outcome.state), None

        aux, state, params = stacked.aux, stacked.state, None
        if mesh.manual_axes():
            # What varies only because the parameters were typed so, such as their norm or moving average, is one value.
            settled = mesh.settle(lambda state: self.evaluate(self.model.params, state, FIRST).state, self.model.state)
            aux, state = jax.tree.map(_one_copy, (aux, state), (self.probe.types.aux, settled), is_leaf=is_term)
        if self.model.assigns_params and not self.replays:
            params = jax.tree.map(lambda x: x[0], stacked.params)
        elif self.model.assigns_params and any(jax.tree.leaves(self.probe.changed[0])):
            start = mesh.settle(lambda carry: replay(carry, FIRST)[0], (self.model.params, self.model.state))
            (params, _), _ = self.rehearse(replay, start)
        self.model.commit(state, params, mesh.untracked(self.batch_axes), lambda: self.probe.changed)
        return aux

    def _piece(self, params: PyTree, state: PyTree, index: Index, rows: Rows | None = None) -> Piece:
        shard = lax.axis_index(self.batch_axes) if self.batch_axes else None
        return Piece(params, state, self.cut.rows(index) if rows is None else rows, index, shard)


def _one_copy(node: PyTree, like: PyTree) -> PyTree:
    return node if is_term(node) else mesh.one_copy(node, like)
