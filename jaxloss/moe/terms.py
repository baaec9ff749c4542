"""The router's kinds of term. Each keeps its layers apart, and its loss is the mean of theirs."""

import dataclasses
import math
from typing import ClassVar, NoReturn, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxloss.core import mesh
from jaxloss.core.means import divide
from jaxloss.core.merges import note_merged_counts
from jaxloss.core.partial_loss import PartialLoss, replicated_over
from jaxloss.core.tally import Tally
from jaxloss.core.types import Axes, AxisName

Tallies: TypeAlias = dict[str, Tally]

_JOIN_STAGES = "If they are a pipeline's stages, join their layers with term.over_layers(axis_name) in place of a sum."


class RouterTerm(PartialLoss):
    """A term of a router, which keeps its layers apart. Its `count` is the first layer's."""

    sums: ClassVar[tuple[str, ...]] = ("totals",)
    counts: ClassVar[tuple[str, ...]] = ("count", "weights")

    stack_advice = (
        "If its entries are layers, call stack.over_layers(). Merging layers would let one's imbalance cancel "
        "another's. Only if the entries are different tokens of the same layers, merge them."
    )
    stray_axis_advice = (
        f"Look at what the devices there hold. {_JOIN_STAGES} If they hold different tokens of the same layers, return "
        'term.all_reduce(axis_name). If they hold copies, gather the logits with all_gather(..., to="invarying").'
    )

    @staticmethod
    def formula(totals: jax.Array, count: jax.Array, weights: jax.Array) -> jax.Array:
        return divide(totals, weights).mean()

    def over_layers(self, axis_name: AxisName = None) -> Self:
        """Join the terms of several layers into one, whose loss is the mean of theirs.

        Call it on the stack that ``scan`` or ``vmap`` returned. Every axis of that stack must run over layers.

        Args:
          axis_name: the ``shard_map`` axis of a pipeline, whose devices hold different layers. Their layers are joined
            too, the first device's first.

        Returns:
          A term of the same kind. A balance loss has a row of ``expert_counts`` for each layer.

        Examples:
          >>> import jaxloss
          >>> logits = jnp.array([[[20.0, 0.0]], [[0.0, 20.0]]])  # two layers, each collapsed on its own expert
          >>> stack = jax.lax.map(lambda layer: jaxloss.load_balancing_loss(layer, top_k=1), logits)
          >>> print(stack.over_layers().compute(), stack.over_layers().expert_counts.tolist())
          2.0 [[1, 0], [0, 1]]
        """
        axes = () if axis_name is None else mesh.split_axes(self, axis_name, self.shared_axes)
        stack = jnp.shape(self.tallies["count"].high)
        if 0 in stack:
            raise ValueError(f"This stack has shape {stack}, but must hold at least one layer.")
        tallies = _from_every_device(self._with_layer_axis(), axes) if axes else self._with_layer_axis()
        return replicated_over(dataclasses.replace(self, tallies=_joined(tallies)), axes)

    def _with_layer_axis(self) -> Tallies:
        return self.tallies


class RouterZ(RouterTerm):
    """The mean ``logsumexp²`` of the router's logits."""


class LoadTerm(RouterTerm):
    """A term about each expert's load, which a sum over layers would falsify."""

    def refuse_sum_over(self, name: str, axes: Axes) -> NoReturn:
        raise ValueError(
            f"{name} would be summed over {axes}, which does not split the batch. Summing layers would let one's "
            f"imbalance cancel another's. {self.stray_axis_advice}"
        )

    def _axes_to_sum(self, axis_name: AxisName) -> Axes:
        """A mask that came with the batch varies over the axes that split the tokens, and so does the count."""
        axes = super()._axes_to_sum(axis_name)
        if not (token_axes := mesh.varying_axes(self.tallies["count"])):
            return axes
        others = mesh.without(axes, token_axes + mesh.untracked(axes))
        if others := tuple(axis for axis in others if lax.axis_size(axis) > 1):
            raise ValueError(
                f"This term would be summed over {others}, but its mask shows that the devices there hold the same "
                f"tokens. {_JOIN_STAGES} If they do split the rows' length, split the mask too, or pass "
                f"sequence_axis_name to the loss. If they hold copies, sum over axis_name={token_axes} alone."
            )
        return axes


class Balance(LoadTerm):
    """A balance loss, which also knows how busy each expert was."""

    @property
    def expert_counts(self) -> jax.Array | np.ndarray:
        """``[layers, experts]``: the tokens assigned to each expert so far. Its integer type is that of `count`."""
        return self.read("assignments")


class BatchBalance(Balance):
    """The balance of a whole batch, which is known only when all its pieces are.

    Its ``probabilities`` are summed over tokens and multiplied by ``E / top_k``.
    """

    sums = ("probabilities",)
    counts = ("count", "weights", "assignments")

    @staticmethod
    def formula(  # type: ignore[override]
        probabilities: jax.Array, count: jax.Array, weights: jax.Array, assignments: jax.Array
    ) -> jax.Array:
        # With nothing left to do after the sum, a GPU computes the loss and its derivative in one launch.
        tokens = jnp.maximum(weights, 1)[:, None]
        return (probabilities * (assignments / tokens / (tokens * len(weights)))).sum()

    def merge(self, other: Self) -> Self:
        """Two pieces of the same layers as one. A step refuses pieces of one call that have the same mask, or none."""
        merged = super().merge(other)
        if isinstance((counts := [term.tallies["count"].low for term in (self, other, merged)])[-1], jax.core.Tracer):
            note_merged_counts(*counts)
        return merged


class SequenceBalance(Balance):
    """The mean of the balance losses of non-empty sequences."""


class MicrobatchBalance(Balance):
    """The mean of the balance losses of pieces, each weighted by its tokens."""


class GivenLoadBalance(Balance):
    """The balance of a whole batch's probabilities against a load that the caller gave."""


def _from_every_device(tallies: Tallies, axes: Axes) -> Tallies:
    """`tallies`, stacked over the devices along `axes`. As a ``psum``, it is differentiated as `compute` is."""
    devices = lax.axis_size(axes)

    def in_own_row(word: jax.Array) -> jax.Array:
        is_own = lax.broadcasted_iota(jnp.int32, (devices, *word.shape), 0) == lax.axis_index(axes)
        return jnp.where(is_own, word[None], 0)

    return mesh.psum(jax.tree.map(in_own_row, tallies), axes)


@jax.jit
def _joined(tallies: Tallies) -> Tallies:
    """Of a stack's scalars, the first layer's; and of its other totals, a row for each layer."""
    depth = tallies["count"].high.ndim

    def first(word: jax.Array) -> jax.Array:
        # A sum, because an index cannot be taken along an axis with Explicit sharding.
        return jnp.where(jnp.arange(word.size).reshape(word.shape) == 0, word, 0).sum(dtype=word.dtype)

    def rows(word: jax.Array) -> jax.Array:
        return word.reshape(math.prod(word.shape[: depth + 1]), *word.shape[depth + 1 :])

    return jax.tree.map(lambda word: first(word) if word.ndim == depth else rows(word), tallies)
