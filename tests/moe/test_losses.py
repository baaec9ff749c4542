"""The balance loss and the z-loss on one device."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe import reference
from moe.reference import assert_close, check, coin, each_implementation, evaluate, normal
from support import slow

import jaxloss
from jaxloss.moe import load_balancing_loss, router_losses, router_z_loss

A, B = np.log([[0.9, 0.1], [0.1, 0.9]]).astype(np.float32)
LOGITS, MASK = normal(2, 4, 9, 12), coin(4, 9) & (np.arange(4) != 2)[:, None]  # row 2 is all padding


def test_padding_is_left_out():
    value, gradient, _ = evaluate(load_balancing_loss, np.stack([A, B, A, A]), top_k=1, mask=[1, 1, 0, 0])
    assert_close(value, 1.0)
    assert not gradient[2:].any()


def test_there_is_no_hidden_factor_of_k():
    assert_close(load_balancing_loss(np.log([[0.4, 0.4, 0.1, 0.1], [0.1, 0.1, 0.4, 0.4]]), top_k=2).compute(), 1.0)


def test_layers_are_not_pooled():
    layers = [np.stack([A, A]), np.stack([B, B])]
    assert_close(load_balancing_loss(layers, top_k=1).compute(), 1.8)
    assert_close(load_balancing_loss(np.stack(layers), top_k=1, layer_axis=0).compute(), 1.8)


def test_a_sigmoid_router_is_not_scored_with_a_softmax():
    assert_close(load_balancing_loss([[0.0, -np.log(5)]], top_k=1, score="sigmoid").compute(), 1.5)


@pytest.mark.parametrize("scope", ["batch", "sequence", "microbatch"])
@pytest.mark.parametrize("microbatches", [1, 4])
def test_the_weight_does_not_change_with_the_cut(scope, microbatches):
    def loss_fn(bias, batch):
        return 0.01 * load_balancing_loss([batch + bias], top_k=1, scope=scope)

    step = jax.jit(jaxloss.value_and_grad(loss_fn, microbatches=microbatches))
    value, gradient = step(jnp.zeros((1, 1, 2)), np.tile(A, (4, 2, 1)))
    assert_close(value, 0.018)
    assert_close(gradient, [[[0.0018, -0.0018]]])


@pytest.mark.parametrize(("scope", "expected"), [("batch", 1.0), ("microbatch", 1.8)])
def test_balance_over_the_batch_or_each_microbatch(scope, expected):
    first, second = (load_balancing_loss(np.stack([x, x]), top_k=1, scope=scope) for x in (A, B))
    assert_close(first.merge(second).compute(), expected)
    np.testing.assert_array_equal(first.merge(second).expert_counts, [[2, 2]])


@each_implementation
@pytest.mark.parametrize(
    ("scope", "score"), [("batch", "softmax"), ("sequence", "sigmoid"), ("microbatch", "sqrtsoftplus")]
)
def test_each_scope_matches_float64(implementation, scope, score):
    logits = np.where(MASK[..., None], LOGITS, np.nan)
    options = {"top_k": 3, "mask": MASK, "score": score, "scope": scope, "implementation": implementation}
    found = evaluate(load_balancing_loss, logits, layer_axis=0, **options)
    function = reference.sequence_balance if scope == "sequence" else reference.balance
    check(found, reference.layered(function, LOGITS, 3, MASK, score))
    assert found[2].count == (3 if scope == "sequence" else MASK.sum())


@each_implementation
def test_z_loss_matches_float64(implementation):
    logits = np.where(MASK[..., None], LOGITS, np.inf)
    found = evaluate(router_z_loss, list(logits), mask=MASK, implementation=implementation)
    check(found, reference.layered(reference.z_loss, LOGITS, MASK))


@each_implementation
@pytest.mark.parametrize(("scope", "score"), [("sequence", "softmax"), slow("batch", "sqrtsoftplus")])
def test_both_losses_from_one_call(implementation, scope, score):
    def both(logits):
        options = {"score": score, "scope": scope, "implementation": implementation}
        balance, z = router_losses(logits, top_k=3, mask=MASK, layer_axis=0, **options)
        return balance.compute() + 0.1 * z.compute(), z

    (value, z), gradient = jax.jit(jax.value_and_grad(both, has_aux=True))(np.where(MASK[..., None], LOGITS, np.nan))
    function = reference.sequence_balance if scope == "sequence" else reference.balance
    parts = reference.layered(function, LOGITS, 3, MASK, score), reference.layered(reference.z_loss, LOGITS, MASK)
    check((value, gradient), [balance + 0.1 * z for balance, z in zip(*parts, strict=False)])
    assert z.count == MASK.sum()


def test_transformers_mixtral_loss_is_top_k_times_this_one():
    """The figures are from ``load_balancing_loss_func`` in transformers 5.27.1: one masked layer, and two pooled."""
    assert_close(3 * load_balancing_loss(LOGITS[0], top_k=3, mask=coin(4, 9)).compute(), 4.2115679)
    assert_close(3 * load_balancing_loss(LOGITS.reshape(-1, 12), top_k=3).compute(), 4.2241945)


def test_layers_may_lie_along_any_axis():
    value, gradient, term = evaluate(load_balancing_loss, np.moveaxis(LOGITS, 0, 2), top_k=2, mask=MASK, layer_axis=-2)
    check((value, np.moveaxis(gradient, 2, 0), term), reference.layered(reference.balance, LOGITS, 2, MASK))


def test_large_layers_of_a_list_are_not_copied():
    layers = [jax.ShapeDtypeStruct((2**13, 64), np.float32)] * 2
    assert "2,8192,64" not in str(jax.make_jaxpr(lambda x: load_balancing_loss(x, top_k=2).compute())(layers))


def test_layers_may_differ_in_dtype():
    layers = [LOGITS[0].astype(jnp.bfloat16), LOGITS[1]]
    value = load_balancing_loss(layers, top_k=2).compute()
    assert value.dtype == np.float32
    assert_close(value, np.mean([reference.balance(layer, 2)[0] for layer in layers]))


@pytest.mark.parametrize("tokens", [100, 1000])
def test_logits_that_are_rounded_in_the_same_program_are_ranked_as_rounded(tokens):
    logits = 4 + normal(tokens, 40) / 8
    counts = jax.jit(lambda x: load_balancing_loss(x.astype(jnp.bfloat16), top_k=4).expert_counts)(logits)
    np.testing.assert_array_equal(counts, [reference.balance(logits.astype(jnp.bfloat16), 4)[2]])


def test_a_tpu_is_asked_for_an_accurate_logarithm():
    lowered = jax.jit(lambda x: router_z_loss(x).compute()).trace(LOGITS[0, 0]).lower(lowering_platforms=("tpu",))
    assert re.search("stablehlo.log .*HIGHEST", lowered.as_text())


@each_implementation
def test_scores_that_are_given_are_only_divided_by_their_sum(implementation):
    scores = np.maximum(LOGITS, 0)
    scores[:, :, 0], scores[..., 1] = 0, -np.inf  # a token with no score at all, and an expert that is left out
    options = {"top_k": 3, "mask": MASK, "score": "identity", "implementation": implementation}
    found = evaluate(load_balancing_loss, np.where(MASK[..., None], scores, -1), layer_axis=0, **options)
    check(found, reference.layered(reference.balance, scores, 3, MASK, "identity"))


@pytest.mark.parametrize("options", [{}, {"segment_ids": [1, 1], "scope": "sequence"}])
def test_a_traced_negative_score_gives_nan(options):
    value, gradient, _ = evaluate(
        load_balancing_loss, np.float32([[3, 1], [2, -1]]), top_k=1, score="identity", **options
    )
    assert np.isnan(value) and np.isnan(gradient).any()


@pytest.mark.parametrize("scope", ["batch", "sequence"])
def test_groups_of_experts_may_be_fewer_than_top_k(scope):
    """DeepSeek-V2's device-level loss: four groups of three experts, of which each token takes six."""
    scores = reference.probabilities(LOGITS[0], "softmax")[0].reshape(4, 9, 4, 3).sum(-1).astype(np.float32)
    groups, ids = reference.top_k(LOGITS[0], 6) // 3, np.ones((4, 9), int)
    options = {"mask": MASK, "segment_ids": ids, "score": "identity", "expert_indices": groups, "scope": scope}
    expected = (
        reference.balance(scores, 6, MASK, "identity", groups)
        if scope == "batch"
        else reference.document_balance(scores, 6, MASK, ids, "identity", groups)
    )
    check(evaluate(load_balancing_loss, scores, top_k=6, **options), expected[:2])


