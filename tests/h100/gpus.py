"""Compiling for GPUs that need not exist. It needs ``jax[cuda13]``, and ``JAX_PLATFORMS=cpu`` where there is none."""

import importlib.util
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import P
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding

needs_cuda = pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs jax[cuda13]")

H100 = Path(__file__).with_name("h100.txtpb").read_text()
A100 = H100.replace("major: 9", "major: 8").replace("H100", "A100")


def gpus(*shape, kind=AxisType.Auto, target=H100):
    devices = topologies.get_topology_desc("", "cuda", target_config=target, topology=f"1x1x{np.prod(shape)}").devices
    return Mesh(np.reshape(devices, shape), ("data", "context")[: len(shape)], axis_types=(kind,) * len(shape))


def compile_step(function, mesh, *args):
    """`args` are ``(shape, dtype, *spec)``."""
    types = [jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec))) for shape, dtype, *spec in args]
    return jax.jit(jax.value_and_grad(function)).lower(*types).compile()


def launches(compiled):
    return compiled.as_text().count('custom_call_target="mosaic_gpu')
