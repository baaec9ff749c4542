"""Which implementation is lowered, and what it costs."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from moe.reference import assert_close, balance, coin, normal

from jaxloss.moe import load_balancing_loss


def balance_step(**options):
    return jax.jit(jax.value_and_grad(lambda x: load_balancing_loss(x, **{"top_k": 2} | options).compute()))


def kernels_in(function, shape, dtype=jnp.float32, platform="cuda"):
    lowered = function.trace(jax.ShapeDtypeStruct(shape, dtype)).lower(lowering_platforms=(platform,))
    return lowered.as_text().count("custom_call @mosaic_gpu")


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="the GPU is known")
def test_an_unknown_gpu_gets_the_kernels_only_by_name():
    assert kernels_in(balance_step(), (1000, 64)) == 0
    assert kernels_in(balance_step(implementation="pallas"), (1000, 64)) == 2


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_other_platforms_get_jnp_and_a_named_kernel_does_not_fall_back(platform):
    assert kernels_in(balance_step(), (1000, 64), platform=platform) == 0
    with pytest.raises(ValueError, match="implementation is 'pallas', which needs an NVIDIA Hopper"):
        kernels_in(balance_step(implementation="pallas"), (1000, 64), platform=platform)


@pytest.mark.parametrize(("shape", "dtype"), [((2, 2049), jnp.float32), ((2, 8), jnp.float8_e4m3fn)])
def test_a_named_kernel_refuses_what_it_cannot_take(shape, dtype):
    with pytest.raises(ValueError, match="implementation is 'interpret', which takes up to 2048 experts"):
        jax.eval_shape(balance_step(implementation="interpret"), jax.ShapeDtypeStruct(shape, dtype))


def test_export_with_an_abstract_mesh():
    sharding = jax.NamedSharding(jax.sharding.AbstractMesh((8,), ("data",)), jax.P("data"))
    exported = jax.export.export(balance_step(), platforms=["cpu"])(
        jax.ShapeDtypeStruct((512, 40), jnp.float32, sharding=sharding)
    )
    logits, mesh = normal(512, 40), jax.sharding.Mesh(jax.devices("cpu"), ("data",))
    value, _ = exported.call(jax.device_put(logits, jax.NamedSharding(mesh, jax.P("data"))))
    assert_close(value, balance(logits, 2)[0])


def test_a_cpu_holds_far_less_than_the_logits():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:1], ("data",)), jax.P())
    for dtype in jnp.float32, jnp.bfloat16:
        logits = jax.ShapeDtypeStruct((2**18, 64), dtype, sharding=sharding)
        temporaries = (
            balance_step(top_k=6, mask=coin(2**18)).lower(logits).compile().memory_analysis().temp_size_in_bytes
        )
        assert temporaries < logits.size * logits.dtype.itemsize / 4


def test_a_cpu_never_imports_pallas():
    code = (
        "import sys, jax, jaxloss.moe; jax.config.update('jax_platforms', 'cpu');"
        "jax.grad(lambda x: jaxloss.moe.router_z_loss(x).compute())(jax.numpy.ones((4, 8)));"
        "assert 'jax.experimental.pallas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
