"""Ways to apply a function of one pytree over the axes that ``vmap`` has put in front of its leaves."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxloss.core.types import PyTree

Shaped: TypeAlias = jax.Array | jax.ShapeDtypeStruct | jax.core.ShapedArray
Levels: TypeAlias = tuple[tuple[bool, ...], ...]
"""For each ``vmap``, outermost first, which leaves have an axis for it."""


def batch_shape(levels: Levels, leaves: Sequence[Shaped]) -> tuple[int, ...]:
    def size(depth: int, leaf: int) -> int:
        return leaves[leaf].shape[sum(level[leaf] for level in levels[:depth])]

    return tuple(size(depth, level.index(True)) for depth, level in enumerate(levels))


def vectorized(function: Callable[[PyTree], PyTree], levels: Levels) -> Callable[[PyTree], PyTree]:
    """All elements at once, by ``jax.vmap``."""
    if not levels:
        return function

    def mapped(inputs: PyTree) -> PyTree:
        axes = jax.tree.unflatten(jax.tree.structure(inputs), [0 if flag else None for flag in levels[0]])
        return jax.vmap(vectorized(function, levels[1:]), (axes,))(inputs)

    return mapped


def one_by_one(function: Callable[[PyTree], PyTree], levels: Levels) -> Callable[[PyTree], PyTree]:
    """In a loop, for a function that fills the device by itself."""
    if not levels:
        return function
    # custom_vmap traces its function twice, and jit spares the second time.
    return vectorized(jax.custom_batching.sequential_vmap(jax.jit(one_by_one(function, levels[1:]))), levels[:1])


def as_groups(function: Callable[[PyTree], PyTree], levels: Levels) -> Callable[[PyTree], PyTree]:
    """In one call, to a function whose inputs and results all start with one axis of groups."""

    def mapped(inputs: PyTree) -> PyTree:
        batch = batch_shape(levels, jax.tree.leaves(inputs))
        inputs = vectorized(lambda inputs: inputs, levels)(inputs)  # gives every leaf every axis
        results = function(jax.tree.map(lambda x: jnp.reshape(x, (math.prod(batch), *x.shape[len(batch) :])), inputs))
        return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), results)

    return mapped
