"""For tests whose time goes into compiling small programs."""

import contextlib

import jax


@contextlib.contextmanager
def without_optimizations():
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)
