import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec as P

import jaxloss
from jaxloss.mfu import count_flops


def shape(*sizes, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(sizes, dtype)


X, SQUARE = shape(8, 8), 2 * 8**3


def square(x):
    return x @ x


def summed(fn):
    return lambda *args: fn(*args).sum()


def with_custom_vjp(x):
    fn = jax.custom_vjp(square)
    fn.defvjp(lambda x: (square(x), x), lambda x, g: (g @ x @ x @ x,))
    return fn(x)


def with_custom_jvp(x):
    fn = jax.custom_jvp(square)
    fn.defjvps(lambda dx, _, x: dx @ x)
    return fn(x)


def with_custom_vmap(x):
    fn = jax.custom_batching.custom_vmap(square)
    fn.def_vmap(lambda size, batched, x: (square(x), True))
    return fn(x)


def with_custom_partitioning(x):
    fn = custom_partitioning(square)
    fn.def_partition(partition=lambda *_: None, sharding_rule="i j -> i j")
    return fn(x)


def repeat(times, fn):
    return lambda x: lax.scan(lambda x, _: (fn(x), None), x, length=times)[0]


def kernel(x):
    return pl.pallas_call(lambda x_ref, out_ref: None, out_shape=X, interpret=True)(x)


def foreign(x):
    primitive = Primitive("gemm")
    primitive.def_abstract_eval(lambda x: x)
    return primitive.bind(x)


SQUARES = {
    "jit, twice": (lambda x: jax.jit(square)(jax.jit(square)(x)), 2),
    "nested scans": (repeat(3, repeat(5, jax.jit(square))), 15),
    "fori_loop": (lambda x: lax.fori_loop(0, 7, lambda _, x: square(x), x), 7),
    "vmap": (lambda x: jax.vmap(square)(jnp.stack([x] * 3)), 3),
    "grad": (jax.grad(summed(square)), 3),
    "grad of scan": (jax.grad(summed(repeat(4, square))), 12),
    "remat": (jax.checkpoint(square), 1),
    "grad of remat": (jax.grad(summed(jax.checkpoint(lambda x: jnp.sin(square(x))))), 4),
    "custom_vjp": (with_custom_vjp, 1),
    "grad of custom_vjp": (jax.grad(summed(with_custom_vjp)), 4),
    "custom_jvp": (with_custom_jvp, 1),
    "custom_vmap": (with_custom_vmap, 1),
    "custom_partitioning": (with_custom_partitioning, 1),
    "equal branches": (lambda x: lax.cond(x[0, 0] > 0, square, lambda x: -square(x), x), 1),
    "platform_dependent": (lambda x: lax.platform_dependent(x, cuda=kernel, default=square), 1),
    "while without matmuls": (lambda x: lax.while_loop(lambda x: x[0, 0] < 9, jnp.exp, square(x)), 1),
    "debug callback": (lambda x: jax.debug.callback(print, square(x)), 1),
    "no matmuls": (lambda x: jnp.sort(x) + jax.random.normal(jax.random.key(0), x.shape), 0),
}


@pytest.mark.parametrize("name", SQUARES)
def test_through_transformations(name):
    fn, squares = SQUARES[name]
    flops = count_flops(fn, X)
    assert type(flops) is int
    assert flops == squares * SQUARE


@pytest.mark.parametrize("axes", [("a", "b"), ("a",)])
def test_shard_map_counts_all_devices(axes):
    mesh = jax.make_mesh((4, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    sharded = jax.shard_map(jnp.matmul, mesh=mesh, in_specs=(P(axes), P()), out_specs=P(axes), axis_names=set(axes))
    assert count_flops(sharded, X, X) == SQUARE


def test_frozen_weights_get_no_gradient():
    def loss(trained, frozen, x):
        return (x @ trained @ frozen).sum()

    assert count_flops(jax.grad(loss), shape(1, 10), shape(10, 100), shape(3, 1)) == 3 * 4040


def test_ragged_dot_charges_one_group_a_row():
    args = shape(12, 4), shape(3, 4, 5), shape(3, dtype=jnp.int32)
    assert count_flops(lax.ragged_dot, *args) == 2 * 12 * 4 * 5
    assert count_flops(jax.grad(summed(lax.ragged_dot), (0, 1)), *args) == 3 * 2 * 12 * 4 * 5


@pytest.mark.parametrize(
    ("options", "positions"),
    [
        ({}, 8 * 8),
        ({"padding": "VALID"}, 6 * 6),
        ({"window_strides": (2, 2)}, 4 * 4),
        ({"padding": "VALID", "rhs_dilation": (2, 1)}, 4 * 6),
        ({"feature_group_count": 2}, 8 * 8),
        ({"padding": [(2, 2)] * 2, "lhs_dilation": (2, 2)}, 8 * 8),
    ],
)
def test_convolutions_and_their_gradients(options, positions):
    usual = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": ("NHWC", "HWIO", "NHWC")}
    conv = functools.partial(lax.conv_general_dilated, **usual | options)
    channels = 4 // options.get("feature_group_count", 1)
    args, forward = (shape(5, 8, 8, 4), shape(3, 3, channels, 6)), 2 * 5 * positions * 3 * 3 * channels * 6
    assert count_flops(conv, *args) == forward
    assert count_flops(jax.grad(summed(conv), (0, 1)), *args) == 3 * forward


@pytest.mark.parametrize("implementation", ["xla", "cudnn"])
def test_attention(implementation, monkeypatch):
    # Tracing needs no GPU, but JAX asks cuDNN what it supports.
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91_000)
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_is_flash_attention", lambda *_, **__: None)
    attend = functools.partial(jax.nn.dot_product_attention, implementation=implementation)
    dtype = jnp.bfloat16 if implementation == "cudnn" else jnp.float32
    query, key = shape(3, 128, 4, 64, dtype=dtype), shape(3, 256, 2, 64, dtype=dtype)
    forward = 4 * 3 * 128 * 256 * 4 * 64
    assert count_flops(attend, query, key, key) == forward
    assert count_flops(jax.grad(summed(attend), (0, 1, 2)), query, key, key) == 3 * forward


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: lax.while_loop(lambda x: x[0, 0] < 9, square, x), "a while that runs its 1,024 FLOPs an unknown"),
        (lambda x: lax.cond(x[0, 0] > 0, square, jnp.exp, x), "a cond whose branches take 0 to 1,024"),
        (repeat(2, jax.jit(kernel)), "opaque operation pallas_call"),
        (lambda x: jax.pure_callback(square, X, x), "opaque operation pure_callback"),
        (lambda x: jax.ffi.ffi_call("gemm", X)(x), "opaque operation ffi_call"),
        (foreign, "opaque operation gemm"),
    ],
)
def test_what_cannot_be_counted_is_reported(fn, message):
    with pytest.raises(ValueError, match=rf"{message}.* at .*test_counter.py:\d+"):
        count_flops(fn, X)


