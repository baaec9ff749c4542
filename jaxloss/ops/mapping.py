"""Ways to apply a function of arrays over the axes that ``vmap`` has put in front of them."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxloss.core.types import PyTree

Shaped: TypeAlias = jax.Array | jax.ShapeDtypeStruct | jax.core.ShapedArray
Levels: TypeAlias = tuple[tuple[bool, ...], ...]
"""For each ``vmap``, outermost first, which arguments have an axis for it."""


def batch_shape(levels: Levels, leaves: Sequence[Shaped]) -> tuple[int, ...]:
    mapped = [level.index(True) for level in levels]  # a leaf that has each axis
    return tuple(leaves[i].shape[sum(outer[i] for outer in levels[:depth])] for depth, i in enumerate(mapped))


def vectorized(function: Callable[..., PyTree], levels: Levels) -> Callable[..., PyTree]:
    """All elements at once, by ``jax.vmap``."""
    for level in reversed(levels):
        function = jax.vmap(function, tuple(0 if flag else None for flag in level))
    return function


def one_by_one(function: Callable[..., PyTree], levels: Levels) -> Callable[..., PyTree]:
    """In a loop, for a function that fills the device by itself."""
    if not levels:
        return function
    # custom_vmap traces its function twice, and jit spares the second time.
    return vectorized(jax.custom_batching.sequential_vmap(jax.jit(one_by_one(function, levels[1:]))), levels[:1])


def as_groups(function: Callable[..., PyTree], levels: Levels) -> Callable[..., PyTree]:
    """In one call, to a function whose inputs and results all start with one axis of groups."""

    def mapped(*arrays: jax.Array) -> PyTree:
        batch = batch_shape(levels, arrays)
        arrays = vectorized(lambda *arrays: arrays, levels)(*arrays)  # gives every array every axis
        results = function(*(jnp.reshape(x, (math.prod(batch), *x.shape[len(batch) :])) for x in arrays))
        return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), results)

    return mapped
