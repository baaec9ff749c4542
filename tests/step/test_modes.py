"""Valid input under JAX's debugging modes, export and checkpointing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from jax.experimental import checkify
from support import assert_close

import jaxloss

X = np.array([[4, 0, 0], [1, 1, 1], [0, 0, 0], [2, 0, 0]], np.float32)


def loss_fn(w, x):
    weights = (x > 0).astype(x.dtype)
    terms = [jaxloss.masked_mean(w * x, weights), jaxloss.masked_sum(w * x), jaxloss.regularizer(w)]
    return [*terms, jaxloss.masked_mean(w * x)], [jaxloss.masked_max(x, weights), jaxloss.masked_min(x, x > 0)]


def everything(x):
    (loss, aux), grad = jaxloss.value_and_grad(loss_fn, microbatches=2, has_aux=True)(1.0, x)
    tokens = jaxloss.count_loss_token(jnp.where(x > 0, 1, -100))
    return loss, grad, jaxloss.compute(aux), jaxloss.mean_global_loss(2.0, tokens, 10, 1)


EXPECTED = (12.55, 12.55, [4, 1], 1)


def test_debug_nans_without_jit():
    with jax.disable_jit(), jax.debug_nans(True):
        assert_close(everything(X), EXPECTED)


def test_checkify():
    error, result = jax.jit(checkify.checkify(everything, checkify.all_checks))(X)
    error.throw()
    assert_close(result, EXPECTED)


def test_symbolic_batch_size():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2 * b, 3"), X.dtype)
    assert_close(jax.export.export(jax.jit(everything))(rows).call(X), EXPECTED)


def test_a_batch_that_is_not_cut_may_mix_symbolic_and_fixed_sizes():
    step = jaxloss.value_and_grad(lambda w, batch: jaxloss.masked_mean(w * batch[0] * batch[1][None], batch[0] > 0))
    batch = X, np.full(3, 2, np.float32)
    exported = jax.export.export(jax.jit(step))(1.0, jax.export.symbolic_args_specs(batch, ("b, 3", "3")))
    assert_close(exported.call(1.0, batch), (3.6, 3.6))


@pytest.mark.parametrize("has_totals", [False, True])
def test_an_eager_step_may_branch_on_values(has_totals):
    def branching(w, x):
        return [jaxloss.masked_mean(w * x if x.sum() > 0 else x, x > 0), jaxloss.regularizer(w)]

    totals = branching(1.0, X) if has_totals else None
    assert_close(jaxloss.value_and_grad(branching)(1.0, X, totals=totals), (2.8, 2.8))


def test_a_running_total_survives_a_checkpoint():
    total, target = loss_fn(1.0, X), loss_fn(0.0, 0 * X)
    restored = serialization.from_bytes(target, serialization.to_bytes(total))
    assert_close(jaxloss.compute(jaxloss.merge(restored, total)), ([1.8, 18, 1, 0.75], [4, 1]))
    assert restored[1][0].count == 5
