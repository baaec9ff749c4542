"""A Flax NNX module as a `Model`. Only a step that is given one imports this file."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxloss.core import mesh
from jaxloss.core.mesh import Axes
from jaxloss.step.models import Model


class NnxModel(Model):
    def __init__(self, module: Any, wrt: Any) -> None:
        self.module, self.wrt = module, wrt
        self.graph, self.keys, self.counts, self.params, *state = self.split(module)
        self.state = tuple(state)
        self.rewrites_state = False
        if not jax.tree.leaves(self.params):
            raise ValueError(f"wrt={wrt!r} selects none of the module's variables.")

    def split(self, module: Any) -> Any:
        return nnx.split(module, nnx.RngKey, nnx.RngCount, self.wrt, nnx.BatchStat, ...)

    def call(
        self, function: Callable[[Any], Any], params: Any, state: Any, own_key: Callable[[jax.Array], jax.Array]
    ) -> tuple[Any, Any, Any]:
        # Each stream is replaced by one seeded with its next key, so a step uses one key up however many it draws.
        keys, structure = jax.tree.flatten(self.keys)
        fresh = [_next_key(own_key, *stream) for stream in zip(keys, jax.tree.leaves(self.counts), strict=True)]
        module = nnx.merge(self.graph, jax.tree.unflatten(structure, fresh), self.counts, params, *state, copy=True)
        output = function(module)
        graph, _, _, new_params, *new_state = self.split(module)
        if graph != self.graph:
            added = sorted(_paths(module) - _paths(self.module))
            raise ValueError(
                f"loss_fn changed the module's structure or attributes (added variables: {added}), which cannot be "
                "carried across micro-batches. Take sown values out with nnx.pop or nnx.capture, and call train() or "
                "eval() before the step."
            )
        self.rewrites_params |= not _identical(params, new_params)
        self.rewrites_state |= not _identical(state, new_state)
        return output, tuple(new_state), new_params if self.rewrites_params else ()

    def commit(self, state: Any, params: Any, untracked_axes: Axes) -> None:
        def average(new: jax.Array, old: jax.Array) -> jax.Array:
            axes = mesh.without(mesh.varying_axes(new), mesh.varying_axes(old)) + untracked_axes
            return lax.pmean(new, axes) if axes and jnp.issubdtype(new.dtype, jnp.floating) else new

        nnx.update(self.module, jax.tree.map(lambda count: count + 1, self.counts))
        if self.rewrites_state:
            batch_stats, others = state
            nnx.update(self.module, jax.tree.map(average, batch_stats, self.state[0]), others)
        if self.rewrites_params:
            nnx.update(self.module, params)


def _next_key(own_key: Callable[[jax.Array], jax.Array], key: jax.Array, count: jax.Array) -> jax.Array:
    if key.ndim:  # scanned layers hold a stream each
        return jax.vmap(lambda *stream: _next_key(own_key, *stream))(key, jnp.broadcast_to(count, key.shape))
    return own_key(jax.random.fold_in(key, count))


def _identical(before: Any, after: Any) -> bool:
    """False also after ``nnx.remat`` or ``nnx.jit``, which hand every variable back, changed or not."""
    return all(map(operator.is_, jax.tree.leaves(before), jax.tree.leaves(after)))


def _paths(module: Any) -> set[str]:
    return {".".join(map(str, path)) for path, _ in nnx.to_flat_state(nnx.state(module))}
