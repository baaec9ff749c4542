"""Normalising a piece by totals that the caller has gathered."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxloss.core import agreement, mesh
from jaxloss.core.checks import concrete
from jaxloss.core.means import divide
from jaxloss.core.partial_loss import float_count, share_of
from jaxloss.core.term_trees import Terms
from jaxloss.step.devices import Reduction


class Totals:
    """The terms of a larger batch, of which the step has one piece."""

    def __init__(self, terms: Terms, reduction: Reduction) -> None:
        self.reduction = reduction
        self.terms = {name: t.all_reduce(mesh.among(mesh.varying_axes(t), reduction.axes)) for name, t in terms.items()}

    def normaliser(self, count_piece: Callable[[], Terms]) -> tuple[Terms, dict[str, jax.Array]]:
        """The counts to divide by, and the fraction of each regularizer that falls to this piece."""
        if not (free := [name for name, term in self.terms.items() if term.same_in_every_piece]):
            return self.terms, {}
        # The totals do not say how many steps will share them, so a piece takes as much of such a term as it has of the
        # tokens. With no tokens at all, there is only the number of pieces that were merged to go by.
        piece = count_piece()
        own, every = (
            sum((float_count(term) for name, term in terms.items() if name not in free), jnp.zeros(()))
            for terms in (piece, self.terms)
        )
        by_pieces = {name: divide(float_count(piece[name]), float_count(self.terms[name])) for name in free}
        fractions = {name: jnp.where(every > 0, divide(own, every), by_pieces[name]) for name in free}
        return self.terms | {name: piece[name] for name in free}, fractions

    def check_alike(self, terms: Terms) -> None:
        found, wanted = (
            {name: (type(t).__name__, *(t.tallies[c].high.shape for c in t.counts)) for name, t in side.items()}
            for side in (self.terms, terms)
        )
        if found != wanted:
            raise ValueError(f"totals holds {found}, but must be loss_fn's terms, {wanted}, of the whole batch.")

    def cover(self, piece: Terms, reads_batch: set[str]) -> jax.Array:
        """Whether these can be the totals of a batch that includes `piece`. Where that is known now, it is an error."""
        checks = []
        for name, term in piece.items():
            total = self.terms[name]
            slack = 1 if term.tallies[term.counts[0]].is_integer else 1.001  # sums of weights depend on their order
            checks.append(exceeds := float_count(term) > float_count(total) * slack)
            if concrete(exceeds):
                raise ValueError(f"{name} counts {term.count} here but {total.count} in totals, which must cover it.")
            if term.same_in_every_piece and name in reads_batch:
                values = jnp.stack([share_of(term, term), share_of(total, total)])
                checks.append(~agreement.nearly_equal(values, ()))
        if untracked := mesh.untracked(self.reduction.axes):  # totals that differ there have not been reduced
            checks.append(~agreement.everywhere(agreement.sums_agree(self.terms, untracked), untracked))
        return ~jnp.stack(checks).any()
