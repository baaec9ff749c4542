"""Combining the gradients of pieces: by a float32 sum, or by a maximum for the state of FP8 scaling."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.core import mesh
from jaxloss.core.checks import accumulation_dtype, nan_unless
from jaxloss.core.mesh import Axes


class Accumulator:
    """The running gradient of `params`, as a list of arrays.

    Where a parameter is `overwritten`, its "gradient" is its next value, which is made of the largest magnitudes seen.

    Attributes:
      params: the parameters to differentiate by. They are typed as varying over `batch_axes`, which leaves the sum over
        those to `finish`. Overwritten ones vary over all `axes` and like their layer, so that autodiff never sums them.
    """

    def __init__(self, params: Any, batch_axes: Axes, axes: Axes) -> None:
        leaves, self._structure = jax.tree.flatten(params)
        self._given, self._overwritten = list(map(jnp.asarray, leaves)), overwritten(params)
        layers = _layer_axes(params) if any(self._overwritten) and mesh.manual_axes() else [()] * len(leaves)
        self._typed = [
            mesh.vary(leaf, mesh.union(batch_axes, axes, layer) if flag else batch_axes)
            for leaf, flag, layer in zip(leaves, self._overwritten, layers, strict=True)
        ]
        self.params = jax.tree.unflatten(self._structure, self._typed)

    def start(self) -> list[jax.Array]:
        return [
            _tied_to(jnp.full_like(_widen(param), -jnp.inf if flag else 0), param)
            for param, flag in zip(self._typed, self._overwritten, strict=True)
        ]

    def add(self, totals: list[jax.Array] | None, gradients: Any) -> list[jax.Array]:
        parts = list(map(_widen, jax.tree.leaves(gradients)))
        if totals is None:
            return parts
        return [
            jnp.maximum(total, part) if flag else total + part
            for total, part, flag in zip(totals, parts, self._overwritten, strict=True)
        ]

    def finish(self, totals: list[jax.Array], axes: list[Axes], valid: jax.Array | bool) -> Any:
        """The gradient, with each leaf reduced over its `axes`, in the dtypes of `params`. It is NaN unless `valid`."""

        def of_leaf(total: jax.Array, axes: Axes, param: jax.Array, is_overwritten: bool) -> jax.Array:
            if not is_overwritten:
                total = mesh.psum(total, axes)
            elif axes := mesh.union(axes, mesh.without(mesh.varying_axes(total), mesh.varying_axes(param))):
                total = lax.pmax(mesh.vary(total, axes), axes)
            return _tied_to(spoil(total, valid), param).astype(param.dtype)

        return jax.tree.unflatten(self._structure, map(of_leaf, totals, axes, self._given, self._overwritten))


def spoil(x: jax.Array, valid: jax.Array | bool) -> jax.Array:
    """`x`, or NaN unless `valid`. Integers stay as they are."""
    return x if valid is True or not jnp.issubdtype(x.dtype, jnp.inexact) else x * nan_unless(valid, x.dtype)


def overwritten(params: Any) -> list[bool]:
    """For each leaf, whether it is in Flax's ``_overwrite_with_gradient`` collection, as Linen or NNX holds it."""

    def is_marked_variable(node: Any) -> bool:
        return any(_is_marker(kind.__name__) for kind in type(node).__mro__)

    return [
        is_marked_variable(node) or any(map(_is_marker, path))
        for path, node in jax.tree.leaves_with_path(params, is_leaf=is_marked_variable)
        for _ in jax.tree.leaves(node)
    ]


def _layer_axes(params: Any) -> list[Axes]:
    """For each leaf, the axes that the ordinary parameters of the nearest enclosing layer vary over."""
    paths, leaves = zip(*jax.tree.leaves_with_path(params), strict=True)
    # Linen keeps a layer's variables at one path in each collection.
    names = [tuple(key for key in path if not _is_marker(key) and _name(key) != "params") for path in paths]
    layers: dict[tuple, Axes] = {}
    for name, leaf in itertools.compress(zip(names, leaves, strict=True), [not x for x in overwritten(params)]):
        for depth in range(len(name)):
            layers[name[:depth]] = mesh.union(layers.get(name[:depth], ()), mesh.varying_axes(leaf))
    return [next((layers[name[:n]] for n in reversed(range(len(name))) if name[:n] in layers), ()) for name in names]


def _name(key: Any) -> str:
    return str(getattr(key, "key", getattr(key, "name", key)))


def _is_marker(key: Any) -> bool:
    return _name(key).replace("_", "").lower() == "overwritewithgradient"


def _widen(x: Any) -> jax.Array:
    return jnp.asarray(x, accumulation_dtype(jax.typeof(x).dtype))


def _tied_to(x: jax.Array, param: Any) -> jax.Array:
    """`x`, tied to `param` by a select that never takes it, so that the compiler gives them one Auto sharding."""
    if not isinstance(param, jax.core.Tracer):
        return x
    device_mesh = jax.typeof(param).sharding.mesh  # empty also where only jit's in_shardings name a mesh
    if not (jax.device_count() > 1 if device_mesh.empty else mesh.has_auto_axes(device_mesh)):
        return x
    # Without the barrier, the GPU compiler folds the select away before it propagates shardings.
    return jnp.where(lax.optimization_barrier(False), _widen(lax.stop_gradient(param)), x)
