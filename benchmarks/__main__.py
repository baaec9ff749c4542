"""Run the benchmarks on the device that is present, save the results, and redraw docs/benchmarks.md."""

import argparse
import re
import subprocess
import sys
import time

from benchmarks.harness import page, results
from benchmarks.harness.parts import Part, run_parts

GPU_SECONDS = 560  # leaves time to start and to redraw within ten minutes


def scripts() -> list[str]:
    """The modules that declare tables. The one with the most programs to compile is last."""
    paths = (results.ROOT / "benchmarks").glob("[!_]*.py")
    names = [path.stem for path in paths if "\n@table(" in path.read_text("utf-8")]
    return sorted(names, key=lambda name: (name == "interfaces", name))


def benchmark_parts(names: list[str], smoke: bool) -> list[Part]:
    options = ["--smoke"] if smoke else []
    return [
        # Under a time limit the interfaces get what is left over. The rows that they reach are kept.
        Part(
            name,
            [sys.executable, "-m", f"benchmarks.{name}", *options],
            *((0.3, False) if name == "interfaces" else ()),
        )
        for name in names
    ]


def kernel_test_parts(share: float) -> list[Part]:
    """One part for each file with tests that are marked ``kernel``. Together they get `share` of the time."""
    pytest = [sys.executable, "-m", "pytest", "--quiet", "-m", "kernel"]
    listing = subprocess.run([*pytest, "--collect-only"], cwd=results.ROOT, text=True, stdout=subprocess.PIPE)
    files = sorted(set(re.findall(r"(?m)^(\S+\.py)::", listing.stdout)))
    # A kernel that faults kills its process. Under xdist that is a worker, and the other tests still run.
    parts = [
        Part(file, [*pytest, "--numprocesses=auto", "--maxprocesses=6", file], share / len(files)) for file in files
    ]
    # Collecting again shows why it failed, and puts that in the summary.
    return [Part("finding the tests", [*pytest, "--collect-only"], 0.2), *parts] if listing.returncode else parts


def has_gpu() -> bool:
    # In another process, because a backend that started here would keep the GPU's memory.
    return subprocess.call([sys.executable, "-c", "import jax; exit(jax.default_backend() != 'gpu')"]) == 0


def main() -> None:
    parser = argparse.ArgumentParser("run.py benchmark", description=__doc__)
    parser.add_argument("scripts", nargs="*", metavar="script", help=f"any of {', '.join(scripts())}; all by default")
    parser.add_argument("--smoke", action="store_true", help="measure one row of each table, and save nothing")
    parser.add_argument("--redraw", action="store_true", help="only redraw the page from the saved results")
    parser.add_argument("--gpu", action="store_true", help="test the kernels first, and finish within ten minutes")
    options = parser.parse_args()
    if unknown := set(options.scripts) - set(scripts()):
        parser.error(f"there is no script {min(unknown)!r}: choose from {', '.join(scripts())}")

    parts = benchmark_parts(options.scripts or scripts(), options.smoke)
    if options.redraw:
        passed = True
    elif options.gpu:
        start = time.monotonic()
        if not has_gpu():
            sys.exit("JAX finds no GPU. `run.py test` runs the kernels in the interpreter instead.")
        tests = kernel_test_parts(sum(part.share for part in parts))
        passed = run_parts(tests + parts, GPU_SECONDS - (time.monotonic() - start))
    else:
        passed = run_parts(parts)
    if not options.smoke:
        page.redraw(results.load())
        print("Redrew docs/benchmarks.md and docs/plots from benchmarks/results.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
