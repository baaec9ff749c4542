"""Combining the gradients of pieces: by a float32 sum, or by a maximum for the state of FP8 scaling."""

import itertools

import jax
import jax.numpy as jnp
from jax import P, lax

from jaxloss.core import mesh
from jaxloss.core.checks import accumulation_dtype, spoil
from jaxloss.core.types import Axes, PyTree
from jaxloss.step.backward import OTHER, Backward
from jaxloss.step.placement import for_each_leaf
from jaxloss.step.probe import Probe

_COLLECTION = "_overwrite_with_gradient"  # Linen's, and the name of the variable type that NNX makes for it
_MARKER_TYPES = {_COLLECTION, "OverwriteWithGradient", "CustomGradientAccumulation"}  # the others are Haliax's


class Accumulator:
    """The running gradient of `params`, as a list of arrays.

    Where a parameter is `overwritten`, its "gradient" is its next value, which is made of the largest magnitudes seen.

    Attributes:
      params: the parameters to differentiate by. They are typed as varying over `batch_axes`, which leaves the sum over
        those to `finish`. Overwritten ones vary over all `axes` and like their layer, so that autodiff never sums them.
    """

    def __init__(self, params: PyTree, batch_axes: Axes, axes: Axes, overwrite: PyTree = None) -> None:
        leaves, self._structure = jax.tree.flatten(params)
        self._given, self.overwritten = list(map(jnp.asarray, leaves)), _overwritten(params, overwrite)
        layers = _layer_axes(params, self.overwritten) if any(self.overwritten) else [()] * len(leaves)
        self._typed = [
            mesh.vary(leaf, mesh.union(batch_axes, axes, layer) if flag else batch_axes)
            for leaf, flag, layer in zip(leaves, self.overwritten, layers, strict=True)
        ]
        self.params = jax.tree.unflatten(self._structure, self._typed)

    def check(self, probe: Probe) -> None:
        """Refuse to sum a "gradient" that is not a multiple of the loss's cotangent."""
        if (jaxpr := probe.backward(self.params)) is None:
            return
        leaves = zip(jax.tree.leaves_with_path(self.params), Backward(jaxpr).gradients, self.overwritten, strict=True)
        if paths := [jax.tree_util.keystr(path) for (path, _), fact, marked in leaves if fact & OTHER and not marked]:
            raise ValueError(
                f"A custom gradient gives params{paths[0]} a value that does not come from the loss's cotangent, so a "
                f"sum over pieces would repeat it (leaves like it: {len(paths)}). If it is the leaf's next value, as "
                "for FP8 scales, pass overwrite=, a prefix of params that is True there: overwrite=(False, True) for "
                "(weights, fp8_state). If it is the gradient of another loss, return that loss as a term."
            )

    def start(self) -> list[jax.Array]:
        def zeros(param: jax.Array) -> jax.Array:
            if (sharding := jax.typeof(param).sharding).spec.reduced:  # each device then keeps its own part of the sum
                unreduced = P(*sharding.spec.partitions, unreduced=sharding.spec.reduced)
                return jnp.zeros(param.shape, _widen(param).dtype, out_sharding=sharding.update(spec=unreduced))
            return _tied_to(jnp.zeros_like(_widen(param)), param)

        return [zeros(x) - jnp.inf if flag else zeros(x) for x, flag in zip(self._typed, self.overwritten, strict=True)]

    def add(self, totals: list[jax.Array] | None, gradients: PyTree) -> list[jax.Array]:
        parts = list(map(_widen, jax.tree.leaves(gradients)))
        if totals is None:
            return parts
        return [
            jnp.maximum(total, part) if flag else total + part
            for total, part, flag in zip(totals, parts, self.overwritten, strict=True)
        ]

    def finish(self, totals: list[jax.Array], axes: list[Axes], valid: jax.Array | bool) -> PyTree:
        """The gradient, with each leaf reduced over its `axes`, in the dtypes of `params`. It is NaN unless `valid`."""

        def of_leaf(total: jax.Array, axes: Axes, param: jax.Array, is_overwritten: bool) -> jax.Array:
            if (sharding := jax.typeof(total).sharding).spec.unreduced:
                total = jax.reshard(total, sharding.update(spec=P(*sharding.spec.partitions)))
            if axes and lax.axis_size(axes) == 1:  # XLA fails on such a psum where shard_map leaves it other axes
                total = lax.all_gather(total[None], axes, tiled=True, to="invarying").squeeze(0)
            elif not is_overwritten:
                total = mesh.psum(total, axes)
            elif axes := mesh.union(axes, mesh.without(mesh.varying_axes(total), mesh.varying_axes(param))):
                total = lax.pmax(mesh.vary(total, axes), axes)
            return _tied_to(spoil(total, valid), param).astype(param.dtype)

        return jax.tree.unflatten(self._structure, map(of_leaf, totals, axes, self._given, self.overwritten))


def _overwritten(params: PyTree, overwrite: PyTree) -> list[bool]:
    """For each leaf, whether the caller, Flax or Haliax marks it."""

    def is_marker(node: object) -> bool:
        return any(kind.__name__ in _MARKER_TYPES for kind in type(node).__mro__)

    marked = [
        is_marker(node) or _COLLECTION in map(_name, path)
        for path, node in jax.tree.leaves_with_path(params, is_leaf=is_marker)
        for _ in jax.tree.leaves(node)
    ]
    declared = for_each_leaf("overwrite", overwrite, "the gradients' tree", params)
    if bad := [flag for flag in declared if not isinstance(flag, bool | None)]:
        raise TypeError(f"overwrite holds {bad[0]!r}, but must hold booleans.")
    return [by_type or bool(flag) for by_type, flag in zip(marked, declared, strict=True)]


def _layer_axes(params: PyTree, overwritten: list[bool]) -> list[Axes]:
    """For each leaf, the axes that the ordinary parameters of the nearest enclosing layer vary over."""
    paths, leaves = zip(*jax.tree.leaves_with_path(params), strict=True)
    # Linen keeps a layer's variables at one path in each collection.
    names = [tuple(key for key in path if _name(key) not in (_COLLECTION, "params")) for path in paths]
    layers: dict[tuple, Axes] = {}
    for name, leaf in itertools.compress(zip(names, leaves, strict=True), [not x for x in overwritten]):
        for depth in range(len(name)):
            layers[name[:depth]] = mesh.union(layers.get(name[:depth], ()), mesh.varying_axes(leaf))
    return [next((layers[name[:n]] for n in reversed(range(len(name))) if name[:n] in layers), ()) for name in names]


def _name(key: object) -> str:
    return str(getattr(key, "key", getattr(key, "name", key)))


def _widen(x: jax.Array) -> jax.Array:
    return jnp.asarray(x, accumulation_dtype(jax.typeof(x).dtype))


def _tied_to(x: jax.Array, param: jax.Array) -> jax.Array:
    """`x`, tied to `param` by a select that never takes it, so that the compiler gives them one Auto sharding."""
    if not isinstance(param, jax.core.Tracer):
        return x
    device_mesh = jax.typeof(param).sharding.mesh  # empty also where only jit's in_shardings name a mesh
    if not (jax.device_count() > 1 if device_mesh.empty else mesh.has_auto_axes(device_mesh)):
        return x
    # Without the barrier, the GPU compiler folds the select away before it propagates shardings.
    return jnp.where(lax.optimization_barrier(False), _widen(lax.stop_gradient(param)), x)
