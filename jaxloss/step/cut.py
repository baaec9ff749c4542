"""Cutting a batch into micro-batches, and looping over them."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Carry = TypeVar("Carry")
FIRST = np.int32(0)  # typed like the loop index, so that both share one trace


def cut(batch: Any, microbatches: int) -> Callable[[Any], Any]:
    """The function from ``i`` to rows ``i, i + microbatches, …`` of every leaf.

    The stride gives every micro-batch rows from every device, so no data moves. Contiguous blocks would be gathered.
    """
    if microbatches == 1:
        return lambda index: batch
    _check_rows(batch, microbatches)
    grouped = jax.tree.map(lambda x: jnp.reshape(x, (x.shape[0] // microbatches, microbatches, *x.shape[1:])), batch)
    return lambda index: jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, 1, keepdims=False), grouped)


def _check_rows(batch: Any, microbatches: int) -> None:
    rows = {}
    for path, leaf in jax.tree.leaves_with_path(batch):
        name = f"batch{jax.tree_util.keystr(path)}"
        if not getattr(leaf, "shape", ()):
            raise ValueError(
                f"{name} is {leaf!r}, but every leaf of batch must be an array with rows to cut. Pass scalars and "
                "whatever else is not cut after the batch."
            )
        rows[name] = leaf.shape[0]
        sharding = jax.typeof(leaf).sharding
        per_device = sharding.shard_shape(leaf.shape)[0] if any(sharding.spec) else leaf.shape[0]
        if per_device % microbatches:
            raise ValueError(
                f"{name} has {per_device} rows on this device, which microbatches={microbatches} does not divide. "
                "Pad it with ignored rows, or choose a divisor."
            )
    if len(set(rows.values())) > 1:
        raise ValueError(f"Every leaf of batch must have the same number of rows, but they have {rows}.")


def sweep(body: Callable[[Carry, Any], tuple[Carry, Any]], carry: Carry, microbatches: int) -> tuple[Carry, Any]:
    """``lax.scan`` of `body` over micro-batch indices. A single one runs directly, so that eager calls stay eager."""
    if microbatches > 1:
        return lax.scan(body, carry, jnp.arange(microbatches, dtype=jnp.int32))
    carry, output = body(carry, FIRST)
    return carry, jax.tree.map(lambda x: jnp.expand_dims(x, 0), output)
