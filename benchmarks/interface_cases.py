"""Every array function of jaxloss, with the obvious hand-written version and inputs of three sizes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxloss

RNG = np.random.default_rng(0)
LOAD = np.arange(1, 65)
HEAD_LENGTHS, ROUTER_LENGTHS = (1, 32, 320), (1, 512, 5120)

GPT2 = jaxloss.ModelSpec.from_config({"model_type": "gpt2"})
FLOPS_OF_ONE = float(jaxloss.compute_flops_per_token(GPT2, 1))
FLOPS_PER_KEY = jaxloss.compute_flops_per_token(GPT2, 2) - FLOPS_OF_ONE


class Case(NamedTuple):
    ours: Callable
    baseline: Callable  # takes a function that sums over devices (or applies a given collective), then the inputs
    inputs: Callable  # from a number of tokens a row, to arrays that are all split on axis 0
    lengths: tuple[int, ...] = (8, 13_104, 131_040)
    has_gradient: bool = True


def floats(*shape):
    return jnp.asarray(RNG.random(shape, np.float32))


def labels(n, vocab=1000, rows=8):
    return jnp.asarray(np.where(RNG.random((rows, n)) < 0.3, -100, RNG.integers(0, vocab, (rows, n))))


def mask(n):
    return labels(n) >= 0


def segments(n):
    return jnp.asarray(1 + np.cumsum(RNG.random((8, n)) < 0.01, axis=1))


def mean(total, values, mask):
    return total(jnp.where(mask, values, 0).sum()) / jnp.maximum(total(mask.sum()), 1)


def row_mean(total, values, mask):
    lengths = mask.sum(-1)
    return mean(total, jnp.where(mask, values, 0).sum(-1) / jnp.maximum(lengths, 1), lengths > 0)


def packed_mean(total, values, mask, ids):
    per_document = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=ids.shape[1] + 1))
    weights = jnp.where(ids != 0, mask, 0).astype(values.dtype)
    lengths = per_document(weights, ids)
    return mean(total, per_document(values * weights, ids) / jnp.where(lengths > 0, lengths, 1), lengths > 0)


def shift(total, labels, ids):
    inside = (ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] != 0)
    return jnp.pad(jnp.where(inside, labels[:, 1:], -100), ((0, 0), (0, 1)), constant_values=-100)


def cross_entropy(total, logits, labels):
    return mean(total, optax.softmax_cross_entropy_with_integer_labels(logits, labels), labels != -100)


def log_probs(total, hidden, labels):
    return jnp.where(labels != -100, -optax.softmax_cross_entropy_with_integer_labels(hidden @ kernel(), labels), 0)


@functools.cache
def kernel():
    with jax.ensure_compile_time_eval():
        return floats(128, 8000) / 8


def statistics(total, hidden, labels):
    logits = hidden @ kernel()
    log_normalizer = jax.nn.logsumexp(logits, -1)
    entropy = log_normalizer - (jax.nn.softmax(logits) * logits).sum(-1)
    log_probs = -optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jnp.where(labels != -100, log_probs + log_normalizer + entropy, 0)


def divergence(total, hidden, teacher_hidden, mask):
    student, teacher = (jax.nn.log_softmax(x @ kernel()) for x in (hidden, teacher_hidden))
    return mean(total, optax.losses.kl_divergence_with_log_targets(student, teacher), mask)


def head_with_metrics(hidden, labels):
    term = jaxloss.linear_cross_entropy(hidden, kernel(), labels, metrics=True).all_reduce()
    return term.compute() + term.accuracy


def logits_with_metrics(total, hidden, labels):
    logits = hidden @ kernel()
    return cross_entropy(total, logits, labels) + mean(total, logits.argmax(-1) == labels, labels != -100)


def chosen(logits):
    return jax.nn.one_hot(lax.top_k(logits, 4)[1], logits.shape[-1]).sum(-2)


def sqrt_softplus(logits):
    scores = jnp.sqrt(jax.nn.softplus(logits))
    return scores / scores.sum(-1, keepdims=True)


def balance(total, logits, mask, score=jax.nn.softmax, load=None):
    def token_mean(x):
        return total(jnp.where(mask[..., None], x, 0).sum((0, 1))) / total(mask.sum())

    share = token_mean(chosen(logits)) / 4 if load is None else load / load.sum()
    return logits.shape[-1] * share @ token_mean(score(logits))


def z_loss(total, logits, mask):
    return mean(total, jax.nn.logsumexp(logits, -1) ** 2, mask)


def packed_balance(total, logits, ids):
    per_document = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=ids.shape[1] + 2))
    lengths = per_document(jnp.ones(ids.shape), ids)
    products = (per_document(chosen(logits), ids) * per_document(jax.nn.softmax(logits), ids)).sum(-1)
    return mean(total, logits.shape[-1] * products / 4 / jnp.maximum(lengths, 1) ** 2, lengths > 0)


def jaxloss_balance(logits, mask=None, **options):
    return jaxloss.load_balancing_loss(logits, top_k=4, mask=mask, **options).compute()


def layer_by_layer(logits, mask):
    return jax.vmap(lambda x: jaxloss.load_balancing_loss(x, top_k=4, mask=mask), 2)(logits).over_layers().compute()


def accumulate(total, x, mask, with_rows=False):
    count = total(mask.sum())

    def add(carry, piece):
        loss, grad = jax.value_and_grad(lambda w: total(jnp.where(piece[1], w * piece[0], 0).sum()) / count)(1.0)
        return carry + loss + grad, piece[0].sum(-1) if with_rows else None

    result, sums = lax.scan(add, 0.0, (x.reshape(2, len(x) // 2, -1), mask.reshape(2, len(x) // 2, -1)))
    return result + sums.ravel() if with_rows else result


def step_with_rows(*batch):
    def loss_fn(w, batch):
        return jaxloss.masked_mean(w * batch[0], batch[1]), jaxloss.per_row(batch[0].sum(-1))

    (loss, sums), grad = jaxloss.value_and_grad(loss_fn, microbatches=2, has_aux=True)(1.0, batch)
    return loss + grad + sums


def merged(x, mask):
    return jaxloss.compute(jaxloss.merge(jaxloss.masked_mean(x, mask), 2 * jaxloss.masked_mean(x, ~mask)))


def packed(x, mask, ids):
    return jaxloss.sequence_mean(x, mask, segment_ids=ids).compute()


def packed_flops(total, ids):
    """Without causal masking, a document's FLOPs are quadratic in its length."""
    lengths = jax.vmap(functools.partial(jnp.bincount, length=ids.shape[1] + 2))(ids)[:, 1:].astype(float)
    return (lengths * (FLOPS_OF_ONE + FLOPS_PER_KEY * (lengths - 1))).sum()[None]


