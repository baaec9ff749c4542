"""Launching Mosaic GPU kernels, on the GPU or in Pallas's interpreter, alike on every version of JAX."""

import dataclasses
import os
import threading
from collections.abc import Callable, Sequence
from typing import Self

import jax
from jax import lax
from jax._src.pallas.mosaic_gpu.core import SomeLayout as Layout
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams  # public from JAX 0.11
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import TiledLayout, core, utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxloss.core.types import PyTree
from jaxloss.ops.op import ImplementationName
from jaxloss.ops.target import Target

_JAX_0_10 = jax.__version_info__ < (0, 11)
COMPILES_FOR_AMPERE = not _JAX_0_10
INTERPRETER_HAS_PIPELINES = jax.__version_info__ >= (0, 11, 2)

_AMPERE, _HOPPER = 8, 9  # Ada's compute capability is 8.9
_ONE_AT_A_TIME = threading.Lock()  # the interpreter simulates one GPU for the whole process
_INTERPRETED_MULTIPROCESSORS = 2  # the interpreter runs blocks in turn, and few of them exercise a kernel's loops


@dataclasses.dataclass(frozen=True)
class Mosaic:
    """The GPU that kernels run on, real or interpreted."""

    multiprocessors: int
    interpret: bool = False

    @classmethod
    def on(cls, target: Target, implementation: ImplementationName, *, tensor_cores: bool = False) -> Self:
        """The GPU of `target`, or an error if it cannot run a kernel, which may need Hopper's `tensor_cores`."""
        if implementation == "interpret":
            if tensor_cores:
                _check_interpreter(target)
            return cls(_INTERPRETED_MULTIPROCESSORS, interpret=True)
        if missing := _missing(target, tensor_cores):
            raise ValueError(
                f"implementation is 'pallas', which needs {missing}. This is compiled for "
                f"{target.gpu or 'a platform other than CUDA'}. Pass 'interpret' to run the kernel in Pallas's "
                "interpreter, or None for the fastest implementation that can run."
            )
        return cls(target.multiprocessors)

    def run(self, function: Callable[..., PyTree], *inputs: PyTree) -> PyTree:
        """``function(*inputs, self)``, which launches kernels and holds no collective.

        The interpreter runs in a callback, which hides its side effects from ``jax.checkpoint`` and ``shard_map``.
        """
        if not self.interpret:
            return function(*inputs, self)
        x64 = any(leaf.dtype.itemsize == 8 for leaf in jax.tree.leaves(inputs))
        jitted = jax.jit(lambda inputs: function(*inputs, self))

        def on_host(inputs: PyTree) -> PyTree:
            with _ONE_AT_A_TIME, jax.enable_x64(x64), jax.numpy_dtype_promotion("standard"):
                return jax.block_until_ready(jitted(inputs))

        native = dataclasses.replace(self, interpret=False)
        return jax.pure_callback(on_host, jax.eval_shape(lambda inputs: function(*inputs, native), inputs), inputs)

    def launch(
        self,
        body: Callable[[PyTree, PyTree, PyTree], None],
        blocks: int,
        inputs: PyTree,
        outputs: PyTree,
        scratch: PyTree = None,
        warpgroups: int | None = None,
    ) -> PyTree:
        """`outputs`, after ``body(input_refs, output_refs, scratch_refs)`` along the axes "block" and "warpgroup".

        `outputs` are arrays to update in place, or the types of new ones, which hold garbage where nothing is stored.
        Profiles show the name of `body`.
        """
        arrays, results = jax.tree.leaves(inputs), jax.tree.leaves(outputs)
        in_place, tree = isinstance(results[0], jax.Array), jax.tree.structure((inputs, outputs, scratch))
        kernel = plgpu.kernel(
            lambda *refs: body(*jax.tree.unflatten(tree, refs)),
            out_type=() if in_place else tuple(results),
            scratch_types=tuple(jax.tree.leaves(scratch)),
            grid=(blocks,),
            grid_names=("block",),
            num_threads=warpgroups,
            thread_name="warpgroup" if warpgroups else None,
            kernel_name=body.__name__,
            interpret=InterpretGPUParams() if self.interpret else None,
            compiler_params=plgpu.CompilerParams(
                approx_math=all(x.dtype.itemsize <= 4 for x in arrays + results),  # exp2 and log2 within 2 ulp
                lowering_semantics=plgpu.LoweringSemantics.Lane,  # layouts are as named, rather than inferred
            ),
        )

        def update(refs: list[jax.Ref]) -> None:
            # Before JAX 0.11.1, the kernel's rule for vmap refuses Refs.
            (kernel.fun if jax.__version_info__ < (0, 11, 1) else kernel)(*arrays, *refs)

        results = pl.run_state(update)(results) if in_place else kernel(*arrays)
        return jax.tree.unflatten(jax.tree.structure(outputs), results)

    def lay_out(self, x: jax.Array, layout: Layout) -> jax.Array:
        """`x`, spread over a warpgroup's registers as `layout` says. JAX 0.10's interpreter has no layouts."""
        return x if _JAX_0_10 and self.interpret else plgpu.layout_cast(x, layout)

    def spread(self, values: jax.Array, axis: int, shape: tuple[int, int], layout: Layout) -> jax.Array:
        """A tile that repeats `values`, of which there is one for each index of `axis`."""
        return self.lay_out(lax.broadcast_in_dim(values, shape, (axis,)), layout)

    def load(self, ref: jax.Ref, layout: Layout) -> jax.Array:
        where: tuple = (ref, ()) if _JAX_0_10 else (ref,)
        return ref[...] if _JAX_0_10 and self.interpret else plgpu.load(*where, layout=layout, optimized=False)

    def store(self, ref: jax.Ref, value: jax.Array) -> None:
        if hasattr(plgpu, "store"):
            plgpu.store(ref, value, optimized=False)
        else:
            ref[...] = value


