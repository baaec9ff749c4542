"""Terms that would change with the cut, which one trace of ``loss_fn`` gives away."""

import jax
import numpy as np
from jax import lax

from jaxloss.core import jaxprs
from jaxloss.core.jaxprs import Analysis, Atom, Equation, Facts, shape_of
from jaxloss.core.linearity import USE_WHOLE_BATCH
from jaxloss.core.merges import refuse_same_tokens
from jaxloss.core.partial_loss import PartialLoss, share_of
from jaxloss.core.tally import Peak
from jaxloss.step.passes import Passes
from jaxloss.step.probe import ROWS, VALUE_OF_A_PIECE

COUPLES_ROWS = (
    "depends on the compute() or count of another term, which covers only one piece of the batch. For a statistic of "
    f"the whole batch, return that term from fn, and {USE_WHOLE_BATCH}. For one of each row, use jnp or sequence_sums."
)
_UNCUT, _STRETCHED = ROWS << 1, ROWS << 2


def check_terms(passes: Passes, *, has_totals: bool = False) -> None:
    """Raise a ``ValueError`` for a term that is not the sum of its pieces."""
    probe, in_turns = passes.probe, has_totals or passes.cut.microbatches > 1
    if probe.notes_merges:
        refuse_same_tokens(probe.jaxpr)
    for name, sources in probe.sources.items():
        term = probe.terms[name]
        if sources & VALUE_OF_A_PIECE and in_turns:
            raise ValueError(f"{name} {COUPLES_ROWS}")
        if sources & ROWS or term.same_in_every_piece or not (in_turns or passes.batch_axes):
            continue
        # No step can tell how many copies of a mean the totals hold.
        if (has_totals and name in probe.types.terms) or not is_average(term):
            raise ValueError(
                f"{name} reads no row of the batch, so it could be meant once, or once in each piece. For a penalty, "
                "write regularizer(value), with lax.psum(part, axis) for its part on sharded parameters, and with any "
                "key passed after the batch, not as rng=. To count tokens, write masked_sum(mask), with a mask made "
                "from the batch, such as labels != -100."
            )
    if (pairing := _Pairing(passes)).shapes:
        probe.follow(pairing, 0, 0, ROWS, 0, 0)


def is_average(term: PartialLoss) -> bool:
    """Whether several copies of `term` have the value of one, as those of a mean or a maximum do."""
    if not term.sums:
        return any(isinstance(tally, Peak) for tally in term.tallies.values())
    term = jax.tree.map(lambda word: jax.ShapeDtypeStruct(word.shape, word.dtype), term)  # without its varying axes
    is_read = jaxprs.arguments_read(jax.make_jaxpr(share_of)(term, term).jaxpr)
    return any(is_read[len(is_read) // 2 :])


class _Pairing(Analysis):
    """Finds an array of the whole batch's rows that meets a micro-batch without failing on its shape."""

    def __init__(self, passes: Passes) -> None:
        super().__init__()
        self.rows = next(iter(passes.cut.sizes), 0)
        on_device = self.rows * passes.cut.microbatches
        self.whole = {(on_device,), (on_device * lax.axis_size(passes.batch_axes),)} - {(self.rows,)}
        uncut = passes.model.other_arguments + [x for x in passes.probe.constants if isinstance(x, jax.core.Tracer)]
        self.shapes = {x.shape for x in uncut if isinstance(x, jax.Array | np.ndarray) and x.shape[:1] in self.whole}

    def constant(self, var: Atom) -> int:
        return _UNCUT * (shape_of(var) in self.shapes)

    def primitive(self, eqn: Equation, inputs: Facts) -> Facts:
        name, found = eqn.primitive.name, self.join(inputs)
        if not (found & ROWS and eqn.outvars and (result := shape_of(eqn.outvars[0]))[:1] in self.whole):
            return [found & ~_STRETCHED] * len(eqn.outvars)
        operands = [(shape_of(var)[:1], fact) for var, fact in zip(eqn.invars, inputs, strict=True)]
        has_rows = found & _STRETCHED or any(fact & ROWS and size == (self.rows,) for size, fact in operands)
        # Indices are clamped, and one row is broadcast. A matmul may have dropped that row's axis, or only moved it.
        stretches = self.rows == 1 and (1 not in result if name == "dot_general" else bool(has_rows))
        if (stretches or (name == "gather" and has_rows)) and (result[:1], _UNCUT) in operands:
            raise ValueError(
                f"loss_fn pairs a micro-batch of {self.rows} rows with an array of {result[0]} that was not cut. Only "
                "batch is: write step(params, (inputs, labels)), and unpack it in loss_fn. If that array does not run "
                "over rows, pass array[None] and take [0] of it in loss_fn."
            )
        return [found | _STRETCHED * (stretches and name == "broadcast_in_dim")] * len(eqn.outvars)
