"""Counting and shifting labels."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxloss.core import mesh
from jaxloss.core.checks import as_array, as_int, check_rank, check_shape
from jaxloss.core.means import total_weight
from jaxloss.core.mesh import Axes, AxisName
from jaxloss.core.segments import following


def signed(labels: jax.Array) -> jax.Array:
    """`labels` in a dtype that holds a negative ``ignore_index``; in uint8, -100 would be class 156."""
    return labels.astype(jnp.int64 if labels.dtype.itemsize == 8 else jnp.int32)


def count_loss_token(batch: Mapping[str, Any] | ArrayLike, *, ignore_index: int = -100) -> jax.Array:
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
    batch: Mapping[str, Any] | ArrayLike, *, ignore_index: int = -100, axis_name: AxisName = None
) -> jax.Array:
    """`count_loss_token` summed over the mesh, with `axis_name` as for `PartialLoss.all_reduce`.

    >>> print(count_global_tokens([[5, 6, -100], [7, -100, -100]]))
    3
    """
    if isinstance(batch, Mapping) and batch.get("labels") is None:
        raise ValueError(f'batch must hold "labels" to count, but its keys are {list(batch)}.')
    count = count_loss_token(batch, ignore_index=ignore_index)
    return mesh.psum(count, mesh.split_axes(count, axis_name))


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
