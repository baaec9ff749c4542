"""The functions of docs/post-training.md, under a cut, against float64 on the full logits of the uncut batch."""

import ast
import functools
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from support import assert_close, in_float64, make_mesh, python_blocks, sharded

import jaxloss

PAGE = Path(__file__).parents[2] / "docs" / "post-training.md"
ROWS, LENGTH, VOCAB, TEMPERATURE = 8, 10, 13, 0.8

# The loss and the gradient's norm on this file's inputs. The first four are from `grpo_loss_fn` of Tunix 0.1.7, less
# 0.01 times the entropy that it reports. The others are from `GKDTrainer.generalized_jsd_loss` of TRL 1.21.0, to which
# distillation's coefficients and torch's cross-entropy were added.
PEERS = {
    "token mean": (-0.2844015, 1.855611),
    "sequence mean": (0.3485124, 4.611529),
    "fixed length": (-0.1540508, 1.005122),
    "gspo": (-0.4616161, 1.367935),
    "reference kl": (1.636966, 0.8441055),
    "distillation 0.0": (1.960257, 0.596618),
    "distillation 0.3": (0.6096609, 0.1290557),
    "distillation 1.0": (1.845889, 0.5007861),
}


@pytest.fixture(scope="module")
def page():
    """The page's imports, constants and functions. test_docs.py runs the rest."""

    def is_definition(node):
        is_constant = isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).isupper()
        return is_constant or isinstance(node, ast.Import | ast.FunctionDef)

    code = ast.parse("\n".join(python_blocks(PAGE)))
    code.body = list(filter(is_definition, code.body))
    module = types.ModuleType("page")
    exec(compile(code, PAGE.name, "exec"), vars(module))
    return module


def normal(seed, *shape):
    return np.random.RandomState(seed).normal(size=shape).astype(np.float32)  # a stream that NumPy keeps fixed


def random_params(seed, width):
    return {"embed": normal(seed, VOCAB, width), "head": normal(seed + 1, width, VOCAB) / 2}


PARAMS, REFERENCE, TEACHER = random_params(0, 6), random_params(2, 6), random_params(4, 9)
TOKENS = np.random.RandomState(6).randint(0, VOCAB, (ROWS, LENGTH)).astype(np.int32)
# Completions of uneven length. Rows 0 and 2 are one device's first micro-batch, which is therefore empty.
MASK = (np.arange(LENGTH) >= 1) & (np.arange(LENGTH) <= np.array([0, 8, 0, 1, 5, 2, 7, 3])[:, None])
BATCH = {"tokens": TOKENS, "targets": np.where(MASK, np.roll(TOKENS, -1, 1), -100)}


def log_softmax(params, temperature=1.0):
    return jax.nn.log_softmax(params["embed"][TOKENS] @ params["head"] / temperature)


def picked(log_probs, targets=BATCH["targets"]):
    return (log_probs * jax.nn.one_hot(targets, VOCAB)).sum(-1)


def token_mean(values, mask=MASK):
    return values[mask].mean()


def completions(values):
    return [values[row][MASK[row]] for row in range(ROWS) if MASK[row].any()]


def kl(log_a, log_b):
    return (jnp.exp(log_a) * (log_a - log_b)).sum(-1)


def ppo(ratio, advantage, low, high):
    return -advantage * jnp.where(advantage > 0, jnp.minimum(ratio, 1 + high), jnp.maximum(ratio, 1 - low))


@functools.cache
def rollouts():
    """Some ratios are clipped on each side. A sampler may leave anything at the positions that it did not sample."""
    now, reference = in_float64(lambda *two: [picked(log_softmax(p, TEMPERATURE)) for p in two], PARAMS, REFERENCE)
    stored = {"old_log_probs": now + 0.3 * normal(7, ROWS, LENGTH), "reference_log_probs": reference}
    stored = {name: np.where(MASK, x, np.nan).astype(np.float32) for name, x in stored.items()}
    return BATCH | stored | {"advantages": normal(8, ROWS)}


def check(loss_fn, textbook, batch, *args, params=PARAMS, aux_specs=None, peer=None):
    """Compares two devices × two micro-batches with `textbook`. With `aux_specs`, returns the aux of both."""
    has_aux = aux_specs is not None
    step = jaxloss.value_and_grad(loss_fn, microbatches=2, has_aux=has_aux)
    specs = (P(), P("data"), *[P()] * len(args)), ((P(), aux_specs) if has_aux else P(), P())
    found, grads = sharded(step, make_mesh(data=2), *specs)(params, batch, *args)
    expected, expected_grads = in_float64(jax.value_and_grad(textbook, has_aux=has_aux), params, *args)
    (loss, aux), (expected_loss, expected_aux) = (found, expected) if has_aux else ((found, None), (expected, None))
    assert_close((loss, grads), (expected_loss, expected_grads))
    if peer:
        assert_close((loss, np.linalg.norm(np.hstack([np.ravel(x) for x in jax.tree.leaves(grads)]))), PEERS[peer])
    return aux, expected_aux


def test_dpo(page):
    order = np.array([[1, 3], [4, 5], [0, 2], [6, 7]])  # the third pair is padding

    def textbook(params, reference):
        gains = (picked(log_softmax(params)) - picked(log_softmax(reference))).sum(-1)
        margins = 0.1 * (gains[order[:, 0]] - gains[order[:, 1]])
        real = margins[np.array([0, 1, 3])]
        return jnp.log1p(jnp.exp(-real)).mean(), {"accuracy": (real > 0).mean(), "margins": margins}

    pairs, specs = {name: x[order] for name, x in BATCH.items()}, {"accuracy": P(), "margins": P("data")}
    aux, expected = check(page.dpo_loss, textbook, pairs, REFERENCE, aux_specs=specs)
    assert_close(aux | {"accuracy": aux["accuracy"].compute()}, expected)