@pytest.mark.parametrize("loss", [load_balancing_loss, router_losses, router_z_loss])
def test_a_bare_array_of_three_dimensions_is_refused_and_both_spellings_are_right(loss):
    def first(logits, **options):
        terms = loss(logits, **options) if loss is router_z_loss else loss(logits, top_k=2, **options)
        return jax.tree.leaves(jaxloss.compute(terms))[0]

    def expected(x):
        return (reference.z_loss(x, np.ones(x.shape[:-1], bool)) if loss is router_z_loss else reference.balance(x, 2))[
            0
        ]

    with pytest.raises(ValueError, match=r"pass \[router_logits\].*pass layer_axis=0"):
        first(LOGITS[0])
    assert_close(first([LOGITS[0]]), expected(LOGITS[0]))
    assert_close(first(LOGITS[0], layer_axis=0), np.mean([expected(layer) for layer in LOGITS[0]]))


def test_a_mask_that_is_being_differentiated_is_refused():
    def loss(mask, hold):
        return load_balancing_loss(LOGITS[0], top_k=2, mask=hold(mask)).compute()

    with pytest.raises(TypeError, match="stop_gradient"):
        jax.grad(loss)(MASK.astype(np.float32), lambda mask: mask)
    value, _ = jax.value_and_grad(loss)(MASK.astype(np.float32), jax.lax.stop_gradient)
    assert_close(value, reference.balance(LOGITS[0], 2, MASK)[0])


