"""One suite for every implementation of the statistics: jnp, its forms for CPUs and accelerators, and the kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe import reference
from moe.reference import KERNEL, assert_close, coin, normal

from jaxloss.ops.mosaic import Mosaic
from jaxloss.ops.router import cpu, mosaic_gpu
from jaxloss.ops.router import reference as plain
from jaxloss.ops.router.axis import ExpertAxis, Sorted, TwoPasses
from jaxloss.ops.router.contract import Request, Routing, Statistics


@pytest.fixture(params=["plain", "sorted", "cpu", "accelerator", pytest.param("kernel", marks=pytest.mark.kernel)])
def backend(request, monkeypatch):
    """The forward and backward functions, with chunks and grids so small that these arrays span several."""
    monkeypatch.setattr(cpu, "_SMALLEST_CHUNK", 1500)
    monkeypatch.setattr(mosaic_gpu, "_BLOCKS_PER_MULTIPROCESSOR", 4)
    if request.param == "kernel":
        mosaic = Mosaic(multiprocessors=1, interpret=KERNEL == "interpret")
        return [functools.partial(f, mosaic=mosaic) for f in (mosaic_gpu.statistics, mosaic_gpu.gradient)]
    experts = {"accelerator": TwoPasses, "sorted": Sorted}.get(request.param, ExpertAxis)()
    forward = in_groups(functools.partial(plain.statistics, experts=experts))
    backward = in_groups(functools.partial(plain.gradient, experts=ExpertAxis()))
    return cpu.statistics if request.param == "cpu" else forward, backward


def in_groups(function):
    return lambda request, *args: jax.vmap(functools.partial(function, request))(*args)


def run(function, request, *args):
    with jax.numpy_dtype_promotion("standard" if "mosaic" in getattr(function, "keywords", ()) else "strict"):
        return jax.jit(lambda *args: function(request, *args))(*args)


def check(backend, logits, mask, k, score, tolerance=1e-5):
    forward, backward = backend
    request, experts = Request(score, k, z=True), logits.shape[-1]
    wide = np.float64 if logits.dtype == np.float64 else np.float32
    d = Statistics(normal(len(logits), experts, dtype=wide, seed=2), None, normal(len(logits), 1, dtype=wide) / 50)
    tokens = Routing(logits.copy(), mask[..., None])
    tokens.logits[~mask] = np.resize([np.nan, np.inf, -np.inf], (np.sum(~mask), 1))
    sums, gradient = run(forward, request, tokens), run(backward, request, tokens, d)
    assert gradient.dtype == logits.dtype
    for group, (x, real) in enumerate(zip(logits, mask, strict=True)):
        p, pull_back = reference.probabilities(x[real], score)
        z, z_gradient = reference.z_loss(x, real)
        expected = z_gradient * real.sum() * d.z[group]
        expected[real] += pull_back(d.probabilities[group])
        np.testing.assert_array_equal(sums.counts[group], reference.counts(reference.top_k(x, k), real, experts))
        assert_close(sums.probabilities[group], p.sum(0), tolerance)
        assert_close(sums.z[group], [z * real.sum()], tolerance)
        assert_close(gradient[group], expected, tolerance)
        assert not np.asarray(gradient[group])[~real].any()


@pytest.mark.parametrize(
    ("shape", "k", "dtype", "score"),
    [
        ((1, 1100, 8), 2, np.float32, "softmax"),
        ((7, 5, 3), 3, np.float16, "sigmoid"),
        ((2, 171, 60), 4, jnp.bfloat16, "softmax"),
        ((1, 37, 257), 16, np.float32, "sigmoid"),
        ((2, 20, 64), 20, np.float32, "sqrtsoftplus"),
    ],
)
def test_values_and_gradients_match_float64(backend, shape, k, dtype, score):
    check(backend, normal(*shape, dtype=dtype), coin(*shape[:-1]), k, score)


@pytest.fixture
def x64_in_every_thread():
    """The interpreter's callbacks may run in threads that ``jax.enable_x64`` does not reach."""
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


def test_float64_keeps_its_precision(backend, x64_in_every_thread):
    logits = 1 + 1e-12 * normal(1, 40, 40, dtype=np.float64)  # float32 would see only ties
    check(backend, logits, coin(1, 40), 3, "sqrtsoftplus", tolerance=1e-13)


@pytest.mark.parametrize(("experts", "k", "dtype"), [(6, 3, np.float32), (72, 7, np.float32), (72, 7, jnp.bfloat16)])
def test_ranking_is_exact_and_ties_go_to_the_lower_index(backend, experts, k, dtype):
    rng, info, shape = np.random.default_rng(3), jnp.finfo(dtype), (16, experts)
    extremes = np.array([-np.inf, info.min, -1, -info.tiny, -0.0, 0.0, info.tiny, 1, info.max, np.inf], np.float64)
    neighbours = 1 + float(info.eps) * rng.integers(-(2 ** min(info.nmant, 11)), 2 ** min(info.nmant, 11), shape)
    groups = [
        np.zeros(shape),
        rng.choice([0.0, -0.0], shape),
        np.where(rng.random(shape) < 2 / experts, -5.0, -np.inf),
        rng.choice(extremes, shape),
        1 + float(info.eps) * rng.integers(0, 4, shape),
        neighbours,
        -neighbours,
        # Each shortcut must notice the one row that it gets wrong.
        np.concatenate([normal(15, experts), 1 + float(info.eps) * np.arange(experts)[None]]),
        np.concatenate([normal(14, experts), np.full((1, experts), -np.inf), np.ones((1, experts))]),
    ]
    logits = np.stack(groups).astype(dtype)
    expected = [np.bincount(reference.top_k(x, k).ravel(), minlength=experts) for x in logits]
    np.testing.assert_array_equal(run(backend[0], Request(top_k=k), Routing(logits)).counts, expected)


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrtsoftplus"])
def test_extreme_logits_stay_finite(backend, score):
    logits = normal(4, 9, 5) + np.array([0, -300, 300, 0], np.float32)[:, None, None]
    logits[0, :, ::2] = -np.inf
    logits[3] *= 40
    check(backend, logits, np.ones((4, 9), bool), 4, score)


def test_the_merging_network_finds_the_largest_for_every_k():
    logits = np.random.default_rng(5).integers(0, 12, (200, 35)).astype(np.float32)
    sizes = [1, 2, 3, 5, 6, 10, 13, 16]
    for k, chosen in zip(sizes, jax.jit(lambda x: [TwoPasses().is_top_k(x, n) for n in sizes])(logits), strict=True):
        np.testing.assert_array_equal(np.nonzero(chosen)[1].reshape(-1, k), np.sort(reference.top_k(logits, k)))


def test_given_choices_are_counted_and_bad_ones_are_not(backend):
    choices, mask = np.random.default_rng(4).integers(-2, 12, (2, 50, 3), dtype=np.int32), coin(2, 50)
    sums = run(backend[0], Request("softmax"), Routing(normal(2, 50, 10), mask[..., None], choices))
    expected = [[(c[real] == e).sum() for e in range(10)] for c, real in zip(choices, mask, strict=True)]
    np.testing.assert_array_equal(sums.counts, expected)
