"""Flax NNX objects as arrays that a step can carry. Only a step that is given one imports this file."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import errors, nnx
from jax import lax

from jaxloss.core import mesh
from jaxloss.core.types import Axes, PyTree
from jaxloss.step.models import OwnKey, Places


class Variables(NamedTuple):
    """The variables that are not differentiated, and that a call may change."""

    batch_stats: PyTree
    others: PyTree
    draws: PyTree
    """The counts of the random streams. They show whether a call draws from them, and are not written back."""


class Graph:
    """NNX objects, which may share variables. `params` has a ``State`` for each, of those that `wrt` selects."""

    def __init__(self, objects: Places, wrt: nnx.filterlib.Filter) -> None:
        self.objects, self.wrt = objects, nnx.Param if wrt is None else wrt
        self.graphdef, self.keys, self.params, self.state = self._split(objects)
        self.assigns_params = self.assigns_state = False
        """Whether a call may have done so. ``nnx.remat`` and ``nnx.jit`` hand every variable back, changed or not."""

    def rebuild(self, params: Places, state: Variables, own_key: OwnKey) -> Places:
        """Copies of the objects for one call."""
        # Each stream is replaced by one seeded with its next key, so a step uses one key up however many it draws.
        keys, structure = jax.tree.flatten(self.keys)
        fresh = jax.tree.unflatten(structure, map(own_key, map(_next_key, keys, jax.tree.leaves(self.state.draws))))
        return nnx.merge(self.graphdef, fresh, self._joined(params), *state, copy=True)

    def read_back(self, objects: Places, params: Places, state: Variables) -> tuple[Places, Variables]:
        """What a call left in the `objects` that were rebuilt from `params` and `state`."""
        graphdef, _, new_params, new_state = self._split(objects)
        if graphdef != self.graphdef:
            added = sorted(_paths(objects) - _paths(self.objects))
            raise ValueError(
                f"loss_fn changed a module's structure or attributes (added variables: {added}), which cannot be "
                "carried across micro-batches. Take sown values out with nnx.pop or nnx.capture, and call train() or "
                "eval() before the step."
            )
        self.assigns_params |= not _identical(self._joined(params), self._joined(new_params))
        self.assigns_state |= not _identical(state, new_state)
        return new_params, new_state

    def commit(self, params: Places, state: Variables, untracked_axes: Axes, changed: Callable[[], PyTree]) -> None:
        """Write the step's changes to the caller's objects. `changed` flags for certain the variables that have any."""

        def average(new: jax.Array, old: jax.Array) -> jax.Array:
            axes = mesh.without(mesh.varying_axes(new), mesh.varying_axes(old)) + untracked_axes
            return lax.pmean(new, axes) if axes and jnp.issubdtype(new.dtype, jnp.floating) else new

        updates = [self._joined(params)] if params else []
        if self.assigns_state:
            updates += [jax.tree.map(average, state.batch_stats, self.state.batch_stats), state.others]
            updates += [jax.tree.map(lambda count: count + 1, self.state.draws)]
        try:
            for update in updates:
                nnx.update(self.objects, update)
        except errors.TraceContextError:
            # A module that the jitted function closes over cannot be written to, which matters only if it changed.
            if any(jax.tree.leaves(changed())):
                raise ValueError(
                    "loss_fn changes a module, or draws random keys from it, but the module was made outside the "
                    "enclosing jit or shard_map, so the step cannot update it. Pass it as an argument of nnx.jit or "
                    "nnx.shard_map, or call eval() on it."
                ) from None

    def _split(self, objects: Places) -> tuple[nnx.GraphDef, nnx.State, Places, Variables]:
        parts: PyTree = nnx.split(objects, nnx.RngKey, nnx.RngCount, self.wrt, nnx.BatchStat, ...)
        graphdef, keys, draws, params, batch_stats, others = parts
        return graphdef, keys, {i: params.get(i, nnx.State({})) for i in objects}, Variables(batch_stats, others, draws)

    def _joined(self, params: Places) -> nnx.State:
        return nnx.State({i: params[i].raw_mapping for i in self.objects if params.get(i)})


def _next_key(key: jax.Array, count: jax.Array) -> jax.Array:
    return jax.vmap(_next_key)(key, jnp.broadcast_to(count, key.shape)) if key.ndim else jax.random.fold_in(key, count)


def _identical(before: PyTree, after: PyTree) -> bool:
    return all(map(operator.is_, jax.tree.leaves(before), jax.tree.leaves(after)))


def _paths(objects: Places) -> set[str]:
    return {".".join(map(str, path[1:])) for path, _ in nnx.to_flat_state(nnx.state(objects))}