@pytest.mark.parametrize("options", [{}, {"scope": "sequence"}, {"scope": "microbatch"}, {"load": np.arange(12)}])
def test_zeros_are_the_empty_term(options):
    for term in router_losses(LOGITS[0], top_k=2, mask=MASK, **options):
        zeros = jax.tree.map(jnp.zeros_like, term)
        assert zeros.compute() == 0 and zeros.merge(term).compute() == term.compute()


def test_many_16_bit_tokens_are_summed_accurately():
    logits, mask = normal(70_001, 40, dtype=np.float16), coin(70_001)
    value, gradient, counts = reference.balance(logits, 4, mask)
    check(evaluate(load_balancing_loss, logits, top_k=4, mask=mask), (value, gradient, counts[None]))


def test_microbatches_are_weighted_by_their_tokens():
    pieces = [(LOGITS[0, rows], MASK[rows]) for rows in (slice(0, 1), slice(1, 4))]
    first, second = (load_balancing_loss(x, top_k=2, mask=mask, scope="microbatch") for x, mask in pieces)
    expected = sum(reference.balance(x, 2, mask)[0] * mask.sum() for x, mask in pieces) / MASK.sum()
    assert_close(first.merge(second).compute(), expected)


@each_implementation
def test_expert_indices_replace_the_top_k(implementation):
    indices = reference.top_k(normal(*LOGITS.shape, seed=5), 2)
    given = list(np.where(MASK[..., None], indices, 99).astype(np.uint8))
    options = {"top_k": 2, "mask": MASK, "expert_indices": given, "implementation": implementation}
    layers = [reference.balance(x, 2, MASK, indices=chosen) for x, chosen in zip(LOGITS, indices, strict=True)]
    values, gradients, counts = map(np.array, zip(*layers, strict=True))
    check(evaluate(load_balancing_loss, list(LOGITS), **options), (values.mean(), gradients / 2, counts))


@pytest.mark.parametrize("scope", ["batch", "sequence"])
def test_bad_traced_indices_and_masks_give_nan(scope):
    @jax.jit
    @jax.value_and_grad
    def loss(logits, indices, mask):
        return load_balancing_loss(logits, top_k=1, mask=mask, expert_indices=indices, scope=scope).compute()

    def run(index, real):
        return loss(np.stack([A, B])[None], np.array([[[0], [index]]]), np.array([[1, real]], np.float32))

    assert_close(run(-1, 0)[0], 1.8)
    for value, gradient in (run(2, 1), run(-1, 1), run(1, 0.5), run(1, -1)):
        assert np.isnan(value) and np.isnan(gradient[0, 0]).all()


