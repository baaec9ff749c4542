"""The loss and gradient of a whole batch, from its pieces."""

import functools
from collections.abc import Callable

import jax

from jaxloss.core.checks import as_int
from jaxloss.core.partial_loss import refuse_stacked
from jaxloss.core.term_trees import Terms, is_term, map_terms, named
from jaxloss.core.types import AxisName, PyTree
from jaxloss.step.cut import Cut
from jaxloss.step.models import Model
from jaxloss.step.passes import Passes
from jaxloss.step.placement import Placement
from jaxloss.step.sweeps import Sweeps


def value_and_grad(
    loss_fn: Callable[..., PyTree],
    *,
    microbatches: int = 1,
    axis_name: AxisName = None,
    has_aux: bool = False,
    wrt: object = None,
    param_specs: PyTree = None,
    batch_specs: PyTree = None,
    overwrite: PyTree = None,
) -> Callable[..., tuple[PyTree, PyTree]]:
    """Like ``jax.value_and_grad``, with a result that does not depend on the cut into micro-batches and devices.

    A first sweep over the micro-batches gathers the counts, and compiles to almost nothing when they depend only on
    labels. A second accumulates gradients in float32. With one micro-batch there is one sweep.

    Args:
      loss_fn: ``loss_fn(params, microbatch, *args, **kwargs)`` returns a `PartialLoss` or a pytree of them, which are
        summed. Two terms go in a list or a dict, since a tuple of two could mean ``(terms, aux)``.
      microbatches: how many pieces to cut each device's rows into.
      axis_name: the mesh axes to average over; by default, the ``shard_map`` axes that split the batch. ``pmap`` and
        ``check_vma=False`` need them named, here or in `batch_specs`. ``()`` gives the local result.
      has_aux: `loss_fn` returns ``(terms, aux)``. `PartialLoss` leaves of ``aux`` come back merged over the whole
        batch, `per_row` leaves in the batch's row order, and other leaves stacked per micro-batch.
      wrt: the filter of variables to differentiate in Flax NNX modules; ``nnx.Param`` by default.
      param_specs: the ``in_specs`` of the parameters, as a prefix of the gradients' tree. It is needed under
        ``pmap`` and ``check_vma=False`` once `loss_fn` communicates. Elsewhere it is needed for a parameter that
        varies over an axis of the batch and is not gathered, such as an expert.
      batch_specs: the ``in_specs`` of the batch. It is read only under ``pmap`` and ``check_vma=False``, and needed
        there when `loss_fn` sends rows along an axis that may not split every leaf.
      overwrite: a prefix of the gradients' tree with booleans, true where a "gradient" is the leaf's next value, as
        for FP8 scales. Such leaves get the maximum over pieces. Those that Flax or Haliax mark need no entry.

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

    def step(
        params: PyTree,
        batch: PyTree,
        *args: object,
        rng: jax.Array | None = None,
        totals: PyTree = None,
        **kwargs: object,
    ) -> tuple[PyTree, PyTree]:
        given = None if totals is None else _loss_terms("totals", totals)
        model, cut = Model(params, args, kwargs, rng, wrt), Cut(batch, microbatches)
        placement = Placement(model.params, batch, axis_name, param_specs, batch_specs)
        passes = Passes(loss_fn, model, cut, placement, functools.partial(_terms_and_aux, has_aux))
        loss, aux, grads = Sweeps(passes, given).run(overwrite)
        return ((loss, aux) if has_aux else loss), grads

    return step


def _terms_and_aux(has_aux: bool, output: PyTree) -> tuple[Terms, PyTree]:
    is_pair = isinstance(output, tuple | list) and len(output) == 2
    if has_aux and not is_pair:
        raise TypeError(f"With has_aux, loss_fn must return (terms, aux), not a {type(output).__name__}.")
    names_two_terms = hasattr(output, "_fields") and all(map(is_term, output))
    if not has_aux and is_pair and isinstance(output, tuple) and not names_two_terms:
        raise TypeError(
            "loss_fn returns a tuple of two, which could be (terms, aux) or two terms. Pass has_aux=True to train on "
            "the first alone. To train on both, return a list or a dict: [first, second]."
        )
    terms, aux = output if has_aux else (output, None)
    return _loss_terms("loss_fn's result", terms), aux


def _loss_terms(name: str, tree: PyTree) -> Terms:
    map_terms(refuse_stacked, name, tree)
    if not (terms := named("loss", tree)):
        raise ValueError(f"{name} is {tree!r}, but must hold at least one PartialLoss.")
    for place, term in terms.items():
        if not term.sums:
            raise TypeError(
                f"{place} is a {type(term).__name__}, a metric whose gradient cannot be taken piece by piece. Return it"
                " in aux, with has_aux=True."
            )
    return terms
