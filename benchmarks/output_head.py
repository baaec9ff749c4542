"""Value and gradient of the output head's cross-entropy, beside optax on full logits and tokamax."""

import argparse
import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tokamax
from tabulate import tabulate
from timing import machine, race, temporary_mib

import jaxloss

CPU_SHAPES = [
    (1024, 256, 32_000),
    (4096, 256, 32_000),
    (16_384, 256, 32_000),
    (3000, 768, 50_257),
    (1024, 256, 256_000),
]
ACCELERATOR_SHAPES = [(1024, 4096, 32_000), (16_384, 4096, 128_256), (65_536, 2048, 32_000), (16_384, 2304, 256_000)]


def with_jaxloss(hidden, kernel, labels):
    return jaxloss.linear_cross_entropy(hidden, kernel, labels).compute()


def masked(token_losses):
    def mean(hidden, kernel, labels):
        losses = token_losses(hidden, kernel, jnp.maximum(labels, 0)).astype(jnp.float32)
        return jnp.where(labels >= 0, losses, 0).sum() / (labels >= 0).sum()

    return mean


def with_optax(hidden, kernel, labels):
    logits = (hidden @ kernel).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def with_tokamax(implementation, hidden, kernel, labels):
    return tokamax.linear_softmax_cross_entropy_loss(
        hidden, labels, kernel, reduction="none", implementation=implementation
    )


PEERS = {"optax": masked(with_optax)} | {
    f"tokamax {name}": masked(functools.partial(with_tokamax, name)) for name in ("xla", "chunked_xla")
}


def check(result, expected, tolerance):
    for got, want in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        got, want = np.asarray(got, np.float32).ravel(), np.asarray(want, np.float32).ravel()
        if not np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want):
            raise SystemExit("jaxloss and optax disagree.")


def measure(tokens, width, vocab, dtype):
    keys = jax.random.split(jax.random.key(0), 4)
    head = (
        jax.random.normal(keys[0], (tokens, width), dtype),
        jax.random.normal(keys[1], (width, vocab), dtype) / width**0.5,
    )
    labels = jax.random.randint(keys[2], (tokens,), 0, vocab)
    sparse = jnp.where(jax.random.permutation(keys[3], tokens) < 0.6 * tokens, -100, labels)
    compiled = {
        name: jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*head, labels).compile()
        for name, loss in ({"jaxloss": with_jaxloss} | PEERS).items()
    }
    exact_matmuls = dtype == "float32" and jax.default_backend() == "cpu"
    check(compiled["jaxloss"](*head, sparse), compiled["optax"](*head, sparse), 1e-5 if exact_matmuls else 1e-2)

    # The peers do the same work whatever is ignored, so each is timed once.
    calls = {name: functools.partial(run, *head, labels) for name, run in compiled.items()}
    seconds = race(calls | {"sparse": functools.partial(compiled["jaxloss"], *head, sparse)}, min_rounds=3)
    best = min(seconds[name] for name in PEERS)
    memory = [round(temporary_mib(compiled[name])) for name in ("jaxloss", "optax")]
    times = [round(1e3 * seconds[name], 1) for name in (*PEERS, "jaxloss", "sparse")]
    return [
        f"{tokens} × {width} × {vocab}",
        dtype,
        *times,
        *(f"{best / seconds[n]:.2f}×" for n in ("jaxloss", "sparse")),
        *memory,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, action="append", metavar=("TOKENS", "WIDTH", "VOCAB"))
    shapes = parser.parse_args().shape or (CPU_SHAPES if jax.default_backend() == "cpu" else ACCELERATOR_SHAPES)
    logging.getLogger("absl").setLevel(logging.ERROR)  # tokamax reports every shape that it has not been tuned for
    print(machine())
    headers = ["tokens × H × V", "dtype", *(f"{name}, ms" for name in (*PEERS, "jaxloss", "60% ignored"))]
    headers += ["speed-up", "with 60% ignored", "jaxloss, MiB", "optax, MiB"]
    print(
        tabulate([measure(*shape, dtype) for shape in shapes for dtype in ("float32", "bfloat16")], headers, "github")
    )


if __name__ == "__main__":
    main()
