"""Tokens per second and MFU of a training loop."""

import collections
import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from jaxloss.mfu.checks import as_amount, as_count
from jaxloss.mfu.peaks import UnknownPeakError, peak_flops
from jaxloss.mfu.utilization import compute_mfu


@dataclasses.dataclass(frozen=True)
class Throughput:
    """A reading of a `ThroughputMeter`. Its rates are NaN until a step has been timed.

    Attributes:
        steps, tokens, real_tokens: exact totals over every step. `tokens` includes padding.
        timed_steps, seconds: the steps that the rates come from, and how long they took.
        tokens_per_second, real_tokens_per_second: with padding, and without.
        flops_per_second: model FLOP/s of all devices together. `None` without `flops_per_token`.
        mfu, real_mfu: in percent, with padding and without. `None` where the FLOPs or the peak are unknown.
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


@dataclasses.dataclass
class _Tally:
    steps: int = 0
    tokens: int = 0
    real_tokens: int = 0
    seconds: float = 0.0

    def add(self, tokens: int, real_tokens: int, seconds: float) -> None:
        self.steps += 1
        self.tokens += tokens
        self.real_tokens += real_tokens
        self.seconds += seconds


class ThroughputMeter:
    """Measures a training loop without making it wait for the devices.

    A step lasts from the moment the previous result was ready until its own is; a background thread watches for both.
    The first step, and any during which JAX compiled, count in the totals but not in the rates.

    Args:
        flops_per_token: as from `compute_flops_per_token`. Without it, only tokens are measured.
        world_size: devices that the steps run on; `jax.device_count()` by default.
        peak_flops_per_device: in FLOP/s; by default this device's in bfloat16, if it is known.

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
    ) -> None:
        self._flops_per_token = None if flops_per_token is None else as_amount("flops_per_token", flops_per_token)
        self._world_size = jax.device_count() if world_size is None else as_count("world_size", world_size)
        self._peak = None
        if peak_flops_per_device is not None:
            self._peak = as_amount("peak_flops_per_device", peak_flops_per_device)
        else:
            with contextlib.suppress(UnknownPeakError):
                self._peak = peak_flops()

        self._watcher = ThreadPoolExecutor(max_workers=1, thread_name_prefix="ThroughputMeter")
        self._pending: collections.deque[Future[None]] = collections.deque()
        self._all, self._timed = _Tally(), _Tally()
        self._last_ready = time.perf_counter()
        self._compilations = _compilations()
        self._compilations_seen = self._compilations.count

    def update(self, result: Any, /, *, tokens: Any, real_tokens: Any = None) -> None:
        """Records one step and returns at once.

        Args:
            result: an output of the step that is not donated to the next one, such as its loss.
            tokens: positions in the global batch, padding included.
            real_tokens: those that are not padding; all by default. Either count may be a scalar still being computed.
        """
        leaves = jax.tree.leaves(result)
        if not leaves or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            raise TypeError(f"result must be an output of the step, such as its loss, outside jit; got {result!r}")
        counts = tokens, tokens if real_tokens is None else real_tokens
        if not any(isinstance(count, jax.Array) for count in counts):
            _check_counts(*counts)
        compiled = self._compilations.count != self._compilations_seen
        self._compilations_seen = self._compilations.count
        self._pending.append(self._watcher.submit(self._watch, leaves, counts, compiled))
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()

    def read(self) -> Throughput:
        """Waits for the steps recorded so far, and returns their totals and rates."""
        self._wait()
        timed = self._timed
        rate, real_rate = (n / timed.seconds if timed.steps else math.nan for n in (timed.tokens, timed.real_tokens))
        return Throughput(
            steps=self._all.steps,
            tokens=self._all.tokens,
            real_tokens=self._all.real_tokens,
            timed_steps=timed.steps,
            seconds=timed.seconds,
            tokens_per_second=rate,
            real_tokens_per_second=real_rate,
            flops_per_second=None if self._flops_per_token is None else self._flops_per_token * rate,
            mfu=self._mfu(rate),
            real_mfu=self._mfu(real_rate),
        )

    def reset_rates(self) -> None:
        """Makes the rates cover only the steps from here on. The totals go on."""
        self._wait()
        self._timed = _Tally()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the clock, for an evaluation or a checkpoint. Fetch the results of that work inside the block."""
        self._wait()
        start, compilations = time.perf_counter(), self._compilations.count
        try:
            yield
        finally:
            self._last_ready += time.perf_counter() - start
            self._compilations_seen += self._compilations.count - compilations

    def _watch(self, leaves: list[Any], counts: tuple[Any, Any], compiled: bool) -> None:
        if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in (*leaves, *counts)):
            raise ValueError("an array given to update was donated or deleted: pass the step's loss as result")
        jax.block_until_ready(leaves)
        start, self._last_ready = self._last_ready, time.perf_counter()
        step = *_check_counts(*counts), self._last_ready - start
        if self._all.steps and not compiled:
            self._timed.add(*step)
        self._all.add(*step)

    def _wait(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def _mfu(self, rate: float) -> float | None:
        if self._flops_per_token is None or self._peak is None:
            return None
        return rate if math.isnan(rate) else compute_mfu(self._flops_per_token, rate, self._world_size, self._peak)


def _check_counts(tokens: Any, real_tokens: Any) -> tuple[int, int]:
    tokens, real_tokens = as_count("tokens", tokens, minimum=0), as_count("real_tokens", real_tokens, minimum=0)
    if real_tokens > tokens:
        raise ValueError(f"real_tokens={real_tokens} exceeds tokens={tokens}: count both over the global batch")
    return tokens, real_tokens


class _Compilations:
    """How many programs XLA has compiled, or loaded from its cache, since the first meter was made."""

    count = 0

    def __call__(self, event: str, duration_secs: float, **_: Any) -> None:
        self.count += event == "/jax/core/compile/backend_compile_duration"


@functools.cache
def _compilations() -> _Compilations:
    listener = _Compilations()
    jax.monitoring.register_event_duration_secs_listener(listener)
    return listener
