"""Checking a loss of your own against the promise."""

from collections.abc import Callable, Iterator

import chex
import jax
import numpy as np
from jax.sharding import Mesh

from jaxloss.core.types import PyTree
from jaxloss.step.value_and_grad import value_and_grad


def assert_split_invariant(
    loss_fn: Callable[..., PyTree],
    params: PyTree,
    batch: PyTree,
    *args: object,
    has_aux: bool = False,
    wrt: object = None,
    tolerance: float | None = None,
    **kwargs: PyTree,
) -> None:
    """Raise an ``AssertionError`` that names the cut, if the loss or gradient of `loss_fn` depends on one.

    It compares the whole batch with strided and contiguous micro-batches, single rows, and a split over this process's
    devices. Give it a small batch with rows of uneven length, and turn dropout off. The arguments are those of
    `value_and_grad` and its step.

    Args:
      tolerance: the error allowed in each array, relative to its largest entry. It defaults to 1e-4, or 3e-2 with
        16-bit parameters; raise it for float32 parameters with 16-bit activations.

    >>> import jaxloss
    >>> batch = np.array([[4.0, 0.0], [1.0, 1.0]])
    >>> assert_split_invariant(lambda w, x: jaxloss.masked_mean(w * x, x > 0), 1.0, batch)
    >>> assert_split_invariant(lambda w, x: jaxloss.masked_mean(w * x / x.max()), 1.0, batch)
    Traceback (most recent call last):
    AssertionError: With 2 strided micro-batches, loss is off by 0.375, where the whole batch's reaches 0.375.
    """
    batch = jax.device_get(batch)
    # Only arrays can pass through jit, and an Equinox module holds functions too.
    leaves, structure = jax.tree.flatten(params)
    arrays = {i: jax.device_get(leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}
    sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)}
    if len(sizes) != 1 or min(sizes) < (2,):
        raise ValueError(f"batch must have two or more rows, as many in every leaf, but has {sorted(sizes)}.")

    def step(**options: PyTree) -> Callable[[PyTree, PyTree], dict[str, PyTree]]:
        def run(arrays: dict[int, PyTree], batch: PyTree) -> dict[str, PyTree]:
            params = jax.tree.unflatten(structure, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
            loss, grads = value_and_grad(loss_fn, has_aux=has_aux, wrt=wrt, **options)(params, batch, *args, **kwargs)
            return {"loss": loss[0] if has_aux else loss, "gradient": grads}

        return run

    with jax.default_matmul_precision("highest"):
        whole = jax.device_get(jax.jit(step())(arrays, batch))
        chex.assert_tree_all_finite(whole)
        if tolerance is None:
            tolerance = 1e-4 if all(leaf.dtype.itemsize >= 4 for leaf in jax.tree.leaves(whole)) else 3e-2
        for name, run, order in _cuts(step, rows=sizes.pop()[0]):
            result = jax.device_get(run(arrays, jax.tree.map(lambda leaf, order=order: leaf[order], batch)))
            for part in ("loss", "gradient"):
                _compare(f"With {name}, {part}", result[part], whole[part], tolerance)


def _cuts(step: Callable[..., Callable], rows: int) -> Iterator[tuple[str, Callable, np.ndarray]]:
    """Each cut's name, its step, and the order of rows to give it."""
    order = np.arange(rows)
    divisors = [n for n in range(2, rows + 1) if rows % n == 0]
    pieces = divisors[0]
    run = jax.jit(step(microbatches=pieces))
    yield f"{pieces} strided micro-batches", run, order
    if pieces < rows:
        yield f"{pieces} contiguous micro-batches", run, order.reshape(pieces, -1).T.ravel()
        yield "one row per micro-batch", jax.jit(step(microbatches=rows)), order
    if devices := max((n for n in divisors if n <= jax.local_device_count()), default=0):
        # Unchecked, so that a model that was not written for shard_map runs as it is.
        mesh, specs = Mesh(jax.local_devices()[:devices], "rows"), (jax.P(), jax.P("rows"))
        split = jax.shard_map(step(axis_name="rows"), mesh=mesh, in_specs=specs, out_specs=jax.P(), check_vma=False)
        yield f"{devices} devices", jax.jit(split), order


def _compare(name: str, actual: PyTree, expected: PyTree, tolerance: float) -> None:
    actual, expected = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), (actual, expected))
    sizes = [np.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(expected)]
    errors = jax.tree.map(lambda got, want: np.abs(got - want).max(initial=0), actual, expected)
    for (path, error), size in zip(jax.tree.leaves_with_path(errors), sizes, strict=True):
        # A gradient that is zero in theory, like that of a key's bias, is all rounding noise from the others.
        if not error <= tolerance * max(size, 1e-2 * max(sizes)):
            raise AssertionError(
                f"{name}{jax.tree_util.keystr(path)} is off by {error:.3g}, where the whole batch's reaches {size:.3g}."
            )
