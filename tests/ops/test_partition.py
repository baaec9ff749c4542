"""Running a function on each device's shard."""

import jax
import numpy as np
from jax import P
from support import make_mesh, place

from jaxloss.ops.partition import on_shards


def test_code_on_auto_shards_can_hold_a_numpy_table():
    def weighted_sum(split, x):
        return (x @ np.arange(3, dtype=np.float32),)

    def run(x):
        return on_shards(weighted_sum, [x], in_dims=[("rows", None)], out_dims=[("rows",)], identity="sum")[0]

    x = np.arange(24, dtype=np.float32).reshape(8, 3)
    np.testing.assert_array_equal(jax.jit(run)(place(x, make_mesh(data=4), P("data"))), x[:, 1] + 2 * x[:, 2])
