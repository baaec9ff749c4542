"""One device's share of the classes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.core import mesh
from jaxloss.core.types import Axes, Tree


def can_gather_classes(logits: jax.Array) -> bool:
    """Inside a partly manual ``shard_map``, XLA aborts on some gathers along an axis that it has split."""
    device_mesh = mesh.mesh_of(jax.typeof(logits))
    return not (device_mesh.manual_axes and mesh.has_auto_axes(device_mesh))


class Vocabulary(NamedTuple):
    """`width` consecutive classes of a vocabulary that the mesh `axes` split into such blocks."""

    width: int
    axes: Axes = ()
    indexable: bool = True
    """Whether to gather and scatter a single label. Not on a TPU, or where XLA may split the classes by itself."""

    def columns(self, labels: jax.Array) -> jax.Array:
        """The place of each label here, or -1 for one that is elsewhere or ignored."""
        columns = labels - self.first_class()
        return jnp.where((columns >= 0) & (columns < self.width), columns, -1) if self.axes else labels

    def is_real(self, vocab_size: int) -> jax.Array:
        """For each class here, whether it is among the first `vocab_size`."""
        return jnp.arange(self.width, dtype=jnp.int32) < vocab_size - self.first_class()

    def pick(self, logits: jax.Array, columns: jax.Array) -> jax.Array:
        """``logits[..., columns]`` for each token, and 0 for a column that is not here."""
        several = columns.shape[-1] > 1
        if self.indexable or (several and can_gather_classes(logits)):
            picked = jnp.take_along_axis(logits, jnp.clip(columns, 0, self.width - 1), -1, mode="promise_in_bounds")
            return jnp.where(columns >= 0, picked, 0)

        def select(columns: jax.Array) -> jax.Array:
            return jnp.where(self.one_hot(columns[..., None], logits), logits[..., None, :], 0).sum(-1)

        def one_by_one(columns: jax.Array) -> jax.Array:  # a CPU would hold a copy of the logits for each label
            return jnp.moveaxis(lax.map(select, jnp.moveaxis(columns, -1, 0)[..., None])[..., 0], 0, -1)

        return lax.platform_dependent(columns, cpu=one_by_one, default=select) if several else select(columns)

    def put(self, array: jax.Array, columns: jax.Array, values: jax.Array) -> jax.Array:
        """`array`, ``[tokens, classes]``, with `values` at each token's `columns`. Equal columns have equal values."""
        values = values.astype(array.dtype)
        if not self.indexable and columns.shape[-1] == 1:
            return jnp.where(self.one_hot(columns, array), values, array)
        tokens = lax.broadcasted_iota(jnp.int32, columns.shape, 0)
        columns = jnp.where(columns >= 0, columns, array.shape[-1])
        return array.at[tokens, columns].set(values, mode="drop", unique_indices=columns.shape[-1] == 1)

    def one_hot(self, columns: jax.Array, like: jax.Array) -> jax.Array:
        """Booleans ``[..., classes]``, for `columns` ``[..., 1]``."""
        return lax.broadcasted_iota(jnp.int32, (*columns.shape[:-1], like.shape[-1]), columns.ndim - 1) == columns

    def sum(self, tree: Tree) -> Tree:
        return mesh.psum(tree, self.axes)

    def max(self, x: jax.Array) -> jax.Array:
        return lax.pmax(x, self.axes) if self.axes else x

    def on_first_shard(self, tree: Tree) -> Tree:
        """Values that every shard has, as parts that add up to them."""
        return jax.tree.map(lambda x: jnp.where(mesh.is_first(self.axes), x, 0), tree) if self.axes else tree

    def first_class(self) -> jax.Array | int:
        return lax.axis_index(self.axes) * self.width if self.axes else 0
