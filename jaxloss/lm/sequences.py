"""Labels and means that follow the sequences of a batch, packed or not."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxloss.core import mesh
from jaxloss.core.checks import as_array, as_int, check_rank, check_shape
from jaxloss.core.means import Mean, as_values_and_weights, divide, total_weight, weigh
from jaxloss.core.mesh import Axes, AxisName
from jaxloss.core.partial_loss import PartialLoss
from jaxloss.core.tokens import signed
from jaxloss.ops.segments import document_totals, following


def shift_labels(
    labels: ArrayLike,
    *,
    segment_ids: ArrayLike | None = None,
    ignore_index: int = -100,
    sequence_axis_name: AxisName = None,
) -> jax.Array:
    """Next-token targets: position ``t`` gets label ``t + 1``, and the last of each row gets `ignore_index`.

    Args:
      labels: integers ``[..., length]``. The result has this shape, and is int32 unless they are 64-bit.
      segment_ids: integers of the same shape, for packed rows. The last position of each document is ignored too, and
        so is segment 0, which is padding.
      sequence_axis_name: the ``shard_map`` axis that splits ``length`` into contiguous blocks.

    >>> print(shift_labels([1, 2, 3, 4, 5, 0], segment_ids=[1, 1, 1, 2, 2, 0]))
    [   2    3 -100    5 -100 -100]
    """
    labels = as_array("labels", labels, "integer")
    check_rank("labels", labels, 1, "[..., length]")
    if segment_ids is not None:
        segment_ids = as_array("segment_ids", segment_ids, "integer")
        check_shape("segment_ids", segment_ids, labels.shape, "one entry per label")
    axes = mesh.named_axes(sequence_axis_name, "sequence_axis_name")
    return _shift(labels, segment_ids, as_int("ignore_index", ignore_index), axes)


@functools.partial(jax.jit, static_argnames=("ignore_index", "axes"))
def _shift(labels: jax.Array, segment_ids: jax.Array | None, ignore_index: int, axes: Axes) -> jax.Array:
    targets = following(signed(labels), ignore_index, axes)
    if segment_ids is None:
        return targets
    continues = (segment_ids != 0) & (following(segment_ids, 0, axes) == segment_ids)
    return jnp.where(continues, targets, ignore_index)


def sequence_mean(
    values: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    segment_ids: ArrayLike | None = None,
    sequence_axis_name: AxisName = None,
) -> PartialLoss:
    """The mean, over non-empty sequences, of each one's token mean.

    Args:
      values: ``[..., length]``.
      mask: booleans or non-negative weights of the same shape. Weights act within a sequence.
      segment_ids: integers of the same shape, for packed rows. Each run of one id is a sequence; 0 is padding.
      sequence_axis_name: the ``shard_map`` axis that splits ``length`` into contiguous blocks.

    >>> print(sequence_mean([4.0, 1.0, 1.0], segment_ids=[1, 2, 2]).compute())
    2.5
    """
    values, weights = as_values_and_weights(values, mask)
    if segment_ids is not None:
        segment_ids = as_array("segment_ids", segment_ids, "integer")
        check_shape("segment_ids", segment_ids, values.shape, "one entry per token")
    axes = mesh.named_axes(sequence_axis_name, "sequence_axis_name")
    return _sequence_mean(values, weights, segment_ids, axes).replicated_over(axes)


@functools.partial(jax.jit, static_argnames="axes")
def _sequence_mean(values: jax.Array, weights: jax.Array | None, segment_ids: jax.Array | None, axes: Axes) -> Mean:
    weights = jnp.ones_like(values, bool) if weights is None else weights
    if segment_ids is None:
        weighted, weights = weigh(values, weights)
        totals, lengths = mesh.psum((weighted.sum(-1), weights.sum(-1, dtype=weighted.dtype)), axes)
        return Mean.of(total=divide(totals, lengths).sum(), weight=total_weight(lengths != 0))
    weighted, weights = weigh(values, jnp.where(segment_ids != 0, weights, jnp.zeros_like(weights)))
    lengths, ends = document_totals(weights, segment_ids, axes)
    lengths = lengths.astype(weighted.dtype)
    return mesh.psum(Mean.of(total=divide(weighted, lengths).sum(), weight=total_weight(ends & (lengths != 0))), axes)
