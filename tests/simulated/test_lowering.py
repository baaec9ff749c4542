"""Every option of every kernel lowers and compiles on this JAX, and the default takes no kernel where none can run.

What Mosaic can lower differs between patch releases, so .ci/release runs this on each.
"""

import dataclasses
import inspect
import itertools

import jax
import jax.numpy as jnp
import pytest
from h100.gpus import needs_simulator
from simulated.head_cases import HeadCase
from simulated.router_cases import RouterCase

import jaxloss
from jaxloss.ops.mosaic import COMPILES_FOR_AMPERE
from tools.ptxsim import A100, B200, H100, L4, RTX_5090, simulated

pytestmark = needs_simulator

HEAD = {
    "bias": True,
    "chunk_size": 128,
    "vocab_size": 250,
    "softcap": 30.0,
    "temperature": "per token",
    "dtype": True,
    "transposed": True,
    "differentiated": (),
}
LOSS = {"weights": True, "label_smoothing": 0.1, "z_loss": 1e-3, "metrics": True, "coefficients": True, "groups": True}
STATISTICS = {"entropy": True, "top_k": 3, "labels": 2}
ROUTER = {"mask": True, "segment_ids": True, "expert_indices": True, "load": True, "experts": 37, "top_k": 1}
SCORES, DTYPES = ("softmax", "sigmoid", "sqrtsoftplus", "identity"), ("float32", "bfloat16", "float16")


def in_every_pair(options):
    """Seven subsets of up to 15 `options`, in which each two are on and off in all four ways."""
    rows = dict(zip(options, itertools.combinations(range(1, 7), 4), strict=False))
    return [{name: value for name, value in options.items() if row in rows[name]} for row in range(7)]


HEAD_CASES = [HeadCase(tokens=200, **options) for options in in_every_pair(HEAD | LOSS)]
HEAD_CASES += [HeadCase(statistics=True, tokens=200, **options) for options in in_every_pair(HEAD | STATISTICS)]
ROUTER_CASES = [
    RouterCase(losses=("balance",) if score == "identity" else RouterCase.losses, score=score, dtype=dtype, **options)
    for (score, dtype), options in zip(itertools.product(SCORES, DTYPES), itertools.cycle(in_every_pair(ROUTER)))
]
ROUTER_CASES += [RouterCase(losses=("z",)), RouterCase(losses=("balance",), scope="sequence")]


def kernels_of(case, gpu=H100, **changes):
    case = dataclasses.replace(case, **changes)
    with simulated(gpu) as run:
        jax.jit(case.program).lower(*case.inputs())
    return run.compiled


@pytest.mark.parametrize(
    ("function", "case", "others"),
    [
        (jaxloss.linear_cross_entropy, HEAD | LOSS, {"num_groups"}),
        (jaxloss.token_statistics, HEAD | STATISTICS, set()),
        (jaxloss.router_losses, ROUTER, {"score", "scope", "layer_axis", "padding_id", "sequence_axis_name"}),
    ],
)
def test_no_option_is_left_out_here(function, case, others):
    options = {name for name, x in inspect.signature(function).parameters.items() if x.kind == x.KEYWORD_ONLY}
    assert options <= {*case, *others, "implementation", "ignore_index", "vocab_axis_name"}


@pytest.mark.slow
@pytest.mark.parametrize("case", HEAD_CASES)
def test_the_head_on_hopper(case):
    if case.labels or case.top_k:  # the default leaves these to jnp
        assert "head_odds" in kernels_of(case, implementation="pallas")
    else:
        assert "head_odds" in kernels_of(case)


@pytest.mark.slow
@pytest.mark.parametrize("case", ROUTER_CASES)
def test_the_router_on_hopper(case):
    assert kernels_of(case) == {"router_sums", "router_gradient"}


@pytest.mark.slow
@pytest.mark.skipif(not COMPILES_FOR_AMPERE, reason="this JAX cannot compile for Ampere")
@pytest.mark.parametrize("case", ROUTER_CASES[:12:2])
def test_the_router_by_name_on_ampere(case):
    assert kernels_of(case, A100, implementation="pallas") == {"router_sums", "router_gradient"}


@pytest.mark.parametrize("gpu", [A100, L4, B200, RTX_5090], ids=lambda gpu: gpu.gpu.split()[-1])
def test_other_gpus_take_jnp_by_default_and_the_head_says_why(gpu):
    assert not kernels_of(HeadCase(differentiated=()), gpu) | kernels_of(RouterCase(), gpu)
    with pytest.raises(ValueError, match=f"implementation is 'pallas'.*Hopper.*{gpu.gpu}"):
        kernels_of(HeadCase(differentiated=()), gpu, implementation="pallas")


@pytest.mark.parametrize(("loss", "reason"), [("float32", "bfloat16"), ("divergence", "divergence")])
def test_a_head_without_a_kernel_takes_jnp_and_says_why(loss, reason):
    def call(hidden, kernel, **options):
        if loss == "divergence":
            return jaxloss.linear_divergence(hidden, kernel, hidden, kernel, dtype=jnp.bfloat16, **options).compute()
        return jaxloss.linear_cross_entropy(hidden, kernel, jnp.zeros(8, int), **options).compute()

    types = jax.ShapeDtypeStruct((8, 64), jnp.float32), jax.ShapeDtypeStruct((64, 256), jnp.float32)
    with simulated() as run:
        jax.jit(call).lower(*types)
        with pytest.raises(ValueError, match=f"implementation is 'pallas'.*{reason}"):
            jax.jit(lambda *args: call(*args, implementation="pallas")).lower(*types)
    assert not run.compiled
