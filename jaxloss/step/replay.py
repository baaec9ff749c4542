"""A sweep over micro-batches whose backward pass runs each one again, so that no activation is kept."""

import itertools
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import custom_vjp_primal_tree_values

from jaxloss.core import jaxprs, mesh
from jaxloss.core.checks import accumulation_dtype, is_inexact
from jaxloss.core.reductions import masked_sum
from jaxloss.core.types import PyTree
from jaxloss.step.cut import FIRST, Cut, Index, filled, interleave, stack_of_one
from jaxloss.step.devices import Reduction
from jaxloss.step.gradients import Accumulator
from jaxloss.step.passes import Passes
from jaxloss.step.probe import Outcome, Piece, Probe

Leaves: TypeAlias = list[PyTree]
"""Arrays, or ``None`` in the place of those that are left out."""


class Reads(NamedTuple):
    """All that a call reads. `state` ends with the contents of each ``jax.Ref``, and `constants` are its closure."""

    params: Leaves
    state: Leaves
    constants: Leaves
    rows: Leaves


def differentiable_sweep(passes: Passes, reduction: Reduction, batch: PyTree, overwrite: PyTree) -> Outcome:
    """The final state, and the other fields stacked over micro-batches, of which only ``aux`` has a gradient."""
    model, cut = passes.model, passes.cut
    accumulator = Accumulator(model.params, passes.batch_axes, reduction.axes, overwrite)
    needs_rule = reduction.placement.untracked or any(accumulator.overwritten)
    if cut.microbatches == 1 and not (needs_rule and reduction.axes):
        return _one_piece(passes)

    def evaluate(params: PyTree, state: PyTree, rows: Leaves, index: Index) -> tuple[Outcome, PyTree]:
        outcome = passes.evaluate(params, state, index, rows)
        return Outcome({}, outcome.aux, (), () if passes.replays else outcome.params), outcome.state

    # A derivative rule may run after this trace has ended, so it is handed all that `evaluate` closes over.
    state = passes.settled_state(accumulator.params)
    traced, types = jax.make_jaxpr(evaluate, return_shape=True)(accumulator.params, state, cut.rows(FIRST), FIRST)
    replay = Replay(traced.jaxpr, passes, reduction, overwrite)
    refs = list(itertools.compress(traced.consts, replay.is_ref))
    reads = Reads(
        jax.tree.leaves(model.params),
        jax.tree.leaves(state) + [ref[...] for ref in refs],
        [None if is_ref else x for x, is_ref in zip(traced.consts, replay.is_ref, strict=True)],
        [x for x, is_array in zip(jax.tree.leaves(batch), cut.arrays, strict=True) if is_array is not None],
    )
    sweep = jax.custom_vjp(replay.forward)
    sweep.defvjp(replay.forward_for_gradient, replay.backward, symbolic_zeros=True)
    results, after = sweep(reads)

    after = lax.stop_gradient(after)
    for ref in refs[::-1]:
        value = after.pop()
        if passes.probe.written_refs:
            ref[...] = value
    stacked, state = jax.tree.unflatten(jax.tree.structure(types), results + after)
    # What was only handed on, such as a second model's weights, keeps its gradient for later calls.
    changed = passes.probe.changed[1] if after else state
    state = jax.tree.map(lambda flag, new, old: new if flag else old, changed, state, model.state)
    return stacked._replace(state=state)


def _one_piece(passes: Passes) -> Outcome:
    """With nothing to run again, plain autodiff serves. The casts have it sum over devices in float32."""

    def typed(x: jax.Array) -> jax.Array:
        dtype = jnp.result_type(x)
        return mesh.vary(jnp.asarray(x, accumulation_dtype(dtype)), passes.batch_axes).astype(dtype)

    params = jax.tree.map(typed, passes.model.params) if passes.batch_axes else passes.model.params
    outcome = passes.evaluate(params, passes.model.state, FIRST)
    return Outcome({}, stack_of_one(outcome.aux), outcome.state, stack_of_one(outcome.params))


