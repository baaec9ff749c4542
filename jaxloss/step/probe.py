"""One trace of ``loss_fn``, and what each of its results depends on."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxloss.core.jaxprs import Analysis, Atom, Equation, Facts, Program, has_custom_gradient
from jaxloss.core.merges import is_merge_note
from jaxloss.core.tally import READ_OFF
from jaxloss.core.term_trees import Terms, counts_only, named
from jaxloss.core.types import PyTree
from jaxloss.step.cut import Index, Rows

# What may have gone into a value, as bits.
ROWS, PARAMS, KEYS, CHANGED_STATE, CUSTOM_GRADIENT, VALUE_OF_A_PIECE = (1 << i for i in range(6))


class Piece(NamedTuple):
    """What one call of ``loss_fn`` takes. Its keys come from the indices of its `microbatch` and its `shard`."""

    params: PyTree
    state: PyTree
    rows: Rows
    microbatch: Index
    shard: jax.Array | None


class Outcome(NamedTuple):
    """What one call of ``loss_fn`` leaves. `params` is empty unless the call may have assigned to one."""

    terms: Terms
    aux: PyTree
    state: PyTree
    params: PyTree

    @property
    def all_terms(self) -> Terms:
        return self.terms | named("aux", self.aux)

    def of_terms(self) -> dict[str, int]:
        """In an outcome of facts, the fact of each term."""
        return {name: Analysis().join(jax.tree.leaves(term)) for name, term in self.all_terms.items()}


class Probe:
    """A trace of `evaluate` on one `piece`, whose parameters are typed as the caller has them.

    Attributes:
      sources: what goes into each term.
      notes_merges: whether there is anything for `refuse_same_tokens` to check.
      written_refs: every ``jax.Ref`` that a call uses, if it writes to any.
    """

    def __init__(self, evaluate: Callable[[Piece], Outcome], piece: Piece) -> None:
        self._evaluate, self.piece = evaluate, piece
        traced, self.types = jax.make_jaxpr(evaluate, return_shape=True)(piece)
        self.jaxpr, self.constants = traced.jaxpr, traced.consts
        self.terms: Terms = self.types.all_terms
        self._backward: Program | None = None
        writes = any(type(effect).__name__ in ("WriteEffect", "AccumEffect") for effect in traced.effects)
        self.written_refs = [value for value in self.constants if writes and isinstance(value, jax.Ref)]
        state = [CHANGED_STATE * x for x in jax.tree.leaves(self.changed[1])] if jax.tree.leaves(piece.state) else []
        self._sources = self.follow(analysis := _Sources(), PARAMS, state, ROWS, KEYS, KEYS)
        self.sources, self.notes_merges = self._sources.of_terms(), analysis.notes_merges

    def follow(self, analysis: Analysis, *inputs: int | list[int]) -> Outcome:
        """The outcome's facts, given those of each field of `Piece`: one for all its leaves, or a list."""
        facts = [
            fact
            for given, field in zip(inputs, self.piece, strict=True)
            for fact in (given if isinstance(given, list) else [given] * len(jax.tree.leaves(field)))
        ]
        return jax.tree.unflatten(jax.tree.structure(self.types), analysis.run(self.jaxpr, facts))

    @functools.cached_property
    def changed(self) -> tuple[PyTree, PyTree]:
        """For each leaf of the parameters and of the state, whether a call does more than hand it on."""
        leaves, structure = jax.tree.flatten((self.piece.params, self.piece.state))
        bits, count = [2 << i for i in range(len(leaves))], len(jax.tree.leaves(self.piece.params))
        outcome = self.follow(_HandedOn(), bits[:count], bits[count:], 1, 1, 1)
        after = (jax.tree.leaves(outcome.params) or bits[:count]) + jax.tree.leaves(outcome.state)
        return jax.tree.unflatten(structure, [old != new for old, new in zip(bits, after, strict=True)])

    @property
    def counts_need_params(self) -> bool:
        """Whether the loss's counts depend on the parameters, and on nothing that earlier micro-batches changed."""
        found = Analysis().join(jax.tree.leaves(counts_only(self._sources.terms)))
        return found & (PARAMS | CHANGED_STATE) == PARAMS and not self.written_refs

    def backward(self, params: PyTree) -> "Program | None":
        """The gradient of `params` as a function of the loss's cotangent, if any of it is written by hand."""

        def total(params: PyTree, cotangent: jax.Array) -> jax.Array:
            terms = self._evaluate(self.piece._replace(params=params)).terms.values()
            sums = (term.tallies[name].high.sum().astype(cotangent.dtype) for term in terms for name in term.sums)
            return cotangent * sum(sums)

        if self._backward is None and any(self.sources[name] & CUSTOM_GRADIENT for name in self.types.terms):
            self._backward = jax.make_jaxpr(lambda cotangent: jax.grad(total)(params, cotangent))(1.0).jaxpr
        return self._backward


def is_read_off(eqn: Equation) -> bool:
    """Whether the result of `eqn` is the value or the count of a term, as far as the term has got."""
    return eqn.primitive.name == "name" and eqn.params["name"] == READ_OFF


class _Sources(Analysis):
    notes_merges = False

    def equation(self, eqn: Equation, inputs: Facts) -> Facts:
        self.notes_merges |= is_merge_note(eqn)
        results = super().equation(eqn, inputs)
        if has_custom_gradient(eqn) and self.join(inputs) & PARAMS:
            return [fact | CUSTOM_GRADIENT for fact in results]
        return [results[0] | VALUE_OF_A_PIECE] if is_read_off(eqn) and inputs[0] & ROWS else results


class _HandedOn(Analysis):
    """A value that is merely handed on keeps its fact. Any other has bit 0 set."""

    def primitive(self, eqn: Equation, inputs: Facts) -> Facts:
        return [1] * len(eqn.outvars)

    def constant(self, var: Atom) -> int:
        return 1
