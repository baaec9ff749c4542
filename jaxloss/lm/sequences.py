"""Labels, sums and means that follow the sequences of a batch, packed or not."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxloss.core import mesh
from jaxloss.core.checks import as_array, as_int, as_mask, check_option, check_rank, nan_unless
from jaxloss.core.means import Mean, as_values_and_weights, divide, total_weight, weigh
from jaxloss.core.partial_loss import PartialLoss, replicated_over
from jaxloss.core.tokens import signed
from jaxloss.core.types import Axes, AxisName
from jaxloss.ops.segments import TRAILING, PaddingId, Segments, as_segments, document_sums, document_totals, following

# Beyond every vocabulary. It is positive so that a mask such as `labels >= 0` does not hide it.
_BAD_LABEL = 2**31 - 1


def shift_labels(
    labels: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    segment_ids: ArrayLike | None = None,
    padding_id: PaddingId = TRAILING,
    ignore_index: int = -100,
    sequence_axis_name: AxisName = None,
) -> jax.Array:
    """Next-token targets: position ``t`` gets label ``t + 1``, and the last of each row gets `ignore_index`.

    Tokens must be in reading order. For zigzag or striped rows, shift first and then permute the targets too.

    Args:
      labels: tokens ``[..., length]``, of any integer dtype.
      mask: booleans, or 1s and 0s, of the same shape. A token is a target only where it is true.
      segment_ids: as for `sequence_mean`. The last position of each document gets `ignore_index`, and so does padding.
      padding_id: as for `sequence_mean`.
      ignore_index: the label of a position that has no target.
      sequence_axis_name: the ``shard_map`` axis that splits ``length`` into contiguous blocks.

    Returns:
      Targets with the shape of `labels`. They are int32 unless `labels` are 64-bit.

    Raises:
      ValueError: if a document's tokens are not side by side, `mask` holds another number, or `sequence_mean` would
        refuse the ids. Where these are traced, the row gets labels outside every vocabulary instead, which make a
        cross-entropy and its gradient NaN.

    Examples:
      >>> print(shift_labels([1, 2, 3, 4], [True, True, True, False]))
      [   2    3 -100 -100]
      >>> print(shift_labels([1, 2, 3, 4, 5, 0], segment_ids=[1, 1, 1, 2, 2, 0]))
      [   2    3 -100    5 -100 -100]
    """
    labels = as_array("labels", labels, "integer")
    check_rank("labels", labels, 1, "[..., length]")
    mask = as_mask(mask, labels.shape)
    segments = as_segments(segment_ids, padding_id, labels.shape)
    if segments is not None:
        segments.check_reading_order()
    axes = mesh.named_axes(sequence_axis_name, "sequence_axis_name")
    return _shift(labels, mask, segments, as_int("ignore_index", ignore_index), axes)


@functools.partial(jax.jit, static_argnames=("ignore_index", "axes"))
def _shift(
    labels: jax.Array, mask: jax.Array | None, segments: Segments | None, ignore_index: int, axes: Axes
) -> jax.Array:
    bad_label = _BAD_LABEL - 1 if ignore_index == _BAD_LABEL else _BAD_LABEL
    labels = signed(labels)
    if mask is not None:
        labels = jnp.where(mask.astype(bool), labels, ignore_index)
        labels = labels if mask.dtype == bool else jnp.where((mask == 0) | (mask == 1), labels, bad_label)
    targets = following(labels, ignore_index, axes)
    if segments is None:
        return targets
    ids = segments.ids
    targets = jnp.where((ids != 0) & (following(ids, 0, axes) == ids), targets, ignore_index)
    return segments.only_in_reading_order(targets, bad_label, axes)


def sequence_sums(
    values: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    segment_ids: ArrayLike | None = None,
    padding_id: PaddingId = TRAILING,
    sequence_axis_name: AxisName = None,
) -> jax.Array:
    """For each token, ``Σ mask·values`` over its own sequence, which is a row or a document of a packed row.

    It gives every token a value of its whole sequence, such as a log-probability or a length, wherever the sequence's
    other tokens lie. Reduce a loss of those values with `sequence_mean`, whose arguments these are.

    Returns:
      An array with the shape of `values`, in float32 or wider. A masked token holds its sequence's sum too, and padding
      holds 0. With `segment_ids`, derivatives are in reverse mode only.

    Examples:
      >>> print(sequence_sums([1.0, 2.0, 3.0, 4.0, 5.0], segment_ids=[1, 2, 2, 1, 0]))
      [5. 5. 5. 5. 0.]
    """
    values, weights = as_values_and_weights(values, mask)
    segments = as_segments(segment_ids, padding_id, values.shape)
    return _sums(values, weights, segments, mesh.named_axes(sequence_axis_name, "sequence_axis_name"))


@functools.partial(jax.jit, static_argnames="axes")
def _sums(values: jax.Array, weights: jax.Array | None, segments: Segments | None, axes: Axes) -> jax.Array:
    if segments is None:
        weighted, _ = weigh(values, jnp.ones_like(values, bool) if weights is None else weights)
        return jnp.zeros_like(weighted) + mesh.psum(weighted.sum(-1, keepdims=True), axes)
    weighted, _, valid = _weigh_documents(values, weights, segments, axes)
    sums = document_sums(*mesh.vary_alike((weighted, segments.ids), axes), axes)
    return sums * nan_unless(valid, sums.dtype)[..., None]


def sequence_mean(
    values: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    segment_ids: ArrayLike | None = None,
    padding_id: PaddingId = TRAILING,
    within: Literal["mean", "sum"] = "mean",
    sequence_axis_name: AxisName = None,
) -> PartialLoss:
    """The mean over sequences of each one's token mean, or of its token sum.

    A sequence is a row, or a document of a packed row. One whose tokens are all masked is not counted.

    Args:
      values: ``[..., length]``.
      mask: booleans or non-negative weights of the same shape. What `values` holds where it is 0 has no effect.
      segment_ids: integers of the same shape, for rows that are packed with documents. A document is all of a row's
        tokens that share an id, in any order.
      padding_id: the segment id of padding, which is masked, or ``None`` if there is none. Levanter's is -1. By default
        it is 0, provided that no other id follows it in its row.
      within: a sequence's value is ``Σ mask·values / Σ mask`` for ``"mean"``, and ``Σ mask·values`` for ``"sum"``.
      sequence_axis_name: the ``shard_map`` axis that splits ``length``.

    Returns:
      A term whose `count` is the number of sequences.

    Raises:
      ValueError: if a segment id is negative and is not `padding_id`, or if another id follows a 0 and `padding_id`
        is not given. Where the ids are traced, the loss and its gradient are NaN instead.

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
    return replicated_over(_mean(values, weights, segments, within, axes), axes)