def tiled_layout(tiles: Sequence[tuple[int, ...]], *, warp_dims: tuple[int, ...], lane_dims: tuple[int, ...]) -> Layout:
    """A register layout whose last tile is a thread's vector. Its dimensions may have size 1."""
    layout = TiledLayout(plgpu.Tiling(tuple(tiles)), warp_dims, lane_dims, vector_dim=-1, _check_canonical=False)
    layout = layout.canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def _missing(target: Target, tensor_cores: bool) -> str | None:
    """What a kernel lacks on `target`. Given Hopper's instructions for an older GPU, the compiler ends the process."""
    generation = target.generation or _HOPPER  # where the GPU is unknown, the caller has vouched for it
    if target.platform != "cuda" or generation < _AMPERE or (tensor_cores and generation != _HOPPER):
        return "an NVIDIA Hopper GPU" if tensor_cores else "an NVIDIA Hopper, Ampere, Ada or Blackwell GPU"
    if generation == _AMPERE and not COMPILES_FOR_AMPERE:
        return "JAX 0.11 or newer on Ampere and Ada"
    # Mosaic writes code for the default device, and takes any other than a GPU for Hopper.
    if generation == _AMPERE and (core if jax.__version_info__ < (0, 11, 2) else utils)._infer_arch()[0] != _AMPERE:
        return "an Ampere or Ada GPU to be the jax.default_device"
    return None


def _check_interpreter(target: Target) -> None:
    """Raises an error unless the interpreter can run a kernel in which several warpgroups feed the tensor cores."""
    if not INTERPRETER_HAS_PIPELINES:
        raise ValueError("implementation is 'interpret', which needs JAX 0.11.2 or newer. Pass None or 'xla'.")
    # It takes a thread of the CPU client's, and each device holds one.
    if target.platform == "cpu" and target.devices >= max(os.cpu_count() or 1, jax.local_device_count("cpu"), 2):
        raise ValueError(
            f"implementation is 'interpret', which could hang on all {target.devices} CPU devices at once. Leave one "
            "out of the mesh, or raise jax_num_cpu_devices."
        )
