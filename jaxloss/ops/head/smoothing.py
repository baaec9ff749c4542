"""Label smoothing without a pass over the logits: their mean is linear in the head, and its gradient has rank one."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxloss.ops.head import formulas
from jaxloss.ops.head.contract import Head, Options, sum_dtype
from jaxloss.ops.head.vocabulary import Vocabulary


class Smoothing(NamedTuple):
    """Sums over the classes that exist."""

    exists: jax.Array  # [V], on this device
    own_columns: jax.Array  # [H], the sum of this device's columns of the kernel
    columns: jax.Array  # the same over all devices, as are the next two
    bias: jax.Array
    classes: jax.Array

    @classmethod
    def of(cls, head: Head, vocabulary: Vocabulary) -> Self:
        dtype = sum_dtype(head)
        bias = jnp.zeros(vocabulary.width, dtype) if head.bias is None else head.bias.astype(dtype)
        exists = bias != -jnp.inf
        columns = jnp.where(exists[None], head.kernel, 0).sum(1, dtype=dtype)
        return cls(
            exists, columns, *vocabulary.sum((columns, jnp.where(exists, bias, 0).sum(), exists.sum(dtype=dtype)))
        )

    def mean_scores(self, hidden: jax.Array, options: Options) -> jax.Array:
        """Each token's mean score. There must be no soft cap."""
        total = (hidden.astype(self.columns.dtype) * self.columns[None]).sum(-1) + self.bias
        return formulas.scores_of(total / self.classes, options)[0]

    def added_to(self, gradients: Head, hidden: jax.Array, floor: jax.Array) -> Head:
        """`gradients`, with each token's `floor` added to its gradient by every logit. Tokens have two axes."""
        d_hidden, d_kernel, d_bias = gradients
        rows = (floor[..., None] * hidden.astype(floor.dtype)).sum((0, 1))
        return Head(
            None if d_hidden is None else d_hidden + floor[..., None] * self.own_columns[None, None],
            None if d_kernel is None else d_kernel + jnp.where(self.exists[None], rows[:, None], 0),
            None if d_bias is None else d_bias + jnp.where(self.exists, floor.sum(), 0),
        )
