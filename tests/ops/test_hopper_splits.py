"""The matmul whose contraction is cut into as many parts as its rows leave room for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from routes import KERNEL, needs_head_kernel
from support import assert_close

pytestmark = [pytest.mark.kernel, needs_head_kernel]


def test_one_program_is_right_for_every_number_of_rows():
    from jaxloss.ops.head.hopper_matmul import Operand, split_matmul
    from jaxloss.ops.mosaic import Mosaic

    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=(rows, 448)).astype(jnp.bfloat16) for rows in (384, 256))
    expected = a.astype(np.float64) @ b.astype(np.float64).T
    mosaic = Mosaic(multiprocessors=4, interpret=KERNEL == "interpret")
    multiply = jax.jit(lambda a, b, count: split_matmul(mosaic, a, Operand(b, 1), count))
    for count in (1, 200, 384):  # in four parts, two and one
        assert_close(multiply(a, b, np.int32(count))[:count], expected[:count])