def test_other_arguments_stay_static():
    def fn(x, mode, *, times, dtype):
        return repeat(times, square)(x.astype(dtype)) if mode == "train" else x

    assert count_flops(fn, X, "train", times=3, dtype=jnp.bfloat16) == 3 * SQUARE
    with pytest.raises(TypeError, match="fn must be a function"):
        count_flops(X)


def test_400_billion_parameters_from_shapes():
    layer = jax.jit(lambda x, up, down: jax.nn.gelu(x @ up) @ down)

    def loss(params, x):
        return functools.reduce(lambda x, weights: layer(x, *weights), params, x).sum()

    params = [(shape(16384, 98304), shape(98304, 16384))] * 126
    assert count_flops(jax.grad(loss, (0, 1)), params, shape(2**22, 16384)) == 6 * 2**22 * (126 * 2 * 16384 * 98304)


@pytest.mark.parametrize(("microbatches", "balance", "passes"), [(1, True, 2), (4, False, 2), (4, True, 3)])
def test_a_jaxloss_step_is_charged_its_first_sweep_only_when_that_runs_the_model(microbatches, balance, passes):
    def loss_fn(w, batch):
        logits = batch["x"] @ w
        router = [jaxloss.load_balancing_loss(logits, top_k=2)] if balance else []
        return [jaxloss.cross_entropy(logits, batch["labels"]), *router]

    step = jaxloss.value_and_grad(loss_fn, microbatches=microbatches)
    assert count_flops(step, X, {"x": X, "labels": shape(8, dtype=jnp.int32)}) == passes * SQUARE
