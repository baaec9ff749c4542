"""The output head and its loss on one device, a few tokens at a time, skipping those of weight 0."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.core import mesh
from jaxloss.core.checks import accumulation_dtype
from jaxloss.core.mesh import Axes
from jaxloss.lm.per_token import Options, losses_and_slopes


class Head(NamedTuple):
    """The differentiable inputs, or something about each of them."""

    hidden: Any
    kernel: Any
    bias: Any


def compute_dtype(head: Head) -> jnp.dtype:
    """The dtype of the matmuls' operands."""
    a, b = head.hidden.dtype, head.kernel.dtype
    return a if a == b else accumulation_dtype(a, b)


def default_chunk_size(tokens: int, vocab_size: int) -> int:
    """Equal chunks of about ``6·√tokens``, or of a 24th of the tokens where that is more.

    Every chunk reads the kernel and rewrites its gradient, while the last one is half wasted on average: the square
    root balances the two. A 24th keeps the chunk's buffers below a tenth of optax's, and 2²⁸ logits take 1 GiB.
    """
    limit = min(max(6 * math.isqrt(tokens), tokens // 24), 2**28 // vocab_size)
    chunks = math.ceil(tokens / max(limit, 256))
    return 16 * math.ceil(tokens / max(chunks, 1) / 16)


def losses_and_gradients(
    head: Head,
    labels: jax.Array,
    weights: jax.Array,
    options: Options,
    *,
    wanted: Head,
    chunk_size: int | None,
    vocab_axes: Axes,
) -> tuple[jax.Array, Head]:
    """Each token's weighted loss, and the gradients of their sum that are `wanted`, in float32 or wider."""
    width, vocab_size = head.kernel.shape
    tokens = labels.size
    operands = compute_dtype(head)
    sums = accumulation_dtype(operands)
    # In float16 most probabilities would underflow, and a loss scale only arrives after the gradients are formed.
    backward = sums if operands == jnp.float16 else operands
    hidden, kernel = head.hidden.reshape(tokens, width), head.kernel.astype(operands)
    backward_kernel = kernel.astype(backward)
    flat_labels, weights = labels.reshape(tokens), weights.reshape(tokens)

    size = max(1, min(chunk_size or default_chunk_size(tokens, vocab_size), tokens))
    # Rows past the last active token get distinct indices beyond the arrays: they read zeros, and write nothing.
    slots = jnp.arange(math.ceil(tokens / size) * size, dtype=jnp.int32)
    active = weights != 0
    place = jnp.cumsum(active, dtype=jnp.int32) - 1
    order = (slots + tokens).at[jnp.where(active, place, slots.size)].set(slots[:tokens], mode="drop")

    def add_chunk(index: jax.Array, carry: tuple[jax.Array, Head]) -> tuple[jax.Array, Head]:
        losses, (d_hidden, d_kernel, d_bias) = carry
        rows = lax.dynamic_slice_in_dim(order, index * size, size)
        x, chunk_labels, chunk_weights = (
            array.at[rows].get(mode="fill", fill_value=0) for array in (hidden, flat_labels, weights)
        )
        logits = jnp.dot(x.astype(operands), kernel, preferred_element_type=sums)
        if head.bias is not None:
            logits += head.bias.astype(sums)[None]
        chunk_losses, slopes = losses_and_slopes(logits, chunk_labels, chunk_weights, options, vocab_axes=vocab_axes)
        if wanted.bias:
            d_bias += slopes.sum(0)
        slopes = slopes.astype(backward)
        if wanted.hidden:
            d_x = jnp.einsum("tv,hv->th", slopes, backward_kernel, preferred_element_type=sums)
            d_hidden = d_hidden.at[rows].set(d_x, mode="drop", unique_indices=True)
        if wanted.kernel:
            # Left to transpose this operand itself, XLA on a CPU takes a slower matmul, and for bfloat16 a float32 one.
            x_t = lax.optimization_barrier(x.astype(backward).T.ravel()).reshape(width, size)
            d_kernel += jnp.dot(x_t, slopes, preferred_element_type=sums)
        return losses.at[rows].set(chunk_losses, mode="drop", unique_indices=True), Head(d_hidden, d_kernel, d_bias)

    shapes = (hidden.shape, kernel.shape, (vocab_size,))
    zeros = Head(*(jnp.zeros(shape, sums) if flag else None for shape, flag in zip(shapes, wanted, strict=True)))
    carry = mesh.vary((jnp.zeros(tokens, sums), zeros), mesh.varying_axes((head, weights)))
    if tokens:
        chunks = (active.sum(dtype=jnp.int32) + size - 1) // size
        carry = lax.fori_loop(jnp.int32(0), chunks, add_chunk, carry)
    losses, grads = carry
    d_hidden = grads.hidden.reshape(head.hidden.shape) if wanted.hidden else None
    return losses.reshape(labels.shape), grads._replace(hidden=d_hidden)
