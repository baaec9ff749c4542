"""The head on arrays that XLA has yet to split over devices, where it cannot tell us how it will.

The tokens are cut into blocks, each of which lies on one device however the rows and their length are split. Tokens
move only within a block.

A lone mesh axis most likely splits the rows. Each group of rows then sums a kernel gradient of its own, so that one
all-reduce follows the loop. Where the vocabulary may be split, a device would hold several such gradients. So there is
only one, and the compilers for GPUs and TPUs move its all-reduce out of the loop.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxloss.core.mesh import mesh_of
from jaxloss.ops.head.chunked import run_on_blocks
from jaxloss.ops.head.contract import HeadInputs, HeadProjection, HeadRequest, HeadResults, TokenInputs
from jaxloss.ops.head.matmuls import Matmuls, equal_chunks
from jaxloss.ops.op import Site

_GROUP = "group"


def run(request: HeadRequest, site: Site, inputs: HeadInputs) -> HeadResults:
    sizes, tokens = site.target.auto_axes, inputs.tokens.weights.shape
    shape, devices = tokens or (1,), math.prod(sizes)
    groups = _common_factor(shape[0], devices)
    # Blocks along the length skip fewer ignored tokens, so there are no more than if one axis splits the rows.
    spare = devices // min((size for size in sizes if groups % size == 0), default=1)
    blocks = _common_factor(shape[-1], spare) if len(shape) > 1 else 1
    length = shape[-1] // blocks if len(shape) > 1 else 1
    rows = math.prod(shape) // (groups * blocks * length)

    def cut(x: jax.Array) -> jax.Array:
        x = x.reshape(groups, rows, blocks, length, *x.shape[len(tokens) :])
        return x.swapaxes(1, 2).reshape(groups, blocks, rows * length, *x.shape[4:])

    def join(x: jax.Array) -> jax.Array:
        x = x.reshape(groups, blocks, rows, length, *x.shape[3:])
        return x.swapaxes(1, 2).reshape(*tokens, *x.shape[4:])

    shares = sizes != (site.target.devices,) or request.names_vocab_axis
    if shares:
        site = site._replace(split={**site.split, "sharing": (_GROUP,)})

    def of_group(group: TokenInputs) -> HeadResults:
        matmuls = _SharingOneGradient if shares else Matmuls
        return run_on_blocks(request, site, inputs._replace(tokens=group), matmuls, (_GROUP,))

    # XLA then gathers a kernel that is split along H, as in FSDP, once instead of in every chunk.
    teacher = inputs.teacher and _whole_along_width(inputs.teacher)
    inputs = inputs._replace(projection=_whole_along_width(inputs.projection), teacher=teacher)
    out_axes = HeadResults._make([0, 0, None if shares else 0, 0, 0])
    found = jax.vmap(of_group, out_axes=out_axes, axis_name=_GROUP)(jax.tree.map(cut, inputs.tokens))
    totals = (x if x is None or axis is None else x.sum(0) for x, axis in zip(found[1:], out_axes[1:], strict=True))
    return HeadResults(jax.tree.map(join, found.tokens), *totals)


class _SharingOneGradient(Matmuls):
    def chunk_size(self, tokens: int) -> int:
        # About the fewest rows that keep a device busy, since it has a multiple of them if the classes are split.
        devices = math.prod(self.site.target.auto_axes) // lax.axis_size(_GROUP)
        own, least = -(-tokens // devices), 128 if self.on_cpu else 1024
        if self.request.chunk_size or super().chunk_size(own) <= least:
            return devices * super().chunk_size(own)
        return devices * (least if jax.export.is_symbolic_dim(own) else equal_chunks(own, least, 16))

    def kernel_gradient(
        self, hidden: jax.Array, d_logits: jax.Array, count: jax.Array, total: jax.Array | None, index: ArrayLike
    ) -> jax.Array:
        formula = "gth,gtv->vh" if self.form.transposed else "gth,gtv->hv"
        operands = lax.all_gather((hidden, d_logits), _GROUP)  # under vmap this moves nothing
        product = jnp.einsum(formula, *operands, precision=self.request.precision, preferred_element_type=self.sums)
        # Only a whole all-reduce leaves the loop, and not FSDP's reduce-scatter.
        return _whole_along_width(HeadProjection(product if total is None else total + product, None, self.form)).kernel


def _whole_along_width(projection: HeadProjection) -> HeadProjection:
    if (device_mesh := mesh_of(jax.typeof(projection.kernel))).empty:
        return projection
    sharding = jax.NamedSharding(device_mesh, jax.P(*projection.form.oriented(None, jax.P.UNCONSTRAINED)))
    return projection._replace(kernel=lax.with_sharding_constraint(projection.kernel, sharding))


def _common_factor(size: int, devices: int) -> int:
    """The largest divisor of `devices` that also divides `size`, which may be symbolic."""
    return max(n for n in range(1, devices + 1) if devices % n == 0 and size % n == 0)