@functools.partial(jax.jit, static_argnames=("within", "axes"))
def _mean(values: jax.Array, weights: jax.Array | None, segments: Segments | None, within: str, axes: Axes) -> Mean:
    if segments is None:
        weighted, weights = weigh(values, jnp.ones_like(values, bool) if weights is None else weights)
        # A sum needs to know only which rows count, and that is quicker to find than their lengths.
        lengths = weights.sum(-1, dtype=weighted.dtype) if within == "mean" else weights.any(-1).astype(weighted.dtype)
        sums, lengths = mesh.psum((weighted.sum(-1), lengths), axes)
        total = (divide(sums, lengths) if within == "mean" else sums).sum()
        return Mean.of(total=total, weight=total_weight(lengths != 0))
    weighted, weights, valid = _weigh_documents(values, weights, segments, axes)
    lengths, ends = document_totals(lax.stop_gradient(weights).astype(weighted.dtype), segments.ids, axes)
    if within == "mean":
        # A document with no weight is 0 already, and the second select of `divide` would double a CPU's time.
        weighted /= jnp.where(lengths == 0, 1, lengths)
    total = weighted.sum() * nan_unless(valid.all(), weighted.dtype)
    return mesh.psum(Mean.of(total=total, weight=total_weight(ends & (lengths != 0))), axes)


def _weigh_documents(
    values: jax.Array, weights: jax.Array | None, segments: Segments, axes: Axes
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """What `weigh` returns once padding is masked, and `Segments.valid_rows`."""
    real, valid = segments.ids != 0, segments.valid_rows(axes)
    weights = real if weights is None else jnp.where(real, weights, jnp.zeros_like(weights))
    # In a row with bad ids every token counts, so that no mask keeps the NaN from the loss or the gradient.
    return *weigh(values, jnp.where(valid[..., None], weights, jnp.ones_like(weights))), valid
