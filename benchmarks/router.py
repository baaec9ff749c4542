"""Value and gradient of the router's losses, beside the usual ways to write them, on the device that is present."""

import functools
import importlib.util
import statistics

import jax
import jax.numpy as jnp
import numpy as np

import jaxloss
from benchmarks import router_baselines as baselines
from benchmarks import torch_peers
from benchmarks.harness import main, table
from benchmarks.shapes import ROUTERS
from benchmarks.timing import race, temporary_mib

MODELS = ["Mixtral 8x7B", "Qwen1.5-MoE-A2.7B", "Qwen3-30B-A3B", "DeepSeek-V2", "Qwen3-Next"]


def token_counts():
    """A micro-batch, and as many as keep the device busy. A CPU would take seconds a call for more."""
    return (2**12, 2**16) if jax.default_backend() == "cpu" else (2**13, 2**19)


def random_logits(tokens, experts, dtype="float32"):
    logits = jax.random.normal(jax.random.key(0), (tokens, experts)) + jnp.linspace(-0.5, 0.5, experts)
    return logits.astype(dtype)


def prepare(losses, *args):
    compiled = {name: jax.jit(jax.value_and_grad(loss)).lower(*args).compile() for name, loss in losses.items()}
    return compiled, {name: functools.partial(step, *args) for name, step in compiled.items()}


def check(calls, baseline, dtype="float32"):
    """Every call gives the baseline's value and gradient."""
    expected = [np.asarray(x, np.float32) for x in calls[baseline]()]
    for name, call in calls.items():
        if name == "rounds" and dtype != "float32":  # it miscounts ties, which are common in 16 bits
            continue
        for found, wanted, tolerance in zip(
            call(), expected, (1e-4, 1e-3 if dtype == "float32" else 1e-2), strict=True
        ):
            error = np.abs(np.asarray(found, np.float32) - wanted).max() / np.abs(wanted).max()
            assert error <= tolerance, f"{name} is off by {error:.1e}"


def microseconds(calls):
    """Columns of times: those of the kernels on an NVIDIA GPU, where dispatch would hide them, else of calls."""
    if "cuda" not in jax.devices()[0].client.platform_version:
        return {f"{name}, µs": 1e6 * time for name, time in race(calls, seconds=0.5, min_rounds=3).items()}
    from jax.experimental.mosaic.gpu import profiler

    timer = profiler.Cupti(finalize=False)
    milliseconds = {name: timer.measure(call.func, iterations=9)(*call.args)[1] for name, call in calls.items()}
    return {f"{name}, µs": 1e3 * statistics.median(times) for name, times in milliseconds.items()}


def balance(logits, k, **options):
    return jaxloss.load_balancing_loss(logits, top_k=k, **options).compute()


def describe(model, tokens):
    return {"model": model, "experts": ROUTERS[model].experts, "top-k": ROUTERS[model].top_k, "tokens": tokens}


@table("`load_balancing_loss`")
def balance_loss():
    """Value and gradient on random logits. On a GPU, times here and in the next three tables are those of the device's
    kernels, from CUPTI. The textbook version is softmax, `top_k` and a one-hot, and "scatter-add" counts with a scatter
    instead. "Rounds" is k rounds of `max`, which ignores ties. `"xla"` is jaxloss without its kernels. A copy makes two
    passes over the logits, and value and gradient need three.
    """
    few, many = token_counts()
    for tokens, dtype in (few, "float32"), (many, "float32"), (many, "bfloat16"):
        for model in MODELS:
            experts, k = ROUTERS[model]
            losses = {"jaxloss": balance}
            if jax.default_backend() == "gpu":
                losses['"xla"'] = functools.partial(balance, implementation="xla")
            losses |= {"textbook": baselines.textbook, "scatter-add": baselines.scatter_add, "rounds": baselines.rounds}
            logits = random_logits(tokens, experts, dtype)
            compiled, calls = prepare({name: functools.partial(loss, k=k) for name, loss in losses.items()}, logits)
            check(calls, "textbook", dtype)
            times = microseconds(calls | {"copy": functools.partial(jax.jit(jnp.negative), logits)})
            memory = {f"{name}, temporary MiB": temporary_mib(compiled[name]) for name in ("jaxloss", "textbook")}
            yield describe(model, tokens) | {"dtype": dtype} | times | memory


