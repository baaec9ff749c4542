"""Training FLOPs of a batch whose rows are packed with documents."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxloss.mfu.checks import as_count, as_flag
from jaxloss.mfu.formulas import Numbers, flops_by_part
from jaxloss.mfu.spec import ModelSpec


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
    padding_id = as_count("padding_id", padding_id, minimum=-(2**31))
    options = ModelSpec.from_config(config), as_flag("causal", causal), as_flag("frozen", frozen), padding_id
    return _batch_flops(_as_ids(segment_ids, padding_id), *options)


def _as_ids(segment_ids: Any, padding_id: int) -> jax.Array:
    given = segment_ids if isinstance(segment_ids, jax.Array) else np.asarray(segment_ids)
    if not jnp.issubdtype(given.dtype, jnp.integer) or given.ndim == 0:
        raise TypeError(f"segment_ids must be integers of shape [..., length], got {given.dtype}{list(given.shape)}")
    ids = jnp.asarray(given)
    if not isinstance(given, jax.core.Tracer) and getattr(given, "is_fully_addressable", True):
        known = np.asarray(given)
        if (bad := known[(known < 0) & (known != padding_id)]).size:
            raise ValueError(f"segment_ids holds {bad[0]}. If that marks padding, pass padding_id={bad[0]}.")
        if known.max(initial=0) > np.iinfo(ids.dtype).max:
            raise ValueError(f"segment_ids holds {known.max()}, which does not fit {ids.dtype}")
    return ids


@functools.partial(jax.jit, static_argnames=("spec", "causal", "frozen", "padding_id"))
def _batch_flops(ids: jax.Array, spec: ModelSpec, causal: bool, frozen: bool, padding_id: int) -> jax.Array:
    if ids.size == 0:
        return jnp.zeros(())
    ids = _whole_rows(ids)
    lengths, is_last = _lengths_so_far(ids)
    lengths = lengths.astype(float)
    per_token = sum(flops_by_part(spec, lengths, causal, frozen, Numbers(_as_float, jnp.minimum)).values())
    limits = jnp.iinfo(ids.dtype)
    is_real = ids != padding_id if limits.min <= padding_id <= limits.max else jnp.ones_like(ids, bool)
    total = jnp.where(is_last & is_real, lengths * per_token, 0).sum()
    is_valid = (~jnp.any(is_real & (ids < 0))).astype(float)
    return total * (is_valid / is_valid)  # A NaN constant would trip jax_debug_nans on valid ids.


def _whole_rows(ids: jax.Array) -> jax.Array:
    """An Explicit mesh refuses to look along a row that it splits."""
    sharding = jax.typeof(ids).sharding
    if sharding.spec[-1] is None:
        return ids
    return jax.sharding.reshard(ids, sharding.update(spec=jax.P(*sharding.spec[:-1], None)))


def _as_float(value: jax.Array | int) -> jax.Array | float:
    return value.astype(float) if isinstance(value, jax.Array) else float(value)


def _lengths_so_far(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each token, the length of its document up to it, and whether it is that document's last."""
    position = jax.lax.broadcasted_iota(jnp.int32, ids.shape, ids.ndim - 1)
    is_first = (position == 0) | (ids != jnp.roll(ids, 1, axis=-1))
    start = jax.lax.cummax(jnp.where(is_first, position, 0), axis=ids.ndim - 1)
    return position - start + 1, jnp.roll(is_first, -1, axis=-1)
