"""The router's functions under JAX's debugging tools, and in an export with a symbolic batch size."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from moe import reference
from moe.reference import assert_close, check, coin, normal

from jaxloss.moe import cal_aux_loss, router_losses, update_expert_bias

LOGITS, MASK = normal(3, 20, 6), coin(3, 20) & (np.arange(3) != 1)[:, None]
IDS, LOAD = np.where(MASK, 1 + np.arange(20) // 7, 0), np.arange(6)
INDICES = np.where(MASK[..., None], reference.top_k(LOGITS, 2), -1)
ARGS = LOGITS, MASK.astype(np.float32), IDS, INDICES


def every_function(logits, mask, ids, indices):
    terms = [
        *router_losses(logits, top_k=2, mask=mask, expert_indices=indices),
        router_losses(logits, top_k=2, mask=mask, scope="sequence", score="sigmoid")[0],
        router_losses(logits, top_k=2, segment_ids=ids, padding_id=0, scope="sequence", score="sqrtsoftplus")[0],
        router_losses(logits, top_k=2, mask=mask, load=LOAD)[0],
        router_losses([logits], top_k=2, scope="microbatch")[0],
    ]
    rows, counts = logits.reshape(-1, 6), terms[0].expert_counts
    paddle = [cal_aux_loss(rows, counts[0], m, None, 6, True, 2)[0] for m in (None, mask.ravel())]
    return sum(term.compute() for term in terms) + sum(paddle), update_expert_bias(jnp.zeros(6), counts, rate=0.5)


STEP = jax.value_and_grad(every_function, has_aux=True)


def check_step(found):
    (value, bias), gradient = found
    parts = [
        reference.balance(LOGITS, 2, MASK),
        reference.z_loss(LOGITS, MASK),
        reference.sequence_balance(LOGITS, 2, MASK, "sigmoid"),
        reference.document_balance(LOGITS, 2, MASK, IDS, "sqrtsoftplus"),
        reference.balance(LOGITS, 2, MASK, given_load=LOAD),
        reference.balance(LOGITS, 2),
    ]
    counts = parts[0][2]
    slope = 3 * counts * (1 / MASK.size**2 + 1 / MASK.sum() ** 2)
    parts.append(((LOGITS * slope).sum(), np.broadcast_to(slope, LOGITS.shape)))
    check((value, gradient), [sum(part[i] for part in parts) for i in (0, 1)])
    assert_close(bias, 0.5 * np.sign(counts.mean() - counts))


def test_no_nan_appears_on_the_way_without_jit():
    with jax.disable_jit(), jax.debug_nans():
        check_step(STEP(*ARGS))


def test_checkify_finds_no_bad_index():
    error, found = jax.jit(checkify.checkify(STEP, checkify.index_checks))(*ARGS)
    error.throw()
    check_step(found)


def test_a_symbolic_batch_size():
    types = jax.export.symbolic_args_specs(ARGS, "batch, ...")
    exported = jax.export.export(jax.jit(STEP), platforms=["cpu", "cuda", "tpu"])(*types)
    with jax.default_device("cpu"):
        check_step(exported.call(*ARGS))


def test_a_symbolic_batch_size_without_a_mask():
    def loss(scores, indices):
        return router_losses([scores], top_k=2, score="identity", expert_indices=[indices])[0].compute()

    args = np.exp(LOGITS) / np.exp(LOGITS).sum(-1, keepdims=True), reference.top_k(LOGITS, 2).astype(np.int32)
    exported = jax.export.export(jax.jit(loss))(*jax.export.symbolic_args_specs(args, "batch, ..."))
    assert_close(exported.call(*args), reference.balance(LOGITS, 2)[0])
