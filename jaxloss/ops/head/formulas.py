"""The arithmetic of the softmax and its gradient, written once for jnp and for the kernel.

A *raw* logit is ``hidden @ kernel + bias``, and its *score* is what the soft cap and the temperature make of it. A
class's *odds* are ``exp(score − shift)``, for any shift of the token's that keeps them in range. A class whose raw
logit is ``-inf`` is absent.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxloss.core.types import Tree
from jaxloss.ops import accurate
from jaxloss.ops.head.contract import Derivatives, HeadRequest, Options, SoftmaxStatistics, TokenInputs

NEGLIGIBLE = -1e4  # an exponent whose odds are 0, but which is finite so that they may be multiplied by it


def for_each(values: jax.Array, like: jax.Array) -> jax.Array:
    """A scalar or a value for each token, shaped to broadcast against `like`, which starts with the tokens."""
    return jnp.expand_dims(values, range(values.ndim, like.ndim)) if values.ndim else values


class ClassAxis:
    """Operations on an array that has the classes last."""

    nats = 1.0
    """The unit of `exponent`."""
    per_token = staticmethod(for_each)
    exp: Callable[..., jax.Array] = staticmethod(jnp.exp)
    tanh: Callable[..., jax.Array] = staticmethod(jnp.tanh)

    def exponent(self, scores: jax.Array, shift: jax.Array) -> jax.Array:
        return scores - for_each(shift, scores)

    def finite_log(self, odds: jax.Array, exponent: jax.Array) -> jax.Array:
        """`exponent`, but finite where its `odds` are 0."""
        return jnp.log(odds + jnp.finfo(odds.dtype).tiny)  # to read the exponent, a CPU would keep a second buffer


LAST_AXIS = ClassAxis()


def scores_of(raw: jax.Array, options: Options, classes: ClassAxis = LAST_AXIS) -> tuple[jax.Array, jax.Array | None]:
    """The scores, and the soft cap's derivative if there is one."""
    scores, cap_slope = raw, None
    if options.softcap is not None:
        squashed = classes.tanh(raw * (1 / options.softcap))
        scores, cap_slope = jnp.where(raw == -jnp.inf, raw, options.softcap * squashed), 1 - squashed * squashed
    if options.temperature is not None:
        scores *= classes.per_token(1 / options.temperature, scores)
    return scores, cap_slope


class Sums(NamedTuple):
    """Each token's totals over some of the classes. Exponents are ``score − shift``."""

    odds: jax.Array
    weighted_exponents: jax.Array | None = None  # Σ odds·exponent, for the entropy
    exponents: jax.Array | None = None  # over the classes that exist, for label smoothing


def odds_and_sums(
    raw: jax.Array, shift: jax.Array, request: HeadRequest, options: Options, classes: ClassAxis = LAST_AXIS
) -> tuple[jax.Array, Sums]:
    """The odds times the soft cap's derivative, which is all that a gradient needs of them; and their sums."""
    scores, cap_slope = scores_of(raw, options, classes)
    exponent = classes.exponent(scores, shift)
    odds = classes.exp(exponent)
    sums = Sums(odds.sum(-1))
    if request.entropy:
        sums = sums._replace(weighted_exponents=(odds * classes.finite_log(odds, exponent)).sum(-1) * classes.nats)
    if options.label_smoothing is not None:
        sums = sums._replace(exponents=jnp.where(raw == -jnp.inf, 0.0, exponent).sum(-1) * classes.nats)
    return odds if cap_slope is None else odds * cap_slope, sums


def statistics_of(
    sums: Sums, log_total: jax.Array, shift: jax.Array, picked: jax.Array, classes: jax.Array | None
) -> SoftmaxStatistics:
    """From `sums` over all `classes` that exist, the log of their odds, and the labels' scores, `picked`."""
    _, weighted, plain = sums
    return SoftmaxStatistics(
        log_probs=(picked - shift[..., None]) - log_total[..., None],
        log_normalizer=shift + log_total,
        entropy=None if weighted is None else log_total - weighted / sums.odds,
        mean_log_prob=None if plain is None or classes is None else plain / classes - log_total,
        log_total=log_total,
    )


def cross_entropy(statistics: SoftmaxStatistics, weights: jax.Array, options: Options) -> jax.Array:
    """Each token's weighted loss, which is 0 where its weight is."""
    losses = -statistics.log_probs[..., 0]
    if (smoothing := options.label_smoothing) is not None:
        assert statistics.mean_log_prob is not None
        losses = (1 - smoothing) * losses - smoothing * statistics.mean_log_prob
    if options.z_loss is not None:
        losses += options.z_loss * statistics.log_normalizer**2
    return only_where(weights != 0, weights * losses)


