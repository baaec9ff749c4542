"""The cross-entropy of each token, and its derivative, over a vocabulary that may be split across devices."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.core import mesh
from jaxloss.core.checks import accumulation_dtype
from jaxloss.core.mesh import Axes


class Options(NamedTuple):
    """Scalars that shape the loss. One that is off is ``None``, and costs nothing."""

    label_smoothing: jax.Array | None
    z_loss: jax.Array | None
    softcap: jax.Array | None


def losses_and_slopes(
    logits: jax.Array, labels: jax.Array, weights: jax.Array, options: Options, *, vocab_axes: Axes
) -> tuple[jax.Array, jax.Array]:
    """Each token's weighted loss ``[...]`` and its derivative by `logits` ``[..., V]``: both 0 where its weight is.

    The first shard of a split vocabulary holds the losses, and the others zeros, so that both losses and gradients are
    parts to be summed. A caller that drops the slopes does not pay for them.
    """
    dtype = accumulation_dtype(logits.dtype)
    smoothing, z_loss, softcap = (None if option is None else option.astype(dtype) for option in options)

    def capped(logits: jax.Array) -> jax.Array:
        return logits.astype(dtype) if softcap is None else softcap * jnp.tanh(logits.astype(dtype) / softcap)

    # The barrier keeps XLA from working out each token's label and weight again for every logit.
    column, weights = lax.optimization_barrier((labels[..., None], weights.astype(dtype)[..., None]))
    width = logits.shape[-1]
    vocab_size = width * lax.axis_size(vocab_axes)
    if vocab_axes:
        column -= (lax.axis_index(vocab_axes) * width).astype(column.dtype)

    z = capped(logits)
    peak = lax.stop_gradient(z).max(-1, keepdims=True)
    peak = lax.pmax(peak, vocab_axes) if vocab_axes else peak
    picked = capped(jnp.take_along_axis(logits, column, -1, mode="clip")) - peak
    picked = jnp.where((column >= 0) & (column < width), picked, 0)
    target = (lax.broadcasted_iota(column.dtype, z.shape, z.ndim - 1) == column).astype(dtype)
    if smoothing is not None:
        picked = (1 - smoothing) * picked + smoothing / vocab_size * (z - peak).sum(-1, keepdims=True)
        target = (1 - smoothing) * target + smoothing / vocab_size
    exps = jnp.exp(z - peak)
    exp_sum, picked = mesh.psum((exps.sum(-1, keepdims=True), picked), vocab_axes)

    losses, gain = jnp.log(exp_sum) - picked, 1 / exp_sum
    if z_loss is not None:
        log_normaliser = peak + jnp.log(exp_sum)
        losses += z_loss * log_normaliser**2
        gain *= 1 + 2 * z_loss * log_normaliser
    slopes = exps * gain - target
    if softcap is not None:
        slopes *= 1 - (z / softcap) ** 2

    counted = weights != 0
    losses = jnp.where(counted & mesh.is_first(vocab_axes), weights * losses, 0)
    return losses[..., 0], jnp.where(counted, weights * slopes, 0)


def refuse_option_gradients(perturbed: Options) -> None:
    if names := [name for name, flag in perturbed._asdict().items() if flag]:
        raise TypeError(f"{' and '.join(names)} cannot be differentiated: wrap the value in jax.lax.stop_gradient.")
