"""A step through `value_and_grad` beside a hand-written scan and optax's accumulators, and what exact balance costs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from tabulate import tabulate
from timing import build_seconds, machine, race, temporary_mib

import jaxloss

VOCAB, EXPERTS = 1024, 16


def make_inputs(layers, width, rows, length):
    rng = np.random.default_rng(0)

    def matrix(*shape):
        return jnp.asarray(rng.normal(0, shape[0] ** -0.5, shape), jnp.float32)

    shapes = {
        "qkv": (width, 3 * width),
        "up": (width, 4 * width),
        "down": (4 * width, width),
        "router": (width, EXPERTS),
    }
    blocks = [{name: matrix(*shape) for name, shape in shapes.items()} for _ in range(layers)]
    params = {"embed": matrix(width, VOCAB).T, "layers": blocks}
    tokens, labels = rng.integers(0, VOCAB, (2, rows, length))
    labels[np.arange(length) >= 1 + length * rng.random((rows, 1)) ** 2] = -100
    return params, {"tokens": jnp.asarray(tokens), "labels": jnp.asarray(labels)}


def transformer(params, tokens):
    """Logits, and the logits of routers that are dead code unless a balance loss reads them."""
    x, router_logits = params["embed"][tokens], []
    for layer in params["layers"]:
        q, k, v = jnp.split(jax.nn.standardize(x) @ layer["qkv"], 3, -1)
        x += jax.nn.softmax(q @ k.mT * q.shape[-1] ** -0.5, where=jnp.tri(x.shape[1], dtype=bool)) @ v
        router_logits.append(x @ layer["router"])
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    return jax.nn.standardize(x) @ params["embed"].T, router_logits


def summed_loss(params, batch):
    losses = optax.softmax_cross_entropy_with_integer_labels(transformer(params, batch["tokens"])[0], batch["labels"])
    return jnp.where(batch["labels"] != -100, losses, 0).sum()


def mean_loss(params, batch):
    return summed_loss(params, batch) / (batch["labels"] != -100).sum()


def stacked(batch, pieces):
    return jax.tree.map(lambda x: x.reshape(pieces, -1, *x.shape[1:]), batch)


def with_jaxloss(params, batch, pieces, scope=None):
    def loss_fn(params, batch):
        logits, router_logits = transformer(params, batch["tokens"])
        balance = [0.01 * jaxloss.load_balancing_loss(router_logits, top_k=2, scope=scope)] if scope else []
        return jaxloss.cross_entropy(logits, batch["labels"]), balance

    return jaxloss.value_and_grad(loss_fn, microbatches=pieces)(params, batch)


def hand_written_scan(params, batch, pieces):
    tokens = (batch["labels"] != -100).sum()

    def add(total, piece):
        return jax.tree.map(jnp.add, total, jax.value_and_grad(lambda p: summed_loss(p, piece) / tokens)(params)), None

    return lax.scan(add, (0.0, jax.tree.map(jnp.zeros_like, params)), stacked(batch, pieces))[0]


def multi_steps(params, batch, pieces):
    optimizer = optax.MultiSteps(optax.identity(), pieces)

    def update(carry, piece):
        loss, grads = jax.value_and_grad(mean_loss)(params, piece)
        return optimizer.update(grads, carry[1]), loss

    start = jax.tree.map(jnp.zeros_like, params), optimizer.init(params)
    (grads, _), losses = lax.scan(update, start, stacked(batch, pieces))
    return losses.mean(), grads


def microbatch(params, batch, pieces):
    size, mean = len(batch["labels"]) // pieces, optax.microbatching.AccumulationType.MEAN
    return optax.microbatch(jax.value_and_grad(mean_loss), 1, size, mean)(params, batch)


STEPS = {
    "hand-written scan": hand_written_scan,
    "jaxloss": with_jaxloss,
    "optax.MultiSteps": multi_steps,
    "optax.microbatch": microbatch,
}


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def unsplit_gradient(params, batch):
    with jax.enable_x64(True):
        return flat(jax.jit(jax.grad(mean_loss))(jax.tree.map(np.float64, params), batch))


def compare(steps, inputs, pieces):
    """For each step: its milliseconds, their ratio to the first step's, its memory, and its gradient."""
    compiled = {
        name: jax.jit(functools.partial(step, pieces=pieces)).lower(*inputs).compile() for name, step in steps.items()
    }
    seconds = race({name: functools.partial(step, *inputs) for name, step in compiled.items()}, seconds=12)
    for name, step in compiled.items():
        yield (
            name,
            1e3 * seconds[name],
            seconds[name] / seconds[next(iter(steps))],
            temporary_mib(step),
            flat(step(*inputs)[1]),
        )


def main():
    show = functools.partial(tabulate, tablefmt="github", floatfmt=".3g")
    print(machine())
    rows = []
    for layers, width, batch, length, pieces in [(2, 64, 16, 32, 4), (4, 192, 32, 96, 4), (4, 192, 32, 96, 16)]:
        inputs = make_inputs(layers, width, batch, length)
        exact = unsplit_gradient(*inputs)
        for name, *figures, grads in compare(STEPS, inputs, pieces):
            error = np.linalg.norm(grads - exact) / np.linalg.norm(exact)
            rows.append([f"{layers} × {width}", f"{batch} × {length}", pieces, name, *figures, error])
    print(
        show(rows, ["layers × width", "batch", "micro-batches", "step", "ms", "÷ scan", "MiB", "gradient error"]), "\n"
    )

    scopes = {scope: functools.partial(with_jaxloss, scope=scope) for scope in ("microbatch", "sequence", "batch")}
    rows = [row[:-1] for row in compare(scopes, make_inputs(4, 192, 32, 96), 4)]
    print(show(rows, ["balance scope", "ms", "÷ microbatch", "MiB"]), "\n")

    inputs, names = make_inputs(24, 64, 16, 32), ["hand-written scan", "jaxloss"]
    steps = [functools.partial(STEPS[name], pieces=4) for name in names]
    times = np.median([[build_seconds(step, inputs) for step in steps] for _ in range(5)], axis=0)
    rows = [[name, *t, t.sum() / times[0].sum()] for name, t in zip(names, times, strict=True)]
    print(show(rows, ["24 layers", "trace and lower, s", "compile, s", "total ÷ scan"]))


if __name__ == "__main__":
    main()
