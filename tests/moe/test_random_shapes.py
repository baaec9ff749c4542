"""The kernels on seeded random shapes, against float64: many on a Hopper GPU, and a few in the interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe import reference
from moe.reference import HAS_HOPPER, KERNEL, assert_close, coin, normal

from jaxloss.moe import cal_aux_loss, router_losses

pytestmark = pytest.mark.kernel
FLOATS = [np.float32, jnp.bfloat16, np.float16]
# The first seeds take the widths at which a misaligned copy kills the process, in the dtypes that it does so for.
WIDTHS = [37, 150, 354, 5, 406]
DTYPES = [np.float32, jnp.bfloat16, np.float16, np.float32, jnp.bfloat16]


def draw(seed):
    rng = np.random.default_rng(seed)
    if seed < len(WIDTHS):
        experts, dtype = WIDTHS[seed], DTYPES[seed]
    else:
        experts, dtype = round(2 ** rng.uniform(1, 9)), FLOATS[rng.integers(3)]
    # On a GPU, the largest fill the grid several times over.
    values = 2 ** rng.uniform(10, 23 if HAS_HOPPER else 12)
    return rng, (int(rng.integers(1, 4)), max(int(values) // (3 * experts), 1), experts), dtype


@pytest.mark.parametrize("seed", range(60 if HAS_HOPPER else 2))
def test_router_losses(seed):
    rng, shape, dtype = draw(seed)
    k, score = int(rng.integers(1, min(shape[-1], 16) + 1)), str(rng.choice(["softmax", "sigmoid", "sqrtsoftplus"]))
    scope, balance = [("batch", reference.balance), ("sequence", reference.sequence_balance)][rng.integers(2)]
    logits, mask = normal(*shape, dtype=dtype, seed=seed), coin(*shape[:-1], seed=seed)
    logits[:, ::17] = 1 + normal(shape[-1], seed=seed) * 2**-18  # these nearly tie in float32, and tie in 16 bits
    mask[0, 0] = True
    spoiled = logits.copy()
    spoiled[~mask] = np.nan

    def loss(logits):
        terms = router_losses(logits, top_k=k, mask=mask, score=score, scope=scope, implementation=KERNEL)
        return 1024 * terms[0].compute() + 64 * terms[1].compute(), terms[0].expert_counts

    step = jax.jit(jax.value_and_grad(loss, has_aux=True))
    (value, counts), gradient = step(spoiled)
    expected, z = balance(logits, k, mask, score), reference.z_loss(logits, mask)
    np.testing.assert_array_equal(counts, [expected[2]])
    assert_close(value, 1024 * expected[0] + 64 * z[0])
    assert_close(gradient, 1024 * expected[1] + 64 * z[1])
    if HAS_HOPPER:
        (again, _), gradient_again = step(spoiled)
        assert again == value and np.asarray(gradient_again).tobytes() == np.asarray(gradient).tobytes()


@pytest.mark.parametrize("seed", range(20 if HAS_HOPPER else 1))
def test_cal_aux_loss(seed):
    rng, (_, tokens, experts), dtype = draw(seed)
    probabilities = rng.random((tokens, experts)).astype(dtype)
    assignments = (rng.random((tokens, experts)) < 0.3).astype([np.int32, np.int16, np.uint8, bool][seed % 4])
    loss, _, shares = cal_aux_loss(probabilities, assignments, None, None, experts, False, 1, implementation=KERNEL)
    assert_close(shares, assignments.mean(0))
    assert_close(loss, experts * assignments.mean(0) @ probabilities.astype(np.float64).mean(0))
