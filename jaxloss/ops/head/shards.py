"""Results with a part for each shard of the tokens, where Explicit axes say what the shards are.

A parameter typed ``P(reduced=…)`` asks for a gradient that is not yet summed over devices, so that a step can add
several before one all-reduce.
"""

import math

import jax
from jax import lax

from jaxloss.core import mesh
from jaxloss.ops import partition
from jaxloss.ops.head.contract import HeadInputs, HeadRequest, HeadResults
from jaxloss.ops.head.matmuls import aligned


def _count(inputs: HeadInputs) -> tuple[tuple[int, ...], int] | None:
    """How many shards each dimension of the tokens has, and the vocabulary; or ``None`` if XLA has a say in that."""
    (hidden, weights, labels, *_), (kernel, _, form, _) = inputs.tokens, inputs.projection
    types, tokens = [jax.typeof(x) for x in (hidden, weights, labels, kernel)], partition.token_dims(weights.ndim)
    if mesh.has_auto_axes(device_mesh := mesh.mesh_of(*types)):
        return None
    split = partition.explicit_split([(*tokens, None), tokens, (*tokens, None), form.oriented(None, "vocab")], types)
    shards = [math.prod(device_mesh.shape[axis] for axis in split.get(str(dim), ())) for dim in (*tokens, "vocab")]
    return tuple(shards[:-1]) if split else (), shards[-1]


def room_for_odds(request: HeadRequest, inputs: HeadInputs, largest_chunk: int) -> tuple[int, ...] | None:
    """A shape that holds every device's odds, if some implementation could take its tokens in one chunk.

    It is part of the operation's type, so it is fixed before the implementation is chosen.
    """
    found = _count(inputs)
    # The entropy's gradient is not a multiple of the odds. And both passes must take one implementation, which the
    # top classes would decide for the forward pass alone.
    if request.entropy or request.top_k or found is None or found[1] > 1:
        return None
    own = math.prod(inputs.tokens.weights.shape) // math.prod(found[0])
    if jax.export.is_symbolic_dim(own) or not 0 < own <= (request.chunk_size or largest_chunk):
        return None
    return *found[0], 128 * math.ceil(own / 128), max(aligned(inputs.projection.classes), 256)


def gradient_parts(inputs: HeadInputs) -> tuple[int, ...]:
    """`HeadRequest.gradient_parts`, which only a ``reduced`` kernel has."""
    found = _count(inputs) if jax.typeof(inputs.projection.kernel).sharding.spec.reduced else None
    return found[0] if found else ()


def with_unreduced_gradients(results: HeadResults, parts: tuple[int, ...]) -> HeadResults:
    """`results`, with the `parts` of the projection's gradients as sums that are still to be made."""

    def unreduced(x: jax.Array) -> jax.Array:
        sharding, rank = jax.typeof(x).sharding, len(parts)
        spec = jax.P(*sharding.spec[rank:], unreduced=set(jax.tree.leaves(sharding.spec[:rank])))
        return lax.reduce_sum(x, range(rank), out_sharding=sharding.update(spec=spec))

    d_kernel, d_bias = jax.tree.map(unreduced if parts else lambda x: x, (results.d_kernel, results.d_bias))
    return results._replace(d_kernel=d_kernel, d_bias=d_bias)
