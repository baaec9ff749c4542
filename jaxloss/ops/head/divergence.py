"""A chunk's divergence between a teacher ``p`` and a student ``q``, and its gradient by the student's logits."""

import jax
import jax.numpy as jnp

from jaxloss.core.checks import nan_unless
from jaxloss.ops.head import formulas
from jaxloss.ops.head.contract import Inputs
from jaxloss.ops.head.matmuls import Matmuls
from jaxloss.ops.head.softmax import Outcome


def forward(student: Matmuls, teacher: Matmuls, chunk: Inputs, count: jax.Array) -> Outcome:
    beta, vocabulary, dtype = student.request.beta, student.vocabulary, student.sums
    log_q, cap_slope = _log_probs(student, chunk.head.hidden, count)
    log_p = _log_probs(teacher, chunk.teacher.hidden, count)[0].astype(dtype)
    p, q = jnp.exp(log_p), jnp.exp(log_q)

    def ratio(log_a: jax.Array, log_b: jax.Array) -> jax.Array:
        return jnp.where(log_a == -jnp.inf, 0, log_a - log_b)

    def expected(probabilities: jax.Array, values: jax.Array) -> jax.Array:
        return vocabulary.sum((probabilities * values).sum(-1))

    if beta == 0:
        losses, d_scores = expected(p, ratio(log_p, log_q)), q - p
    elif beta == 1:
        losses = expected(q, excess := ratio(log_q, log_p))
        d_scores = q * (excess - losses[:, None])
    else:
        log_m = jnp.log(jnp.maximum(beta * p + (1 - beta) * q, jnp.finfo(dtype).tiny))
        student_part = expected(q, excess := ratio(log_q, log_m))
        losses = beta * expected(p, ratio(log_p, log_m)) + (1 - beta) * student_part
        d_scores = (1 - beta) * q * (excess - student_part[:, None])

    # A divergence is infinite, and has no gradient, if it needs a class that only one of the two lacks.
    counted, weights = chunk.weights != 0, chunk.weights * nan_unless(jnp.isfinite(losses), dtype)
    outcome = Outcome(formulas.only_where(counted, weights * losses))
    if not any(student.request.gradients):
        return outcome
    if student.options.temperature is not None:
        weights /= student.options.temperature
    d_logits = weights[:, None] * (d_scores if cap_slope is None else d_scores * cap_slope)
    return outcome._replace(d_logits=formulas.only_where(counted, d_logits).astype(student.backward))


def _log_probs(matmuls: Matmuls, hidden: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """The log-softmax, and the soft cap's derivative."""
    raw, vocabulary = matmuls.logits(hidden, count).raw, matmuls.vocabulary
    scores, cap_slope = formulas.scores_of(raw, matmuls.options)
    exponent = scores - formulas.scores_of(vocabulary.max(raw.max(-1)), matmuls.options)[0][:, None]
    return exponent - jnp.log(vocabulary.sum(jnp.exp(exponent).sum(-1)))[:, None], cap_slope
