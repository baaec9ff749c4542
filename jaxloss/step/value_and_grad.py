"""The loss and gradient of a whole batch, from its pieces."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxloss.core.checks import as_int
from jaxloss.core.mesh import Axes, AxisName
from jaxloss.step.cut import Cut
from jaxloss.step.devices import batch_axes
from jaxloss.step.models import Model
from jaxloss.step.probe import Inputs, Outcome
from jaxloss.step.rows import check_rows
from jaxloss.step.sweeps import Sweeps
from jaxloss.step.terms import loss_terms


def value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    microbatches: int = 1,
    axis_name: AxisName = None,
    has_aux: bool = False,
    wrt: Any = None,
    param_specs: Any = None,
) -> Callable[..., Any]:
    """Like ``jax.value_and_grad``, with a result that does not depend on the cut into micro-batches and devices.

    A first sweep over the micro-batches gathers the counts, and compiles to almost nothing when they depend only on
    labels. A second accumulates gradients in float32. With one micro-batch there is one sweep.

    Args:
      loss_fn: ``loss_fn(params, microbatch, *args, **kwargs)`` returns a `PartialLoss` or a pytree of them, which are
        summed.
      microbatches: how many pieces to cut each device's rows into.
      axis_name: the mesh axes to average over; by default, the ``shard_map`` axes that split the batch. ``pmap`` and
        ``check_vma=False`` need them named. ``()`` gives the local result.
      has_aux: `loss_fn` returns ``(terms, aux)``. `PartialLoss` leaves of ``aux`` come back merged over the whole
        batch, `per_row` leaves in the batch's row order, and other leaves stacked per micro-batch.
      wrt: the filter of variables to differentiate in Flax NNX modules; ``nnx.Param`` by default.
      param_specs: the ``in_specs`` of the parameters, as a prefix of the gradients' tree. It is read only under
        ``pmap`` and ``check_vma=False``, and needed there only for tensor-parallel layers, experts and pipelines.

    Returns:
      ``step(params, batch, *args, rng=None, totals=None, **kwargs)``, giving ``(loss, grads)`` or
      ``((loss, aux), grads)``.

      - ``params`` is a pytree of arrays, NNX modules and Equinox modules.
      - Every leaf of ``batch`` is cut on axis 0. ``args`` and ``kwargs`` are neither cut nor differentiated.
      - Given ``rng``, `loss_fn` gets ``rng=``: a key of its own for each micro-batch and batch shard.
      - Given ``totals``, the terms merged over a larger batch, the step returns this piece's share of that batch's loss
        and gradient.

    Examples:
      >>> import jaxloss
      >>> def loss_fn(w, batch):
      ...     return jaxloss.masked_mean(w * batch, batch > 0)
      >>> batch = jax.numpy.array([[4.0, 0.0, 0.0], [1.0, 1.0, 1.0]])
      >>> print(*value_and_grad(loss_fn, microbatches=2)(1.0, batch))
      1.75 1.75
    """
    microbatches = as_int("microbatches", microbatches, minimum=1)

    def step(params: Any, batch: Any, *args: Any, rng: Any = None, totals: Any = None, **kwargs: Any) -> Any:
        if rng is not None and not hasattr(rng, "dtype"):
            raise TypeError(f"rng is {rng!r}, but must be a key, such as jax.random.key(0).")
        given = None if totals is None else loss_terms("totals", totals)
        model, cut = Model(params, (args, kwargs), wrt), Cut(batch, microbatches)

        def evaluate(axes: Axes, inputs: Inputs) -> Outcome:
            def own_key(key: jax.Array) -> jax.Array:
                key = jax.random.fold_in(key, inputs.microbatch)
                return jax.random.fold_in(key, lax.axis_index(axes)) if axes else key

            def call(params: Any, arguments: tuple[tuple, dict]) -> Any:
                keys = {} if rng is None else {"rng": own_key(rng)}
                return loss_fn(params, cut.as_batch(inputs.rows), *arguments[0], **arguments[1], **keys)

            output, *after = model.call(call, inputs.params, inputs.state, own_key)
            if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
                raise TypeError(f"With has_aux, loss_fn must return (terms, aux), not a {type(output).__name__}.")
            terms, aux = output if has_aux else (output, None)
            check_rows(aux, inputs.rows)
            return Outcome(loss_terms("loss_fn's result", terms), aux, *after)

        def planned(axes: Axes) -> Sweeps:
            sweeps = Sweeps(model, cut, functools.partial(evaluate, axes))
            sweeps.plan(axes, axis_name, param_specs, has_totals=given is not None)
            # A named axis may turn out to split a vocabulary instead, and its devices must then share their keys.
            return sweeps if sweeps.reduction.batch_axes == axes else planned(sweeps.reduction.batch_axes)

        loss, aux, grads = planned(batch_axes(batch, axis_name)).run(given)
        return ((loss, aux) if has_aux else loss), grads

    return step
