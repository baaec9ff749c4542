"""A kernel's PTX and host code, which Mosaic prints while XLA compiles it.

Each GPU has a compiling process, which runs this module, because Mosaic keeps to the first GPU that a process names.
"""

import atexit
import ctypes
import functools
import hashlib
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental.mosaic.gpu import core, dialect
from jax.interpreters import mlir
from jaxlib.mlir import ir

from tools.ptxsim.gpus import Gpu, absent_devices

_CACHE = Path.home() / ".cache" / "jaxloss-ptxsim"


class Code(NamedTuple):
    ptx: str
    host: str
    """The LLVM of the function that launches the kernel."""


def compile_kernel(
    gpu: Gpu, module: ir.Module, inputs: Sequence[jax.core.ShapedArray], outputs: Sequence[jax.core.ShapedArray]
) -> Code:
    text = re.sub(r'dump_basename = "\w+"', 'dump_basename = ""', module.operation.get_asm(print_generic_op_form=True))
    path = _CACHE / hashlib.sha256(f"{jax.__version__}{gpu.capability}{text}".encode()).hexdigest()
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        process, unfinished = _compiler_for(gpu.capability), path.with_suffix(f".{os.getpid()}")
        types = [[(x.shape, x.dtype) for x in side] for side in (inputs, outputs)]
        pickle.dump((gpu, text, *types, unfinished), process.stdin)
        process.stdin.flush()
        if not process.stdout.read(1):
            _compiler_for.cache_clear()
            raise RuntimeError(f"The kernel does not compile for an {gpu.gpu}. The reason is on stderr.")
        unfinished.rename(path)
    ptx, marker, host = path.read_text().partition("; ModuleID")
    return Code(ptx, re.sub(r"^@global_scratch .*", "", marker + host, flags=re.MULTILINE))  # the device's symbol


@functools.cache
def _compiler_for(capability: tuple[int, int]) -> subprocess.Popen[bytes]:
    settings = {"MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_HOST_LLVM": "1", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    process = subprocess.Popen(
        [sys.executable, "-c", f"import {__name__}; {__name__}.serve()"],
        cwd=Path(__file__).parents[2],
        env=os.environ | settings,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(process.communicate)
    return process


def serve() -> None:
    """Compiles each kernel that arrives on stdin, with stdout going to the file that it names, and replies a byte."""
    jax.config.update("jax_enable_x64", True)
    replies = os.dup(sys.stdout.fileno())
    while sys.stdin.buffer.peek():
        *kernel, path = pickle.load(sys.stdin.buffer)
        with path.open("w") as printed:
            os.dup2(printed.fileno(), sys.stdout.fileno())
        _compile(*kernel)
        ctypes.CDLL(None).fflush(None)
        os.write(replies, b".")


def _compile(gpu: Gpu, text: str, inputs: Sequence[tuple], outputs: Sequence[tuple]) -> None:
    context, sharding = mlir.make_ir_context(), jax.sharding.SingleDeviceSharding(*absent_devices(gpu, 1))
    dialect.register_dialect(context)
    module, out_types = ir.Module.parse(text, context), tuple(jax.ShapeDtypeStruct(*x) for x in outputs)
    launch = functools.partial(core.mosaic_gpu_p.bind, module=module, out_types=out_types, inout_types=())
    jax.jit(launch, keep_unused=True).lower(*(jax.ShapeDtypeStruct(*x, sharding=sharding) for x in inputs)).compile()
