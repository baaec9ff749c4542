"""Calling a function on one micro-batch after another, with the keys and the state that each is due."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
from jax import lax

from jaxloss.core import mesh
from jaxloss.core.term_trees import is_term
from jaxloss.core.types import PyTree
from jaxloss.step.cut import FIRST, Cut, Index, Rows
from jaxloss.step.models import Model
from jaxloss.step.placement import Placement
from jaxloss.step.probe import Outcome, Piece, Probe
from jaxloss.step.terms import Terms

Split = Callable[[PyTree], tuple[Terms, PyTree]]  # takes what a call returns apart into the loss's terms and the rest


class Passes:
    """Calls of ``fn(params, microbatch, *args, **kwargs)``. Two passes over a micro-batch draw the same keys.

    Args:
      model: the parameters, and ``(args, kwargs)``.
      placement: devices get different keys along the axes that split the batch.
    """

    def __init__(
        self, fn: Callable, model: Model, cut: Cut, placement: Placement, rng: jax.Array | None, split: Split
    ) -> None:
        if rng is not None and not hasattr(rng, "dtype"):
            raise TypeError(f"rng is {rng!r}, but must be a key, such as jax.random.key(0).")
        self.model, self.cut, self.placement, self.batch_axes = model, cut, placement, placement.batch_axes

        def evaluate(piece: Piece) -> Outcome:
            def own_key(key: jax.Array) -> jax.Array:
                if key.ndim and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):  # one for each scanned layer
                    return jax.vmap(own_key)(key)
                return functools.reduce(jax.random.fold_in, jax.tree.leaves((piece.microbatch, piece.shard)), key)

            def call(params: PyTree, arguments: tuple[tuple, dict]) -> PyTree:
                keys = {} if rng is None else {"rng": own_key(rng)}
                return fn(params, cut.as_batch(piece.rows), *arguments[0], **arguments[1], **keys)

            output, state, params = model.call(call, piece.params, piece.state, own_key)
            terms, aux = split(output)
            cut.check_marked(aux)
            return Outcome(terms, aux, state, params)

        self._evaluate = evaluate

    @property
    def is_traced(self) -> bool:
        """Whether the calls will be traced in any case, so that the `probe` costs no trace of its own."""
        leaves = jax.tree.leaves((self.model.params, self.cut.arrays))
        return self.cut.microbatches > 1 or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)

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

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """For a pass that is not the one that counts: what it writes to any ``jax.Ref`` is undone."""
        before = [(ref, ref[...]) for ref in self.probe.written_refs]
        yield
        for ref, value in before:
            ref[...] = value

    def as_caller_typed(self, aux: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        """What varies only because the parameters were typed so, such as their norm or moving average, is one value."""
        if not mesh.manual_axes():
            return aux, state
        settled = mesh.settle(lambda state: self.evaluate(self.model.params, state, FIRST).state, self.model.state)
        found, types = (aux, state), (self.probe.types.aux, settled)
        return jax.tree.map(lambda x, like: x if is_term(x) else mesh.one_copy(x, like), found, types, is_leaf=is_term)

    @property
    def replays(self) -> bool:
        """Whether assignments to parameters need a pass of their own, so that each micro-batch sees the last's."""
        return self.cut.microbatches > 1 or bool(self.batch_axes)

    def commit(self, state: PyTree, stacked_params: PyTree) -> None:
        """Write the final `state` to the caller's modules. `stacked_params` is read unless `replays`."""

        def replay(carry: tuple[PyTree, PyTree], index: Index) -> tuple[tuple[PyTree, PyTree], None]:
            outcome = self.evaluate(*carry, index)
            return (outcome.params, outcome.state), None

        params = None
        if self.model.assigns_params and not self.replays:
            params = jax.tree.map(lambda x: x[0], stacked_params)
        elif self.model.assigns_params and any(jax.tree.leaves(self.probe.changed[0])):
            start = mesh.settle(lambda carry: replay(carry, FIRST)[0], (self.model.params, self.model.state))
            with self.rehearsal():
                (params, _), _ = self.cut.sweep(replay, start)
        self.model.commit(state, params, mesh.untracked(self.batch_axes), lambda: self.probe.changed)

    def _piece(self, params: PyTree, state: PyTree, index: Index, rows: Rows | None = None) -> Piece:
        shard = lax.axis_index(self.batch_axes) if self.batch_axes else None
        return Piece(params, state, self.cut.rows(index) if rows is None else rows, index, shard)
