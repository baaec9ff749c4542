"""The inputs and the check that the benchmarks of the fused heads share."""

import jax
import jax.numpy as jnp

from benchmarks.shapes import HEADS


def make_inputs(model, tokens, dtype, seed=0):
    """A head; labels; and the same with 60% ignored."""
    (width, vocab), keys = HEADS[model], jax.random.split(jax.random.key(seed), 4)
    head = (
        jax.random.normal(keys[0], (tokens, width), dtype),
        jax.random.normal(keys[1], (width, vocab), dtype) / width**0.5,
    )
    labels = jax.random.randint(keys[2], (tokens,), 0, vocab)
    return head, labels, jnp.where(jax.random.permutation(keys[3], tokens) < 0.6 * tokens, -100, labels)


def check(result, expected, tolerance, rival):
    for got, want in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        error = jnp.linalg.norm((got.astype(jnp.float32) - want.astype(jnp.float32)).ravel())
        if not error <= tolerance * jnp.linalg.norm(want.astype(jnp.float32).ravel()):
            raise SystemExit(f"jaxloss and {rival} disagree.")
