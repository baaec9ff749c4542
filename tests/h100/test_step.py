"""How a step's gradients cross eight H100s."""

import jax
import jax.numpy as jnp
from h100.gpus import gpus, needs_cuda
from jax import P
from support import instructions

import jaxloss

pytestmark = needs_cuda
STEP = jaxloss.value_and_grad(lambda kernel, x: jaxloss.masked_mean(jnp.tanh(x @ kernel) ** 2), microbatches=4)


def compile_step(kernel_spec):
    mesh = gpus(8)
    kernel, x = (jax.NamedSharding(mesh, spec) for spec in (kernel_spec, P("data")))
    return (
        jax.jit(STEP).lower(*(jax.ShapeDtypeStruct((256, 256), jnp.float32, sharding=s) for s in (kernel, x))).compile()
    )


def test_gradients_are_sharded_like_the_parameters():
    assert compile_step(P("data")).output_shardings[1].spec == P("data")


def test_a_replicated_gradient_is_reduced_once():
    compiled = compile_step(P())
    reductions = instructions(compiled, "all-reduce") + instructions(compiled, "all-reduce-start")
    assert [looped for size, looped in reductions if size >= 256 * 256] == [False]
