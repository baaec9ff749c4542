"""The usual ways to write the balance loss of ``[tokens, experts]`` logits."""

import jax
import jax.numpy as jnp


def _balance(probabilities, counts, k):
    tokens, experts = probabilities.shape
    return experts * jnp.sum(counts / (tokens * k) * probabilities.mean(0))


def textbook(logits, k):
    probabilities = jax.nn.softmax(logits.astype(jnp.float32))
    chosen = jax.lax.top_k(probabilities, k)[1]
    return _balance(probabilities, jax.nn.one_hot(chosen, logits.shape[-1]).sum((0, 1)), k)


def scatter_add(logits, k):
    probabilities = jax.nn.softmax(logits.astype(jnp.float32))
    chosen = jax.lax.top_k(probabilities, k)[1]
    return _balance(probabilities, jnp.zeros(logits.shape[-1]).at[chosen.ravel()].add(1.0), k)


def rounds(logits, k):
    """k rounds of ``max``. A token whose logits tie gets more than k experts."""
    x = jax.lax.stop_gradient(logits.astype(jnp.float32))
    last = x.max(-1, keepdims=True)
    for _ in range(k - 1):
        last = jnp.where(x < last, x, -jnp.inf).max(-1, keepdims=True)
    return _balance(jax.nn.softmax(logits.astype(jnp.float32)), (x >= last).sum(0, dtype=jnp.float32), k)


def textbook_with_z(logits, k):
    return textbook(logits, k) + jnp.square(jax.nn.logsumexp(logits.astype(jnp.float32), axis=-1)).mean()


def segment_sums(logits, document, documents, k):
    """The mean loss of `documents` documents, a number that must be known. `document` numbers each token's."""
    probabilities, experts = jax.nn.softmax(logits.astype(jnp.float32)), logits.shape[-1]
    chosen = jax.nn.one_hot(jax.lax.top_k(probabilities, k)[1], experts).sum(1)
    counts, sums = (
        jax.ops.segment_sum(x, document, documents, indices_are_sorted=True) for x in (chosen, probabilities)
    )
    return (experts * k * (counts * sums).sum(-1) / jnp.square(counts.sum(-1))).mean()
