"""The routes by which an operation can run, and how a CPU is made to take each."""

import contextlib
from unittest import mock

import jax
import pytest

from jaxloss.ops import compat

HAS_HOPPER = int(float(getattr(jax.devices()[0], "compute_capability", 0))) == 9
KERNEL = "pallas" if HAS_HOPPER else "interpret"
SLOW_IF_INTERPRETED = [] if HAS_HOPPER else [pytest.mark.slow]
needs_head_kernel = pytest.mark.skipif(not compat.KERNELS_TAKE_REFS, reason="the head's kernel needs JAX 0.11")


@contextlib.contextmanager
def lowered_as(platform):
    """Operations take the jnp route of `platform`, which is ``"cuda"`` or a TPU's ``"other"``, on any device."""
    real = compat._target_of

    def disguised(actual, context):
        target, module = real("other" if platform == "other" else actual, context)
        return target._replace(platform=platform or actual), module

    with mock.patch.object(compat, "_target_of", disguised):
        yield
