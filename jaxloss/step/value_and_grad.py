"""The loss and gradient of a whole batch, from its pieces."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxloss.core.checks import as_int
from jaxloss.core.mesh import AxisName
from jaxloss.step.cut import cut
from jaxloss.step.devices import batch_axes
from jaxloss.step.models import as_model
from jaxloss.step.sweeps import Outcome, Sweeps
from jaxloss.step.terms import loss_terms


def value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    microbatches: int = 1,
    axis_name: AxisName = None,
    has_aux: bool = False,
    wrt: Any = None,
) -> Callable[..., Any]:
    """Like ``jax.value_and_grad``, with a result that does not depend on the cut into micro-batches and devices.

    A first sweep over the micro-batches gathers the counts, and compiles to almost nothing when they depend only on
    labels. A second accumulates gradients in float32. With one micro-batch there is one sweep.

    Args:
      loss_fn: ``loss_fn(params, microbatch, *args)`` returns a `PartialLoss` or a pytree of them, which are summed.
      microbatches: how many pieces to cut each device's rows into.
      axis_name: the mesh axes to average over; by default, the ``shard_map`` axes that split the batch. ``pmap`` and
        ``check_vma=False`` need them named, and the parameters replicated over them. ``()`` gives the local result.
      has_aux: `loss_fn` returns ``(terms, aux)``. `PartialLoss` leaves of ``aux`` come back merged over the whole
        batch, and other leaves stacked per micro-batch.
      wrt: for a Flax NNX module, the filter of variables to differentiate; ``nnx.Param`` by default.

    Returns:
      ``step(params, batch, *args, rng=None, totals=None)``, giving ``(loss, grads)`` or ``((loss, aux), grads)``.
      Every leaf of ``batch`` is cut on axis 0; ``args`` are neither cut nor differentiated. Given ``rng``, `loss_fn`
      gets ``rng=``, a key of its own per micro-batch and batch shard. Given ``totals``, the terms merged over a larger
      batch, the step returns this piece's share of that batch's loss and gradient.

    >>> import jaxloss
    >>> def loss_fn(w, batch):
    ...     return jaxloss.masked_mean(w * batch, batch > 0)
    >>> batch = jax.numpy.array([[4.0, 0.0, 0.0], [1.0, 1.0, 1.0]])
    >>> print(*value_and_grad(loss_fn, microbatches=2)(1.0, batch))
    1.75 1.75
    """
    microbatches = as_int("microbatches", microbatches, minimum=1)

    def step(params: Any, batch: Any, *args: Any, rng: jax.Array | None = None, totals: Any = None) -> Any:
        if rng is not None and not hasattr(rng, "dtype"):
            raise TypeError(f"rng is {rng!r}, but must be a key, such as jax.random.key(0).")
        model = as_model(params, wrt)
        axes = batch_axes(batch, axis_name)
        piece = cut(batch, microbatches)

        def evaluate(params: Any, state: Any, index: jax.Array) -> Outcome:
            def own_key(key: jax.Array) -> jax.Array:
                key = jax.random.fold_in(key, index)
                return jax.random.fold_in(key, lax.axis_index(axes)) if axes else key

            options = {} if rng is None else {"rng": own_key(rng)}
            output, *after = model.call(lambda p: loss_fn(p, piece(index), *args, **options), params, state, own_key)
            if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
                raise TypeError(f"With has_aux, loss_fn must return (terms, aux), not a {type(output).__name__}.")
            terms, aux = output if has_aux else (output, None)
            return Outcome(loss_terms("loss_fn's result", terms), aux, *after)

        given = None if totals is None else loss_terms("totals", totals)
        loss, aux, grads = Sweeps(model, evaluate, microbatches, axes, axis_name).run(given)
        return ((loss, aux) if has_aux else loss), grads

    return step
