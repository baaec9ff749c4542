"""Balancing without a loss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from moe.reference import assert_close, normal
from support import make_mesh, place

from jaxloss.moe import load_balancing_loss, update_expert_bias


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint32, np.float32, jnp.bfloat16])
def test_each_layer_moves_towards_its_own_mean(dtype):
    bias, counts = normal(3, 3), np.array([[120, 100, 110], [7, 7, 7], [0, 1, 1]], dtype)
    expected = bias + 0.25 * np.array([[-1, 1, 0], [0, 0, 0], [1, -1, -1]])
    assert_close(update_expert_bias(bias, counts, rate=0.25), expected)
    assert_close(jax.jit(update_expert_bias)(bias, counts, rate=0.25), expected)


@pytest.mark.parametrize("experts", [3, 7, 60, 160])
def test_a_float_count_at_the_mean_stays(experts):
    offsets = np.zeros((100, experts), np.float32)
    offsets[:, 0], offsets[:, 1] = np.arange(100), -np.arange(100)
    np.testing.assert_array_equal(update_expert_bias(np.zeros_like(offsets), 100 + offsets, rate=1), -np.sign(offsets))


@pytest.mark.parametrize("base", [2**31 - 3, 2**45])
def test_large_counts_are_compared_exactly(base):
    np.testing.assert_array_equal(update_expert_bias(np.zeros(3), base + np.arange(3), rate=1), [1, 0, -1])


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_traced_counts_whose_sum_overflows_are_compared_exactly(dtype):
    rng, top = np.random.default_rng(0), np.iinfo(dtype).max
    counts = np.concatenate(
        [top - rng.integers(0, 3, (50, 7)), rng.integers(0, top, (50, 7)), top * np.eye(7, dtype=int)]
    )
    found = jax.jit(update_expert_bias)(np.zeros(counts.shape), counts.astype(dtype), rate=1)
    np.testing.assert_array_equal(found, np.sign(counts.sum(-1, keepdims=True) - 7 * counts))


def test_experts_on_an_explicit_axis():
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit, stage=2, expert=2)):
        args = place((np.zeros((2, 2), np.float32), np.int32([[1, 2], [4, 3]])), mesh, P("stage", "expert"))
        np.testing.assert_array_equal(update_expert_bias(*args, rate=1), [[1, -1], [-1, 1]])


def test_equal_float_counts_move_nothing():
    assert not update_expert_bias(np.zeros(7), np.full(7, 0.1), rate=1).any()


def test_a_small_step_survives_a_16_bit_bias():
    assert_close(update_expert_bias(np.ones(2, jnp.bfloat16), [0, 2], rate=1e-3), [1.001, 0.999])


def test_repeated_updates_balance_a_skewed_router():
    logits = normal(512, 8)

    def step(bias, _):
        indices = jax.lax.top_k(logits + bias[None], 2)[1]
        counts = load_balancing_loss(logits, top_k=2, expert_indices=indices).expert_counts
        return update_expert_bias(bias, counts, rate=0.01), counts.max() / 128

    _, overload = jax.lax.scan(step, jnp.zeros(8), length=150)
    assert overload[0] > 2 and overload[-1] < 1.1


@pytest.mark.filterwarnings("error")
def test_counts_from_the_host_need_no_jit():
    with jax.disable_jit():
        np.testing.assert_array_equal(update_expert_bias(np.zeros(3), np.int64([1, 2, 3]), rate=1), [1, 0, -1])


@pytest.mark.parametrize("base", [0, 2**45])
def test_a_traced_rate_is_checked_beside_counts_from_the_host(base):
    update = jax.jit(lambda rate: update_expert_bias(np.zeros(3), base + np.arange(3), rate=rate))
    np.testing.assert_array_equal(update(0.5), [0.5, 0, -0.5])
    assert np.isnan(update(-0.5)).all() and np.isnan(update(np.inf)).all()


def test_bad_traced_values_give_nan():
    update = jax.jit(update_expert_bias)
    for counts, rate in ([-1, 5], 0.1), ([1, 5], -0.1), ([1, 5], np.inf), ([1, np.inf], 0.1):
        # a traced count that overflowed reads -1
        assert np.isnan(update(np.zeros(2), np.array(counts), rate=rate)).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("bias", 0.0),
        ("bias", [0, 0]),
        ("bias", np.zeros(0)),
        ("expert_counts", [[1, 2], [3, 4]]),
        ("expert_counts", [1, -2]),
        ("expert_counts", [True, False]),
        ("rate", -0.1),
        ("rate", [0.1, 0.1]),
    ],
)
def test_misuse_names_the_argument(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        update_expert_bias(**{"bias": [0.0, 0.0], "expert_counts": [1, 2], "rate": 0.1, name: value})
