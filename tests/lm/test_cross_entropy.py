"""One suite for both routes to the loss: through full logits, and fused with the head."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import assert_close, in_float64, instructions, make_mesh, matmuls, place, sharded

import jaxloss

ALL_OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0}
TOKENS, WIDTH, VOCAB = (4, 10), 6, 52


def from_logits(hidden, kernel, labels, *, bias=None, **options):
    logits = jnp.asarray(hidden) @ jnp.asarray(kernel)
    return jaxloss.cross_entropy(logits if bias is None else logits + bias[None, None], labels, **options)


fused = functools.partial(jaxloss.linear_cross_entropy, chunk_size=7)
either = pytest.mark.parametrize("loss", [from_logits, fused], ids=["logits", "fused"])


def inputs(seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    head = tuple(rng.normal(size=shape).astype(dtype) for shape in [(*TOKENS, WIDTH), (WIDTH, VOCAB), (VOCAB,)])
    labels = np.where(rng.random(TOKENS) < 0.4, -100, rng.integers(0, VOCAB, TOKENS))
    labels[1] = -100
    return head, labels, (rng.random(TOKENS) * (rng.random(TOKENS) < 0.8)).astype(np.float32)


def textbook_losses(head, labels, label_smoothing=0.0, z_loss=0.0, softcap=None):
    z = head[0] @ head[1] + head[2]
    z = z if softcap is None else softcap * jnp.tanh(z / softcap)
    target = (1 - label_smoothing) * jax.nn.one_hot(labels, VOCAB) + label_smoothing / VOCAB
    return (z_loss * jax.nn.logsumexp(z, -1) ** 2 - (target * jax.nn.log_softmax(z)).sum(-1)) * (labels != -100)


def reference(head, labels, weights, **options):
    def mean(head, labels, weights):
        return (textbook_losses(head, labels, **options) * weights).sum() / (weights * (labels != -100)).sum()

    return in_float64(jax.value_and_grad(mean), head, labels, weights)


def mean_of(loss, **options):
    return lambda head, labels, weights: loss(*head[:2], labels, bias=head[2], weights=weights, **options).compute()


@either
@pytest.mark.parametrize("options", [{}, *({name: value} for name, value in ALL_OPTIONS.items()), ALL_OPTIONS], ids=str)
def test_matches_float64(loss, options):
    assert_close(jax.jit(jax.value_and_grad(mean_of(loss, **options)))(*inputs()), reference(*inputs(), **options))


@either
def test_float64(loss):
    args = inputs(dtype=np.float64)
    with jax.enable_x64(True):
        result = jax.jit(jax.value_and_grad(mean_of(loss, **ALL_OPTIONS)))(*args)
    assert_close(result, reference(*args, **ALL_OPTIONS), 1e-12)


@either
def test_options_may_be_traced_but_not_differentiated(loss):
    def mean(options):
        return mean_of(loss, **options)(*inputs())

    run = jax.jit(mean)
    assert_close(run(ALL_OPTIONS), reference(*inputs(), **ALL_OPTIONS)[0])
    assert np.isnan(run(ALL_OPTIONS | {"label_smoothing": 2.0}))
    with pytest.raises(TypeError, match="z_loss cannot be differentiated"):
        jax.grad(mean)({"z_loss": 0.1})


@either
def test_checkpoint_vmap_and_forward_mode(loss):
    cases = [inputs(seed) for seed in range(2)]
    stacked, expected = (jax.tree.map(lambda *x: np.stack(x), *xs) for xs in (cases, [reference(*c) for c in cases]))
    assert_close(jax.jit(jax.vmap(jax.value_and_grad(jax.checkpoint(mean_of(loss)))))(*stacked), expected)
    summed = jax.jit(jax.grad(lambda *args: jax.vmap(mean_of(loss))(*args).sum()))
    assert_close(summed(*stacked), expected[1])
    head, *rest = cases[0]
    _, tangent = jax.jit(lambda head: jax.jvp(lambda head: mean_of(loss)(head, *rest), (head,), (head,)))(head)
    assert_close(tangent, sum((g[0] * x).sum() for g, x in zip(expected[1], head, strict=True)))


HEAD_SPECS = (P("data"), P(None, "model"), P("model"))
SPECS = (HEAD_SPECS, P("data"), P("data"))


@either
@pytest.mark.parametrize("check_vma", [True, False])
def test_split_batch_and_vocabulary(loss, check_vma):
    def term(head, labels, weights):
        partial = loss(*head[:2], labels, bias=head[2], weights=weights, vocab_axis_name="model", **ALL_OPTIONS)
        return partial.all_reduce(None if check_vma else ("data", "model"))

    total = sharded(term, make_mesh(data=4, model=2), SPECS, check_vma=check_vma)
    (value, count), grads = jax.jit(
        jax.value_and_grad(lambda *args: (total(*args).compute(), total(*args).count), has_aux=True)
    )(*inputs())
    assert_close((value, grads), reference(*inputs(), **ALL_OPTIONS))
    assert_close(count, (inputs()[2] * (inputs()[1] != -100)).sum())


@either
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("vocab_shards", [1, 2])
def test_plain_jit_gathers_nothing(loss, kind, vocab_shards):
    mesh = make_mesh(kind, data=4, model=vocab_shards)
    args = place(inputs(), mesh, SPECS)
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.value_and_grad(mean_of(loss, **ALL_OPTIONS))).lower(*args).compile()
    assert_close(compiled(*args), reference(*inputs(), **ALL_OPTIONS))
    assert instructions(compiled, "all-gather") == instructions(compiled, "all-to-all") == []
    # A split vocabulary has to exchange a number or two per token; nothing else may be reduced chunk by chunk.
    in_loop = [size for size, looped in instructions(compiled, "all-reduce") if looped]
    assert max(in_loop, default=0) <= (7 if vocab_shards > 1 else 0)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_tied_and_fully_sharded_kernel_with_a_split_sequence(kind):
    mesh = make_mesh(kind, data=2, context=2)
    (hidden, kernel, bias), labels, weights = inputs()
    tokens = P("data", "context")
    args = place(((hidden, kernel.T, bias), labels, weights), mesh, ((tokens, P("data"), P()), tokens, tokens))
    tied = jax.jit(jax.value_and_grad(lambda head, *rest: mean_of(fused)((head[0], head[1].T, head[2]), *rest)))
    with jax.set_mesh(mesh):
        value, grads = tied(*args)
    assert_close((value, (grads[0], np.asarray(grads[1]).T, grads[2])), reference(*inputs()))


@either
def test_replicated_input_on_an_explicit_mesh(loss):
    mesh = make_mesh(AxisType.Explicit, data=4)
    with jax.set_mesh(mesh):
        result = jax.jit(jax.value_and_grad(mean_of(loss)))(*place(inputs(), mesh, P()))
    assert_close(result, reference(*inputs()))


@either
def test_bad_label_is_never_scored(loss):
    def value_and_grad(label):
        return jax.value_and_grad(lambda w: loss(jnp.ones((1, 1)), w, label).compute())(jnp.ones((1, 4)))

    for label in (4, -1):
        with pytest.raises(ValueError, match=f"labels holds {label}"):
            value_and_grad([label])
        assert all(np.isnan(x).all() for x in jax.jit(value_and_grad)(jnp.array([label])))
    assert loss([[1.0]], np.arange(128.0)[None], [-100]).compute() == 0
    assert loss([[1.0], [1.0]], np.zeros((1, 2)), [0, 9], weights=[1, 0]).compute() == np.float32(math.log(2))


@either
@pytest.mark.parametrize("tokens", [0, 3])
def test_nothing_to_learn_from(loss, tokens):
    def mean(*head):
        term = loss(*head, np.full(tokens, -100))
        return term.compute(), term.count

    (value, count), grads = jax.value_and_grad(mean, (0, 1), has_aux=True)(jnp.ones((tokens, 2)), jnp.ones((2, 5)))
    assert (value, count) == (0, 0)
    assert not any(grad.any() for grad in grads)


@either
def test_weighted_gradient(loss):
    def mean(kernel, weights):
        return loss([[1.0], [1.0]], kernel, [0, 1], weights=weights).compute()

    result = jax.value_and_grad(mean)(jnp.zeros((1, 2)), jnp.array([0.0, 2.0]))
    assert_close(result, (math.log(2), np.array([[0.5, -0.5]])))


@either
@pytest.mark.parametrize(
    ("logits", "softcap", "expected"), [([2, 0], None, 0.12693), ([2, 0], 1, 0.32306), ([0, 0, 0], 1, math.log(3))]
)
def test_soft_cap(loss, logits, softcap, expected):
    assert loss([[1.0]], np.array([logits], float), [0], softcap=softcap).compute() == pytest.approx(expected, abs=1e-5)


@either
def test_misuse(loss):
    for error, message, change in [
        (TypeError, "labels has dtype float32", {"labels": [0.0, 1.0]}),
        (ValueError, r"labels has shape \(2, 3\)", {"labels": np.eye(2, 3, dtype=int)}),
        (ValueError, "weights has shape", {"weights": np.ones(3)}),
        (ValueError, "weights holds -1", {"weights": [1, -1]}),
        (ValueError, "label_smoothing is 1.5", {"label_smoothing": 1.5}),
        (ValueError, "z_loss is -1", {"z_loss": -1}),
        (ValueError, "softcap is 0", {"softcap": 0}),
        (ValueError, "vocab_axis_name", {"vocab_axis_name": "model"}),
        (ValueError, "vocabulary.*is empty", {"kernel": np.ones((1, 0))}),
        (TypeError, "has dtype int32", {"hidden": np.ones((2, 1), int), "kernel": np.ones((1, 3), int)}),
    ]:
        with pytest.raises(error, match=message):
            loss(**{"hidden": np.ones((2, 1)), "kernel": np.ones((1, 3)), "labels": [0, 1]} | change)


class TestFromLogits:
    def test_nan_does_not_pass_a_mask(self):
        logits = jnp.array([[0, 0], [jnp.nan, jnp.nan]])
        result = jax.value_and_grad(lambda x: jaxloss.cross_entropy(x, [0, -100]).compute())(logits)
        assert_close(result, (math.log(2), np.array([[-0.5, 0.5], [0, 0]])))

    def test_large_and_infinitely_negative_logits(self):
        logits = jnp.array([[3e4, 3e4, -jnp.inf]], jnp.float16)
        result = jax.value_and_grad(lambda x: jaxloss.cross_entropy(x, [0]).compute())(logits)
        assert_close(result, (math.log(2), np.array([[-0.5, 0.5, 0]])))

    def test_second_derivative(self):
        hessian = jax.hessian(lambda x: jaxloss.cross_entropy(x, 0).compute())(jnp.zeros(2))
        assert_close(hessian, np.array([[0.25, -0.25], [-0.25, 0.25]]))


class TestFused:
    @pytest.mark.parametrize("chunk_size", [None, 1, 1000])
    def test_any_chunk_size_and_nan_in_ignored_rows(self, chunk_size):
        head, labels, weights = inputs()
        poisoned = (np.where(labels[..., None] == -100, np.nan, head[0]), *head[1:])
        mean = mean_of(jaxloss.linear_cross_entropy, chunk_size=chunk_size)
        assert_close(jax.jit(jax.value_and_grad(mean))(poisoned, labels, weights), reference(*inputs()))

    @pytest.mark.parametrize(("argnums", "expected"), [(None, 1), (0, 2), (1, 2), ((0, 1), 3)])
    def test_matmuls(self, argnums, expected):
        def mean(hidden, kernel):
            return fused(hidden, kernel, inputs()[1]).compute()

        run = mean if argnums is None else jax.value_and_grad(mean, argnums)
        assert matmuls(jax.jit(run).lower(*inputs()[0][:2])) == expected

    def test_only_counted_tokens_take_chunks(self, monkeypatch):
        chunks, dot = [], jax.lax.dot_general

        def counting_dot(*args, **options):
            jax.debug.callback(lambda: chunks.append(1))
            return dot(*args, **options)

        monkeypatch.setattr(jax.lax, "dot_general", counting_dot)
        run = jax.jit(lambda labels: fused(jnp.ones((71, 1)), jnp.ones((1, 2)), labels).compute())
        for counted, expected in [(71, 11), (8, 2), (0, 0)]:
            chunks.clear()
            run(np.random.default_rng(0).permutation(np.where(np.arange(71) < counted, 0, -100))).block_until_ready()
            jax.effects_barrier()
            assert len(chunks) == expected

    def test_logits_do_not_exhaust_memory(self):
        shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(8192, 64), (64, 131_072)]]
        grad = jax.jit(jax.grad(lambda *args: jaxloss.linear_cross_entropy(*args).compute(), (0, 1)))
        compiled = grad.lower(*shapes, jax.ShapeDtypeStruct((8192,), np.int32)).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 2**32 / 5

    @pytest.mark.parametrize(("dtype", "rounding"), [(jnp.bfloat16, 2**-8), (jnp.float16, 2**-11)])
    def test_sixteen_bit_gradients_accumulate_in_float32(self, dtype, rounding):
        head, labels, weights = inputs(dtype=dtype)
        many = (np.tile(head[0], (200, 1, 1)), *head[1:]), np.tile(labels, (200, 1)), np.tile(weights, (200, 1))
        value, grads = jax.jit(jax.value_and_grad(mean_of(fused)))(*many)
        expected, expected_grads = reference(head, labels, weights)
        assert [grad.dtype for grad in grads] == [dtype] * 3
        assert_close(value, expected)
        assert_close(grads[1:], expected_grads[1:], 2 * rounding)  # once for the slopes, once for the result

    def test_loss_scale_rescues_small_float16_gradients(self):
        def scaled(kernel):
            return 2.0**15 * fused(jnp.ones((1, 1), jnp.float16), kernel, [0]).compute()

        grad = jax.grad(scaled)(jnp.array([[0, -20]], jnp.float16))
        assert_close(grad[0, 1], 2**15 * math.exp(-20), 2**-11)

    def test_mixed_dtypes(self):
        (hidden, *rest), labels, weights = inputs()
        args = (hidden.astype(jnp.bfloat16), *rest), labels, weights
        value, grads = jax.jit(jax.value_and_grad(mean_of(fused)))(*args)
        expected, expected_grads = reference(*args)
        assert_close((value, grads[1:]), (expected, expected_grads[1:]))

    def test_misuse(self):
        hidden, kernel = np.ones((2, 1)), np.ones((1, 3))
        for message, call in [
            (r"transposed=True", lambda: fused(hidden, kernel.T, [0, 1])),
            ("bias has shape", lambda: fused(hidden, kernel, [0, 1], bias=np.ones(2))),
            ("chunk_size is 0", lambda: fused(hidden, kernel, [0, 1], chunk_size=0)),
            ("labels holds 3", lambda: jaxloss.token_log_probs(hidden, kernel, [0, 3])),
        ]:
            with pytest.raises(ValueError, match=message):
                call()


@pytest.mark.parametrize("mode", ["one device", "checkpoint", "vmap", "shard_map", AxisType.Auto, AxisType.Explicit])
def test_token_log_probs_for_any_cotangent(mode):
    head, labels, weights = inputs()
    cotangent = np.where(labels == -100, np.nan, np.where(weights > 0, weights - 0.5, 0)).astype(np.float32)
    mesh = make_mesh(mode if isinstance(mode, AxisType) else AxisType.Auto, data=4, model=2)

    def log_probs(head, labels):
        axis = "model" if mode == "shard_map" else None
        return jaxloss.token_log_probs(*head[:2], labels, bias=head[2], chunk_size=7, softcap=3, vocab_axis_name=axis)

    def with_gradient(function):
        def run(head, labels, cotangent):
            values, pull_back = jax.vjp(lambda head: function(head, labels), head)
            return values, pull_back(cotangent)

        return run

    function = {
        "checkpoint": jax.checkpoint(log_probs),
        "vmap": jax.vmap(log_probs, ((0, None, None), 0)),
        "shard_map": sharded(log_probs, mesh, SPECS[:2], P("data")),
    }.get(mode, log_probs)
    args = place((head, labels, cotangent), mesh, SPECS) if isinstance(mode, AxisType) else (head, labels, cotangent)
    textbook = with_gradient(lambda head, labels: -textbook_losses(head, labels, softcap=3))
    assert_close(jax.jit(with_gradient(function))(*args), in_float64(textbook, head, labels, np.nan_to_num(cotangent)))


@pytest.mark.parametrize(
    ("chunk_size", "argnums", "expected"), [(None, 0, 2), (None, (0, 1), 3), (7, 0, 3), (7, (0, 1), 4)]
)
def test_token_log_probs_computes_the_logits_once_if_one_chunk_holds_them(chunk_size, argnums, expected):
    (hidden, kernel, _), labels, _ = inputs()

    def total(*head):
        return jaxloss.token_log_probs(*head, labels, chunk_size=chunk_size).sum()

    assert matmuls(jax.jit(jax.value_and_grad(total, argnums)).lower(hidden, kernel)) == expected


def test_factors_of_a_type_that_has_no_infinity():
    twos = np.full(3, 2, jnp.float8_e4m3fn)
    loss = jaxloss.cross_entropy(np.float32([[2, 0]] * 3), [0, 0, 0], temperature=twos, coefficients=twos)
    np.testing.assert_allclose(loss.compute(), 2 * np.log1p(np.exp(-1)), rtol=1e-6)
