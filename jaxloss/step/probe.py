"""What one trace of ``loss_fn`` shows before the step runs it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxloss.step.cut import FIRST, interleave
from jaxloss.step.dataflow import Analysis, JaxprEqn, is_literal
from jaxloss.step.terms import Terms, counts_only, named


class Inputs(NamedTuple):
    """What one call of ``loss_fn`` takes."""

    params: Any
    state: Any
    rows: Any
    microbatch: Any


class Outcome(NamedTuple):
    """What one call of ``loss_fn`` leaves. `params` is empty unless the call may have assigned to one."""

    terms: Terms
    aux: Any
    state: Any
    params: Any

    @property
    def all_terms(self) -> Terms:
        return self.terms | named("aux", self.aux)


Evaluate = Callable[[Inputs], Outcome]


class Probe:
    """A trace of `evaluate` on the `rows` of one micro-batch, with `params` typed as the caller has them."""

    def __init__(self, evaluate: Evaluate, params: Any, state: Any, rows: Any) -> None:
        self._evaluate = evaluate
        self.inputs = Inputs(params, state, rows, FIRST)
        self._jaxpr, self.types = jax.make_jaxpr(evaluate, return_shape=True)(self.inputs)

    def follow(self, analysis: Analysis, params: Sequence[Any], state: Sequence[Any], piece: Any) -> Outcome:
        """The outcome's facts, given those of each parameter, of each leaf of the state, and of the micro-batch."""
        pieces = [piece] * (len(jax.tree.leaves(self.inputs.rows)) + 1)
        return jax.tree.unflatten(jax.tree.structure(self.types), analysis.run(self._jaxpr, [*params, *state, *pieces]))

    @functools.cached_property
    def changed(self) -> Inputs:
        """For each leaf of the parameters and the state, whether a call does more than hand it on."""
        leaves, structure = jax.tree.flatten(self.inputs._replace(rows=None, microbatch=None))
        bits = [2 << i for i in range(len(leaves))]
        count = len(jax.tree.leaves(self.inputs.params))
        outcome = self.follow(_Dependence(computed=1), bits[:count], bits[count:], piece=1)
        after = (jax.tree.leaves(outcome.params) or bits[:count]) + jax.tree.leaves(outcome.state)
        return jax.tree.unflatten(structure, [old != new for old, new in zip(bits, after, strict=True)])

    @functools.cached_property
    def reads_batch(self) -> frozenset[str]:
        """The terms that depend on a micro-batch's values, on its key, or on state that earlier ones changed."""
        state = [int(flag) for flag in jax.tree.leaves(self.changed.state)]
        facts = self.follow(_Dependence(computed=0), [0] * len(jax.tree.leaves(self.inputs.params)), state, piece=1)
        return frozenset(name for name, term in facts.all_terms.items() if any(jax.tree.leaves(term)))

    @functools.cached_property
    def counts_need_params(self) -> bool:
        """Whether the loss's counts depend on the parameters, and not on state that earlier micro-batches changed."""
        state = [2 * flag for flag in jax.tree.leaves(self.changed.state)]
        facts = self.follow(_Dependence(computed=0), [1] * len(jax.tree.leaves(self.inputs.params)), state, piece=0)
        return max(jax.tree.leaves(counts_only(facts.terms))) == 1

    @functools.cached_property
    def reads_size(self) -> frozenset[str]:
        """The other terms that depend on the number of rows, such as ``masked_sum(jnp.ones(labels.shape))``."""
        terms = self.types.all_terms
        if not (names := [name for name in terms.keys() - self.reads_batch if not terms[name].same_in_every_piece]):
            return frozenset()

        def doubled(inputs: Inputs) -> Outcome:
            rows = jax.tree.map(lambda x: interleave(jnp.stack([x, x])) if x.ndim else x, inputs.rows)
            return self._evaluate(inputs._replace(rows=rows))

        shapes = self._shapes(self._jaxpr)
        try:
            larger = self._shapes(jax.make_jaxpr(doubled)(self.inputs))
        except (TypeError, ValueError, AssertionError):
            # loss_fn fixes the number of rows itself, which leaves looking for the batch's shapes.
            of_rows = {jnp.shape(x)[: n + 1] for x in jax.tree.leaves(self.inputs.rows) for n in range(jnp.ndim(x))}
            of_rows -= set(map(jnp.shape, jax.tree.leaves(self.inputs.params)))
            return frozenset(name for name in names if shapes[name] & of_rows)
        return frozenset(name for name in names if shapes[name] != larger[name])

    def _shapes(self, jaxpr: Any) -> dict[str, frozenset]:
        analysis = _Shapes()
        facts = analysis.run(jaxpr, [analysis.nothing] * len(jaxpr.in_avals))
        outcome = jax.tree.unflatten(jax.tree.structure(self.types), facts)
        return {name: analysis.join(jax.tree.leaves(term)) for name, term in outcome.all_terms.items()}


class _Dependence(Analysis[int]):
    """The bits of the inputs that a value comes from, and the bits `computed` unless it is merely handed on."""

    nothing = 0

    def __init__(self, computed: int) -> None:
        self.computed = computed

    def primitive(self, eqn: JaxprEqn, inputs: list[int]) -> list[int]:
        return [self.join(inputs) | self.computed] * len(eqn.outvars)

    def constant(self, var: Any) -> int:
        return self.computed


class _Shapes(Analysis[frozenset]):
    """The shapes and literals that went into a value."""

    nothing: frozenset = frozenset()

    def primitive(self, eqn: JaxprEqn, inputs: list[frozenset]) -> list[frozenset]:
        return [self.join(inputs) | {getattr(var.aval, "shape", ())} for var in eqn.outvars]

    def constant(self, var: Any) -> frozenset:
        return frozenset([str(var.val) if is_literal(var) else getattr(var.aval, "shape", ())])
