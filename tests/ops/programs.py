"""One small program for each operation and implementation, and its value and gradient in float64."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from lm import textbook
from routes import KERNEL
from support import assert_close, in_float64

import jaxloss

ROWS, LENGTH, WIDTH, COLUMNS, EXPERTS = 8, 32, 6, 52, 40
SHAPING = {"softcap": 5.0, "temperature": 0.8, "vocab_size": 23}  # split in two, the second shard is all padding
LOSS_OPTIONS = {"z_loss": 0.01, "label_smoothing": 0.1, "vocab_size": 23}
TOKENS = P("data", "seq")
SPECS = {"hidden": TOKENS, "kernel": P(None, "model"), "bias": P("model"), "logits": TOKENS}, TOKENS


def head_of(params):
    return params["hidden"], params["kernel"], params["bias"]


def teacher_of(params):
    return jax.lax.stop_gradient((-params["hidden"], params["kernel"] / 2, params["bias"]))


def head_loss(params, labels, **options):
    hidden, kernel, bias = head_of(params)
    return jaxloss.linear_cross_entropy(hidden, kernel, labels, bias=bias, metrics=True, **LOSS_OPTIONS, **options)


def logits_loss(params, labels, **options):
    hidden, kernel, bias = head_of(params)
    return jaxloss.cross_entropy(hidden @ kernel + bias[None, None], labels, metrics=True, **LOSS_OPTIONS, **options)


def statistics_loss(params, labels, entropy, **options):
    hidden, kernel, bias = head_of(params)
    found = jaxloss.token_statistics(hidden, kernel, labels, bias=bias, entropy=entropy, **SHAPING, **options)
    return jaxloss.masked_mean(sum(found[: 2 + entropy]), labels >= 0)


def divergence_loss(params, labels, **options):
    head, teacher = head_of(params), teacher_of(params)
    biases = {"bias": head[2], "teacher_bias": teacher[2]}
    return jaxloss.linear_divergence(
        *head[:2], *teacher[:2], mask=labels >= 0, beta=0.5, **biases, **SHAPING, **options
    )


def router_loss(params, labels, vocab_axis_name=None, **options):
    return jaxloss.load_balancing_loss(params["logits"], top_k=3, mask=labels >= 0, **options)


def exact_loss(params, labels):
    return textbook.cross_entropy(head_of(params), labels, 1.0, **LOSS_OPTIONS)[0]


def exact_statistics(params, labels, entropy):
    return sum(textbook.statistics(head_of(params), labels, **SHAPING)[: 2 + entropy]).sum() / (labels >= 0).sum()


def exact_divergence(params, labels):
    return textbook.divergence(head_of(params), teacher_of(params), labels >= 0, beta=0.5, **SHAPING)


def exact_router(params, labels):
    real, logits = (labels >= 0)[..., None], params["logits"]
    counts = (jax.nn.one_hot(jax.lax.top_k(logits, 3)[1], EXPERTS).sum(-2) * real).sum((0, 1))
    return EXPERTS * counts / counts.sum() @ (jax.nn.softmax(logits) * real).sum((0, 1)) / real.sum()


class Program(NamedTuple):
    term: Callable
    exact: Callable
    dtype: object = np.float32

    def loss(self, params, labels):
        return self.term(params, labels).compute()

    def inputs(self, seed=0):
        rng = np.random.default_rng(seed)
        shapes = {"hidden": (ROWS, LENGTH, WIDTH), "kernel": (WIDTH, COLUMNS), "bias": (COLUMNS,)}
        params = {name: rng.normal(size=shape).astype(self.dtype) for name, shape in shapes.items()}
        params["logits"] = (rng.normal(size=(ROWS, LENGTH, EXPERTS)) + np.linspace(-1, 1, EXPERTS)).astype(np.float32)
        labels = np.where(rng.random((ROWS, LENGTH)) < 0.3, -100, rng.integers(0, 23, (ROWS, LENGTH)))
        labels[:2] = labels[:, :5] = -100  # devices have unequal work, and some have none
        return params, labels.astype(np.int32)

    @functools.cache  # noqa: B019
    def expected(self, seed=0):
        return in_float64(jax.value_and_grad(self.exact), *self.inputs(seed))

    def check(self, found, seed=0):
        assert_close(found[0], self.expected(seed)[0])
        assert_close(found[1], self.expected(seed)[1], 1e-5 if self.dtype == np.float32 else 3 * 2**-8)


def statistics(entropy, dtype=np.float32, **options):
    term, exact = (functools.partial(f, entropy=entropy) for f in (statistics_loss, exact_statistics))
    return Program(functools.partial(term, **options), exact, dtype)


PROGRAMS = {
    "head": Program(functools.partial(head_loss, chunk_size=16), exact_loss),
    "router": Program(router_loss, exact_router),
    "logits": Program(logits_loss, exact_loss),
    "entropy": statistics(entropy=True, chunk_size=16),
    "kept odds": statistics(entropy=False),
    "divergence": Program(functools.partial(divergence_loss, chunk_size=16), exact_divergence),
    "router kernel": Program(functools.partial(router_loss, implementation=KERNEL), exact_router),
    "head kernel": Program(functools.partial(head_loss, implementation=KERNEL), exact_loss, jnp.bfloat16),
    "kept odds kernel": statistics(entropy=False, dtype=jnp.bfloat16, implementation=KERNEL),
}
