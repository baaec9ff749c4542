"""Tests and doctests run on eight CPU devices, with implicit dtype and rank promotion forbidden."""

import gc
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

# On a CPU the tests' time goes into compiling small programs. These settings change how machine code is made from them.
jax.config.update("jax_disable_most_optimizations", importlib.util.find_spec("jax_plugins") is None)
if jax.__version_info__ < (0, 11):  # later versions have only the slower generator, which .ci/release runs here too
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
gc.set_threshold(50_000)  # tracing makes many objects that live on in JAX's caches
