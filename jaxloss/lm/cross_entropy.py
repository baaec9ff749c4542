"""Cross-entropy from logits."""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxloss.core import mesh
from jaxloss.core.checks import accumulation_dtype, as_array, as_int, check_rank
from jaxloss.core.means import Mean, total_weight
from jaxloss.core.mesh import Axes, AxisName
from jaxloss.core.partial_loss import PartialLoss
from jaxloss.lm.per_token import Options, losses_and_slopes, refuse_option_gradients
from jaxloss.lm.targets import as_options, as_targets, token_weights
from jaxloss.ops.partition import Split, on_shards, token_dims


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    ignore_index: int = -100,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    softcap: ArrayLike | None = None,
    vocab_axis_name: AxisName = None,
) -> PartialLoss:
    """The mean over tokens of ``logsumexp(z) − (1 − ε)·z[label] − ε·mean(z) + z_loss·logsumexp(z)²``.

    Args:
      logits: ``[..., V]``, of any float dtype. The arithmetic is float32 or wider.
      labels: integers ``[...]``, not shifted here: see `shift_labels`. One outside the vocabulary is a ``ValueError``
        if it is concrete, and makes loss and gradient NaN if it is traced.
      weights: booleans or non-negative weights ``[...]``, which enter the denominator too.
      ignore_index: the label of tokens that count for nothing, whatever their logits hold.
      label_smoothing: ε (Szegedy et al., 2016, arXiv:1512.00567).
      z_loss: the coefficient of PaLM's z-loss (Chowdhery et al., 2022, arXiv:2204.02311).
      softcap: if given, ``z = softcap·tanh(logits / softcap)``; otherwise ``z = logits``.
      vocab_axis_name: the ``shard_map`` axis that splits ``V`` into contiguous blocks.

    >>> loss = cross_entropy([[2.0, 0.0], [9.0, 9.0]], [0, -100])
    >>> print(f"{loss.compute():.5f}", loss.count)
    0.12693 1
    """
    logits = as_array("logits", logits, "floating-point")
    check_rank("logits", logits, 1, "[..., vocabulary]")
    axes = mesh.named_axes(vocab_axis_name, "vocab_axis_name")
    ignore_index = as_int("ignore_index", ignore_index)
    vocab_size = logits.shape[-1] * lax.axis_size(axes)
    labels, weights = as_targets(labels, weights, logits.shape[:-1], vocab_size, ignore_index)
    options = as_options(label_smoothing, z_loss, softcap)
    return _cross_entropy(logits, labels, weights, options, vocab_size, ignore_index, axes).replicated_over(axes)


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _cross_entropy(
    logits: jax.Array,
    labels: jax.Array,
    weights: jax.Array | None,
    options: Options,
    vocab_size: int,
    ignore_index: int,
    vocab_axes: Axes,
) -> Mean:
    labels, counted, scale = token_weights(labels, weights, vocab_size, ignore_index, accumulation_dtype(logits.dtype))
    inputs = mesh.vary_alike((logits, labels, scale, options), vocab_axes)
    return Mean.of(total=mesh.psum(_summed_loss(vocab_axes, *inputs), vocab_axes), weight=total_weight(counted))


def _loss_and_slopes(vocab_axes: Axes, logits: jax.Array, *others: Any) -> tuple[jax.Array, ...]:
    def local(split: Split, *shards: Any) -> tuple[jax.Array, jax.Array]:
        losses, slopes = losses_and_slopes(*shards, vocab_axes=split["vocab"])
        return losses.sum(), slopes

    tokens = token_dims(logits.ndim - 1)
    return on_shards(
        local,
        [logits, *others],
        in_dims=[(*tokens, "vocab"), tokens, tokens, ()],
        out_dims=[(), (*tokens, "vocab")],
        manual={"vocab": vocab_axes},
        opaque=False,
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _summed_loss(
    vocab_axes: Axes, logits: jax.Array, labels: jax.Array, scale: jax.Array, options: Options
) -> jax.Array:
    return _loss_and_slopes(vocab_axes, logits, labels, scale, options)[0]


@functools.partial(_summed_loss.defjvp, symbolic_zeros=True)
def _summed_loss_jvp(vocab_axes: Axes, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Autodiff would multiply an ignored token's NaN logits by zero, where the slopes select a zero."""
    refuse_option_gradients(jax.tree.map(lambda tangent: not isinstance(tangent, SymbolicZero), tangents[-1]))
    loss, slopes = _loss_and_slopes(vocab_axes, *primals)
    tangent = lax.platform_dependent(tangents[0], cpu=_unfused, default=lambda tangent: tangent)
    return loss, (slopes * tangent.astype(slopes.dtype)).sum()


def _unfused(tangent: jax.Array) -> jax.Array:
    """`tangent`, as a boundary to fusion. A CPU otherwise computes the gradient again for each matmul that reads it."""
    can_scatter = tangent.size and tangent.dtype.itemsize >= 4 and not any(jax.typeof(tangent).sharding.spec)
    if jax.__version_info__ >= (0, 11) or not can_scatter:
        return lax.optimization_barrier(tangent)
    # JAX 0.10 fuses across barriers, but not across a scatter, even one that lands nowhere. In 16 bits that costs
    # a float32 copy.
    nowhere = tuple(np.array([size, size + 1]) for size in tangent.shape)
    return tangent.at[nowhere].set(0, mode="drop", unique_indices=True)
