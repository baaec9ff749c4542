"""Where a kernel that is asked for by name cannot run, the error says what it lacks."""

import jax
import jax.numpy as jnp
import pytest

import jaxloss
from jaxloss.ops import mosaic
from jaxloss.ops.target import Target, pretend


def lower_router(implementation):
    function = jax.jit(lambda x: jaxloss.router_z_loss(x, implementation=implementation).compute())
    return function.lower(jax.ShapeDtypeStruct((64, 16), jnp.float32))


def lower_head(implementation):
    function = jax.jit(lambda *args: jaxloss.linear_cross_entropy(*args, implementation=implementation).compute())
    return function.lower(jnp.ones((8, 64), jnp.bfloat16), jnp.ones((64, 16), jnp.bfloat16), jnp.zeros(8, int))


def test_mosaic_has_the_private_names():
    layout = mosaic.tiled_layout(((32, 16), (8, 16), (4,)), warp_dims=(-5,), lane_dims=(-3, -2))
    assert layout.args[1] == (-5,)
    assert not mosaic.InterpretGPUParams().detect_races


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Mosaic writes code for the default device")
@pytest.mark.parametrize(
    ("lower", "generation", "missing"),
    [
        (lower_head, 8, "an NVIDIA Hopper GPU"),
        (lower_head, 10, "an NVIDIA Hopper GPU"),
        (lower_router, 7, "an NVIDIA Hopper, Ampere, Ada or Blackwell GPU"),
        (lower_router, 8, "JAX 0.11 or newer" if jax.__version_info__ < (0, 11) else ".*jax.default_device"),
    ],
)
def test_a_kernel_that_would_abort_the_compiler_is_refused_and_is_not_the_default(lower, generation, missing):
    with pretend(Target("cuda", "this GPU", generation)):
        with pytest.raises(ValueError, match=f"which needs {missing}.* This is compiled for this GPU"):
            lower("pallas")
        assert "mosaic_gpu" not in lower(None).as_text()


def test_an_interpreter_that_is_too_old_for_the_head_says_so():
    if jax.__version_info__ >= (0, 11, 2):
        assert "callback" in lower_head("interpret").as_text()
    else:
        with pytest.raises(ValueError, match=r"'interpret', which needs JAX 0\.11\.2"):
            lower_head("interpret")
