"""Tokens per second and MFU of a training loop."""

import collections
import contextlib
import dataclasses
import functools
import math
import operator
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent import futures
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from jaxloss.core.types import PyTree
from jaxloss.mfu.scalars import as_amount, as_count, check_scalar
from jaxloss.mfu.utilization import compute_mfu, peak_flops

_TOTALS = ("steps", "tokens", "real_tokens")  # Checkpoints hold these names.


@dataclasses.dataclass(frozen=True)
class Throughput:
    """A reading of a `ThroughputMeter`. Its rates are NaN until a step has been timed.

    Attributes:
        steps: the number of steps so far.
        tokens: the exact total over those steps, padding included.
        real_tokens: the same without padding.
        timed_steps: the number of steps that the rates come from.
        seconds: how long those steps took.
        tokens_per_second: padding included.
        real_tokens_per_second: the same without padding.
        flops_per_second: model FLOP/s of all devices together. `None` if a timed step's FLOPs are unknown.
        mfu: in percent. `None` if the FLOPs or the device's peak are unknown.
        real_mfu: the same, charging `flops_per_token` for real tokens only. A step's own `flops` count in full.
    """

    steps: int
    tokens: int
    real_tokens: int
    timed_steps: int
    seconds: float
    tokens_per_second: float
    real_tokens_per_second: float
    flops_per_second: float | None
    mfu: float | None
    real_mfu: float | None


class _Tally(NamedTuple):
    steps: int = 0
    tokens: int = 0
    real_tokens: int = 0
    seconds: float = 0.0
    flops: float = 0.0  # NaN once a step's are unknown
    real_flops: float = 0.0

    def plus(self, other: "_Tally") -> "_Tally":
        return _Tally(*map(operator.add, self, other))


def _counted(*counts: object) -> _Tally:
    steps, tokens, real_tokens = (as_count(*each, minimum=0) for each in zip(_TOTALS, counts, strict=True))
    if real_tokens > tokens:
        raise ValueError(f"real_tokens={real_tokens} exceeds tokens={tokens}: count both over the global batch")
    return _Tally(steps, tokens, real_tokens)


