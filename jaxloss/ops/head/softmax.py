"""A chunk's statistics, and their gradient by its logits, whatever runs the matmuls.

The gradient can be formed from the odds that the first matmul leaves, without a pass over them. Their sum and the
token's weight make a factor per row, and the labels' entries are overwritten.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.core.checks import nan_unless
from jaxloss.ops import accurate
from jaxloss.ops.head import formulas, reference
from jaxloss.ops.head.contract import Derivatives, SoftmaxStatistics
from jaxloss.ops.head.matmuls import UNCOUNTED_SHIFT, Logits
from jaxloss.ops.head.vocabulary import can_gather_classes

_LEAST_GAIN = 1e-12  # as a share of a label's gradient, which is stored divided by the gain


class LogitGradients(NamedTuple):
    """The gradient by a chunk's logits is ``scale·rows``."""

    rows: jax.Array  # [tokens, classes], as the gradients' matmuls read them
    scale: jax.Array | None = None


class Softmax(NamedTuple):
    """A chunk's distributions."""

    logits: Logits
    statistics: SoftmaxStatistics
    shift: jax.Array
    odds: jax.Array | None = None
    classes: jax.Array | None = None
    """The number that exist, for label smoothing."""

    @classmethod
    def of(cls, logits: Logits, keep_odds: bool, classes: jax.Array | None = None) -> "Softmax":
        chunk, options, vocabulary = logits.chunk, logits.options, logits.matmuls.vocabulary
        columns, given = vocabulary.columns(chunk.labels), chunk.labels >= 0
        raw_picked = vocabulary.sum(logits.pick(columns))
        picked = formulas.scores_of(raw_picked, options)[0]
        valid = (jnp.isfinite(raw_picked) | ~given).all(-1)
        # The best label's score is the first guess at a shift. Its odds are left out of the sums, which keeps them
        # exact when it has nearly all of the probability.
        best = jnp.where(given, picked, -jnp.inf).argmax(-1, keepdims=True)
        is_best = lax.broadcasted_iota(best.dtype, columns.shape, 1) == best
        column, own = (jnp.where(is_best, x, 0).sum(-1, dtype=x.dtype) for x in (columns, picked))
        guess = jnp.where((chunk.weights != 0) & valid, own, UNCOUNTED_SHIFT)

        summary, shift = logits.summarise(column, guess, keep_odds)
        others, own_raw = vocabulary.sum((summary.sums, summary.own))
        exponent, dtype = guess - shift, shift.dtype
        own_odds = accurate.exp(exponent)
        sums = formulas.Sums(
            others.odds + own_odds,
            None if others.weighted_exponents is None else others.weighted_exponents + own_odds * exponent,
            None if others.exponents is None else others.exponents + exponent,
        )
        log_total = jnp.where(exponent < 0, accurate.log(sums.odds), accurate.log1p(others.odds))
        log_total *= nan_unless(valid, dtype)
        found = formulas.statistics_of(sums, log_total, shift, picked, classes)
        if logits.matmuls.request.metrics:
            label = raw_picked[:, 0] if own_raw is None else own_raw
            found = found._replace(correct=(label > vocabulary.max(summary.top)).astype(dtype))
        return cls(logits, reference.masked(found, chunk.labels, chunk.weights), shift, summary.odds, classes)

    def gradients(self, cotangent: Derivatives) -> LogitGradients:
        """From the odds if they were kept, which leaves out label smoothing's floor; or else from the logits anew."""
        matmuls, options, labels = self.logits.matmuls, self.logits.options, self.logits.chunk.labels
        vocabulary, counted = matmuls.vocabulary, self.logits.chunk.weights != 0
        terms, own = formulas.gradient_terms(labels, self.statistics, cotangent, options, self.classes)
        terms, own = formulas.only_where(counted, (terms, formulas.only_where(labels >= 0, own)))
        columns = vocabulary.columns(labels)
        if self.odds is None:
            return LogitGradients(self.logits.gradients(self.shift, terms, columns, own))

        if terms.floor is not None:
            own -= terms.floor[:, None]
        least = _LEAST_GAIN * jnp.abs(own).max(-1) * jnp.exp(-self.statistics.log_total)
        scale = formulas.only_where(counted, jnp.where(jnp.abs(terms.gain) < least, least, terms.gain))
        stored = own / jnp.where(scale == 0, 1, scale)[:, None]
        if self.odds.dtype == jnp.bfloat16 and own.shape[-1] == 1:
            # A label's entry outweighs the rest of its row, so the row's factor takes over the error of rounding it.
            rounded = lax.reduce_precision(stored[:, 0], exponent_bits=8, mantissa_bits=7)
            scale *= jnp.where(rounded == 0, 1, stored[:, 0]) / jnp.where(rounded == 0, 1, rounded)
        if matmuls.on_cpu and self.odds.dtype.itemsize == 2:  # it rounds the odds now, and a select fuses into that
            vocabulary = vocabulary._replace(indexable=False)
        return LogitGradients(vocabulary.put(self.odds, columns, stored), scale)

    def top_classes(self, k: int) -> tuple[jax.Array, jax.Array]:
        """The ids and the log-probabilities of the `k` likeliest. Of two classes that tie, the lower comes first."""
        vocabulary = self.logits.matmuls.vocabulary
        raw, columns = _top_k(self.logits.raw, min(k, vocabulary.width))
        ids = columns + vocabulary.first_class()
        if vocabulary.axes:
            raw, ids = lax.all_gather((raw, ids), vocabulary.axes, axis=1, tiled=True)
            raw, best = lax.top_k(raw, k)
            ids = jnp.take_along_axis(ids, best, 1)
        scores = formulas.scores_of(raw, self.logits.options)[0]
        log_probs = (scores - self.shift[:, None]) - self.statistics.log_total[:, None]
        return formulas.only_where(self.logits.chunk.weights != 0, (ids, log_probs))


def _top_k(raw: jax.Array, k: int) -> tuple[jax.Array, ...]:
    """``lax.top_k``, which an accelerator does by sorting. Only the `k` runs with the largest maxima need that."""
    run = math.gcd(raw.shape[1], 128)
    if 4 * k * run > raw.shape[1] or not can_gather_classes(raw):
        return tuple(lax.top_k(raw, k))
    runs = raw.reshape(len(raw), -1, run)
    best = jnp.sort(lax.top_k(runs.max(-1), k)[1])
    values, places = lax.top_k(jnp.take_along_axis(runs, best[..., None], 1).reshape(len(raw), -1), k)
    return values, jnp.take_along_axis(best, places // run, 1) * run + places % run