def cross_entropy_cotangent(statistics: SoftmaxStatistics, tokens: TokenInputs, options: Options) -> Derivatives:
    """The derivative by the `statistics` of each token's loss, times its weight and its coefficient."""
    factors = with_coefficients(tokens.weights, tokens.coefficients)
    cotangent = Derivatives(-factors[..., None])
    if (smoothing := options.label_smoothing) is not None:
        cotangent = Derivatives((smoothing - 1) * factors[..., None], mean_log_prob=-smoothing * factors)
    if options.z_loss is not None:
        cotangent = cotangent._replace(log_normalizer=2 * options.z_loss * statistics.log_normalizer * factors)
    return only_where(tokens.weights != 0, cotangent)


def with_coefficients(values: jax.Array, coefficients: jax.Array | None) -> jax.Array:
    return values if coefficients is None else values * coefficients


class GradientTerms(NamedTuple):
    """The gradient by any raw logit but a label's is ``(odds·(gain + tilt·exponent) + floor)·cap slope``."""

    gain: jax.Array
    tilt: jax.Array | None = None  # from the entropy
    floor: jax.Array | None = None  # from label smoothing


def gradient_terms(
    labels: jax.Array, found: SoftmaxStatistics, cotangent: Derivatives, options: Options, classes: jax.Array | None
) -> tuple[GradientTerms, jax.Array]:
    """The terms for odds whose sum has the log ``found.log_total``, and the gradient by each label's raw logit."""
    log_probs, inverse = found.log_probs, accurate.exp(-found.log_total)
    gain, own_gain = (_gain_apart_from_labels(found, cotangent, x) for x in (-found.log_total, log_probs))
    tilt = None if cotangent.entropy is None else -cotangent.entropy * inverse
    floor = None if cotangent.mean_log_prob is None or classes is None else cotangent.mean_log_prob / classes

    own = jnp.zeros_like(log_probs) if floor is None else floor[..., None]
    if (d := cotangent.log_probs) is not None:
        d_own = jnp.where(labels[..., :, None] == labels[..., None, :], d[..., None, :], 0).sum(-1)  # labels may repeat
        gain -= d.sum(-1)
        own_gain -= d.sum(-1, keepdims=True) - d_own
        own -= d_own * accurate.expm1(log_probs)  # with no cancellation when the label's probability nears 1
    own += accurate.exp(log_probs) * own_gain
    if options.softcap is not None:
        scores = log_probs + found.log_normalizer[..., None]
        capped = scores if options.temperature is None else scores * for_each(options.temperature, scores)
        own *= 1 - (capped / options.softcap) ** 2
    return through_temperature((GradientTerms(gain * inverse, tilt, floor), own), options)


def logit_gradients(
    raw: jax.Array, shift: jax.Array, terms: GradientTerms, options: Options, classes: ClassAxis = LAST_AXIS
) -> jax.Array:
    """What `GradientTerms` describes."""
    scores, cap_slope = scores_of(raw, options, classes)
    exponent, gain = classes.exponent(scores, shift), classes.per_token(terms.gain, raw)
    if terms.tilt is not None:
        gain += classes.per_token(terms.tilt * classes.nats, raw) * jnp.maximum(exponent, NEGLIGIBLE)
    gradients = classes.exp(exponent) * gain
    if terms.floor is not None:
        gradients += jnp.where(raw == -jnp.inf, 0.0, classes.per_token(terms.floor, raw))
    return gradients if cap_slope is None else gradients * cap_slope


def only_where(counted: jax.Array, tree: Tree) -> Tree:
    """`tree`, whose leaves start with the shape of `counted`, with zeros for the other tokens."""
    return jax.tree.map(lambda x: jnp.where(for_each(counted, x), x, jnp.zeros((), x.dtype)), tree)


def _gain_apart_from_labels(statistics: SoftmaxStatistics, cotangent: Derivatives, log_prob: jax.Array) -> jax.Array:
    """The factor of a class's probability in its gradient, from all statistics but the labels' log-probabilities."""
    statistics, cotangent = jax.tree.map(lambda x: for_each(x, log_prob), (statistics, cotangent))
    gain = jnp.zeros_like(log_prob) + (0 if cotangent.log_normalizer is None else cotangent.log_normalizer)
    if cotangent.mean_log_prob is not None:
        gain -= cotangent.mean_log_prob
    if cotangent.entropy is not None and statistics.entropy is not None:
        gain -= cotangent.entropy * (statistics.entropy + log_prob)
    return gain


def through_temperature(gradients: Tree, options: Options) -> Tree:
    temperature = options.temperature
    return gradients if temperature is None else jax.tree.map(lambda g: g / for_each(temperature, g), gradients)
