"""Benchmarks, and the model shapes that they share with the tests. `python3 run.py benchmark` runs them."""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the PyTorch peers share the GPU