def tokens(n):
    return floats(8, n), mask(n)


def head_inputs(n):
    return floats(8, n, 128), labels(n, 8000)


def router_inputs(n):
    return floats(8, n, 64), mask(n)


STEP = jaxloss.value_and_grad(lambda w, batch: jaxloss.masked_mean(w * batch[0], batch[1]), microbatches=2)
CASES = {
    "`count_loss_token`": Case(
        lambda y: jaxloss.count_loss_token(y)[None], lambda _, y: (y != -100).sum()[None], lambda n: [labels(n)]
    ),
    "`count_global_tokens`": Case(
        jaxloss.count_global_tokens, lambda total, y: total((y != -100).sum()), lambda n: [labels(n)]
    ),
    "`shift_labels`": Case(
        lambda y, ids: jaxloss.shift_labels(y, segment_ids=ids), shift, lambda n: [labels(n), segments(n)]
    ),
    "`mean_global_loss`": Case(
        lambda x: jaxloss.mean_global_loss(x, 3, 12, 2), lambda _, x: x * 3 / 12 * 2, lambda n: [floats(2)], (1,)
    ),
    "`regularizer`": Case(
        lambda x: jaxloss.regularizer(x.sum()).compute(())[None], lambda _, x: x.sum()[None], lambda n: [floats(8, n)]
    ),
    "`masked_mean`": Case(lambda *args: jaxloss.masked_mean(*args).compute(), mean, tokens),
    "`masked_sum`": Case(
        lambda *args: jaxloss.masked_sum(*args).compute(), lambda total, x, m: total(jnp.where(m, x, 0).sum()), tokens
    ),
    "`masked_max`": Case(
        lambda *args: jaxloss.masked_max(*args).compute(),
        lambda total, x, m: total(x.max(where=m, initial=-jnp.inf), lax.pmax),
        tokens,
        has_gradient=False,
    ),
    "`masked_min`": Case(
        lambda *args: jaxloss.masked_min(*args).compute(),
        lambda total, x, m: total(x.min(where=m, initial=jnp.inf), lax.pmin),
        tokens,
        has_gradient=False,
    ),
    "`merge`, `compute`": Case(
        merged,
        lambda total, x, m: (
            total(jnp.where(m, x, 0).sum() + 2 * jnp.where(~m, x, 0).sum()) / total(m.sum() + (~m).sum())
        ),
        tokens,
    ),
    "`sequence_mean`": Case(lambda *args: jaxloss.sequence_mean(*args).compute(), row_mean, tokens),
    "`sequence_mean`, of sums": Case(
        lambda *args: jaxloss.sequence_mean(*args, within="sum").compute(),
        lambda total, x, m: mean(total, jnp.where(m, x, 0).sum(-1), m.any(-1)),
        tokens,
    ),
    "`sequence_mean`, packed": Case(packed, packed_mean, lambda n: [*tokens(n), segments(n)]),
    "`sequence_mean`, packed, weights": Case(packed, packed_mean, lambda n: [floats(8, n), floats(8, n), segments(n)]),
    "`value_and_grad`": Case(lambda *batch: sum(STEP(1.0, batch)), accumulate, tokens),
    "`value_and_grad`, `per_row`": Case(step_with_rows, functools.partial(accumulate, with_rows=True), tokens),
    "`cross_entropy`": Case(
        lambda *args: jaxloss.cross_entropy(*args).compute(),
        cross_entropy,
        lambda n: [floats(8, n, 8000), labels(n, 8000)],
        HEAD_LENGTHS,
    ),
    "`linear_cross_entropy`": Case(
        lambda x, y: jaxloss.linear_cross_entropy(x, kernel(), y).compute(),
        lambda total, x, y: cross_entropy(total, x @ kernel(), y),
        head_inputs,
        HEAD_LENGTHS,
    ),
    "`linear_cross_entropy`, metrics": Case(head_with_metrics, logits_with_metrics, head_inputs, HEAD_LENGTHS),
    "`token_statistics`, entropy": Case(
        lambda x, y: sum(jaxloss.token_statistics(x, kernel(), y, entropy=True)), statistics, head_inputs, HEAD_LENGTHS
    ),
    "`linear_divergence`": Case(
        lambda x, teacher, m: jaxloss.linear_divergence(x, kernel(), teacher, kernel(), mask=m).compute(),
        divergence,
        lambda n: [floats(8, n, 128), floats(8, n, 128), mask(n)],
        HEAD_LENGTHS,
    ),
    "`token_log_probs`": Case(
        lambda x, y: jaxloss.token_log_probs(x, kernel(), y), log_probs, head_inputs, HEAD_LENGTHS
    ),
    "`load_balancing_loss`": Case(jaxloss_balance, balance, router_inputs, ROUTER_LENGTHS),
    "`load_balancing_loss`, sqrtsoftplus": Case(
        functools.partial(jaxloss_balance, score="sqrtsoftplus"),
        functools.partial(balance, score=sqrt_softplus),
        router_inputs,
        ROUTER_LENGTHS,
    ),
    "`load_balancing_loss`, given load": Case(
        functools.partial(jaxloss_balance, load=LOAD[None]),
        functools.partial(balance, load=LOAD),
        router_inputs,
        ROUTER_LENGTHS,
    ),
    "`load_balancing_loss`, packed": Case(
        lambda x, ids: jaxloss_balance(x, segment_ids=ids, scope="sequence"),
        packed_balance,
        lambda n: [floats(8, n, 64), segments(n)],
        ROUTER_LENGTHS,
    ),
    "`over_layers`, of two": Case(
        layer_by_layer,
        lambda total, x, m: jax.vmap(lambda x: balance(total, x, m), 2)(x).mean(),
        lambda n: [floats(8, n, 2, 64), mask(n)],
        ROUTER_LENGTHS,
    ),
    "`router_z_loss`": Case(
        lambda x, m: jaxloss.router_z_loss(x, mask=m).compute(), z_loss, router_inputs, ROUTER_LENGTHS
    ),
    "`router_losses`": Case(
        lambda x, m: sum(jaxloss.compute(jaxloss.router_losses(x, top_k=4, mask=m))),
        lambda *args: balance(*args) + z_loss(*args),
        router_inputs,
        ROUTER_LENGTHS,
    ),
    "`cal_aux_loss`": Case(
        lambda p, d: jaxloss.cal_aux_loss(p, d, None, None, 64, False, 1)[0][None],
        lambda _, p, d: 64 * (p.mean(0) @ d.mean(0))[None],
        lambda n: [floats(8 * n, 64), (floats(8 * n, 64) < 0.1).astype(jnp.int32)],
        ROUTER_LENGTHS,
    ),
    "`update_expert_bias`": Case(
        lambda bias, counts: jaxloss.update_expert_bias(bias, counts, rate=0.01),
        lambda _, bias, counts: bias + 0.01 * jnp.sign(counts.mean(-1, keepdims=True) - counts),
        lambda n: [floats(8, n), abs(labels(n))],
        (8, 256, 2560),
    ),
    "`batch_flops`": Case(lambda ids: jaxloss.batch_flops(GPT2, ids)[None], packed_flops, lambda n: [segments(n)]),
}