class Replay:
    """The two passes over a `jaxpr` of one call. It holds no traced value."""

    def __init__(self, jaxpr: jaxprs.Program, passes: Passes, reduction: Reduction, overwrite: PyTree) -> None:
        params = passes.model.params
        self.jaxpr, self.is_ref = jaxpr, list(map(jaxprs.is_ref, jaxpr.constvars))
        self.microbatches, self.structure = passes.cut.microbatches, jax.tree.structure(params)
        self.layout = passes.batch_axes, reduction.axes, overwrite
        self.untracked = mesh.among(reduction.axes, reduction.placement.untracked)
        self.is_shard = [bool(mesh.among(axes, self.untracked)) for axes in passes.placement.shards]
        axes = mesh.union(passes.batch_axes, self.untracked)
        self.gradient_axes = [mesh.without(axes, mesh.varying_axes(leaf)) for leaf in jax.tree.leaves(params)]

    def call(self, reads: Reads, index: Index) -> tuple[Leaves, Leaves]:
        """One micro-batch's results, and the state after it."""
        count = len(reads.state) - sum(self.is_ref)
        refs = list(map(jax.new_ref, reads.state[count:]))
        remaining = iter(refs)
        constants = [next(remaining) if x is None else x for x in reads.constants]
        outputs = jax.core.eval_jaxpr(self.jaxpr, constants, *reads.params, *reads.state[:count], *reads.rows, index)
        return outputs[: len(outputs) - count], outputs[len(outputs) - count :] + [ref[...] for ref in refs]

    def forward(self, reads: Reads) -> tuple[Leaves, Leaves]:
        cut, params = Cut(reads.rows, self.microbatches), jax.tree.leaves(self._accumulator(reads).params)

        def call(state: Leaves, index: Index) -> tuple[Leaves, Leaves]:
            return self.call(Reads(params, state, reads.constants, cut.rows(index)), index)[::-1]

        return cut.sweep(call, reads.state)[::-1]

    def forward_for_gradient(self, primals: Reads) -> tuple[tuple[Leaves, Leaves], tuple[Reads, Reads]]:
        reads = custom_vjp_primal_tree_values(primals)
        moving = jax.tree.map(lambda x: x.value if x.perturbed and is_inexact(jax.typeof(x.value)) else None, primals)
        return self.forward(reads), (reads, moving)

    def backward(self, residuals: tuple[Reads, Reads], cotangents: tuple[Leaves, Leaves]) -> tuple[Reads]:
        reads, moving = residuals
        if self.untracked and jax.tree.leaves((list(itertools.compress(moving.params, self.is_shard)), moving[1:])):
            raise ValueError(
                f"Under pmap and check_vma=False, whole_batch has a gradient only for params that are whole along "
                f"{self.untracked}: any other would depend on which side of shard_map it is taken. Use check_vma=True,"
                " or put all that is differentiated in params, and gather it before the gradient is taken."
            )
        # Along an untracked axis every device has the same loss, and autodiff has added up all their cotangents.
        copies = lax.axis_size(self.untracked)
        given = [x / copies if isinstance(x, jax.Array) and is_inexact(x) else None for x in cotangents[0]]
        cut, trained = Cut(reads.rows, self.microbatches), self._accumulator(reads)
        others = Accumulator((moving.state, moving.constants), (), ())
        params = jax.tree.leaves(trained.params)

        def results(varied: Reads, fixed: Reads, index: Index) -> tuple[Leaves, Leaves]:
            outputs, state = self.call(Reads(*map(filled, map(_only, varied, moving), fixed)), index)
            return _only(outputs, given), state

        def add_gradient(carry: tuple, index: Index) -> tuple[tuple, Leaves]:
            of_params, of_others, state = carry
            fixed = Reads(params, state, reads.constants, cut.rows(index))
            varied = Reads(params, *map(_only, fixed[1:], moving[1:]))
            _, pull_back, state = jax.vjp(lambda varied: results(varied, fixed, index), varied, has_aux=True)
            (grads,) = pull_back(jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), given))
            return (trained.add(of_params, grads.params), others.add(of_others, grads[1:3]), state), grads.rows

        def as_terms(piece: Piece) -> Outcome:
            fixed = reads._replace(params=jax.tree.leaves(piece.params), rows=cut.rows(FIRST))
            outputs = jax.tree.leaves(results(fixed, fixed, FIRST)[0])
            return Outcome({str(i): masked_sum(jnp.real(x)[None]) for i, x in enumerate(outputs)}, (), (), ())

        trained.check(Probe(as_terms, Piece(trained.params, (), [], FIRST, None)))
        start = (trained.start(), others.start()) if self.microbatches > 1 else (None, None)
        (of_params, of_others, _), of_rows = cut.sweep(add_gradient, (*start, reads.state))
        finished = jax.tree.leaves(trained.finish(of_params, self.gradient_axes, True))
        of_params = [  # the caller who has typed a parameter as reduced sums its gradient
            total.astype(x.dtype) if jax.typeof(param).sharding.spec.reduced else x
            for total, x, param in zip(of_params, finished, params, strict=True)
        ]
        of_state, of_constants = others.finish(of_others, [()] * len(of_others), True)
        return (Reads(_only(of_params, moving.params), of_state, of_constants, jax.tree.map(interleave, of_rows)),)

    def _accumulator(self, reads: Reads) -> Accumulator:
        return Accumulator(jax.tree.unflatten(self.structure, reads.params), *self.layout)


def _only(leaves: Leaves, like: Leaves) -> Leaves:
    return [None if other is None else x for x, other in zip(leaves, like, strict=True)]
