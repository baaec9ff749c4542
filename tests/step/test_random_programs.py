"""Seeded programs that mix a mesh, kinds of parallelism, losses and a dtype, against the unsplit float64 result."""

import os

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from jax import lax
from jax.sharding import PartitionSpec as P
from support import assert_close, in_float64, make_mesh, place, sharded

import jaxloss

MODES = ["shard_map", "unchecked", "jit"]


def textbook(params, batch):
    hidden, router_logits = toy.forward(params, batch["tokens"])
    losses, counted = toy.token_losses(hidden @ params["head"], batch["labels"]), batch["labels"] != -100
    sequences = counted.any(1).sum()
    return {
        "logits": losses.sum() / counted.sum(),
        "fused": losses.sum() / counted.sum(),
        "sum": losses.sum() / 64,
        "sequence": (losses.sum(1) / jnp.maximum(counted.sum(1), 1)).sum() / sequences,
        "balance": toy.textbook_balance(router_logits, batch["mask"])[0],
        "decay": (params["router"] ** 2).sum(),
        "size": (params["router"] ** 2).mean(),
    }


def lazy_terms(params, batch, vocabulary, sequence):
    hidden, router_logits = toy.forward(params, batch["tokens"])
    head, labels, split = params["head"], batch["labels"], {"vocab_axis_name": vocabulary}

    def losses():
        return -jaxloss.token_log_probs(hidden, head, labels, **split)

    return {
        "logits": lambda: jaxloss.cross_entropy(hidden @ head, labels, **split),
        "fused": lambda: jaxloss.linear_cross_entropy(hidden, head, labels, **split),
        "sum": lambda: jaxloss.masked_sum(losses(), labels != -100) / 64,
        "sequence": lambda: jaxloss.sequence_mean(losses(), labels != -100, sequence_axis_name=sequence),
        "balance": lambda: jaxloss.load_balancing_loss(router_logits, top_k=toy.TOP_K, mask=batch["mask"]),
        "decay": lambda: jaxloss.regularizer((params["router"] ** 2).sum()),
        "size": lambda: jaxloss.masked_mean(params["router"] ** 2),
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("JAXLOSS_RANDOM_PROGRAMS", 6))))
def test_random_program(seed):
    rng, mode = np.random.default_rng(seed), MODES[seed % len(MODES)]
    data, context, model = 2 ** rng.multinomial(3, [0.3, 0.3, 0.3, 0.1])[:3]
    microbatches, is_fsdp = int(rng.choice([1, 2, 4])), rng.random() < 0.5
    dtype = rng.choice([jnp.float32, jnp.bfloat16], p=[0.7, 0.3])
    names = [rng.choice(["logits", "fused", "sum", "sequence"]), *rng.permutation(["balance", "decay", "size"])[:2]]
    params, batch = jax.tree.map(lambda x: x.astype(dtype), toy.make_params(seed)), toy.make_batch(seed=seed)
    specs = dict.fromkeys(params, P()) | {"head": P(None, "model"), "embed": P("data") if is_fsdp else P()}
    is_manual = mode != "jit"

    def loss_fn(params, batch):
        params = jax.tree.map(lambda x: x.astype(jnp.float32), params)
        if is_fsdp and is_manual:
            params["embed"] = lax.all_gather(params["embed"], "data", tiled=True)
        terms = lazy_terms(params, batch, *(("model", "context") if is_manual else (None, None)))
        return [terms[name]() for name in names]

    axis_name = ("data", "context") if mode == "unchecked" else None
    chex.clear_trace_counter()
    step = chex.assert_max_traces(jaxloss.value_and_grad(loss_fn, microbatches=microbatches, axis_name=axis_name), n=1)
    mesh, in_specs = make_mesh(data=data, context=context, model=model), (specs, P("data", "context"))
    run = sharded(step, mesh, in_specs, (P(), specs), check_vma=mode == "shard_map") if is_manual else jax.jit(step)
    reference = jax.value_and_grad(lambda *args: sum(textbook(*args)[name] for name in names))
    for rows in (batch, toy.make_batch(seed=seed + 1)):
        loss, grads = run(*place((params, rows), mesh, in_specs))
        expected_loss, expected_grads = in_float64(reference, params, rows)
        chex.assert_trees_all_equal_shapes_and_dtypes(grads, params)
        assert_close(loss, expected_loss)
        # A bfloat16 gradient is rounded in each micro-batch and once more at the end.
        assert_close(grads, expected_grads, 1e-5 if dtype == jnp.float32 else 2**-7)
