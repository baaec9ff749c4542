"""Sums, maxima and minima over the whole batch."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxloss.core.checks import accumulation_dtype, nan_unless, sanitize_weights
from jaxloss.core.means import as_values_and_weights, total_weight, weighted_total
from jaxloss.core.partial_loss import PartialLoss, Term
from jaxloss.core.tally import Peak, Tally


class Sum(PartialLoss):
    """A weighted sum. The weight is only reported."""

    sums = ("total",)
    counts = ("weight",)

    @staticmethod
    def formula(total: jax.Array, weight: jax.Array) -> jax.Array:
        return total


class Maximum(PartialLoss):
    """The largest value that was counted."""

    sums = ()
    counts = ("weight", "peak")

    @staticmethod
    def formula(weight: jax.Array, peak: jax.Array) -> jax.Array:
        return jnp.where(weight == 0, 0, peak)


class Minimum(PartialLoss):
    """The smallest value that was counted, held as the peak of the negated values."""

    sums = ()
    counts = ("weight", "peak")

    @staticmethod
    def formula(weight: jax.Array, peak: jax.Array) -> jax.Array:
        return jnp.where(weight == 0, 0, -peak)


def masked_sum(values: ArrayLike, mask: ArrayLike | None = None) -> Sum:
    """The sum of a per-token loss or metric over the whole batch: ``Σ mask·values``, taken as by `masked_mean`.

    Divide it by a constant for a loss with a fixed normaliser, such as Dr. GRPO's.

    >>> print(masked_sum([1.0, 3.0, 5.0], [True, True, False]).merge(masked_sum([2.0], [True])).compute())
    6.0
    """
    return weighted_total(Sum, *as_values_and_weights(values, mask))


def masked_max(values: ArrayLike, mask: ArrayLike | None = None) -> Maximum:
    """The largest value in the whole batch, as a float, or 0 if all are masked.

    It is a metric for ``aux``: it has no gradient, and is an error as a loss. Values count wherever `mask` is not 0.

    >>> print(masked_max([-3.0, 9.0], [True, False]).merge(masked_max([-2.0], [True])).compute())
    -2.0
    """
    return _extreme(Maximum, *as_values_and_weights(values, mask))


def masked_min(values: ArrayLike, mask: ArrayLike | None = None) -> Minimum:
    """The smallest value in the whole batch, as a float, or 0 if all are masked. It is a metric like `masked_max`.

    >>> print(masked_min([3.0, 0.0, 2.0], [True, False, True]).compute())
    2.0
    """
    return _extreme(Minimum, *as_values_and_weights(values, mask))


@functools.partial(jax.jit, static_argnums=0)
def _extreme(kind: type[Term], values: jax.Array, weights: jax.Array | None) -> Term:
    values, weights = lax.stop_gradient((values.astype(accumulation_dtype(values.dtype)), weights))
    weights = jnp.ones_like(values, bool) if weights is None else sanitize_weights(weights, values.dtype)
    counted, largest = weights.astype(bool), jnp.finfo(values.dtype).max
    # A maximum that is split over devices may lose a NaN. Halving frees infinity to stand for it, in the same pass.
    halves = jnp.minimum(values * (0.5 if kind is Maximum else -0.5), largest)
    halves = jnp.where(jnp.isnan(values) | jnp.isnan(weights), jnp.inf, halves)
    half = jnp.where(counted, halves, -jnp.inf).max(initial=-jnp.inf)
    peak = 2 * half * nan_unless(half < jnp.inf, half.dtype)
    return kind({"weight": Tally.of(total_weight(counted)), "peak": Peak.of(peak)})
