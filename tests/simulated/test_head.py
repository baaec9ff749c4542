"""Each path through the head's kernel, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from h100.gpus import needs_simulator
from simulated.comparison import assert_near, quick_jit
from simulated.head_cases import HeadCase

from jaxloss.ops.head import hopper_matmul
from jaxloss.ops.head.hopper_matmul import COLUMNS, DEPTH, ROWS, Extent, Operand, matmul
from jaxloss.ops.mosaic import Mosaic
from tools.ptxsim import simulated

pytestmark = needs_simulator

HEAD_OPTIONS = {"bias": True, "softcap": 30.0, "temperature": 0.7, "classes": 300, "vocab_size": 290, "width": 100}
TIED = {"transposed": True, "dtype": True, "temperature": "per token"}
LOSS_OPTIONS = {
    "weights": True,
    "label_smoothing": 0.1,
    "z_loss": 1e-3,
    "metrics": True,
    "coefficients": True,
    "groups": True,
}
QUICK = {
    "every option, in two chunks": HeadCase(tokens=200, chunk_size=128, counted=0.9, **HEAD_OPTIONS, **LOSS_OPTIONS),
    "the entropy of a tied float32 matrix": HeadCase(statistics=True, entropy=True, **HEAD_OPTIONS | TIED),
    "the value alone": HeadCase(differentiated=()),
}
SLOW = {
    "a tied float32 matrix in two chunks": HeadCase(tokens=200, chunk_size=128, counted=0.9, classes=300, **TIED),
    "top_k": HeadCase(statistics=True, top_k=3, classes=600, implementation="pallas"),
    "a frozen head": HeadCase(differentiated=("hidden",)),
    "several labels": HeadCase(statistics=True, labels=4, implementation="pallas"),
    "a loss under vmap": HeadCase(transformation="vmap"),
    "statistics under vmap": HeadCase(statistics=True, transformation="vmap"),
    "a split vocabulary": HeadCase(transformation="shard_map", **HEAD_OPTIONS, **LOSS_OPTIONS),
    "statistics of a split vocabulary": HeadCase(statistics=True, entropy=True, transformation="shard_map", **TIED),
    "a band of 16 row tiles and one of 2": HeadCase(tokens=17 * ROWS + 1, classes=300, counted=1, multiprocessors=5),
    "logits far above the label's": HeadCase(spread=30),
    "no token counts": HeadCase(counted=0),
    "more multiprocessors than tiles": HeadCase(multiprocessors=132),
}


@pytest.mark.parametrize(
    "case",
    [
        *(pytest.param(case, id=name) for name, case in QUICK.items()),
        *(pytest.param(case, id=name, marks=pytest.mark.slow) for name, case in SLOW.items()),
    ],
)
def test_matches_float64(case):
    assert case.check()["head_odds"]


@pytest.mark.slow
@pytest.mark.parametrize(("chunk_size", "recomputed"), [(None, 0), (128, 2)])
def test_the_odds_of_one_chunk_are_kept_for_the_backward_pass(chunk_size, recomputed):
    launches = HeadCase(statistics=True, tokens=200, counted=1, chunk_size=chunk_size).check()
    assert launches["head_odds"] + launches["head_logit_gradients"] == 2 * (recomputed or 1) + recomputed


def test_top_k_keeps_no_odds_from_jnp_for_the_backward_kernel():
    """By default it sends only the forward pass to jnp."""
    assert "head_hidden_gradient" in HeadCase(statistics=True, top_k=3, differentiated=("hidden",)).check()


def normal(*shapes):
    rng = np.random.default_rng(0)
    return (rng.normal(size=shape).astype(jnp.bfloat16) for shape in shapes)


@pytest.mark.slow
def test_the_parts_add_up_for_every_number_of_splits():
    most = hopper_matmul._MOST_SPLITS
    a, b = normal((ROWS, depth := (most + 1) * DEPTH), (COLUMNS, depth))
    out = jax.ShapeDtypeStruct((most * ROWS, COLUMNS), jnp.float32)

    def store(tile, _, out):
        tile.store(out)

    @quick_jit
    def parts(a, b, splits):
        return matmul(
            Mosaic(3), store, (Operand(a, 1), Operand(b, 1)), Extent(ROWS, depth, splits), None, out, out.dtype
        )

    with simulated():
        found = {splits: parts(a, b, splits) for splits in range(1, most + 1)}
    for splits, product in found.items():
        written, rest = np.split(np.reshape(product, (most, ROWS, COLUMNS)), [splits])
        assert_near(written.sum(0), np.float64(a) @ np.float64(b).T, 1e-6)
        assert np.isnan(rest).all()


@pytest.mark.slow
def test_one_program_chooses_its_splits_for_every_number_of_row_tiles():
    a, b = normal((5 * ROWS, 7 * DEPTH), (7 * DEPTH, 320))
    multiply = quick_jit(lambda a, b, count: hopper_matmul.split_matmul(Mosaic(16), a, Operand(b, 0), count))
    with simulated():
        found = {count: multiply(a, b, np.int32(count)) for count in (1, 129, 384, 500, 640)}
    for count, product in found.items():
        assert_near(product[:count], np.float64(a[:count]) @ np.float64(b), 1e-6)
