"""The example that compares the kinds of balance loss."""

import importlib
from pathlib import Path

import jax
import numpy as np
import pytest


@pytest.mark.slow
def test_the_last_steps_load_balances_the_experts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    example, data = map(importlib.import_module, ("last_load", "data"))
    batches = list(data.batches(data.text_pairs(), 8, steps=60))
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        given, none = (example.train(method, 0.1, batches) for method in ("the last step's load", "no balance loss"))
    np.testing.assert_allclose(given[:2], none[:2], rtol=1e-4)  # the first step has no load to go by
    assert given[-20:, 1].mean() - 1 < (none[-20:, 1].mean() - 1) / 2
