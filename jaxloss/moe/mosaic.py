"""Launching Mosaic GPU kernels, on the GPU or in the interpreter, alike on JAX 0.10 to 0.12."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

_JAX_0_10 = jax.__version_info__ < (0, 11)
_ONE_AT_A_TIME = threading.Lock()  # the interpreter simulates one GPU for the whole process


class Mosaic:
    """The operations of a kernel whose spelling depends on the version of JAX."""

    def __init__(self, interpret: bool) -> None:
        self.interpret = interpret
        self.has_layouts = not (interpret and _JAX_0_10)

    def launch(self, body: Callable[..., None], blocks: int, args: Any, out_type: Any, scratch: Any) -> Any:
        """``body(block, arg_refs, out_refs, scratch_refs)`` in `blocks` warpgroups. All three may be pytrees."""
        leaves, tree = jax.tree.flatten((args, out_type, scratch))
        inputs, outputs = len(jax.tree.leaves(args)), len(jax.tree.leaves(out_type))

        def kernel(*refs: Any) -> None:
            body(lax.axis_index("block"), *jax.tree.unflatten(tree, refs))

        results = plgpu.kernel(
            kernel,
            out_type=tuple(leaves[inputs : inputs + outputs]),
            scratch_types=tuple(leaves[inputs + outputs :]),
            grid=(blocks,),
            grid_names=("block",),
            kernel_name=body.__name__,
            interpret=_interpreter_params() if self.interpret else None,
            compiler_params=plgpu.CompilerParams(
                approx_math=all(leaf.dtype.itemsize <= 4 for leaf in leaves),  # the hardware's exp2 and log2: 2 ulp
                lowering_semantics=plgpu.LoweringSemantics.Lane,  # layouts are as named, rather than inferred
            ),
        )(*leaves[:inputs])
        return jax.tree.unflatten(jax.tree.structure(out_type), results)

    def lay_out(self, x: jax.Array, layout: Any) -> jax.Array:
        return plgpu.layout_cast(x, layout) if self.has_layouts else x

    def load(self, ref: Any, layout: Any) -> jax.Array:
        if not self.has_layouts:
            return ref[...]
        return plgpu.load(ref, *([()] if _JAX_0_10 else []), layout=layout, optimized=False)

    def store(self, ref: Any, value: jax.Array) -> None:
        if hasattr(plgpu, "store"):
            plgpu.store(ref, value, optimized=False)
        else:
            ref[...] = value


def _interpreter_params() -> Any:
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams  # public from JAX 0.11

    return InterpretGPUParams()


def interpreted(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with its kernels run by Pallas's interpreter.

    That happens in a callback, which hides the interpreter's side effects from ``jax.checkpoint`` and ``shard_map``.
    """
    x64 = jax.enable_x64.value
    jitted = jax.jit(functools.partial(function, interpret=True))

    def on_host(*args: Any) -> Any:
        with _ONE_AT_A_TIME, jax.enable_x64(x64), jax.numpy_dtype_promotion("standard"):
            return jax.block_until_ready(jitted(*args))

    return lambda *args: jax.pure_callback(on_host, jax.eval_shape(function, *args), *args)
