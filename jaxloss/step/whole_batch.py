"""What a function returns for a whole batch, from its pieces."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.core import mesh
from jaxloss.core.checks import as_int, spoil
from jaxloss.core.partial_loss import map_tallies, refuse_stacked
from jaxloss.core.reductions import masked_sum
from jaxloss.core.tally import Peak
from jaxloss.core.term_trees import Terms, is_term
from jaxloss.core.types import AxisName, PyTree
from jaxloss.step.cut import Cut, interleave
from jaxloss.step.devices import Reduction
from jaxloss.step.models import Model
from jaxloss.step.passes import Passes
from jaxloss.step.placement import Placement
from jaxloss.step.replay import differentiable_sweep

_NO_ROWS = (
    ". For a sum or a mean over rows, return a term, such as masked_sum(values). Compute whatever does not depend on "
    "the rows outside fn."
)


def whole_batch(
    fn: Callable[..., PyTree],
    *,
    microbatches: int = 1,
    axis_name: AxisName = None,
    param_specs: PyTree = None,
    batch_specs: PyTree = None,
    overwrite: PyTree = None,
) -> Callable[..., PyTree]:
    """What `fn` would return for the uncut batch of all devices, computed one micro-batch at a time.

    Any loss of the results is independent of the cut under ``jax.grad`` or ``nnx.grad``, even one that compares rows.
    The backward pass runs each micro-batch again with the same keys, and accumulates gradients in float32.

    Args:
      fn: ``fn(params, microbatch, *args, **kwargs)`` returns a pytree of terms, and of arrays whose axis 0 runs over
        the micro-batch's rows. It must treat each row by itself.
      microbatches: how many pieces to cut each device's rows into.
      axis_name: the mesh axes that split the batch, in the order of its ``in_specs``. The default is as for
        `value_and_grad`, in the mesh's order.
      param_specs: as for `value_and_grad`.
      batch_specs: as for `value_and_grad`. Arrays are gathered only over the axes that it gives to the rows, so pass it
        where another axis splits the length of an array that `fn` returns.
      overwrite: as for `value_and_grad`.

    Returns:
      ``g(params, batch, *args, rng=None, **kwargs)``, whose arguments are those of a step. Terms come back merged, and
      arrays with the whole batch's rows in order. Inside ``shard_map``, every device gets them all.

    Examples:
      >>> import jaxloss
      >>> def variance(w, batch):
      ...     return jaxloss.whole_batch(lambda w, rows: w * rows, microbatches=2)(w, batch).var()
      >>> print(*jax.value_and_grad(variance)(1.0, jnp.array([0.0, 4.0, 0.0, 4.0])))
      4.0 8.0
    """
    microbatches = as_int("microbatches", microbatches, minimum=1)

    def of_whole_batch(
        params: PyTree, batch: PyTree, *args: object, rng: jax.Array | None = None, **kwargs: object
    ) -> PyTree:
        model, cut = Model(params, args, kwargs, rng), Cut(batch, microbatches)
        placement = Placement(model.params, batch, axis_name, param_specs, batch_specs)
        passes = Passes(fn, model, cut, placement, functools.partial(_with_a_term_for_each, cut))
        reduction = Reduction(passes, passes.probe if microbatches > 1 or placement.on_mesh else None)

        results = passes.finish(differentiable_sweep(passes, reduction, batch, overwrite))
        valid = reduction.inputs_agree(model.params, cut.arrays)
        row_axes = mesh.among(_row_axes(batch, batch_specs, placement), reduction.axes)

        def join(path: jax.tree_util.KeyPath, stack: PyTree) -> PyTree:
            if is_term(stack):
                stack = map_tallies(stack, lambda tally: lax.stop_gradient(tally) if isinstance(tally, Peak) else tally)
                return spoil(reduction.total_metric(_name(path), stack), valid)
            whole = interleave(stack)
            for axis in reversed(mesh.without(row_axes, reduction.copies.get(_name(path), ()))):
                if batch_specs is None and reduction.along[axis].sends_rows and lax.axis_size(axis) > 1:
                    raise ValueError(
                        f"{_name(path)} differs along {axis!r}, over which fn communicates, so that axis could split "
                        "the rows or each row's length. Pass the batch's in_specs as batch_specs=, such as "
                        f"P({axis!r}) for the rows or P(None, {axis!r}) for the length."
                    )
                whole = lax.all_gather(whole, axis, tiled=True, to="varying" if mesh.untracked([axis]) else "invarying")
            return spoil(whole, valid)

        return jax.tree.map_with_path(join, results, is_leaf=is_term)

    return of_whole_batch


def _with_a_term_for_each(cut: Cut, results: PyTree) -> tuple[Terms, PyTree]:
    """`results`, and each as a term. The step's checks read terms, so an array is held to the rules of its sum."""
    terms = {}
    for path, leaf in jax.tree.leaves_with_path(results, is_leaf=is_term):
        if is_term(leaf):
            refuse_stacked(leaf)
        else:
            cut.check_result(_name(path), leaf, _NO_ROWS)
        terms[_name(path)] = leaf if is_term(leaf) else masked_sum(jnp.real(leaf))
    return terms, results


def _row_axes(batch: PyTree, batch_specs: PyTree, placement: Placement) -> mesh.Axes:
    """The mesh axes that split the batch's rows, outermost first. One that leaves some leaf whole does not."""
    if specs := jax.tree.leaves(batch_specs):
        return tuple(jax.tree.leaves(specs[0].partitions[:1]))
    split = [mesh.varying_axes(leaf) + placement.untracked for leaf in jax.tree.leaves(batch) if jnp.ndim(leaf)]
    return functools.reduce(mesh.among, split, placement.named)


def _name(path: jax.tree_util.KeyPath) -> str:
    return f"fn's result{jax.tree_util.keystr(path)}"
