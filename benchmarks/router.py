"""Value and gradient of the router's losses, beside the usual ways to write them, on the device that is present.

On a GPU it also times transformers' loss, eagerly and compiled, if torch and transformers are installed.
"""

import argparse
import functools
import importlib.util
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate
from timing import machine, race, temporary_mib

from jaxloss.moe import cal_aux_loss, load_balancing_loss

ON_CPU = jax.default_backend() == "cpu"
ROUTERS = [(8, 2), (17, 3), (60, 4), (64, 6), (128, 8), (160, 6), (256, 8)]
TOKENS = [2**12, 2**16, 2**20]
# Above this, the textbook's one-hot needs gigabytes and a CPU takes many seconds a call.
MOST_CPU_LOGITS = 2**26


def textbook(logits, k, count):
    probabilities = jax.nn.softmax(logits.astype(jnp.float32))
    tokens, experts = logits.shape
    shares = count(jax.lax.top_k(probabilities, k)[1], experts) / (tokens * k)
    return experts * jnp.sum(shares * probabilities.mean(0))


def one_hot(indices, experts):
    return jax.nn.one_hot(indices, experts).sum((0, 1))


def scatter_add(indices, experts):
    return jnp.zeros(experts).at[indices.ravel()].add(1.0)


def with_jaxloss(logits, k, implementation=None):
    return load_balancing_loss(logits, top_k=k, implementation=implementation).compute()


def with_transformers(logits, k, device):
    """Calls that return the loss, divided by k to match ours, and its gradient."""
    import torch
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    x = torch.tensor(np.asarray(logits, np.float32), dtype=getattr(torch, logits.dtype.name), device=device)
    x.requires_grad_()

    def loss(x):
        return load_balancing_loss_func((x,), x.shape[-1], k) / k

    def step(loss):
        value = loss(x)
        return [Pending(tensor.detach()) for tensor in (value, *torch.autograd.grad(value, x))]

    torch.compiler.reset()
    compiled = torch.compile(loss, dynamic=False)
    return {"transformers": lambda: step(loss), "torch.compile": lambda: step(compiled)}


class Pending:
    """A torch tensor that ``jax.block_until_ready`` can wait for."""

    def __init__(self, tensor):
        self.tensor = tensor

    def block_until_ready(self):
        if self.tensor.is_cuda:
            importlib.import_module("torch").cuda.synchronize()
        return self

    def __array__(self, dtype=None, copy=None):
        return self.tensor.float().cpu().numpy().astype(dtype)


def check(calls, baseline, dtype):
    """Every call gives the baseline's value and gradient."""
    expected = [np.asarray(x, np.float32) for x in calls[baseline]()]
    for name, call in calls.items():
        # transformers rounds probabilities to the logits' dtype before it ranks them, and breaks ties as it likes.
        coarse = name in ("transformers", "torch.compile") and dtype != jnp.float32
        tolerances = (1e-2, 1e-1) if coarse else (1e-4, 1e-3 if dtype == jnp.float32 else 1e-2)
        for found, wanted, tolerance in zip(call(), expected, tolerances, strict=True):
            error = np.abs(np.asarray(found, np.float32) - wanted).max() / np.abs(wanted).max()
            assert error <= tolerance, f"{name} is off by {error:.1e}"


def prepare(losses, *args):
    compiled = {name: jax.jit(jax.value_and_grad(loss)).lower(*args).compile() for name, loss in losses.items()}
    return compiled, {name: functools.partial(step, *args) for name, step in compiled.items()}


def time_with_copy(calls, x, seconds):
    times = race(calls | {"copy": functools.partial(jax.jit(jnp.negative), x)}, seconds=seconds, min_rounds=3)
    return times, {f"{name} ms": f"{time * 1e3:.3f}" for name, time in times.items()}


def random_logits(tokens, experts, dtype):
    logits = jax.random.normal(jax.random.key(0), (tokens, experts)) + jnp.linspace(-0.5, 0.5, experts)
    return logits.astype(dtype)


def balance_row(tokens, experts, k, dtype, options):
    logits = random_logits(tokens, experts, dtype)
    losses = {
        "jaxloss": functools.partial(with_jaxloss, k=k),
        "textbook": functools.partial(textbook, k=k, count=one_hot),
        "scatter-add": functools.partial(textbook, k=k, count=scatter_add),
    }
    if not ON_CPU:
        losses["jaxloss xla"] = functools.partial(with_jaxloss, k=k, implementation="xla")
    compiled, calls = prepare(losses, logits)
    if options.torch:
        calls |= with_transformers(logits, k, "cpu" if ON_CPU else "cuda")
    check(calls, "textbook", dtype)
    times, columns = time_with_copy(calls, logits, options.seconds)
    best = min(time for name, time in times.items() if name != "copy" and not name.startswith("jaxloss"))
    return {
        "tokens": tokens,
        "experts, k": f"{experts}, {k}",
        "dtype": logits.dtype.name,
        **columns,
        "× textbook": f"{times['textbook'] / times['jaxloss']:.1f}",
        "× best baseline": f"{best / times['jaxloss']:.1f}",
        "temporary MiB": f"{temporary_mib(compiled['jaxloss']):.1f}",
        "textbook's": f"{temporary_mib(compiled['textbook']):.1f}",
    }


def aux_row(dtype, options, tokens=2**19, experts=128, k=8):
    logits = random_logits(tokens, experts, jnp.float32)
    probabilities = jax.nn.softmax(logits).astype(dtype)
    assignments = (logits >= jax.lax.top_k(logits, k)[0][:, -1:]).astype(jnp.int32)
    losses = {
        "jaxloss": lambda p, a: cal_aux_loss(p, a, None, None, experts, False, k)[0],
        "jnp.sum": lambda p, a: experts * jnp.sum(a.sum(0) / tokens * p.sum(0, dtype=jnp.float32) / tokens),
    }
    _, calls = prepare(losses, probabilities, assignments)
    check(calls, "jnp.sum", dtype)
    times, columns = time_with_copy(calls, probabilities, options.seconds)
    # Both arguments are read, and the gradient is written.
    bandwidth = (2 * probabilities.nbytes + assignments.nbytes) / times["jaxloss"]
    share = bandwidth / (2 * probabilities.nbytes / times["copy"])
    return {
        "shape": f"{tokens} × {experts}",
        "dtype": np.dtype(dtype).name,
        **columns,
        "of copy bandwidth": f"{share:.0%}",
    }


def main():
    has_torch = all(importlib.util.find_spec(name) for name in ("torch", "transformers"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", help="by default 4k, 64k and 1M (on a CPU, up to 2²⁶ logits)")
    parser.add_argument("--seconds", type=float, default=0.5, help="the least time spent on each row")
    parser.add_argument(
        "--torch", action=argparse.BooleanOptionalAction, default=has_torch and jax.default_backend() == "gpu"
    )
    options = parser.parse_args()
    dtypes = jnp.float32, jnp.bfloat16
    rows = [
        balance_row(tokens, experts, k, dtype, options)
        for experts, k in ROUTERS
        for tokens in options.tokens or TOKENS
        for dtype in dtypes
        if options.tokens or not ON_CPU or tokens * experts <= MOST_CPU_LOGITS
    ]
    print(machine())
    for title, table in ("load_balancing_loss", rows), ("cal_aux_loss", [aux_row(dtype, options) for dtype in dtypes]):
        print(f"\n{title}\n\n{tabulate(table, headers='keys', tablefmt='github', disable_numparse=True)}")


if __name__ == "__main__":
    main()
