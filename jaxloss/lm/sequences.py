"""Labels and means that follow the sequences of a batch, packed or not."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxloss.core import mesh
from jaxloss.core.checks import as_array, as_int, check_option, check_rank, nan_unless
from jaxloss.core.means import Mean, as_values_and_weights, divide, total_weight, weigh
from jaxloss.core.mesh import Axes, AxisName
from jaxloss.core.partial_loss import PartialLoss
from jaxloss.core.tokens import signed
from jaxloss.ops.segments import Segments, as_segments, document_totals, following

# Beyond every vocabulary. It is positive so that a mask such as `labels >= 0` does not hide it.
_BAD_LABEL = 2**31 - 1


def shift_labels(
    labels: ArrayLike,
    *,
    segment_ids: ArrayLike | None = None,
    padding_id: int = 0,
    ignore_index: int = -100,
    sequence_axis_name: AxisName = None,
) -> jax.Array:
    """Next-token targets: position ``t`` gets label ``t + 1``, and the last of each row gets `ignore_index`.

    Args:
      labels: integers ``[..., length]``.
      segment_ids: integers of the same shape, for rows that are packed with documents. Each run of one id is a
        document. The last position of each document gets `ignore_index`, and so does padding.
      padding_id: the segment id of padding. Levanter's is -1.
      ignore_index: the label of a position that has no target.
      sequence_axis_name: the ``shard_map`` axis that splits ``length`` into contiguous blocks.

    Returns:
      Targets with the shape of `labels`. They are int32 unless `labels` are 64-bit.

    Raises:
      ValueError: if a segment id is negative and is not `padding_id`. Where the ids are traced, its row gets labels
        outside every vocabulary instead, which make a cross-entropy and its gradient NaN.

    Examples:
      >>> print(shift_labels([1, 2, 3, 4, 5, 0], segment_ids=[1, 1, 1, 2, 2, 0]))
      [   2    3 -100    5 -100 -100]
    """
    labels = as_array("labels", labels, "integer")
    check_rank("labels", labels, 1, "[..., length]")
    segments = as_segments(segment_ids, padding_id, labels.shape)
    axes = mesh.named_axes(sequence_axis_name, "sequence_axis_name")
    return _shift(labels, segments, as_int("ignore_index", ignore_index), axes)


@functools.partial(jax.jit, static_argnames=("ignore_index", "axes"))
def _shift(labels: jax.Array, segments: Segments | None, ignore_index: int, axes: Axes) -> jax.Array:
    targets = following(signed(labels), ignore_index, axes)
    if segments is None:
        return targets
    ids = segments.ids
    targets = jnp.where((ids != 0) & (following(ids, 0, axes) == ids), targets, ignore_index)
    bad_label = _BAD_LABEL - 1 if ignore_index == _BAD_LABEL else _BAD_LABEL
    return jnp.where(segments.valid_rows(axes)[..., None], targets, bad_label)


def sequence_mean(
    values: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    segment_ids: ArrayLike | None = None,
    padding_id: int = 0,
    within: Literal["mean", "sum"] = "mean",
    sequence_axis_name: AxisName = None,
) -> PartialLoss:
    """The mean over sequences of each one's token mean, or of its token sum.

    A sequence is a row, or a document of a packed row. One whose tokens are all masked is not counted.

    Args:
      values: ``[..., length]``.
      mask: booleans or non-negative weights of the same shape. What `values` holds where it is 0 has no effect.
      segment_ids: integers of the same shape, for rows that are packed with documents. Each run of one id is a
        document.
      padding_id: the segment id of padding, which is masked. Levanter's is -1.
      within: a sequence's value is ``Σ mask·values / Σ mask`` for ``"mean"``, and ``Σ mask·values`` for ``"sum"``.
      sequence_axis_name: the ``shard_map`` axis that splits ``length`` into contiguous blocks.

    Returns:
      A term whose `count` is the number of sequences.

    Raises:
      ValueError: if a segment id is negative and is not `padding_id`. Where the ids are traced, the loss and its
        gradient are NaN instead.

    Examples:
      >>> print(sequence_mean([4.0, 1.0, 1.0], segment_ids=[1, 2, 2]).compute())
      2.5
      >>> print(sequence_mean([4.0, 1.0, 1.0], segment_ids=[1, 2, 2], within="sum").compute())
      3.0
    """
    values, weights = as_values_and_weights(values, mask)
    segments = as_segments(segment_ids, padding_id, values.shape)
    check_option("within", within, ("mean", "sum"))
    axes = mesh.named_axes(sequence_axis_name, "sequence_axis_name")
    if segments is None:
        return _mean_of_rows(values, weights, within, axes).replicated_over(axes)
    return _mean_of_documents(values, weights, segments, within, axes).replicated_over(axes)


@functools.partial(jax.jit, static_argnames=("within", "axes"))
def _mean_of_rows(values: jax.Array, weights: jax.Array | None, within: str, axes: Axes) -> Mean:
    weighted, weights = weigh(values, jnp.ones_like(values, bool) if weights is None else weights)
    sums, lengths = mesh.psum((weighted.sum(-1), weights.sum(-1, dtype=weighted.dtype)), axes)
    total = (divide(sums, lengths) if within == "mean" else sums).sum()
    return Mean.of(total=total, weight=total_weight(lengths != 0))


@functools.partial(jax.jit, static_argnames=("within", "axes"))
def _mean_of_documents(
    values: jax.Array, weights: jax.Array | None, segments: Segments, within: str, axes: Axes
) -> Mean:
    ids, valid = segments.ids, segments.valid_rows(axes)
    weights = ids != 0 if weights is None else jnp.where(ids != 0, weights, jnp.zeros_like(weights))
    # In a row with bad ids every token counts, so that no mask keeps the NaN from the loss or the gradient.
    weighted, weights = weigh(values, jnp.where(valid[..., None], weights, jnp.ones_like(weights)))
    lengths, ends = document_totals(weights.astype(weighted.dtype), ids, axes)
    if within == "mean":
        # A document with no weight is 0 already, and the second select of `divide` would double a CPU's time.
        weighted /= jnp.where(lengths == 0, 1, lengths)
    total = weighted.sum() * nan_unless(valid.all(), weighted.dtype)
    return mesh.psum(Mean.of(total=total, weight=total_weight(ends & (lengths != 0))), axes)
