import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

import jaxloss

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


def test_modules_mix_with_arrays():
    def errors(params, x, teacher):
        model = eqx.nn.inference_mode(params["model"])
        return (params["gain"] * jax.vmap(model)(x) - jax.vmap(teacher)(x)) ** 2

    student, teacher = (eqx.nn.MLP(3, 2, 4, 1, activation=jnp.tanh, key=jax.random.key(seed)) for seed in (0, 1))
    params = {"model": eqx.nn.Sequential([student, eqx.nn.Dropout(0.1)]), "gain": jnp.float32(2)}
    step = jaxloss.value_and_grad(lambda *args, teacher: jaxloss.masked_mean(errors(*args, teacher)), microbatches=2)
    expected = eqx.filter_jit(eqx.filter_value_and_grad(lambda *args: errors(*args).mean()))(params, X, teacher)
    assert_close(eqx.filter_jit(step)(params, X, teacher=teacher), expected)


def test_other_leaves_without_a_gradient_are_named():
    with pytest.raises(TypeError, match=r"params\['steps'\] is of type int"):
        jaxloss.value_and_grad(lambda p, x: jaxloss.masked_mean(p["w"] * x))({"w": 1.0, "steps": 3}, X)
