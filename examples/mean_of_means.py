"""The usual way, without jaxloss: each micro-batch on each device takes its own mean, and the means are averaged."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from data import IGNORED, Batch
from model import Params


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    targets = labels[:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], jnp.maximum(targets, 0))
    return losses.mean(where=targets != IGNORED)


def load_balancing_loss(router_logits: list[jax.Array], top_k: int, mask: jax.Array) -> jax.Array:
    def of_layer(logits: jax.Array) -> jax.Array:
        experts, real = logits.shape[-1], mask[..., None]
        chosen = jax.nn.one_hot(jax.lax.top_k(logits, top_k)[1], experts).mean(-2)
        return experts * chosen.mean((0, 1), where=real) @ jax.nn.softmax(logits).mean((0, 1), where=real)

    return sum(map(of_layer, router_logits)) / len(router_logits)


def value_and_grad(loss_fn: Callable[[Params, Batch], jax.Array], *, microbatches: int) -> Callable:
    """Gradient accumulation and `pmean`, for a `shard_map` over "data"."""

    def step(params: Params, batch: Batch) -> tuple[jax.Array, Params]:
        # Parameters typed as varying get each device's own gradient, not one that is summed already.
        params = jax.lax.pcast(params, "data", to="varying")
        pieces = jax.tree.map(lambda x: x.reshape(microbatches, -1, *x.shape[1:]), batch)
        results = jax.lax.map(lambda piece: jax.value_and_grad(loss_fn)(params, piece), pieces)
        return jax.lax.pmean(jax.tree.map(lambda x: x.mean(0), results), "data")

    return step
