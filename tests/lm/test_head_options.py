"""Mixed precision, tied matrices, a temperature and a coefficient for each token, groups and top classes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from lm import textbook
from lm.test_heads import KERNEL_ROUTES, XLA_ROUTES, Route, inputs, spoiled
from routes import lowered_as
from support import assert_close, in_float64, make_mesh, matmuls, place, sharded, slow

import jaxloss

ROUTES = XLA_ROUTES + KERNEL_ROUTES
CLASSES, GROUPS, TOP_K = 293, 4, 5
LOSS_OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "vocab_size": CLASSES}


def example(dtype=np.float32, tokens=(3, 70), vocab=300):
    """float32 parameters that `dtype` holds exactly, and a batch: clean, and with garbage wherever nothing counts."""
    (hidden, kernel, bias), labels, weights = inputs(dtype, tokens, vocab=vocab)
    rng, counted = np.random.default_rng(2), (labels >= 0) & (weights > 0)
    coefficients = rng.normal(size=tokens) * (rng.random(tokens) < 0.7)
    params = {"hidden": hidden, "embedding": kernel.T, "bias": bias, "coefficients": coefficients}
    batch = {
        "labels": np.where(counted, labels, -100).astype(np.int32),
        "weights": weights,
        "temperature": rng.uniform(0.5, 2, tokens).astype(np.float32),
        "groups": rng.integers(0, GROUPS - 1, tokens, np.int32),
    }
    clean = {name: x.astype(np.float32) for name, x in params.items()}, batch
    hidden, kernel, bias = spoiled(head_of(clean[0]), counted, CLASSES)
    params = {"hidden": hidden, "embedding": kernel.T, "bias": bias}
    params["coefficients"] = np.where(counted, clean[0]["coefficients"], np.nan)
    batch = batch | {name: np.where(counted, batch[name], bad) for name, bad in [("temperature", 0), ("groups", 99)]}
    return clean, (params, batch)


def head_of(params):
    return params["hidden"], params["embedding"].T, params["bias"]


def tied(function, params, *args, **options):
    return function(params["hidden"], params["embedding"], *args, bias=params["bias"], transposed=True, **options)


def from_logits(hidden, embedding, labels, bias, transposed, **options):
    return jaxloss.cross_entropy(hidden @ embedding.T + bias[None, None], labels, **options)


def loss(params, batch, function=jaxloss.linear_cross_entropy, **options):
    more = {"coefficients": params["coefficients"], "num_groups": GROUPS, **LOSS_OPTIONS}
    term = tied(function, params, **batch, **more, **options).all_reduce()
    return term.compute(), (term.by_group, term.group_counts)


def exact_loss(params, batch):
    labels, weights, temperature, groups = (batch[key] for key in ("labels", "weights", "temperature", "groups"))
    run = functools.partial(textbook.cross_entropy, head_of(params), labels, temperature=temperature, **LOSS_OPTIONS)
    shares = [weights * (groups == group) * (labels >= 0) for group in range(GROUPS)]
    by_group = jnp.nan_to_num(jnp.stack([run(share)[1][1] for share in shares]))  # the last group is empty
    return run(weights, coefficients=params["coefficients"])[0], (by_group, jnp.stack(shares).sum((1, 2)))


def statistics(params, batch, **options):
    shaping = {"temperature": batch["temperature"], "softcap": 6.0, "vocab_size": CLASSES}
    found = tied(jaxloss.token_statistics, params, batch["labels"], top_k=TOP_K, **shaping, **options)
    total = found.log_probs + 0.3 * found.log_normalizer + found.top_log_probs.sum(-1)
    return jaxloss.masked_sum(total).compute(), (found.top_ids, found.top_log_probs)


def exact_statistics(params, batch):
    shaping = {"temperature": batch["temperature"], "softcap": 6.0, "vocab_size": CLASSES}
    log_probs, log_normalizer, _ = textbook.statistics(head_of(params), batch["labels"], **shaping)
    log_p = jax.lax.stop_gradient(textbook.log_softmax(head_of(params), **shaping)[0])
    ids, counted = jnp.argsort(-log_p)[..., :TOP_K], batch["labels"][..., None] >= 0
    top = jnp.take_along_axis(log_p, ids, -1) * counted
    return (log_probs + 0.3 * log_normalizer + top.sum(-1)).sum(), (jnp.where(counted, ids, -100), top)


def divergence(params, batch, **options):
    teacher = -params["hidden"], params["embedding"].T / 2
    more = {"mask": batch["labels"] >= 0, "temperature": batch["temperature"], "vocab_size": CLASSES, **options}
    return tied(jaxloss.linear_divergence, params, *teacher, teacher_transposed=False, **more).compute(), ()


def exact_divergence(params, batch):
    teacher = jax.lax.stop_gradient((-params["hidden"], params["embedding"].T / 2))
    options = {"temperature": batch["temperature"], "vocab_size": CLASSES}
    return textbook.divergence(head_of(params), teacher, batch["labels"] >= 0, **options), ()


HEADS = {
    "loss": (loss, exact_loss),
    "statistics": (statistics, exact_statistics),
    "divergence": (divergence, exact_divergence),
}


def with_gradient(function, /, **options):
    return jax.value_and_grad(functools.partial(function, **options), has_aux=True)


@functools.cache
def expected(name, *shape, **sizes):
    return in_float64(with_gradient(HEADS[name][1]), *example(*shape, **sizes)[0])


def check(found, exact, tolerance=1e-5):
    assert_close(found[0], exact[0])
    assert_close(found[1], exact[1], tolerance)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["loss", "statistics"])
def test_every_option_by_every_route(route, name):
    run = with_gradient(HEADS[name][0], dtype=route.dtype, **route.options)
    check(route.run(run, *example(route.dtype)[1]), expected(name, route.dtype), route.tolerance)


def test_from_logits():
    check(jax.jit(with_gradient(loss, function=from_logits))(*example()[0]), expected("loss", np.float32))


@pytest.mark.parametrize("name", HEADS)
def test_bfloat16_matmuls_leave_a_float32_gradient_unrounded(name):
    params, batch = example(jnp.bfloat16)[1]
    nudged = params | {key: params[key] * np.float32(1 + 2**-11) for key in ("hidden", "embedding")}
    found = Route({}, "cuda").run(with_gradient(HEADS[name][0], dtype=jnp.bfloat16), nudged, batch)
    check(found, expected(name, jnp.bfloat16), 3 * 2**-8)  # the values show that the nudge was rounded away
    gradient = np.asarray(found[1]["embedding"][:CLASSES])
    assert gradient.dtype == np.float32 and (gradient != gradient.astype(jnp.bfloat16).astype(np.float32)).mean() > 0.9


TOKENS = P("data")
PARAM_SPECS = {"hidden": TOKENS, "embedding": P("model"), "bias": P("model"), "coefficients": TOKENS}


@pytest.mark.parametrize("mode", ["manual", slow("explicit"), slow("auto"), slow("blocks"), slow("partly manual")])
@pytest.mark.parametrize("name", ["loss", "statistics", slow("divergence")])
def test_split_tokens_and_vocabulary(name, mode):
    mesh = make_mesh(AxisType.Explicit if mode == "explicit" else AxisType.Auto, data=2, model=2)
    (params, batch), function = example(np.float32, (4, 12))[1], functools.partial(HEADS[name][0], chunk_size=8)
    args = place((params, batch), mesh, (PARAM_SPECS, dict.fromkeys(batch, TOKENS)))
    out_specs = P(), TOKENS if name == "statistics" else P()
    if mode == "manual":
        function = sharded(functools.partial(function, vocab_axis_name="model"), mesh, (PARAM_SPECS, TOKENS), out_specs)
    if mode == "partly manual":
        in_specs = PARAM_SPECS | {"embedding": P(), "bias": P()}, TOKENS
        function = sharded(function, mesh, in_specs, out_specs, axis_names={"data"})
    with jax.set_mesh(mesh), lowered_as("other" if mode == "blocks" else None):
        found = jax.jit(with_gradient(function))(*args)
    check(found, expected(name, np.float32, (4, 12)))


@pytest.mark.parametrize("name", [slow("loss"), "statistics", slow("divergence")])
def test_vmap_over_batches(name):
    params, batch = example(np.float32, (4, 12))[1]
    batches = jax.tree.map(lambda x: np.stack([np.ones_like(x), x]), batch)
    found = jax.jit(jax.vmap(with_gradient(HEADS[name][0]), (None, 0)))(params, batches)
    check(jax.tree.map(lambda x: x[1], found), expected(name, np.float32, (4, 12)))


def test_a_mapped_scalar_temperature_is_a_temperature_for_each_row():
    (hidden, kernel, _), labels, _ = inputs(tokens=(3, 3))
    temperature = np.array([0.5, 1, 2], np.float32)
    exact = in_float64(
        lambda *x: textbook.statistics(*x, temperature=temperature[:, None])[0], (hidden, kernel), labels
    )
    run = lambda x, y, t: jaxloss.token_log_probs(x, kernel, y, temperature=t)  # noqa: E731
    assert_close((jax.vmap(run)(hidden, labels, temperature), run(hidden, labels, temperature[:, None])), (exact,) * 2)


@pytest.mark.parametrize("platform", [None, "cuda"])
def test_top_classes_of_a_wide_vocabulary_with_ties(platform):
    logits = np.random.default_rng(0).integers(0, 900, (6, 4096)).astype(np.float32) / 64
    run = lambda x: jaxloss.token_statistics(np.eye(6, dtype=np.float32), x, [0] * 6, top_k=8)  # noqa: E731
    np.testing.assert_array_equal(Route({}, platform).run(run, logits).top_ids, np.argsort(-logits, stable=True)[:, :8])


def test_coefficients_and_groups_take_three_matmuls_and_no_more_code_for_more_groups():
    (params, batch), _ = example()

    def lowered(size):
        def run(params):
            term = tied(
                jaxloss.linear_cross_entropy, params, **batch, coefficients=params["coefficients"], num_groups=size
            )
            return term.compute(), term.by_group

        return jax.jit(jax.value_and_grad(run, has_aux=True)).lower(params)

    few, many = lowered(4), lowered(64)
    assert matmuls(many) == 3 and few.as_text().count("\n") == many.as_text().count("\n")


def test_zero_coefficients_are_skipped_unless_they_are_differentiated():
    (params, batch), _ = example()

    def run(moving):
        head = params | moving
        options = {key: batch[key] for key in ("labels", "weights", "temperature")} | LOSS_OPTIONS
        return tied(jaxloss.linear_cross_entropy, head, coefficients=head["coefficients"], **options).compute()

    (value, _), gradients = expected("loss", np.float32)
    for name in ("embedding", "coefficients"):
        assert_close(jax.jit(jax.value_and_grad(run))({name: params[name]}), (value, {name: gradients[name]}))


def test_a_mixed_derivative_by_a_coefficient_is_right_or_refused():
    def mixed(function):
        by_coefficient = jax.grad(lambda c, x: function(x, coefficients=c).compute())
        return jax.jit(jax.grad(by_coefficient, 1))(0.0, jnp.zeros((1, 2)))

    assert_close(mixed(lambda x, **more: jaxloss.cross_entropy(x, [0], **more)), np.array([[-0.5, 0.5]]))
    with pytest.raises(TypeError, match="first derivatives only"):
        mixed(lambda x, **more: jaxloss.linear_cross_entropy([[1.0]], x, [0], **more))


HIDDEN, KERNEL, LABELS = np.ones((2, 2, 1), np.float32), np.ones((1, 3), np.float32), np.array([[0, 1], [2, -100]])
fused = functools.partial(jaxloss.linear_cross_entropy, HIDDEN, KERNEL, LABELS)


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, r"must be \[vocabulary, 1\].*pass transposed=False", {"transposed": True}),
        (TypeError, "transposed is 'yes'", {"transposed": "yes"}),
        (TypeError, "dtype is .*int32", {"dtype": np.int32}),
        (TypeError, "dtype is 'bf16'", {"dtype": "bf16"}),
        (ValueError, r"temperature has shape \(3,\)", {"temperature": [1, 2, 3]}),
        (ValueError, r"temperature\[:, None\].*temperature\[None\]", {"temperature": [1, 2]}),
        (ValueError, "temperature holds 0", {"temperature": [[1], [0]]}),
        (ValueError, "coefficients holds inf", {"coefficients": [[np.inf, 1]]}),
        (ValueError, "groups holds 2", {"groups": [0, 2], "num_groups": 2}),
        (TypeError, "groups needs num_groups", {"groups": [0, 1]}),
    ],
)
def test_bad_options_are_named(error, message, options):
    with pytest.raises(error, match=message):
        fused(**options)


def test_bad_traced_options_spoil_loss_and_gradient():
    def run(kernel, temperature, coefficients, groups):
        options = {"temperature": temperature, "coefficients": coefficients, "groups": groups, "num_groups": 2}
        return jaxloss.linear_cross_entropy(HIDDEN, kernel, LABELS, **options).compute()

    cases = np.ones((3, 4, 2, 2), np.float32)
    cases[0, 0, 0, 0], cases[1, 1, 0, 0], cases[2, 2, 0, 0], cases[:, 3, 1, 1] = -1, np.inf, 2, -7
    values, grads = jax.jit(jax.vmap(jax.value_and_grad(run), (None, 0, 0, 0)))(
        KERNEL, *cases[:2], cases[2].astype(int)
    )
    assert np.isnan(values[:3]).all() and np.isnan(grads[:3]).all()
    assert_close(values[3], np.log(3))  # that token is ignored


def test_other_misuse():
    with pytest.raises(ValueError, match="top_k is 4, but must be at most the 3"):
        jaxloss.token_statistics(HIDDEN, KERNEL, LABELS, top_k=4)
    for function in (fused, functools.partial(jaxloss.cross_entropy, HIDDEN @ KERNEL, LABELS)):
        with pytest.raises(TypeError, match="temperature cannot be differentiated"):
            jax.grad(lambda t, function=function: function(temperature=t).compute())(jnp.ones((2, 2)))
    with pytest.raises(AttributeError, match="metrics=True"):
        _ = fused().accuracy


def test_differentiating_a_step_names_the_recipe_for_loss_scaling():
    (hidden, kernel, _), labels, _ = inputs(np.float16, (2, 6))

    def loss_fn(kernel, batch, scale=1.0):
        return scale * jaxloss.linear_cross_entropy(batch[0], kernel, batch[1], dtype=jnp.float16)

    step, kernel = jaxloss.value_and_grad(loss_fn, microbatches=2), kernel.astype(np.float32)
    with pytest.raises(TypeError, match=r"first derivatives only.*return `scale \* term` from loss_fn"):
        jax.eval_shape(jax.grad(lambda kernel: 1024 * step(kernel, (hidden, labels))[0]), kernel)
    found = jax.tree.map(lambda x: x / 1024, jax.jit(step)(kernel, (hidden, labels), 1024.0))
    reference = jax.value_and_grad(lambda w, x, labels: textbook.cross_entropy((x, w), labels, 1.0)[0])
    assert_close(found, in_float64(reference, kernel, hidden, labels))


def test_groups_and_coefficients_hold_in_a_step_on_an_untracked_mesh():
    params, batch = example(np.float32, (4, 12))[1]
    rows = {name: params.pop(name) for name in ("hidden", "coefficients")}

    def loss_fn(params, piece):
        rows, batch = piece
        options = {"coefficients": rows["coefficients"], "num_groups": GROUPS, "vocab_axis_name": "model"}
        term = tied(jaxloss.linear_cross_entropy, params | rows, **batch, **options, **LOSS_OPTIONS)
        return term, term

    specs = P("model"), TOKENS
    step = jaxloss.value_and_grad(loss_fn, microbatches=2, has_aux=True, axis_name="data", param_specs=specs[0])
    run = sharded(step, make_mesh(data=2, model=2), specs, (P(), specs[0]), check_vma=False)
    (value, term), gradients = run(params, (rows, batch))
    values, exact = expected("loss", np.float32, (4, 12))
    check(((value, (term.by_group, term.group_counts)), gradients), (values, {name: exact[name] for name in params}))
