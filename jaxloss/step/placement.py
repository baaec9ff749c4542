"""What is split over which mesh axis: as JAX's types say, or else as the caller declares."""

from collections.abc import Hashable

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jaxloss.core import mesh
from jaxloss.core.types import Axes, AxisName, PyTree
from jaxloss.step.cut import Rows


class Placement:
    """Where a step's arguments lie. Untracked axes of one device are left out: nothing can differ along them.

    Attributes:
      named: the axes to reduce over.
      batch_axes: the axes that split the batch.
      untracked: the axes in scope along which JAX does not know what varies.
      param_specs, batch_specs: for each leaf, the axes that the caller says split it.
      shards: for each parameter, the axes that split it. One typed as varying is a gathered copy if its spec says so.
      unconfirmed: for each parameter, the axes along which it is a copy although its type does not say so.
    """

    def __init__(
        self, params: PyTree, batch: PyTree, axis_name: AxisName, param_specs: PyTree, batch_specs: PyTree
    ) -> None:
        self.param_specs = _axes_of_each("param_specs", param_specs, "the gradients' tree", params)
        self.batch_specs = of_batch = _axes_of_each("batch_specs", batch_specs, "batch", batch)
        named = mesh.named_axes(axis_name) if axis_name is not None or of_batch else mesh.split_axes(batch, None)
        unknown = mesh.untracked(mesh.union(named, mesh.manual_axes(), *of_batch or ()))
        untracked = tuple(axis for axis in unknown if lax.axis_size(axis) > 1)
        batch_axes = mesh.varying_axes(batch) + mesh.among(untracked, mesh.union(*of_batch or [named]))
        named = batch_axes if axis_name is None else mesh.without(named, mesh.without(unknown, untracked))
        if left_out := mesh.without(mesh.among(batch_axes, untracked), named):
            raise ValueError(
                f"batch_specs splits the batch over {left_out}, which axis_name leaves out. Pass "
                f"axis_name={named + left_out}. If each device there is to get a result of its own, take the axis out "
                "of batch_specs instead."
            )
        self.axis_name, self.named, self.batch_axes, self.untracked = axis_name, named, batch_axes, untracked
        self.on_mesh = bool(mesh.manual_axes() or named)
        varying = list(map(mesh.varying_axes, jax.tree.leaves(params)))
        may_vary = [untracked + axes for axes in varying]
        self.shards = list(map(mesh.among, may_vary, self.param_specs or varying))
        self.unconfirmed = list(map(mesh.without, may_vary, self.shards))

    def split_rows(self, arrays: Rows, axis: Hashable) -> list[bool]:
        """Whether `axis` splits each of the batch's `arrays`. Without specs, a named axis is said to split them all."""
        declared = self.batch_specs or [self.batch_axes] * len(arrays)
        return [
            axis in (axes if axis in self.untracked else mesh.varying_axes(x))
            for x, axes in zip(arrays, declared, strict=True)
            if x is not None
        ]


def for_each_leaf(name: str, prefix: PyTree, tree_name: str, tree: PyTree) -> list[object]:
    """What the argument `name`, a prefix of `tree`, holds for each leaf."""
    structure: PyTree
    values, structure = jax.tree.flatten(prefix, is_leaf=lambda node: node is None)
    try:
        parts = structure.flatten_up_to(tree)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a prefix of {tree_name}: {error}") from None
    return [value for value, part in zip(values, parts, strict=True) for _ in jax.tree.leaves(part)]


def _axes_of_each(name: str, specs: PyTree, tree_name: str, tree: PyTree) -> list[Axes] | None:
    if specs is None:
        return None
    found = []
    for spec in for_each_leaf(name, specs, tree_name, tree):
        if not isinstance(spec, PartitionSpec | None):
            raise TypeError(f"{name} holds {spec!r}, but must hold PartitionSpecs.")
        axes = () if spec is None else tuple(jax.tree.leaves(spec.partitions))
        # The same step may run under plain jit too, where arrays are global and specs say nothing.
        found.append(mesh.named_axes(axes, name) if mesh.manual_axes() else mesh.in_scope(axes))
    return found