class ThroughputMeter:
    """Measures a training loop without making it wait for the devices.

    A step lasts from the moment the previous result was ready until its own is. A background thread watches for both.
    The first step counts in the totals but not in the rates, and so does any step for which the loop's thread compiled.
    Any thread may call `read`.

    Args:
        flops_per_token: as from `compute_flops_per_token`. Leave it out to measure only tokens, or to give each step's
            FLOPs to `update`.
        world_size: the number of devices that the steps run on; `jax.device_count()` by default.
        peak_flops_per_device: in FLOP/s; by default this device's in bfloat16, if it is known.
        totals: those of an earlier meter, from its `totals()`, to go on from. The rates start afresh.

    Examples:
        >>> import jax.numpy as jnp
        >>> step, batch = jax.jit(jnp.mean), jnp.ones((4, 128))
        >>> meter = ThroughputMeter(flops_per_token=1e6)
        >>> for _ in range(10):
        ...     meter.update(step(batch), tokens=batch.size, real_tokens=400)
        >>> reading = meter.read()
        >>> reading.tokens, reading.real_tokens, reading.timed_steps
        (5120, 4000, 9)
    """

    def __init__(
        self,
        flops_per_token: float | None = None,
        *,
        world_size: int | None = None,
        peak_flops_per_device: float | None = None,
        totals: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self._flops_per_token = math.nan if flops_per_token is None else as_amount("flops_per_token", flops_per_token)
        self._world_size = jax.device_count() if world_size is None else as_count("world_size", world_size)
        if totals is not None and (not isinstance(totals, Mapping) or set(totals) != set(_TOTALS)):
            raise TypeError(f"totals must be a mapping of {', '.join(_TOTALS)}, from totals(); got {totals!r:.200}")
        self._earlier = _Tally() if totals is None else _counted(*(totals[name] for name in _TOTALS))
        peak = peak_flops_per_device
        self._peak = None if peak is None else as_amount("peak_flops_per_device", peak)
        with contextlib.suppress(ValueError):  # The table has no figure for this device.
            self._peak = self._peak or peak_flops()

        self._watcher = futures.ThreadPoolExecutor(max_workers=1, thread_name_prefix="ThroughputMeter")
        self._pending: collections.deque[futures.Future[None]] = collections.deque()  # Steps end in this order.
        self._lock = threading.Lock()  # guards the next three, and is never held while waiting for a device
        self._all, self._timed = _Tally(), _Tally()
        self._last_ready = time.perf_counter()
        self._compilations = _compilations()
        self._compilations_seen = _PerThread()

    def update(
        self,
        result: PyTree,
        /,
        *,
        tokens: ArrayLike,
        real_tokens: ArrayLike | None = None,
        flops: ArrayLike | None = None,
    ) -> None:
        """Records one step and returns at once. Each number may be a scalar that is still being computed.

        Args:
            result: an output of the step that is not donated to the next one, such as its loss.
            tokens: the number of positions in the global batch, padding included.
            real_tokens: the number that are not padding; all by default.
            flops: the FLOPs of this step on all devices together, as from `batch_flops`. By default they are
                `flops_per_token` for each token.
        """
        leaves = jax.tree.leaves(result)
        if not leaves or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            raise TypeError(f"result must be an output of the step, such as its loss, outside jit; got {result!r}")
        figures = tokens, tokens if real_tokens is None else real_tokens, flops
        for name, figure in zip(("tokens", "real_tokens", "flops"), figures, strict=True):
            check_scalar(name, figure)  # which needs no value, so the error need not wait for the step
        if not any(isinstance(figure, jax.Array) for figure in figures):
            self._step(*figures)
        compiled = self._compilations.count != self._compilations_seen.count
        self._compilations_seen.count = self._compilations.count
        self._pending.append(self._watcher.submit(self._watch, leaves, figures, compiled))
        self._raise_errors()

    def read(self) -> Throughput:
        """Waits for the steps recorded so far, and returns their totals and rates."""
        self._wait()
        with self._lock:
            total, timed = self._all, self._timed
        flops = timed.flops if timed.steps else total.flops if total.steps else self._flops_per_token
        has_flops = not math.isnan(flops)

        def rate(amount: float) -> float:
            return amount / timed.seconds if timed.steps else math.nan

        def mfu(flops: float) -> float | None:
            if self._peak is None or not has_flops:
                return None
            return compute_mfu(1, rate(flops), self._world_size, self._peak) if timed.steps else math.nan

        return Throughput(
            steps=self._earlier.steps + total.steps,
            tokens=self._earlier.tokens + total.tokens,
            real_tokens=self._earlier.real_tokens + total.real_tokens,
            timed_steps=timed.steps,
            seconds=timed.seconds,
            tokens_per_second=rate(timed.tokens),
            real_tokens_per_second=rate(timed.real_tokens),
            flops_per_second=rate(timed.flops) if has_flops else None,
            mfu=mfu(timed.flops),
            real_mfu=mfu(timed.real_flops),
        )

    def totals(self) -> dict[str, int]:
        """Waits for the steps recorded so far, and returns `steps`, `tokens` and `real_tokens` for a checkpoint."""
        self._wait()
        total = self._earlier.plus(self._all)
        return {name: getattr(total, name) for name in _TOTALS}

    def reset_rates(self) -> None:
        """Makes the rates cover only the steps from here on. The totals go on."""
        self._wait()
        with self._lock:
            self._timed = _Tally()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the clock, for an evaluation or a checkpoint. Fetch the results of that work inside the block."""
        self._wait()
        start, compilations = time.perf_counter(), self._compilations.count
        try:
            yield
        finally:
            with self._lock:
                self._last_ready += time.perf_counter() - start
            self._compilations_seen.count += self._compilations.count - compilations

    def _step(self, tokens: object, real_tokens: object, flops: object) -> _Tally:
        step = _counted(1, tokens, real_tokens)
        if flops is None:
            each = self._flops_per_token
            return step._replace(flops=each * step.tokens, real_flops=each * step.real_tokens)
        amount = as_amount("flops", flops, allow_zero=True)
        return step._replace(flops=amount, real_flops=amount)

    def _watch(self, leaves: list[object], figures: tuple[object, ...], compiled: bool) -> None:
        if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in (*leaves, *figures)):
            raise ValueError("an array given to update was donated or deleted: pass the step's loss as result")
        jax.block_until_ready(leaves)
        with self._lock:
            start, self._last_ready = self._last_ready, time.perf_counter()
            seconds = self._last_ready - start
        step = self._step(*figures)._replace(seconds=seconds)
        with self._lock:
            if self._all.steps and not compiled:
                self._timed = self._timed.plus(step)
            self._all = self._all.plus(step)

    def _wait(self) -> None:
        futures.wait(self._pending.copy())
        self._raise_errors()

    def _raise_errors(self) -> None:
        with self._lock:
            while self._pending and self._pending[0].done():
                self._pending.popleft().result()


class _PerThread(threading.local):
    count = 0


@functools.cache
def _compilations() -> _PerThread:
    """How many programs each thread has compiled, or loaded from the cache, since the first meter was made.

    Another thread's, such as a data loader's, do not hold up the loop's steps.
    """
    compilations = _PerThread()

    def listen(event: str, duration_secs: float, **_: object) -> None:
        compilations.count += event == "/jax/core/compile/backend_compile_duration"

    jax.monitoring.register_event_duration_secs_listener(listen)
    return compilations
