"""Cutting a batch into micro-batches, and putting what they return back in the order of its rows."""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxloss.core import pytrees
from jaxloss.core.types import PyTree

Carry = TypeVar("Carry")
Index: TypeAlias = jax.Array | np.int32 | int
"""The number of a micro-batch."""
Rows: TypeAlias = list[jax.Array | None]
"""The leaves of a batch, with ``None`` for any that is no array."""
FIRST = np.int32(0)  # typed like the loop index, so that both share one trace


class Cut:
    """A batch whose micro-batch ``i`` has rows ``i, i + microbatches, …`` of every leaf.

    The stride gives every micro-batch rows from every device, so no data moves. Contiguous blocks would be gathered.
    """

    def __init__(self, batch: PyTree, microbatches: int) -> None:
        self.microbatches = microbatches
        self._leaves, self._structure = jax.tree.flatten(batch)
        # A batch that is not cut may hold anything, and only its arrays can be traced.
        self.arrays: PyTree = [x if isinstance(x, jax.Array | np.ndarray | float) else None for x in self._leaves]
        self.sizes = list(dict.fromkeys(x.shape[0] // microbatches for x in self._leaves if getattr(x, "shape", ())))
        """How many rows the leaves of a micro-batch have."""
        if microbatches > 1:
            _check_rows(batch, microbatches)
            self.arrays = [jnp.reshape(x, (*self.sizes, microbatches, *x.shape[1:])) for x in self._leaves]

    def rows(self, index: Index) -> Rows:
        """The arrays of one micro-batch."""
        if self.microbatches == 1:
            return self.arrays
        return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, 1, keepdims=False), self.arrays)

    def as_batch(self, rows: Rows) -> PyTree:
        return jax.tree.unflatten(self._structure, filled(rows, self._leaves))

    def sweep(
        self, body: Callable[[Carry, Index], tuple[Carry, PyTree]], carry: Carry, start: int = 0
    ) -> tuple[Carry, PyTree]:
        """``lax.scan`` of `body` over micro-batch indices. A single one runs directly, so eager calls stay eager."""
        if self.microbatches > 1:
            return lax.scan(body, carry, jnp.arange(start, self.microbatches, dtype=jnp.int32))
        carry, output = body(carry, FIRST)
        return carry, stack_of_one(output)

    def check_result(self, name: str, array: jax.Array, remedy: str) -> None:
        """Refuse an `array` that cannot be put back in the batch's order."""
        if (shape := jnp.shape(array))[:1] not in [(size,) for size in self.sizes]:
            rows = " or ".join(map(str, self.sizes)) or "absent"
            raise ValueError(f"{name} has shape {shape}, but axis 0 must be the micro-batch's {rows} rows{remedy}")

    def check_marked(self, aux: PyTree) -> None:
        for path, node in jax.tree.leaves_with_path(aux, is_leaf=_is_marked):
            for inner, leaf in jax.tree.leaves_with_path(node.values) if _is_marked(node) else ():
                self.check_result(f"aux{jax.tree_util.keystr((*path, *inner))}", leaf, ", as per_row says.")


def filled(leaves: list[PyTree], others: list[PyTree]) -> list[PyTree]:
    """`leaves`, with `others` in the place of each ``None``."""
    return [other if x is None else x for x, other in zip(leaves, others, strict=True)]


def stack_of_one(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.expand_dims(x, 0), tree)


def interleave(stack: jax.Array) -> jax.Array:
    """A stack of micro-batches as the rows that they were cut from."""
    return jnp.swapaxes(stack, 0, 1).reshape(stack.shape[0] * stack.shape[1], *stack.shape[2:])


@dataclasses.dataclass(frozen=True, eq=False)
class PerRow:
    """What `per_row` returns."""

    values: PyTree


pytrees.register(PerRow, ("values",))


def per_row(x: PyTree) -> PerRow:
    """Mark a part of ``aux`` to come back from the step in the batch's own row order, not stacked per micro-batch.

    Inside ``shard_map`` the result has this device's rows, so give it the batch's spec in ``out_specs``.

    Args:
      x: an array, or a pytree of arrays, whose axis 0 runs over the rows of the micro-batch.

    Returns:
      A marker that the step removes. Where you call ``loss_fn`` yourself, its ``.values`` is `x`.

    Examples:
      >>> import jaxloss
      >>> def loss_fn(w, rows):
      ...     return jaxloss.masked_mean(w * rows), per_row(10 * rows)
      >>> (_, scores), _ = jaxloss.value_and_grad(loss_fn, microbatches=2, has_aux=True)(1.0, jnp.arange(4.0))
      >>> print(scores)
      [ 0. 10. 20. 30.]
    """
    return PerRow(x)


def in_row_order(aux: PyTree) -> PyTree:
    """`aux`, with each marked stack of micro-batches as one array of rows."""
    return jax.tree.map(lambda x: jax.tree.map(interleave, x.values) if _is_marked(x) else x, aux, is_leaf=_is_marked)


def _is_marked(node: object) -> bool:
    return isinstance(node, PerRow)


def _check_rows(batch: PyTree, microbatches: int) -> None:
    rows = {}
    for path, leaf in jax.tree.leaves_with_path(batch):
        name = f"batch{jax.tree_util.keystr(path)}"
        if not getattr(leaf, "shape", ()):
            raise ValueError(
                f"{name} is {leaf!r}, but every leaf of batch must be an array with rows to cut. Pass scalars and "
                "whatever else is not cut after the batch."
            )
        rows[name] = leaf.shape[0]
        sharding = jax.typeof(leaf).sharding
        per_device = leaf.shape[0] // math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(sharding.spec[0]))
        if per_device % microbatches != 0:
            raise ValueError(
                f"{name} has {per_device} rows on this device, which microbatches={microbatches} does not divide. "
                "Pad it with ignored rows, or choose a divisor."
            )
    if len(set(rows.values())) > 1:
        raise ValueError(f"Every leaf of batch must have the same number of rows, but they have {rows}.")
