"""Meshes, comparisons and HLO queries that many tests share."""

import contextlib
import functools
import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@contextlib.contextmanager
def upgraded(enabled=True):
    """Under the coming implementations of ``checkpoint`` and ``custom_vjp``."""
    before = {flag: getattr(jax.config, flag) for flag in ("jax_remat3", "jax_custom_vjp3")}
    try:
        for flag, value in before.items():
            jax.config.update(flag, enabled or value)
        yield
    finally:
        for flag, value in before.items():
            jax.config.update(flag, value)


def make_mesh(kind=AxisType.Auto, **sizes):
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)


def sharded(function, mesh, in_specs, out_specs=P(), **options):  # noqa: B008
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options))


def place(tree, mesh, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def assert_close(actual, expected, tolerance=1e-5):
    """Every leaf is within `tolerance` of the largest entry of its expected value."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, got), want in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        assert got.shape == want.shape
        bound = tolerance * np.abs(want).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=bound, equal_nan=False, err_msg=jax.tree_util.keystr(path))


def in_float64(function, *args):
    """`function` of `args` with their floats widened, as NumPy arrays.

    Pass a 64-bit NumPy array in `args`, which are copied. JAX may still hold a 32-bit form of one that is closed over.
    """

    def widen(x):
        return np.array(x, np.float64 if jax.numpy.issubdtype(np.asarray(x).dtype, np.floating) else None)

    args = jax.tree.map(widen, args)
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return jax.device_get(jax.jit(function)(*args))


def instructions(compiled, opcode):
    """For each instruction with `opcode`: the size of its largest result, and whether it is inside a loop."""
    found, in_entry = [], False
    for line in compiled.as_text().splitlines():
        if line.endswith("{") and not line.startswith(" "):
            in_entry = line.startswith("ENTRY")
        if match := re.search(rf" = (.*?) {opcode}\(", line):
            shapes = re.findall(r"\w\[([\d,]*)\]", match[1])
            found.append((max(math.prod(map(int, filter(None, s.split(",")))) for s in shapes), not in_entry))
    return found


def matmuls(lowered):
    return lowered.as_text().count("stablehlo.dot_general")


def python_blocks(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8"))
