"""Running commands one after another, each in a process of its own, so that one that dies stops no other."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from typing import NamedTuple

from tabulate import tabulate

from benchmarks.harness.results import ROOT


class Part(NamedTuple):
    name: str
    command: Sequence[str]
    share: float = 1  # of the time that is left, relative to the parts that are left
    must_finish: bool = True


def run_parts(parts: Sequence[Part], seconds: float | None = None) -> bool:
    """Runs them all within `seconds`, prints a summary, and says whether all went well.

    Time that a part does not use goes to those after it.
    """
    start, summary, passed = time.monotonic(), [], True
    for i, part in enumerate(parts):
        print(f"\n== {part.name}", flush=True)
        began = time.monotonic()
        limit = None if seconds is None else (seconds - (began - start)) * part.share / sum(p.share for p in parts[i:])
        status = _run(part.command, limit)
        passed &= status == 0 or (status is None and not part.must_finish)
        summary.append([part.name, _outcome(status), round(time.monotonic() - began)])
    print("\n" + tabulate(summary, ["part", "outcome", "seconds"]), flush=True)
    return passed


def _run(command: Sequence[str], limit: float | None) -> int | None:
    """The exit status, or ``None`` if time ran out."""
    if limit is None:
        return subprocess.call(command, cwd=ROOT)
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as process:
        try:
            return process.wait(limit)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.poll() is None:  # Its workers go with it, or they would keep the GPU from the next part.
                os.killpg(process.pid, signal.SIGKILL)


def _outcome(status: int | None) -> str:
    if status is None:
        return "ran out of time"
    if status < 0:
        return f"died of {signal.Signals(-status).name}"
    return f"failed with status {status}" if status else "passed"
