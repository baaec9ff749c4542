"""Totals for each group of tokens, such as each source of data."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxloss.core.checks import Values, as_array, as_int, check_values, concrete, known_to_count

_RUN = 1024  # a scatter adds one value at a time, so a longer run would lose digits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """An id below `size` for each token, or for each entry of the tokens' leading axes."""

    ids: jax.Array
    size: int = dataclasses.field(metadata={"static": True})

    def totals(self, per_token: jax.Array) -> jax.Array:
        """``[size]``: the sum of each group's entries. Ids that name no group are left out."""
        dtype = jnp.int32 if per_token.dtype == bool else per_token.dtype
        values = per_token.sum(range(self.ids.ndim, per_token.ndim), dtype=dtype)
        ids = self.ids.astype(jnp.int32)
        if any(any(jax.typeof(x).sharding.spec) for x in (ids, values)) or jax.export.is_symbolic_dim(ids.size):
            return self._compared(ids, values)
        return lax.platform_dependent(ids, values, cpu=self._scattered, default=self._compared)

    def are_valid(self, counted: jax.Array) -> jax.Array:
        """Whether each token that counts is in a group."""
        return (self.holds(self.ids) | ~counted.any(range(self.ids.ndim, counted.ndim))).all()

    def holds(self, ids: Values) -> Values:
        return (ids >= 0) & (ids <= min(self.size - 1, np.iinfo(ids.dtype).max))

    def _compared(self, ids: jax.Array, values: jax.Array) -> jax.Array:
        """One fused pass. On a GPU a scatter would add with atomics, in another order each time."""
        each = np.arange(self.size, dtype=np.int32).reshape(-1, *[1] * ids.ndim)
        return jnp.where(ids[None] == each, values[None], 0).sum(range(1, ids.ndim + 1), dtype=values.dtype)

    def _scattered(self, ids: jax.Array, values: jax.Array) -> jax.Array:
        run = max(_RUN, self.size)
        runs, ids = -(-ids.size // run), ids.ravel()
        place = jnp.where(self.holds(ids), jnp.arange(ids.size, dtype=ids.dtype) // run * self.size + ids, -1)
        sums = jax.ops.segment_sum(values.ravel(), place, runs * self.size)
        return sums.reshape(runs, self.size).sum(0, dtype=values.dtype)


def as_groups(groups: object, num_groups: object, shape: tuple[int, ...], *masks: jax.Array | None) -> Groups | None:
    """The ``groups=`` of tokens of `shape`. A token may have any id where one of the `masks` is 0."""
    if groups is None and num_groups is None:
        return None
    if groups is None or num_groups is None:
        given, missing = ("num_groups", "groups") if groups is None else ("groups", "num_groups")
        raise TypeError(f"{given} needs {missing} too: groups holds the ids, which run from 0 to num_groups - 1.")
    found = Groups(as_array("groups", groups, "integer"), as_int("num_groups", num_groups, minimum=1))
    if found.ids.shape != shape[: max(found.ids.ndim, 1)]:
        raise ValueError(
            f"groups has shape {found.ids.shape}, but must have shape {shape}, with an id for each token, or "
            f"{shape[:1]}, with one for each row."
        )
    if (ids := concrete(found.ids)) is not None and not found.holds(ids).all():  # only then are the masks read
        ids, counted = np.expand_dims(ids, tuple(range(ids.ndim, len(shape)))), known_to_count(*masks)
        check_values("groups", ids, found.holds, f"in [0, {found.size}), as num_groups says", counted)
    return found