@table("`router_losses`")
def both_losses():
    """The balance loss and the z-loss of float32 logits: from one call, from two, and as in the textbook."""
    model = "Qwen3-30B-A3B"
    experts, k = ROUTERS[model]
    losses = {
        "one call": lambda x: sum(jaxloss.compute(jaxloss.router_losses(x, top_k=k))),
        "two calls": lambda x: balance(x, k) + jaxloss.router_z_loss(x).compute(),
        "textbook": functools.partial(baselines.textbook_with_z, k=k),
    }
    for tokens in token_counts():
        _, calls = prepare(losses, random_logits(tokens, experts))
        check(calls, "textbook")
        yield describe(model, tokens) | microseconds(calls)


@table("Packed rows")
def packed_rows():
    """The sequence scope for float32 logits, in rows of 4,096 tokens that each hold eight documents of random lengths.
    The baseline is the textbook version with `segment_sum`, which must be told the number of documents.
    """
    model, length, documents = "Qwen3-30B-A3B", 4096, 8
    experts, k = ROUTERS[model]
    for tokens in token_counts():
        rows, rng = tokens // length, np.random.default_rng(0)
        later_starts = rng.permuted(np.tile(np.arange(length - 1) < documents - 1, (rows, 1)), axis=1)
        ids = np.insert(later_starts, 0, True, axis=1).cumsum().astype(np.int32)
        losses = {
            "jaxloss": lambda x, ids: balance(
                x.reshape(-1, length, experts), k, segment_ids=ids.reshape(-1, length), scope="sequence"
            ),
            "segment sums": lambda x, ids: baselines.segment_sums(x, ids - 1, len(x) // length * documents, k),
        }
        _, calls = prepare(losses, random_logits(tokens, experts), jnp.asarray(ids))
        check(calls, "segment sums")
        yield describe(model, tokens) | microseconds(calls)


@table("`cal_aux_loss`")
def paddles_operator():
    """Value and gradient for float32 probabilities and int32 assignments. The kernels run only when they are named."""
    k = 8

    def ours(p, a, implementation=None):
        return jaxloss.cal_aux_loss(p, a, None, None, p.shape[1], False, k, implementation=implementation)[0]

    losses = {"jaxloss": ours, "jnp.sum": lambda p, a: p.shape[1] * jnp.sum(a.mean(0) * p.mean(0))}
    if float(getattr(jax.devices()[0], "compute_capability", 0)) >= 9:
        losses["kernels"] = functools.partial(ours, implementation="pallas")
    for tokens, experts in zip(token_counts(), (64, 128), strict=True):
        logits = random_logits(tokens, experts)
        assignments = (logits >= jax.lax.top_k(logits, k)[0][:, -1:]).astype(jnp.int32)
        _, calls = prepare(losses, jax.nn.softmax(logits), assignments)
        check(calls, "jnp.sum")
        yield {"tokens": tokens, "experts": experts} | microseconds(calls)


@table("Beside transformers")
def beside_transformers():
    """Value and gradient for float32 logits, as medians of calls made back to back, dispatch included."""
    if jax.default_backend() != "gpu" or not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return
    model = "Qwen3-30B-A3B"
    experts, k = ROUTERS[model]
    for tokens in token_counts():
        logits = random_logits(tokens, experts)
        _, calls = prepare({"jaxloss": functools.partial(balance, k=k)}, logits)
        calls |= torch_peers.mixtral_balance(logits, k)
        check(calls, "jaxloss")
        yield describe(model, tokens) | {f"{name}, µs": 1e6 * time for name, time in race(calls).items()}


if __name__ == "__main__":
    main(balance_loss, both_losses, packed_rows, paddles_operator, beside_transformers)