def test_x64_keeps_dtypes_and_wide_indices_do_not_wrap():
    with jax.enable_x64():
        logits = LOGITS[0].astype(np.float64)
        value, gradient, _ = evaluate(load_balancing_loss, logits, top_k=2, mask=MASK, scope="sequence")
        assert_close(gradient, reference.sequence_balance(logits, 2, MASK)[1], 1e-13)
        assert value.dtype == np.float64
        assert router_z_loss(LOGITS[0], mask=MASK.astype(int)).compute().dtype == np.float32
        loss = jax.jit(lambda indices: load_balancing_loss(A[None], top_k=1, expert_indices=indices).compute())
        assert np.isnan(loss(np.array([[2**32]])))


@each_implementation
def test_a_real_nan_is_not_hidden(implementation):
    logits = np.stack([A, [np.nan, 0]]).astype(np.float32)
    assert np.isnan(load_balancing_loss(logits, top_k=1, implementation=implementation).compute())


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (2, 3)])
def test_nothing_to_count_gives_zero(shape):
    logits, mask = np.full((*shape, 4), np.nan, np.float32), np.zeros(shape, bool)
    for loss, options in (load_balancing_loss, {"top_k": 2, "scope": "sequence"}), (router_z_loss, {}):
        value, gradient, term = evaluate(loss, logits, mask=mask, **options)
        assert value == 0 and not gradient.any() and term.count == 0


def test_expert_counts_do_not_wrap():
    term = load_balancing_loss(np.stack([A, A, B]), top_k=1)
    for _ in range(32):
        term = term.merge(term)
    np.testing.assert_array_equal(term.expert_counts, [[2**33, 2**32]])
    assert_close(term.compute(), reference.balance(np.stack([A, A, B]), 1)[0])


@each_implementation
def test_under_vmap_checkpoint_and_scan(implementation):
    @jax.checkpoint
    def loss(logits):
        return load_balancing_loss(logits, top_k=2, mask=MASK, implementation=implementation).compute()

    def total(logits):
        return jax.lax.map(loss, logits).mean() + jax.vmap(loss, 1)(logits.swapaxes(0, 1)).mean()

    value, gradient, _ = reference.layered(reference.balance, LOGITS, 2, MASK)
    check(jax.jit(jax.value_and_grad(total))(LOGITS), (2 * value, 2 * gradient))


def test_vmap_over_the_mask_alone():
    masks = np.stack([MASK, ~MASK])
    gradient = jax.grad(lambda x, mask: load_balancing_loss(x, top_k=2, mask=mask).compute())
    found = jax.jit(jax.vmap(gradient, (None, 0)))(LOGITS[0], masks)
    assert_close(found, [reference.balance(LOGITS[0], 2, mask)[1] for mask in masks])


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrtsoftplus"])
def test_forward_mode_and_second_derivatives(score):
    clean, direction, step = LOGITS[0].astype(np.float64), normal(4, 9, 12, seed=6), 1e-7
    clean[..., 0] = -np.inf

    def loss(x):
        balance = load_balancing_loss(x, top_k=2, mask=MASK, score=score)
        return balance.compute() + 0.1 * router_z_loss(x, mask=MASK).compute()

    def gradient(x):
        return reference.balance(x, 2, MASK, score)[1] + 0.1 * reference.z_loss(x, MASK)[1]

    @jax.jit
    def derivatives(x):
        over_forward = jax.grad(lambda x: jax.jvp(loss, (x,), (direction,))[1])(x)
        over_reverse = jax.grad(lambda x: jnp.vdot(jax.grad(loss)(x), direction))(x)
        return jax.jacfwd(loss)(x), over_forward, over_reverse, jax.jvp(jax.grad(loss), (x,), (direction,))[1]

    first, *seconds = derivatives(np.where(MASK[..., None], clean, np.nan).astype(np.float32))
    assert_close(first, gradient(clean))
    for second in seconds:
        shift = step * direction.astype(np.float64)
        assert_close(second, (gradient(clean + shift) - gradient(clean - shift)) / (2 * step))


def test_second_derivative_of_masked_16_bit_logits():
    logits, direction = LOGITS[0].astype(jnp.bfloat16), normal(4, 9, 12, dtype=jnp.bfloat16, seed=6)
    gradient = jax.grad(lambda x: router_z_loss(x, mask=MASK).compute())
    x, shift = logits.astype(np.float64), 1e-7 * direction.astype(np.float64)
    expected = (reference.z_loss(x + shift, MASK)[1] - reference.z_loss(x - shift, MASK)[1]) / 2e-7
    assert_close(jax.jvp(gradient, (logits,), (direction,))[1], expected)


