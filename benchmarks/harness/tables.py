"""Running one script's tables, and recording where they were measured."""

import argparse
import datetime
import importlib.metadata
import inspect
import itertools
import math
import numbers
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from benchmarks.harness.results import RESULTS, ROOT, Result, Row, Table, cell, slug

_PEERS = ("optax", "flax", "tokamax", "torch", "liger_kernel", "cut_cross_entropy", "transformers")


class Measurement(NamedTuple):
    title: str
    plot: Sequence[str]
    rows: Callable[[], Iterator[Row]]


def table(title: str, *, plot: Sequence[str] = ()) -> Callable[[Callable[[], Iterator[Row]]], Measurement]:
    """Declares a generator of rows as a table. Its docstring states the method.

    Args:
      title: the table's heading.
      plot: columns of times to draw as bars, jaxloss's first. The string cells of a row label its bars.
    """
    return lambda rows: Measurement(title, plot, rows)


def main(*measurements: Measurement) -> None:
    """The command line of a script."""
    script = Path(inspect.getfile(measurements[0].rows)).stem
    parser = argparse.ArgumentParser(f"python -m benchmarks.{script}")
    parser.add_argument("--smoke", action="store_true", help="measure one row of each table, and save nothing")
    smoke = parser.parse_args().smoke
    record(script, measurements, None if smoke else RESULTS, most_rows=1 if smoke else None)


def record(script: str, measurements: Sequence[Measurement], folder: Path | None, most_rows: int | None = None) -> None:
    """Saves after every row, so that a process that dies or runs out of time leaves what it measured."""
    result = Result(script, _hardware(), _versions(), datetime.date.today().isoformat(), _commit(), [])

    def save() -> None:
        if folder and result.tables:
            result.versions = _versions()
            result.save(folder / slug(jax.devices()[0].device_kind) / f"{script}.json")

    for title, plot, rows in measurements:
        print(f"{title} ({result.hardware})", flush=True)
        measured = Table(title, inspect.getdoc(rows) or "", list(plot), [])
        for row in itertools.islice(rows(), most_rows):
            measured.rows.append({column: _plain(column, value) for column, value in row.items()})
            print("  " + "; ".join(f"{name}: {cell(x)}" for name, x in measured.rows[-1].items()), flush=True)
            if len(measured.rows) == 1:
                result.tables.append(measured)
            save()
    result.complete = True
    save()


def _plain(column: str, value: Any) -> str | int | float | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(f"{value:.6g}")
    raise ValueError(f"Column {column!r} holds {value!r}, but a cell must be one finite number, a string or None.")


def _hardware() -> str:
    if jax.default_backend() != "cpu":
        kind = jax.devices()[0].device_kind
        return kind if jax.device_count() == 1 else f"{jax.device_count()} × {kind}"
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{model[1] if model else platform.machine()} CPU, {cores} cores"


def _versions() -> dict[str, str]:
    peers = {name: importlib.metadata.version(name) for name in _PEERS if name in sys.modules}
    return {"Python": platform.python_version(), "JAX": jax.__version__, **peers}


def _commit() -> str:
    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()

    try:
        changed = git("status", "--porcelain", "--", "jaxloss", "benchmarks", ":!benchmarks/results")
        return git("rev-parse", "--short", "HEAD") + (" with uncommitted changes" if changed else "")
    except (OSError, subprocess.CalledProcessError):  # a copy of the files, without git or its history
        return "unknown"
