"""A tiny MoE language model, its loss through jaxloss, and the same loss unsplit in float64 without it."""

import jax
import jax.numpy as jnp
import numpy as np
from support import in_float64

import jaxloss

VOCAB, WIDTH, EXPERTS, TOP_K, LENGTH = 16, 8, 4, 2, 8
BALANCE = 0.5  # large, so that an error in the router's gradient shows


def make_params(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {
        "embed": (VOCAB, WIDTH),
        "router": (WIDTH, EXPERTS),
        "experts": (EXPERTS, WIDTH, WIDTH),
        "head": (WIDTH, VOCAB),
    }
    return {name: rng.normal(0, 0.6, shape).astype(np.float32) for name, shape in shapes.items()}


def make_batch(rows=32, seed=0):
    """Rows of uneven length with masked prompts. The first eighth is all padding, which leaves a device empty."""
    rng = np.random.default_rng(seed)
    position = np.arange(LENGTH)
    mask = position < rng.integers(1, LENGTH + 1, (rows, 1))
    mask[: rows // 8] = False
    targets = mask & (position >= rng.integers(0, 3, (rows, 1)))
    tokens, labels = rng.integers(0, VOCAB, (2, rows, LENGTH), np.int32)
    return {"tokens": tokens, "labels": np.where(targets, labels, -100), "mask": mask}


def apply_experts(experts, x):
    return jnp.tanh(jnp.einsum("bti,eio->bteo", x, experts))


def forward(params, tokens, apply_experts=apply_experts):
    """Hidden states and router logits."""
    x = jax.nn.one_hot(tokens, VOCAB, dtype=params["embed"].dtype) @ params["embed"]
    router_logits = x @ params["router"]
    outputs = apply_experts(params["experts"], x)
    return x + (jax.nn.softmax(router_logits)[..., None] * outputs).sum(-2), router_logits


def terms_of(logits, router_logits, batch, **options):
    return {
        "lm": jaxloss.cross_entropy(logits, batch["labels"], **options),
        "balance": BALANCE * jaxloss.load_balancing_loss(router_logits, top_k=TOP_K, mask=batch["mask"]),
    }


def loss_fn(params, batch):
    hidden, router_logits = forward(params, batch["tokens"])
    return terms_of(hidden @ params["head"], router_logits, batch)


def dense_loss_fn(params, batch):
    return jaxloss.cross_entropy(forward(params, batch["tokens"])[0] @ params["head"], batch["labels"])


def with_terms(loss_fn):
    """`loss_fn` with its terms as `aux` too, which brings their counts back."""
    return lambda *args: (loss_fn(*args),) * 2


def token_losses(logits, labels):
    return -(jax.nn.one_hot(labels, VOCAB) * jax.nn.log_softmax(logits)).sum(-1)


def textbook_balance(router_logits, mask):
    """The loss and the assignments per expert."""
    real = mask[..., None]
    counts = (jax.nn.one_hot(jax.lax.top_k(router_logits, TOP_K)[1], EXPERTS).sum(-2) * real).sum((0, 1))
    probabilities = (jax.nn.softmax(router_logits) * real).sum((0, 1)) / mask.sum()
    return EXPERTS * (counts / counts.sum()) @ probabilities, counts


def textbook_loss(params, batch, balance=BALANCE):
    hidden, router_logits = forward(params, batch["tokens"])
    lm = token_losses(hidden @ params["head"], batch["labels"]).sum() / (batch["labels"] != -100).sum()
    loss, counts = textbook_balance(router_logits, batch["mask"])
    return lm + balance * loss, counts


_textbook_step = jax.value_and_grad(textbook_loss, has_aux=True)


def reference(params, batch, balance=BALANCE):
    """The loss, the gradients and the expert counts."""
    (loss, counts), grads = in_float64(_textbook_step, params, batch, balance)
    return loss, grads, counts
