"""What the compilers make of the router's kernels for an H100."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from h100.gpus import A100, compile_step, gpus, launches, needs_cuda
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxloss
from jaxloss.moe import cal_aux_loss, load_balancing_loss, router_z_loss
from jaxloss.ops import compat

pytestmark = needs_cuda


@pytest.fixture
def check_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))

    def check(function, *args, access_bytes=None):
        compiled = compile_step(function, gpus(1), *args)
        reports = sorted(tmp_path.glob("*.ptxas"))
        assert len(reports) == launches(compiled) == 2
        for report in reports:
            text, ptx = report.read_text(), report.with_suffix(".ptx").read_text()
            assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in text
            assert int(re.search(r"Used (\d+) registers", text)[1]) <= 168  # three blocks fit a multiprocessor
            assert not re.search(r"\b(atom|red)\.", ptx)
            if access_bytes:
                # Only the mask is read bytewise.
                accesses = re.findall(r"\b(?:ld|st)(?:\.global)?(?:\.nc)?(?:\.v(\d))?\.[bfsu](16|32|64)\b", ptx)
                assert min(int(count or 1) * int(bits) // 8 for count, bits in accesses) >= access_bytes
        shape, dtype = args[0]
        assert compiled.memory_analysis().temp_size_in_bytes < np.prod(shape) * np.dtype(dtype).itemsize / 8

    return check


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("experts", "k", "score", "vector"),
    [
        (8, 1, "softmax", 8),
        (8, 2, "softmax", 8),
        (9, 8, "sigmoid", 1),
        (16, 16, "softmax", 8),
        (31, 4, "softmax", 1),
        (60, 4, "softmax", 4),
        (64, 6, "softmax", 8),
        (96, 8, "sigmoid", 4),
        (128, 8, "softmax", 8),
        (160, 6, "softmax", 2),
        (255, 16, "sigmoid", 1),
        (256, 8, "sigmoid", 8),
        (384, 8, "sigmoid", 4),
        (511, 16, "sigmoid", 1),
        (512, 16, "softmax", 8),
    ],
)
def test_balance_kernels_do_not_spill_and_load_wide(check_kernels, experts, k, score, vector, dtype):
    def loss(logits, mask):
        return load_balancing_loss(logits, top_k=k, mask=mask, score=score).compute()

    access_bytes = min(16, vector * np.dtype(dtype).itemsize)
    tokens = 2**18 + k  # a kernel that was compiled before would leave no report
    check_kernels(loss, ((tokens, experts), dtype), ((tokens,), bool), access_bytes=access_bytes)


def test_stacked_layers_take_one_launch_each_way(check_kernels):
    check_kernels(lambda x: router_z_loss(x, layer_axis=0).compute(), ((24, 8, 4096, 64), jnp.float16), access_bytes=16)


def test_given_indices_make_no_one_hot(check_kernels):
    def loss(logits, indices):
        return load_balancing_loss(logits, top_k=8, expert_indices=indices, scope="sequence").compute()

    check_kernels(loss, ((64, 4096, 256), jnp.float32), ((64, 4096, 8), jnp.int32), access_bytes=16)


@pytest.mark.parametrize(("dtype", "integer"), [(jnp.float32, jnp.int32), (jnp.bfloat16, jnp.int16)])
def test_cal_aux_loss(check_kernels, dtype, integer):
    def loss(probabilities, assignments):
        return cal_aux_loss(probabilities, assignments, None, None, 128, False, 8, implementation="pallas")[0]

    check_kernels(loss, ((2**19, 128), dtype), ((2**19, 128), integer), access_bytes=16)


@pytest.mark.parametrize(("shape", "dtype"), [((1, 1), jnp.bfloat16), ((9, 1000), jnp.float32), ((99, 6), jnp.float64)])
def test_a_named_kernel_compiles_beyond_the_default_range(shape, dtype):
    def loss(x):
        balance = load_balancing_loss(x, top_k=1, implementation="pallas").compute()
        return balance + cal_aux_loss(x, x > 0, None, None, 1000, False, 1, implementation="pallas")[0]

    with jax.enable_x64(dtype == jnp.float64):
        assert launches(compile_step(loss, gpus(1), (shape, dtype))) == 4


def balance(logits, mask, **options):
    return load_balancing_loss(logits, top_k=6, mask=mask, **options).compute()


def scanned(logits, mask):
    return jax.lax.map(jax.checkpoint(lambda layer: balance(layer, mask)), logits).sum()


STEPS = {
    "batch": lambda logits, mask: balance(logits, mask, layer_axis=0),
    "sequence": lambda logits, mask: balance(logits, mask, layer_axis=0, scope="sequence"),
    "vmap": lambda logits, mask: jax.vmap(balance, (0, None))(logits, mask).sum(),
    "scan": scanned,
}
SPLIT = ((3, 16, 2048, 64), jnp.bfloat16, None, "data", "context"), ((16, 2048), bool, "data", "context")


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("step", STEPS)
def test_eight_gpus_never_gather_the_logits(mode, step):
    mesh, function = gpus(4, 2, kind=AxisType.Explicit if mode == "explicit" else AxisType.Auto), STEPS[step]
    if mode == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=tuple(P(*arg[2:]) for arg in SPLIT), out_specs=P())
    compiled = compile_step(function, mesh, *SPLIT)
    assert launches(compiled) >= 2
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_cal_aux_loss_on_eight_gpus(kind):
    args = ((2**16, 128), jnp.float32, "data"), ((2**16, 128), jnp.int32, "data")
    compiled = compile_step(lambda p, a: cal_aux_loss(p, a, None, None, 128, False, 8)[0], gpus(8, kind=kind), *args)
    assert launches(compiled) == 0 and "all-gather" not in compiled.as_text()


def test_an_a100_gets_jnp():
    mesh, args = gpus(1, target=A100), [a[:2] for a in SPLIT]
    assert launches(compile_step(STEPS["batch"], mesh, *args)) == 0
    with pytest.raises(ValueError, match="compiled for NVIDIA A100"):
        compile_step(lambda x, mask: balance(x, mask, layer_axis=0, implementation="pallas"), mesh, *args)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_whole_step_with_the_fused_head_gathers_nothing(kind):
    def loss_fn(params, batch):
        hidden, labels = batch
        balance = load_balancing_loss(hidden @ params["router"], top_k=2)
        return jaxloss.linear_cross_entropy(hidden, params["head"], labels), balance

    mesh = gpus(8, kind=kind)

    def array(shape, dtype, *spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))

    params = {"router": array((256, 64), jnp.bfloat16), "head": array((256, 32_000), jnp.bfloat16)}
    batch = array((32, 1024, 256), jnp.bfloat16, "data"), array((32, 1024), jnp.int32, "data")
    compiled = jax.jit(jaxloss.value_and_grad(loss_fn, microbatches=2)).lower(params, batch).compile()
    # The router takes one to count the experts, then one each way. The head, if JAX can run its kernel, takes three.
    assert launches(compiled) == 3 + 3 * compat.KERNELS_TAKE_REFS
    assert "all-gather" not in compiled.as_text()


def kernels_in(function, shape, dtype):
    lowered = function.lower(jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(gpus(1), P())))
    return lowered.as_text().count("custom_call @mosaic_gpu")


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "kernels"),
    [
        ((1000, 8), jnp.bfloat16, {}, 2),
        ((3, 2, 50, 60), jnp.float32, {"layer_axis": 0, "mask": np.ones((2, 50), bool), "score": "sigmoid"}, 2),
        ((5, 3), jnp.float16, {"implementation": "pallas"}, 2),
        ((1000, 64), jnp.float32, {"implementation": "xla"}, 0),
        ((1000, 7), jnp.float32, {}, 0),
        ((1000, 513), jnp.float32, {}, 0),
        ((1000, 64), jnp.float32, {"top_k": 17}, 1),  # the gradient does not depend on top_k
        ((1000, 64), jnp.float8_e4m3fn, {}, 0),
        ((1000, 4, 8), jnp.float32, {"scope": "sequence"}, 0),
    ],
)
def test_cuda_gets_one_kernel_each_way_where_they_serve(shape, dtype, options, kernels):
    assert (
        kernels_in(
            jax.jit(jax.value_and_grad(lambda x: load_balancing_loss(x, **{"top_k": 2} | options).compute())),
            shape,
            dtype,
        )
        == kernels
    )


def test_cal_aux_loss_lowers_to_kernels():
    function = jax.jit(lambda p: cal_aux_loss(p, (p > 0.5).astype(jnp.int32), None, None, 60, False, 2))
    assert kernels_in(function, (100, 60), jnp.bfloat16) == 0
