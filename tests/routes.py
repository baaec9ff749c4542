"""The routes by which an operation can run, and how a CPU is made to take each."""

import jax
import pytest

from jaxloss.ops import mosaic
from jaxloss.ops.target import Target, pretend

HAS_HOPPER = int(float(getattr(jax.devices()[0], "compute_capability", 0))) == 9
KERNEL = "pallas" if HAS_HOPPER else "interpret"
SLOW_IF_INTERPRETED = [] if HAS_HOPPER else [pytest.mark.slow]
needs_head_kernel = pytest.mark.skipif(
    not HAS_HOPPER and not mosaic.INTERPRETER_HAS_PIPELINES, reason="interpreting the head needs JAX 0.11.2"
)


def lowered_as(platform):
    """Operations take the jnp route of `platform`, which is ``"cuda"`` or a TPU's ``"other"``, on any device."""
    return pretend(platform and Target(platform))
