"""Run the example or the tests in an environment of their own, which the first call creates. It needs only Python."""

import argparse
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TASKS = {  # the extra that each needs, and what it runs
    "example": ("examples", [str(ROOT / "examples" / "same_curve.py")]),
    "test": ("test", ["-m", "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]),
}


def environment(extra: str) -> Path:
    """The interpreter of an environment with jaxloss, `extra`, and JAX's support for this machine's accelerator."""
    folder = ROOT / f".venv-{sys.version_info.major}.{sys.version_info.minor}"
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    installed, project = folder / f"{extra}.installed", (ROOT / "pyproject.toml").read_bytes()
    if not installed.exists() or installed.read_bytes() != project:
        print(f"Installing into {folder.name} ...", flush=True)
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
        accelerator = (
            ["jax[tpu]"] if "TPU_NAME" in os.environ else ["jax[cuda13]"] if shutil.which("nvidia-smi") else []
        )
        install = [python, "-m", "pip", "install", "--quiet", "--editable", f"{ROOT}[{extra}]", *accelerator]
        if subprocess.call(install):
            sys.exit("The installation failed.")
        installed.write_bytes(project)
    return python


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the example or to pytest")
    options = parser.parse_args()
    extra, command = TASKS[options.task]
    directory = ROOT if options.task == "test" else None
    sys.exit(subprocess.call([environment(extra), *command, *options.arguments], cwd=directory))
