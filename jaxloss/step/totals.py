"""Normalising a piece by totals that the caller has gathered."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.core import mesh
from jaxloss.core.checks import concrete
from jaxloss.core.means import divide
from jaxloss.core.mesh import Axes
from jaxloss.core.partial_loss import PartialLoss
from jaxloss.core.tally import Tally
from jaxloss.step.terms import Terms


def counts_from(totals: Terms, axes: Axes, count_piece: Callable[[], Terms]) -> Terms:
    """`totals`, summed over those of `axes` that they still vary on, with each regularizer shared out among pieces."""
    totals = {
        name: term.all_reduce(tuple(axis for axis in mesh.varying_axes(term) if axis in axes))
        for name, term in totals.items()
    }
    regularizers = [name for name, term in totals.items() if term.same_in_every_piece]
    if not regularizers:
        return totals
    # The totals do not say how many steps will share them, so a piece takes as much of a regularizer as it has of the
    # tokens. With no tokens at all, there is only the number of pieces that were merged to go by.
    piece = count_piece()
    check_alike(piece, totals)
    own, every = (sum(_count(terms[name]) for name in totals if name not in regularizers) for terms in (piece, totals))
    for name in regularizers:
        fraction = jnp.where(every > 0, divide(jnp.asarray(own), jnp.asarray(every)), 1 / _count(totals[name]))
        totals[name] = type(piece[name])({piece[name].counts[0]: Tally.of(divide(_count(piece[name]), fraction))})
    return totals


def check_alike(terms: Terms, totals: Terms) -> None:
    found, wanted = (
        {name: (type(term).__name__, *(term.tallies[c].high.shape for c in term.counts)) for name, term in side.items()}
        for side in (totals, terms)
    )
    if found != wanted:
        raise ValueError(f"totals holds {found}, but must be loss_fn's terms, {wanted}, merged over the whole batch.")


def refuse_impossible(loss: jax.Array, piece: Terms, totals: Terms, axes: Axes) -> jax.Array:
    """`loss`, unless `totals` cannot be those of a batch that includes this piece: an error, or NaN if traced."""
    for name, term in piece.items():
        total = _count(totals[name])
        impossible = _count(term) > total * 1.001  # sums of weights depend a little on their order
        if concrete(impossible):
            raise ValueError(
                f"{name} counts {term.count} here but {totals[name].count} in totals, which must cover it."
            )
        if untracked := mesh.untracked(axes):  # totals that differ between devices have not been reduced
            impossible |= lax.pmax(total, untracked) != lax.pmin(total, untracked)
        loss = jnp.where(impossible, jnp.nan, loss)
    return loss


def _count(term: PartialLoss) -> jax.Array:
    return term.tallies[term.counts[0]].to_float(float)
