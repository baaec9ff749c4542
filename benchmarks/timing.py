"""How every benchmark measures."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import jax


def race(calls: Mapping[str, Callable[[], object]], *, seconds: float = 1.0, min_rounds: int = 5) -> dict[str, float]:
    """Median seconds of each call, after one warm-up.

    The calls take turns, so that a drift in the machine's speed reaches all of them alike.
    """
    warm_up = {name: _time(call, 1) for name, call in calls.items()}
    # Short calls run back to back, as in a training loop, so that the wait for the device is not what gets measured.
    repeats = {name: max(1, int(2e-3 / _time(call, 1))) if warm_up[name] < 5 else 1 for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < min_rounds or time.perf_counter() < deadline:
        for name, call in calls.items():
            if warm_up[name] < 5:  # or it would pay for freeing the temporaries of the rival before it
                _time(call, 1)
            samples[name].append(_time(call, repeats[name]))
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def _time(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        result = call()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / repeats


def build_seconds(function: Callable[..., object], inputs: Sequence[object]) -> tuple[float, float]:
    """Seconds to trace and lower `function`, and to compile it, with nothing cached."""
    jax.clear_caches()
    start = time.perf_counter()
    lowered = jax.jit(function).lower(*inputs)
    traced = time.perf_counter()
    lowered.compile()
    return traced - start, time.perf_counter() - traced


def temporary_mib(compiled: jax.stages.Compiled) -> float:
    """What a compiled function allocates besides its arguments and results."""
    return compiled.memory_analysis().temp_size_in_bytes / 2**20
