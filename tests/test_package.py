import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "jaxloss"
BELOW = {
    "core": [],
    "ops": ["core"],
    "step": ["core"],
    "lm": ["core", "ops"],
    "moe": ["core", "ops"],
    "mfu": ["core", "ops"],
}


def test_import_is_light():
    script = """
import sys, jax, chex
before = set(sys.modules)
import jaxloss
print(jax._src.xla_bridge.backends_are_initialized())
print([name for name in set(sys.modules) - before if any(word in name for word in ("flax", "pallas", "optax", "mfu"))])
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=PACKAGE.parent, text=True).split() == [
        "False",
        "[]",
    ]


@pytest.mark.parametrize("first_use", ["from jaxloss import *", "dir(jaxloss)", "jaxloss.mfu", "jaxloss.ModelSpec"])
def test_names_that_load_late_are_like_the_others(first_use):
    script = f"""
import sys, jaxloss
assert not hasattr(jaxloss, "__wrapped__") and "jaxloss.mfu" not in sys.modules
{first_use}
assert {{"compute_mfu", "masked_mean"}} <= {{*jaxloss.__all__}} <= {{*dir(jaxloss)}}
assert jaxloss.compute_mfu is jaxloss.mfu.compute_mfu and not hasattr(jaxloss, "compute_mfus")
"""
    subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent, check=True)


@pytest.mark.parametrize("part", BELOW)
def test_imports_point_one_way(part):
    sources = "".join(path.read_text("utf-8") for path in (PACKAGE / part).rglob("*.py"))
    imported = set(re.findall(r"^\s*from jaxloss\.(\w+)", sources, re.MULTILINE))
    assert imported <= {part, *BELOW[part]}