def test_advantages_are_standard_scores_within_a_group(page):
    advantages = page.group_advantages(np.array([[1.0, 2.0, 3.0], [5.0, 5.0, 5.0]]))
    assert_close(advantages, np.array([-1, 0, 1, 0, 0, 0]))


@pytest.mark.parametrize("mode", ["token mean", "sequence mean", "fixed length"])
def test_grpo(page, mode):
    aggregate, of_completions = {
        "token mean": (jaxloss.masked_mean, lambda rows: jnp.concatenate(rows).mean()),
        "sequence mean": (jaxloss.sequence_mean, lambda rows: sum(row.mean() for row in rows) / len(rows)),
        "fixed length": (page.fixed_length_mean, lambda rows: jnp.concatenate(rows).sum() / (8 * len(rows))),
    }[mode]
    clean = jax.tree.map(np.nan_to_num, rollouts())

    def textbook(params):
        log_p = log_softmax(params, TEMPERATURE)
        ratio, odds = (jnp.exp(picked(log_p) - clean[name]) for name in ("old_log_probs", "reference_log_probs"))
        entropy = -(jnp.exp(log_p) * log_p).sum(-1)
        losses = ppo(ratio, clean["advantages"][:, None], 0.2, 0.2) + 0.04 * (1 / odds + jnp.log(odds) - 1)
        metrics = {"entropy": token_mean(entropy), "top ratio": ratio[MASK].max()}
        return of_completions(completions(losses - 0.01 * entropy)), metrics

    loss_fn = functools.partial(page.grpo_loss, aggregate=aggregate)
    aux, expected = check(loss_fn, textbook, rollouts(), aux_specs=P(), peer=mode)
    assert_close(jaxloss.compute(aux), expected)


def test_gspo(page):
    clean = jax.tree.map(np.nan_to_num, rollouts())

    def textbook(params):
        rows = completions(jnp.exp(picked(log_softmax(params, TEMPERATURE)) - clean["old_log_probs"]))
        ratios = jnp.stack([row.prod() ** (1 / len(row)) for row in rows])
        return ppo(ratios, clean["advantages"][MASK.any(1)], 3e-4, 4e-4).mean()

    check(page.gspo_loss, textbook, rollouts(), peer="gspo")


def test_reference_kl(page):
    def textbook(params, reference):
        return token_mean(kl(log_softmax(params, TEMPERATURE), log_softmax(reference, TEMPERATURE)))

    check(page.reference_kl, textbook, BATCH, REFERENCE, peer="reference kl")


@pytest.mark.parametrize("beta", [0.0, 0.3, pytest.param(1.0, marks=pytest.mark.slow)])
def test_distillation(page, beta):
    def textbook(params, teacher):
        log_p, log_q = log_softmax(teacher, 2.0), log_softmax(params, 2.0)
        log_m = jnp.log(beta * jnp.exp(log_p) + (1 - beta) * jnp.exp(log_q))
        mixed = beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
        divergence = {0.0: kl(log_p, log_q), 1.0: kl(log_q, log_p)}.get(beta, mixed)
        return token_mean(3.6 * divergence - 0.1 * picked(log_softmax(params)))

    check(functools.partial(page.distillation_loss, beta=beta), textbook, BATCH, TEACHER, peer=f"distillation {beta}")


def test_top_k_distillation(page):
    logits = TEACHER["embed"][TOKENS] @ TEACHER["head"]
    ids = np.argsort(-logits)[..., :4].astype(np.int32)
    top = np.take_along_axis(logits, ids, -1)
    top[1, 1, -1] = -np.inf  # a teacher that was sampled with a cut-off may have fewer than k
    p = np.zeros(logits.shape)
    np.put_along_axis(p, ids, np.exp(top.astype(float)), -1)
    p /= p.sum(-1, keepdims=True)

    def textbook(params):
        return token_mean(optax.losses.kl_divergence(log_softmax(params), p))

    check(page.top_k_distillation_loss, textbook, BATCH | {"top_logits": top, "top_ids": ids})


def test_multi_token_prediction_stays_inside_documents(page):
    documents = np.where(np.arange(LENGTH) < np.arange(2, ROWS + 2)[:, None], 1, 2)
    documents[3, 7:] = 0

    def targets(distance):
        inside = (np.roll(documents, -distance, 1) == documents) & (np.arange(LENGTH) < LENGTH - distance)
        return np.where(inside & (documents != 0), np.roll(TOKENS, -distance, 1), -100)

    def textbook(params):
        states, losses, accuracies = params["embed"], [], []
        for distance in (1, 2, 3):
            states = jnp.tanh(states @ params["ahead"][distance - 2]) if distance > 1 else states
            log_p, labels = log_softmax(params | {"embed": states}), targets(distance)
            losses.append(-token_mean(picked(log_p, labels), labels >= 0))
            accuracies.append(token_mean(log_p.argmax(-1) == labels, labels >= 0))
        return losses[0] + 0.3 * (losses[1] + losses[2]), accuracies

    batch = {"tokens": TOKENS, "targets": targets(1), "segment_ids": documents}
    params = PARAMS | {"ahead": list(normal(9, 2, 6, 6))}
    terms, expected = check(page.multi_token_loss, textbook, batch, params=params, aux_specs=P())
    assert_close([term.accuracy for term in terms], expected)
