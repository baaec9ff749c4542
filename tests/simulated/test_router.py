"""Each path through the router's kernels, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from h100.gpus import needs_simulator
from simulated.comparison import assert_near, quick_jit
from simulated.router_cases import RouterCase
from support import slow

import jaxloss
from jaxloss.ops.mosaic import COMPILES_FOR_AMPERE
from tools.ptxsim import A100, B200, L4, RTX_5090, simulated

pytestmark = needs_simulator

QUICK = {
    "near ties": RouterCase(experts=128, top_k=8, ties="near", mask=True, layers=2),
    "staged rows": RouterCase(experts=60, top_k=4, dtype="bfloat16", score="sqrtsoftplus", scope="sequence"),
}
SLOW = {
    "the value alone": RouterCase(differentiated=False),
    "exact ties": RouterCase(experts=256, top_k=16, ties="exact", dtype="float16", score="sigmoid"),
    "given scores": RouterCase(losses=("balance",), score="identity", mask=True),
    "given experts and load": RouterCase(expert_indices=True, load=True, segment_ids=True),
    "vmap": RouterCase(layers=3, transformation="vmap"),
    "shard_map": RouterCase(transformation="shard_map", mask=True),
    "more than 16 tiles to a block": RouterCase(experts=512, length=300, multiprocessors=1),
    "fewer rows than a tile": RouterCase(rows=1, length=1),
    "float64": RouterCase(experts=6, dtype="float64", implementation="pallas"),
    "the most experts": RouterCase(experts=2048, length=3, top_k=20, implementation="pallas"),
}


@pytest.mark.parametrize(
    "case",
    [
        *(pytest.param(case, id=name) for name, case in QUICK.items()),
        *(pytest.param(case, id=name, marks=pytest.mark.slow) for name, case in SLOW.items()),
    ],
)
def test_matches_float64(case):
    assert case.check().keys() == {"router_sums", *["router_gradient"] * case.differentiated}


@pytest.mark.parametrize("gpu", [A100, slow(L4), slow(B200), slow(RTX_5090)], ids=lambda gpu: gpu.gpu.split()[-1])
def test_other_gpus_run_the_kernels_by_name(gpu):
    case = RouterCase(experts=60, top_k=4, ties="near", mask=True, implementation="pallas")
    if gpu.generation == 8 and not COMPILES_FOR_AMPERE:
        with pytest.raises(ValueError, match=r"implementation is 'pallas'.*JAX 0\.11"):
            case.check(gpu)
    else:
        assert case.check(gpu).total() == 2


@pytest.mark.parametrize(
    ("experts", "dtype", "integer"),
    [(60, "float32", "int32"), slow(37, "bfloat16", "bool"), slow(128, "float16", "int16")],
)
def test_cal_aux_loss(experts, dtype, integer):
    rng, tokens = np.random.default_rng(0), 333
    probabilities = rng.dirichlet(np.ones(experts), tokens).astype(jnp.dtype(dtype))
    assignments = (rng.random((tokens, experts)) < 0.1).astype(integer)

    def loss(*args):
        loss, _, load = jaxloss.cal_aux_loss(*args, None, None, experts, False, 1, implementation="pallas")
        return loss, load

    with simulated(multiprocessors=1) as run:
        values, gradient = quick_jit(jax.value_and_grad(loss, has_aux=True))(probabilities, assignments)
    load = assignments.mean(0)
    assert run.launches == {"router_sums": 2}
    assert_near(values, (experts * load @ np.float64(probabilities).mean(0), load), 1e-6)
    assert_near(gradient, np.tile(experts * load / tokens, (tokens, 1)), 1e-6 if dtype == "float32" else 2**-8)
