"""Paddle's operator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe.reference import KERNEL, assert_close, coin, each_implementation, normal

from jaxloss.moe import cal_aux_loss

S, E = 70, 12
PROBABILITIES = np.exp(normal(S, E)) / np.exp(normal(S, E)).sum(-1, keepdims=True)
DISPATCH = (normal(2 * S, E, seed=2) > 1).astype(np.int32)


def paddle(gate_prob, dispatch_mask, tokens_mask, dispatch_tokens_mask, num_experts, use_group, moe_k, clip_min=1e-6):
    """The loss, seqlen, ce and gradient, in float64."""
    scale = 1.0
    if dispatch_tokens_mask is not None:
        seqlen = dispatch_tokens_mask.sum()
        if tokens_mask is not None and len(tokens_mask) != len(dispatch_tokens_mask):
            scale = seqlen / max(tokens_mask.sum(dtype=np.float64), clip_min)
    elif tokens_mask is not None:
        seqlen = tokens_mask.sum(dtype=np.float64)
    else:
        seqlen = gate_prob.size / num_experts
    seqlen = max(seqlen, clip_min)
    ce = np.atleast_2d(dispatch_mask).sum(0) / seqlen
    gradient = np.broadcast_to(ce * num_experts / seqlen / (moe_k if use_group else 1), gate_prob.shape)
    return (gradient * gate_prob.astype(np.float64)).sum() * scale, seqlen, ce, gradient


def check(gate_prob, *args, implementation=None, tolerance=1e-5):
    def loss(gate_prob):
        results = cal_aux_loss(gate_prob, *args, implementation=implementation)
        return results[0], results

    gradient, results = jax.jit(jax.grad(loss, has_aux=True))(gate_prob)
    assert gradient.dtype == gate_prob.dtype
    assert {x.dtype.name for x in results} == {"float64" if gate_prob.dtype == np.float64 else "float32"}
    for found, expected in zip((*results, gradient), paddle(gate_prob, *args), strict=True):
        assert_close(found, expected, tolerance)


@pytest.mark.parametrize("tokens_mask", [None, coin(S), coin(S).astype(np.float16)], ids=["none", "bool", "float"])
@pytest.mark.parametrize("dispatched", [None, coin(S, seed=3), coin(2 * S, seed=4)], ids=["none", "same", "gathered"])
def test_every_combination_of_masks(tokens_mask, dispatched):
    check(PROBABILITIES, DISPATCH, tokens_mask, dispatched, 2 * E, False, 2)


@each_implementation
@pytest.mark.parametrize(
    ("dtype", "dispatch_dtype"),
    [(np.float16, bool), (jnp.bfloat16, np.uint8), (np.float32, np.int32), (np.float64, np.int64)],
)
def test_every_dtype(implementation, dtype, dispatch_dtype):
    with jax.enable_x64(dtype == np.float64):
        args = PROBABILITIES.astype(dtype), DISPATCH.astype(dispatch_dtype), coin(S), coin(2 * S), E, True, 3
        check(*args, implementation=implementation, tolerance=1e-13 if dtype == np.float64 else 1e-5)


@pytest.mark.kernel
@pytest.mark.parametrize("shape", [(1, 1), (33, 128), (9, 500)])
def test_the_kernel_takes_any_shape_and_summed_assignments(shape):
    check(np.abs(normal(*shape)), np.arange(1, shape[1] + 1), None, None, shape[1], False, 1, implementation=KERNEL)


def test_balance_gives_k_or_one():
    balanced = np.full((2, 4), 0.25), [[1, 1, 0, 0], [0, 0, 1, 1]], None, None, 4
    assert cal_aux_loss(*balanced, False, 2)[0] == 2 and cal_aux_loss(*balanced, True, 2)[0] == 1


def test_float16_counts_past_its_largest_number():
    tokens = 70_000
    halves, ones = np.full((tokens, 2), 0.5, np.float16), np.ones(tokens, np.float16)
    loss, seqlen, _ = cal_aux_loss(halves, [tokens // 2] * 2, ones, None, 2, False, 1)
    assert loss == 1 and seqlen == tokens


@pytest.mark.parametrize("tokens", [0, 3])
def test_no_tokens_give_zero(tokens):
    zeros = np.zeros((tokens, 4), np.float32)
    check(zeros, zeros.astype(int), np.zeros(tokens, bool), np.zeros(5, bool), 4, False, 2, 0.5)


def test_a_float_mask_gets_no_gradient_and_a_traced_negative_one_gives_nan():
    loss = jax.jit(jax.value_and_grad(lambda m: cal_aux_loss(PROBABILITIES, DISPATCH, m, None, E, False, 2)[0]))
    assert not loss(np.ones(S, np.float32))[1].any()
    assert np.isnan(loss(np.linspace(-1, 2, S, dtype=np.float32))[0])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("gate_prob", PROBABILITIES[None]),
        ("gate_prob", DISPATCH),
        ("dispatch_mask", DISPATCH.T),
        ("dispatch_mask", DISPATCH[None]),
        ("dispatch_mask", PROBABILITIES),
        ("tokens_mask", coin(S + 1)),
        ("tokens_mask", -np.ones(S)),
        ("dispatch_tokens_mask", np.ones(S)),
        ("dispatch_tokens_mask", coin(2, S)),
        ("num_experts", E - 1),
        ("use_group", "yes"),
        ("moe_k", 0),
        ("moe_k", E + 1),
        ("clip_min", -1.0),
        ("implementation", "cuda"),
    ],
)
def test_misuse_names_the_argument(name, value):
    arrays = {"gate_prob": PROBABILITIES, "dispatch_mask": DISPATCH, "tokens_mask": None, "dispatch_tokens_mask": None}
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        cal_aux_loss(**arrays | {"num_experts": E, "use_group": False, "moe_k": 2, name: value})
