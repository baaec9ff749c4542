"""FLOPs of a batch whose rows are packed with documents."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxloss.core.checks import as_array, check_rank, nan_unless
from jaxloss.mfu.formulas import like_terms
from jaxloss.mfu.layers.sublayer import Work
from jaxloss.mfu.scalars import as_flag
from jaxloss.mfu.spec import ModelSpec
from jaxloss.ops.partition import on_shards, token_dims
from jaxloss.ops.segments import TRAILING, PaddingId, Segments, as_segments, following


def batch_flops(
    config: object,
    segment_ids: ArrayLike,
    *,
    causal: bool = False,
    frozen: bool = False,
    backward: bool = True,
    padding_id: PaddingId = TRAILING,
) -> jax.Array:
    """Training FLOPs of a packed batch: each document at its own length, and padding free.

    It is the sum of `length · compute_flops_per_token(config, length)` over the documents. Under `shard_map` it counts
    the device's own rows, which must be whole. The arguments that are not described here are that function's.

    Args:
        segment_ids: `[..., length]` integers, as for `sequence_mean`. Bad ids that are traced give NaN.
        padding_id: as for `sequence_mean`.

    Returns:
        A scalar of JAX's default float type, for `ThroughputMeter.update(..., flops=)`.

    >>> spec = ModelSpec(vocab_size=10, hidden_size=4, num_layers=1, num_heads=2, mlp_dim=16, gated_mlp=False)
    >>> float(batch_flops(spec, [[1, 1, 1, 2, 2, 0]]))
    7584.0
    """
    ids = as_array("segment_ids", segment_ids, "integer")
    check_rank("segment_ids", ids, 1, "[..., length]")
    terms = like_terms(ModelSpec.from_config(config), as_flag("frozen", frozen), as_flag("backward", backward))
    return _batch_flops(as_segments(ids, padding_id, ids.shape), terms, as_flag("causal", causal))


@functools.partial(jax.jit, static_argnames=("terms", "causal"))
def _batch_flops(segments: Segments, terms: tuple[tuple[Work, int], ...], causal: bool) -> jax.Array:
    if segments.given.size == 0:
        return jnp.zeros((), float)

    def flops_of(lengths: jax.Array) -> jax.Array:
        tokens = jnp.maximum(lengths, 1).astype(float)
        per_token = jnp.zeros_like(tokens)
        for term, flops in terms:
            keys = term.keys.per_query(tokens, causal, jnp.minimum) if term.keys else 1.0
            each = float(flops) * keys
            per_token += jnp.where(tokens > term.longer_than, each, 0) if term.longer_than else each
        return (lengths.astype(float) * per_token).sum()

    dims = (*token_dims(segments.given.ndim - 1), None)
    return on_shards(lambda _, rows: (_over_documents(flops_of, rows),), [segments], in_dims=[dims], out_dims=[()])[0]


def _over_documents(total: Callable[[jax.Array], jax.Array], segments: Segments) -> jax.Array:
    """`total` of the documents' lengths, among zeros. They are integers, so a scatter counts them exactly."""
    length = segments.given.shape[-1]
    ids = segments.ids.reshape(-1, length)

    def counts(bins: jax.Array) -> jax.Array:
        """Bin 0 is for padding, and a token outside the bins is lost."""
        empty = jnp.zeros_like(bins, jnp.int32, (len(bins), length + 1))
        return jax.vmap(lambda row, bins: row.at[bins].add(1, mode="drop", wrap_negative_indices=False))(empty, bins)

    def by_rank() -> jax.Array:
        ordered = jnp.sort(ids)
        flops = total(counts(jnp.cumsum(jnp.diff(ordered, prepend=0) != 0, -1, jnp.int32))[:, 1:])
        return flops * nan_unless(segments.valid_rows(()).all(), flops.dtype)

    # Ids near their row's first number the bins themselves. Any other is lost, and so is padding that may be refused.
    offset = jnp.maximum(ids[:, :1] - length // 2, 0)
    padding = -(following(ids, 0, ()) != 0).astype(ids.dtype) if segments.only_trailing else 0
    found = counts(jnp.where(ids > offset, ids - offset, jnp.where(ids == 0, padding, -1)))
    return jax.lax.cond(found.sum() == ids.size, lambda: total(found[:, 1:]), by_rank)
