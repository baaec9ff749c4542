"""The divergence between a teacher ``p`` and a student ``q``, and its gradient by the student's logits."""

import jax
import jax.numpy as jnp

from jaxloss.core.checks import nan_unless
from jaxloss.ops import accurate
from jaxloss.ops.head import formulas
from jaxloss.ops.head.contract import HeadResults, TokenInputs, TokenResults
from jaxloss.ops.head.matmuls import Logits, Matmuls
from jaxloss.ops.head.softmax import LogitGradients
from jaxloss.ops.head.tasks import Task


class DivergenceTask(Task):
    def __init__(self, student: Matmuls, teacher: Matmuls, tokens: TokenInputs) -> None:
        super().__init__(student, tokens)
        self.teacher = teacher

    def outcome(self, logits: Logits) -> tuple[HeadResults, LogitGradients | None]:
        chunk, form = logits.chunk, self.matmuls.form
        assert chunk.teacher_hidden is not None
        teacher_logits = self.teacher.logits(chunk._replace(hidden=chunk.teacher_hidden), logits.count)
        q, p = _Distributions(logits, form.sums), _Distributions(teacher_logits, form.sums)
        losses, d_scores = _divergence(p, q, self.request.beta)

        counted, weights = chunk.weights != 0, chunk.weights * nan_unless(jnp.isfinite(losses), form.sums)
        results = HeadResults(TokenResults(formulas.only_where(counted, weights * losses)))
        if not any(self.request.gradients):
            return results, None
        weights = formulas.through_temperature(weights, logits.options)
        d_logits = weights[:, None] * (d_scores if q.cap_slope is None else d_scores * q.cap_slope)
        return results, LogitGradients(formulas.only_where(counted, d_logits).astype(form.backward))


def _divergence(p: "_Distributions", q: "_Distributions", beta: float) -> tuple[jax.Array, jax.Array]:
    """Each token's divergence, and its gradient by the student's scores."""
    if beta == 0:
        return p.divergence_from(q), q.probs - p.probs
    if beta == 1:
        losses = q.divergence_from(p)
        return losses, q.probs * (_log_ratio(q.log_probs, p.log_probs) - losses[:, None])
    log_m = jnp.log(jnp.maximum(beta * p.probs + (1 - beta) * q.probs, jnp.finfo(q.probs.dtype).tiny))
    student_part = q.sum(q.probs * (excess := _log_ratio(q.log_probs, log_m)))
    losses = beta * p.sum(p.probs * _log_ratio(p.log_probs, log_m)) + (1 - beta) * student_part
    return losses, (1 - beta) * q.probs * (excess - student_part[:, None])


class _Distributions:
    """One model's, for a chunk. XLA keeps only the raw logits, and works out the rest in each pass."""

    def __init__(self, logits: Logits, dtype: jnp.dtype) -> None:
        raw, bias = logits.raw, logits.matmuls.bias
        self.vocabulary, self.on_cpu = logits.matmuls.vocabulary, logits.matmuls.on_cpu
        self.exists = jnp.ones(1, bool) if bias is None else bias != -jnp.inf
        scores, self.cap_slope = formulas.scores_of(raw, logits.options)
        top = formulas.scores_of(self.vocabulary.max(raw.max(-1)), logits.options)[0]
        self.exponents = (scores - top[:, None]).astype(dtype)
        self.total = self.sum(jnp.exp(self.exponents))
        self.log_probs = self.exponents - accurate.log(self.total)[:, None]
        self.probs = jnp.exp(self.log_probs)

    def sum(self, values: jax.Array) -> jax.Array:
        return self.vocabulary.sum(values.sum(-1))

    def divergence_from(self, other: "_Distributions") -> jax.Array:
        """KL(self‖other), which is NaN if only the other lacks some class."""
        is_finite = nan_unless(self.sum((self.exists & ~other.exists).astype(jnp.int32)) == 0, self.total.dtype)
        if self.on_cpu:  # which makes a pass for each sum anyway, and would store the odds that two of them share
            return self.sum(self.probs * _log_ratio(self.log_probs, other.log_probs)) * is_finite
        # This sum does not wait for the two totals, so one pass finds all three.
        weighted = self.sum(jnp.exp(self.exponents) * _log_ratio(self.exponents, other.exponents))
        return (weighted / self.total + accurate.log(other.total / self.total)) * is_finite


def _log_ratio(log_a: jax.Array, log_b: jax.Array) -> jax.Array:
    """Finite for absent classes too. A CPU fuses a maximum into a sum, but not a select."""
    lowest = jnp.finfo(log_a.dtype).min / 2
    return jnp.maximum(log_a, lowest) - jnp.maximum(log_b, lowest)