def test_8_bit_logits():
    logits = LOGITS[0].astype(jnp.float8_e4m3fn)
    assert_close(load_balancing_loss(logits, top_k=3, mask=MASK).compute(), reference.balance(logits, 3, MASK)[0])


X = np.zeros((2, 3, 4), np.float32)
INDICES = np.zeros((2, 3, 2), int)


@pytest.mark.parametrize(
    ("logits", "options", "message"),
    [
        ([], {}, "router_logits is an empty list"),
        (None, {}, "router_logits is a NoneType"),
        ({"layer": X}, {}, "router_logits is a dict"),
        ([X, None], {}, r"router_logits\[1\] is a NoneType"),
        ([X, X[:1]], {}, r"router_logits\[1\] has shape \(1, 3, 4\)"),
        (X.astype(int), {}, "router_logits has dtype int"),
        (X[0, 0], {}, r"router_logits has shape \(4,\)"),
        (X[..., :0], {}, "at least one expert"),
        (X[None], {}, "pass layer_axis"),
        ([X[None]], {}, r"router_logits\[0\] has shape \(1, 2, 3, 4\)"),
        ([X], {"layer_axis": 0}, "layer_axis is 0, but must be None"),
        (X, {"layer_axis": -1}, "layer_axis is -1"),
        (X, {"layer_axis": 2}, "layer_axis is 2"),
        (X[0], {"layer_axis": 0}, "when layer_axis is given"),
        (X[:0], {"layer_axis": 0}, "at least one layer"),
        (X, {"top_k": 5}, "top_k is 5, but must be at most the 4 experts"),
        (X, {"top_k": 0}, "top_k is 0"),
        (X, {"top_k": 2.0}, "top_k is 2.0"),
        (X, {"mask": np.ones(6, bool)}, r"mask has shape \(6,\), but must have shape \(2, 3\)"),
        (X, {"mask": np.full((2, 3), -np.inf)}, "mask holds -inf"),
        (X, {"mask": np.full((2, 3), 2)}, "mask holds 2"),
        (X, {"score": "relu"}, "score is 'relu', but must be one of 'softmax', 'sigmoid'"),
        (X[0] - 1, {"score": "identity"}, "router_logits holds -1.0, but must be non-negative under score='identity'"),
        (X, {"segment_ids": [[0, 0, 1]] * 2}, "padding_id=None"),
        (X, {"scope": "global"}, "scope is 'global'"),
        (X[0], {"scope": "sequence"}, r"needs them as \[batch, length\]"),
        (X, {"implementation": "triton"}, "implementation is 'triton'"),
        (X, {"sequence_axis_name": "x"}, "sequence_axis_name names 'x'"),
        (X, {"expert_indices": INDICES[..., :1]}, r"expert_indices has shape \(2, 3, 1\)"),
        (X, {"expert_indices": INDICES * 1.0}, "expert_indices has dtype float"),
        (X, {"expert_indices": INDICES + 4}, "expert_indices holds 4"),
        (X, {"expert_indices": INDICES - 1}, "expert_indices holds -1"),
        ([X, X], {"expert_indices": INDICES}, "expert_indices holds 1 layer"),
        (X, {"segment_ids": np.ones(6, int)}, r"segment_ids has shape \(6,\)"),
        (X, {"segment_ids": -np.ones((2, 3), int)}, "pass padding_id=-1"),
        (X, {"segment_ids": INDICES[..., 0], "scope": "sequence", "implementation": "interpret"}, "no kernel takes"),
        ([X, X], {"load": np.ones(4)}, r"load has shape \(4,\), but must have shape \(2, 4\)"),
        (X, {"load": np.ones((2, 4))}, r"load has shape \(2, 4\), but must have shape \(1, 4\)"),
        (X, {"load": [1, 2, -1, 0]}, "load holds -1"),
        (X, {"load": [1, 2, np.nan, 0]}, "load holds nan"),
        (X, {"load": np.ones(4, bool)}, "load has dtype bool"),
        (X, {"load": np.ones(4), "scope": "sequence"}, "load is given, but scope='sequence'"),
    ],
)
def test_misuse_names_the_argument(logits, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load_balancing_loss(logits, **{"top_k": 2} | options)
