"""Tests and doctests run on eight CPU devices, with implicit dtype and rank promotion forbidden."""

import importlib.util
import os

import jax

import jaxloss  # noqa: F401  (or pytest, collecting doctests first, would import its subpackages twice)

# The tests leave room on a GPU for each other and for the scripts that they start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
# On a CPU the tests' time goes into compiling small programs. This spares LLVM's share, and leaves XLA's own passes.
jax.config.update("jax_disable_most_optimizations", importlib.util.find_spec("jax_plugins") is None)
