"""Makes a Mosaic GPU kernel that is lowered for a CPU compile for a GPU, and run as a callback."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import callback
from jax._src.interpreters import mlir
from jax._src.lax.lax import empty_p
from jax._src.pallas import mpmd, pallas_call
from jax._src.pallas.mosaic_gpu import pallas_call_registration
from jax.experimental.mosaic.gpu import core, utils
from jax.extend.core import Primitive
from jaxlib.mlir import ir

from jaxloss.ops.target import Target, pretend
from tools.ptxsim.compiler import compile_kernel
from tools.ptxsim.gpus import H100, Gpu, shared_bytes
from tools.ptxsim.machine import Kernel, load_kernel
from tools.ptxsim.memory import Buffer

_current = jax.make_user_context()  # part of jit's key, so that no program outlives its simulation


class Simulation:
    """The kernels that ran in one `simulated` block."""

    def __init__(self, gpu: Gpu, edit: Callable[[str], str]) -> None:
        self.gpu, self.edit = gpu, edit
        self.compiled: set[str] = set()
        """The names of the kernels that were lowered and compiled."""
        self.launches: Counter[str] = Counter()
        """How often each kernel ran, by its name. It is complete once the block has ended."""
        self.error: Exception | None = None
        self._one_at_a_time = threading.Lock()

    def lower(
        self,
        context: mlir.LoweringRuleContext,
        *operands: ir.Value,
        module: ir.Module,
        input_output_aliases: Sequence[tuple[int, int]] = (),
        **_: object,
    ) -> Sequence[ir.Value]:
        """Stands in for the lowering rule of Mosaic's custom call."""
        code = compile_kernel(self.gpu, module, context.avals_in, context.avals_out)
        kernel = load_kernel(self.edit(code.ptx), code.host)
        self.compiled.add(kernel.name)
        run = functools.partial(self._run, kernel, context.avals_out, {out: i for i, out in input_output_aliases})
        # pure_callback would copy its arguments on the threads that the devices hold, and can hang on few cores.
        return callback.emit_python_callback(
            context, run, None, operands, context.avals_in, context.avals_out, has_side_effect=False
        )[0]

    def _run(
        self, kernel: Kernel, outputs: Sequence[jax.core.ShapedArray], aliases: dict[int, int], *arrays: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        arguments = [Buffer(x, f"argument {i}", writable=i in aliases.values()) for i, x in enumerate(arrays)]
        results = [
            arguments[aliases[i]] if i in aliases else Buffer(_garbage(x.shape, x.dtype), f"result {i}", writable=True)
            for i, x in enumerate(outputs)
        ]
        with self._one_at_a_time:
            try:
                if not self.error:
                    kernel.run([*arguments, *results], shared_bytes(self.gpu), seed=self.launches.total())
                    self.launches[kernel.name] += 1
            except Exception as error:  # raised here, it would leave the other devices waiting in a collective
                self.error = error
        return tuple(result.array for result in results)


@contextlib.contextmanager
def simulated(
    gpu: Gpu = H100, *, multiprocessors: int | None = None, edit: Callable[[str], str] = str
) -> Iterator[Simulation]:
    """Inside, jaxloss chooses its implementations as it would on `gpu`, and the PTX of its kernels is simulated.

    XLA runs all else on the CPU. Outputs and ``lax.empty`` start as NaN, where a GPU's hold garbage. Meshes work with
    manual or Explicit axes: on Auto axes a kernel is inside ``custom_partitioning``, which can hold no callback.

    Args:
      multiprocessors: in place of the GPU's own. With few, small inputs go round a kernel's loops.
      edit: changes each kernel's PTX before it runs.

    Raises:
      Fault: at the block's end, for the first thing that a kernel did wrong.
    """
    simulation = Simulation(gpu._replace(multiprocessors=multiprocessors or gpu.multiprocessors), edit)
    target = Target("cuda", gpu.gpu, gpu.generation, simulation.gpu.multiprocessors)
    with pretend(target), _current(simulation), _kernels_lowered_by(simulation):
        try:
            yield simulation
        finally:
            jax.block_until_ready(jax.live_arrays())
            if simulation.error:
                raise simulation.error


@contextlib.contextmanager
def _kernels_lowered_by(simulation: Simulation) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(core, "_mosaic_gpu_lowering_rule", simulation.lower))
        owner = core if hasattr(core, "_infer_arch") else utils
        stack.enter_context(mock.patch.object(owner, "_infer_arch", lambda: simulation.gpu.capability))
        if jax.__version_info__ < (0, 11, 1):
            rule = pallas_call_registration.pallas_call_lowering
            stack.enter_context(mock.patch.object(pallas_call, "_pallas_call_lowering", rule))
        else:
            stack.enter_context(_cpu_rule(mpmd.mpmd_map_p, mpmd._mpmd_map_mgpu_lowering))
        stack.enter_context(_cpu_rule(empty_p, mlir.lower_fun(_empty, multiple_results=False)))
        yield


@contextlib.contextmanager
def _cpu_rule(primitive: Primitive, rule: mlir.LoweringRule) -> Iterator[None]:
    rules = mlir._platform_specific_lowerings["cpu"]
    before = {primitive: rules[primitive]} if primitive in rules else {}
    mlir.register_lowering(primitive, rule, platform="cpu")
    try:
        yield
    finally:
        del rules[primitive]
        rules.update(before)


def _empty(*, shape: tuple[int, ...], dtype: np.dtype, **_: object) -> jax.Array:
    return jnp.broadcast_to(_garbage((), dtype), shape)


def _garbage(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.full(shape, np.nan if jnp.issubdtype(dtype, jnp.floating) else 113, dtype)
