"""Kinds of term other than means, and the hooks by which a kind steers the step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support import assert_close, make_mesh, place, sharded

import jaxloss
from jaxloss.core.means import Mean

ROWS = -np.arange(1, 17, dtype=np.float32).reshape(8, 2)
MASK = (ROWS < -4) & (ROWS > -16)  # which leaves the first device empty


def on_cut(mode, loss_fn, **options):
    """The step as a function of ``(params, batch)``, in two micro-batches on each of four devices."""
    mesh = make_mesh(data=4, model=2)
    step = jaxloss.value_and_grad(loss_fn, microbatches=2, axis_name="data" if mode == "unchecked" else None, **options)
    if mode == "jit":
        return lambda params, batch: jax.jit(step)(params, place(batch, mesh, P("data")))
    return sharded(step, mesh, (P(), P("data")), check_vma=mode == "shard_map")


MODES = pytest.mark.parametrize("mode", ["jit", "shard_map", "unchecked"])


@MODES
def test_sum_maximum_and_minimum(mode):
    def loss_fn(w, batch):
        x, mask = batch
        return jaxloss.masked_sum(w * x, mask) / 2, [jaxloss.masked_max(w * x, mask), jaxloss.masked_min(-w * x, mask)]

    step = on_cut(mode, loss_fn, has_aux=True)
    (loss, aux), grad = step(2.0, (ROWS, MASK))
    assert (loss, grad, jaxloss.compute(aux), aux[0].count) == (-110, -55, [-10, 10], 11)
    assert jaxloss.compute(step(2.0, (ROWS, MASK & False))[0][1]) == [0, 0]
    assert np.isnan(jaxloss.compute(step(2.0, (np.where(ROWS == -9, np.nan, ROWS), MASK))[0][1])).all()


def test_a_metric_is_no_loss():
    with pytest.raises(TypeError, match=r"loss\['worst'\] is a Maximum.*aux"):
        jaxloss.value_and_grad(lambda w, x: {"worst": jaxloss.masked_max(w * x)})(1.0, ROWS)
    with pytest.raises(TypeError, match="no coefficient"):
        2 * jaxloss.masked_min(ROWS)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_regularizer_that_depends_on_the_batch_is_refused(devices):
    step = jaxloss.value_and_grad(lambda w, x: jaxloss.regularizer((w * x).mean() ** 2), microbatches=2 // devices)
    assert np.isnan(sharded(step, make_mesh(data=devices), (P(), P("data")))(1.0, ROWS)).all()


@MODES
def test_totals_for_reporting_are_merged_and_not_scaled(mode):
    def loss_fn(w, x):
        term = 3 * Mean.of(total=(w * x).sum(), weight=x.size, squares=(x**2).sum())
        return term, term

    (loss, term), _ = on_cut(mode, loss_fn, has_aux=True)(1.0, ROWS)
    assert_close((loss, term.tallies["squares"].read()), (3 * ROWS.mean(), (ROWS**2).sum()))


def test_a_kind_gives_its_own_advice_and_refuses_axes():
    class PerLayer(Mean):
        stack_advice = stray_axis_advice = "Join the layers."

        def refuse_sum_over(self, name, axes):
            raise ValueError(f"{name} would be pooled over {axes}.")

    def loss_fn(w, x):
        return PerLayer.of(total=w.sum() * x.sum(), weight=x.size)

    def run(spec, axis_name):
        step = jaxloss.value_and_grad(loss_fn, axis_name=axis_name)
        return sharded(step, make_mesh(data=2, stage=2), (spec, P("data")), (P(), spec))(jnp.ones(2), ROWS)

    assert run(P(), ("data", "stage"))[0] == 2 * ROWS.mean()
    with pytest.raises(ValueError, match=r"stack of shape \(8,\).*Join the layers"):
        jax.vmap(loss_fn)(ROWS, ROWS).compute()
    with pytest.raises(ValueError, match=r"varies over \('stage',\).*Join the layers"):
        run(P("stage"), None)
    with pytest.raises(ValueError, match=r"loss would be pooled over \('stage',\)"):
        run(P("stage"), ("data", "stage"))
