"""Counting labels and rescaling by the counts: ports for loops that normalise their own loss."""

import functools
import numbers
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxloss.core import checks, mesh
from jaxloss.core.checks import Values, as_array, as_int, check_values, concrete
from jaxloss.core.means import divide, total_weight
from jaxloss.core.types import AxisName


def signed(labels: jax.Array) -> jax.Array:
    """`labels` in a dtype that holds a negative ``ignore_index``; in uint8, -100 would be class 156."""
    return labels.astype(jnp.int64 if labels.dtype.itemsize == 8 else jnp.int32)


def count_loss_token(batch: Mapping[str, object] | ArrayLike, *, ignore_index: int = -100) -> jax.Array:
    """The int32 number of this piece's labels that are not `ignore_index`. It involves no collective.

    `batch` is the labels, or a mapping that holds them as ``"labels"``; a mapping without them gives 0.

    >>> print(count_loss_token({"labels": [[5, 6, -100]]}))
    2
    """
    labels = batch.get("labels") if isinstance(batch, Mapping) else batch
    if labels is None and isinstance(batch, Mapping):
        return jnp.zeros((), jnp.int32)
    return _count(as_array("labels", labels, "integer"), as_int("ignore_index", ignore_index))


@functools.partial(jax.jit, static_argnames="ignore_index")
def _count(labels: jax.Array, ignore_index: int) -> jax.Array:
    return total_weight(signed(labels) != ignore_index)


def count_global_tokens(
    batch: Mapping[str, object] | ArrayLike, *, ignore_index: int = -100, axis_name: AxisName = None
) -> jax.Array:
    """`count_loss_token` summed over the mesh, with `axis_name` as for `PartialLoss.all_reduce`.

    >>> print(count_global_tokens([[5, 6, -100], [7, -100, -100]]))
    3
    """
    if isinstance(batch, Mapping) and batch.get("labels") is None:
        raise ValueError(f'batch must hold "labels" to count, but its keys are {list(batch)}.')
    count = count_loss_token(batch, ignore_index=ignore_index)
    return mesh.psum(count, mesh.split_axes(count, axis_name))


def mean_global_loss(
    loss: ArrayLike, micro_batch_tokens: ArrayLike, total_tokens: ArrayLike, fsdp_size: ArrayLike
) -> jax.Array:
    """Rescale one micro-batch's mean loss: ``loss * micro_batch_tokens / total_tokens * fsdp_size``, in its dtype.

    It is a port for loops that already work this way. New code needs only `value_and_grad`.

    Args:
      loss: the mean over this micro-batch's tokens.
      micro_batch_tokens: their number. If it is 0 the result is 0, even when `loss` is NaN.
      total_tokens: the number in the whole step. If it is not positive, `loss` is returned. Otherwise it must be at
        least `micro_batch_tokens`.
      fsdp_size: the number of pieces that the caller's loop averages gradients over.

    >>> print(mean_global_loss(4.0, 1, 4, 1) + mean_global_loss(1.0, 3, 4, 1))
    1.75
    """
    loss = as_array("loss", loss, "floating-point")
    tokens = _as_count("micro_batch_tokens", micro_batch_tokens)
    total, pieces = _as_count("total_tokens", total_tokens), _as_count("fsdp_size", fsdp_size)
    check_values("micro_batch_tokens", tokens, lambda x: x >= 0, "non-negative")
    check_values("fsdp_size", pieces, lambda x: x > 0, "positive")
    if (known := concrete(tokens)) is not None and (whole := concrete(total)) is not None and _exceeds(known, whole):
        raise ValueError(f"micro_batch_tokens is {known}, but total_tokens, which must include them, is only {whole}.")
    return _mean_global_loss(loss, tokens, total, pieces)


@jax.jit
def _mean_global_loss(loss: jax.Array, *counts: ArrayLike) -> jax.Array:
    dtype = checks.accumulation_dtype(loss.dtype)
    tokens, total, pieces = (lax.stop_gradient(jnp.asarray(count, dtype)) for count in counts)
    scale = jnp.where(total <= 0, 1, divide(tokens, total) * pieces)
    scale *= checks.nan_unless((tokens >= 0) & (pieces > 0) & ~_exceeds(tokens, total), dtype)
    return (jnp.where(scale == 0, 0, loss).astype(dtype) * scale).astype(loss.dtype)


def _exceeds(tokens: Values, total: Values) -> Values:
    return (total > 0) & (tokens > total * (1 + 1e-5))  # sums of weights depend a little on their order


def _as_count(name: str, value: object) -> float | jax.Array:
    """Host numbers stay on the host, as floats, since a step's tokens may not fit int32."""
    if isinstance(value, numbers.Real):
        return float(value)
    count = as_array(name, value)
    checks.check_shape(name, count, (), "a scalar")
    return count
