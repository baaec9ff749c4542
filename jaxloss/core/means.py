"""Means over tokens, over sequences, and of terms that are the same in every piece."""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxloss.core import agreement, mesh
from jaxloss.core.checks import accumulation_dtype, as_array, as_scalar, as_weights, nan_unless, sanitize_weights
from jaxloss.core.groups import Groups, as_groups
from jaxloss.core.partial_loss import PartialLoss, Term, refuse_stacked, share_of
from jaxloss.core.tally import Tally, read_off
from jaxloss.core.types import Axes


def divide(total: jax.Array, count: jax.Array) -> jax.Array:
    """``total / count``, with value and gradient 0 where `count` is 0."""
    return jnp.where(count == 0, 0, total / jnp.where(count == 0, 1, count))


def total_weight(weights: jax.Array) -> jax.Array:
    """The sum of `weights`: an integer if they are boolean."""
    if weights.dtype != bool:
        return weights.sum()
    if isinstance(weights.size, int) and weights.size >= 2**31:
        raise ValueError(f"A piece of {weights.size} tokens is too many to count in int32: merge smaller pieces.")
    return count_true(weights, weights.ndim)


def count_true(flags: jax.Array, leading_axes: int) -> jax.Array:
    """An int32 sum over the `leading_axes`, taken in float32 where that is exact, since a CPU is faster at that."""
    is_exact = isinstance(terms := math.prod(flags.shape[:leading_axes]), int) and terms <= 2**24
    return flags.sum(range(leading_axes), jnp.float32 if is_exact else jnp.int32).astype(jnp.int32)


class Mean(PartialLoss):
    """A weighted mean: ``total / weight``."""

    sums = ("total",)
    counts = ("weight",)

    @staticmethod
    def formula(total: jax.Array, weight: jax.Array) -> jax.Array:
        return divide(total, weight)

    @property
    def by_group(self) -> jax.Array:
        """``[num_groups]``: the mean of each of the ``groups=``, or 0 for an empty one. No coefficient scales it.

        It has no gradient. Inside ``shard_map``, call `all_reduce` first.
        """
        totals, weights = self._of_groups("group_totals"), self._of_groups("group_weights")
        return read_off(divide(totals.to_float(totals.high.dtype), weights.to_float(totals.high.dtype)))

    @property
    def group_counts(self) -> jax.Array | np.ndarray:
        """``[num_groups]``: each group's part of `count`."""
        return read_off(self._of_groups("group_weights").read())

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name: str) -> object:
            if name in ("accuracy", "nll", "z"):
                raise AttributeError(f"This term has no {name}. Pass metrics=True to the cross-entropy that made it.")
            return object.__getattribute__(self, name)

    def _of_groups(self, name: str) -> Tally:
        refuse_stacked(self)
        if name not in self.tallies:
            raise AttributeError("This term has no groups. Pass groups= and num_groups= to the loss that made it.")
        return self.tallies[name]


def with_groups(term: Term, groups: Groups | None, values: jax.Array, weights: jax.Array) -> Term:
    """`term` with the totals of any `groups`, or NaN if a token that counts is in none of them.

    Args:
      values: each token's value, before its weight.
      weights: each token's part of the term's count.
    """
    if groups is None:
        return term
    values, weights = weigh(*lax.stop_gradient((values, weights)))
    factor = nan_unless(groups.are_valid(weights.astype(bool)), values.dtype)
    totals = {"group_totals": groups.totals(values) * factor, "group_weights": groups.totals(weights)}
    term *= factor
    return dataclasses.replace(term, tallies=term.tallies | {name: Tally.of(x) for name, x in totals.items()})


class Regularizer(Mean):
    """The mean of copies of one value."""

    same_in_every_piece = True
    stray_axis_advice = (
        "A regularizer must be the same on every device. psum a penalty on sharded parameters, and pmean one on "
        "gathered copies."
    )

    def _all_reduce_over(self, axes: Axes) -> Self:
        if not axes:
            return self
        # Devices that disagree each saw a shard of the parameters, and their mean would be a plausible wrong number.
        agreed = self * nan_unless(agreement.nearly_equal(share_of(self, self), axes), self.tallies["total"].high.dtype)
        return jax.tree.map(lambda word: word / lax.axis_size(axes), mesh.psum(agreed, axes))


def masked_mean(
    values: ArrayLike, mask: ArrayLike | None = None, *, groups: ArrayLike | None = None, num_groups: int | None = None
) -> Mean:
    """The mean of a per-token loss or metric: ``Σ mask·values / Σ mask``.

    Args:
      values: any shape but ``()``.
      mask: booleans or non-negative weights of the same shape. What `values` holds where it is 0 has no effect.
        Weights are constants: differentiating them is an error.
      groups: an id for each token, or for each row, such as its source of data. The term then has ``.by_group`` and
        ``.group_counts``, and its loss is unchanged.
      num_groups: how many groups there are. The ids of the tokens that count must be from 0 to one less.

    >>> print(masked_mean([1.0, 3.0, float("nan")], [True, True, False]).compute())
    2.0
    >>> print(masked_mean([1.0, 3.0, 8.0], groups=[0, 0, 2], num_groups=3).by_group)
    [2. 0. 8.]
    """
    values, weights = as_values_and_weights(values, mask)
    return weighted_total(Mean, values, weights, as_groups(groups, num_groups, values.shape, weights))


@functools.partial(jax.jit, static_argnums=0)
def weighted_total(
    kind: type[Term], values: jax.Array, weights: jax.Array | None, groups: Groups | None = None
) -> Term:
    """A term of a `kind` whose totals are ``total`` and ``weight``."""
    if weights is None:
        term = kind.of(total=values.sum(dtype=accumulation_dtype(values.dtype)), weight=values.size)
        return term if groups is None else with_groups(term, groups, values, jnp.ones_like(values, bool))
    weighted, weights = weigh(values, weights)
    return with_groups(kind.of(total=weighted.sum(), weight=total_weight(weights)), groups, values, weights)


def regularizer(value: ArrayLike) -> Regularizer:
    """A scalar term that does not depend on the batch, such as a penalty on parameters, counted once per step.

    It must be the same in every micro-batch and on every device, or the step's loss and gradient are NaN. ``psum`` a
    penalty on sharded parameters first.

    >>> print(regularizer(0.5).merge(regularizer(0.5)).compute())
    0.5
    """
    return _regularizer(as_scalar("value", value))


@functools.partial(jax.jit, inline=True)
def _regularizer(value: jax.Array) -> Regularizer:
    return Regularizer.of(total=value, weight=np.ones((), value.dtype))


def as_values_and_weights(values: ArrayLike, mask: ArrayLike | None) -> tuple[jax.Array, jax.Array | None]:
    values = as_array("values", values)
    if values.ndim == 0:
        raise ValueError(
            "values is a scalar, so it has been averaged already. Pass one value per token, or use regularizer for a "
            "term that does not depend on the batch."
        )
    return values, None if mask is None else as_weights("mask", mask, values.shape)


def weigh(values: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    dtype = accumulation_dtype(values.dtype)
    weights = sanitize_weights(weights, dtype)
    kept = jnp.where(weights.astype(bool), values.astype(dtype), 0)
    return kept if weights.dtype == bool else kept * weights, weights
