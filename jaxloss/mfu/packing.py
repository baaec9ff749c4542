"""Training FLOPs of a batch whose rows are packed with documents."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxloss.core.checks import as_array, check_rank, nan_unless
from jaxloss.mfu.checks import as_flag
from jaxloss.mfu.formulas import Numbers, flops_by_part
from jaxloss.mfu.spec import ModelSpec
from jaxloss.ops.segments import Segments, as_segments, document_totals


def batch_flops(
    config: Any, segment_ids: ArrayLike, *, causal: bool = False, frozen: bool = False, padding_id: int = 0
) -> jax.Array:
    """Training FLOPs of a packed batch: each document at its own length, and padding free.

    It is the sum of `length · compute_flops_per_token(config, length)` over the documents. Under `shard_map` it counts
    the device's own rows, which must be whole.

    Args:
        config: a `ModelSpec`, or anything that `ModelSpec.from_config` reads.
        segment_ids: `[..., length]` integers, which may be traced. Each run of one id in a row is a document.
        causal: as for `compute_flops_per_token`.
        frozen: as for `compute_flops_per_token`.
        padding_id: the id of padding. Any other negative id is an error, or gives NaN if the ids are traced.

    Returns:
        A scalar of JAX's default float type, for `ThroughputMeter.update(..., flops=)`.

    >>> spec = ModelSpec(vocab_size=10, hidden_size=4, num_layers=1, num_heads=2, mlp_dim=16, gated_mlp=False)
    >>> float(batch_flops(spec, [[1, 1, 1, 2, 2, 0]]))
    7584.0
    """
    ids = as_array("segment_ids", segment_ids, "integer")
    check_rank("segment_ids", ids, 1, "[..., length]")
    options = ModelSpec.from_config(config), as_flag("causal", causal), as_flag("frozen", frozen)
    return _batch_flops(as_segments(ids, padding_id, ids.shape), *options)


@functools.partial(jax.jit, static_argnames=("spec", "causal", "frozen"))
def _batch_flops(segments: Segments, spec: ModelSpec, causal: bool, frozen: bool) -> jax.Array:
    is_real = segments.ids != 0
    lengths, is_last = document_totals(jnp.ones_like(segments.ids), segments.ids, ())
    lengths = lengths.astype(float)
    per_token = sum(flops_by_part(spec, lengths, causal, frozen, Numbers(_as_float, jnp.minimum)).values())
    total = jnp.where(is_last & is_real, lengths * per_token, 0).sum()
    return total * nan_unless(segments.valid_rows(()).all(), total.dtype)


def _as_float(value: jax.Array | int) -> jax.Array | float:
    return value.astype(float) if isinstance(value, jax.Array) else float(value)
