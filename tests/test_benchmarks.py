import inspect
import os
import re
import sys

import jax
import numpy as np
import pytest
from PIL import Image

import jaxloss
from benchmarks.harness import page, plots, results, table, tables
from benchmarks.harness.parts import Part, run_parts
from benchmarks.interface_cases import CASES

ADVICE = "Run `python3 run.py benchmark --redraw`."


def test_the_page_matches_the_data():
    text = page.PAGE.read_text("utf-8")
    assert text == page.render(text, results.load()), ADVICE


def test_the_plots_match_the_data():
    expected = {name: plots.digest(panels) for name, panels in page.figures(results.load()).items()}
    found = {}
    for path in (page.PAGE.parent / "plots").glob("*.png"):
        with Image.open(path) as image:
            found[path.name] = image.info["Description"]
    assert "headline.png" in expected
    assert found == expected, ADVICE


@table("Toy times", plot=["jaxloss, ms", "peer, ms"])
def toy():
    """The method."""
    yield {"model": "small", "tokens": np.int32(1024), "jaxloss, ms": np.float32(1.23456), "peer, ms": 2500.7}
    yield {"model": "large", "tokens": 2048, "jaxloss, ms": 2.0, "peer, ms": None}


@table("Dies")
def dies():
    yield {"time, ms": 1.0}
    yield {"time, ms": float("nan")}


def test_rows_reach_the_page_with_their_source(tmp_path):
    tables.record("toy_script", [toy], tmp_path)
    text = tmp_path / "page.md"
    text.write_text("# Kept\n")
    for _ in range(2):
        page.redraw(results.load(tmp_path), text)
    drawn = " ".join(text.read_text("utf-8").split())
    assert drawn.startswith("# Kept ## Toy script <!-- results of toy_script -->")
    assert drawn.count("| small | 1,024 | 1.23 | 2,501 | | large | 2,048 | 2 | |") == 1
    assert all(part in drawn for part in ["**Toy times.** The method.", f"JAX {jax.__version__}", "at commit"])
    assert "cut short" not in drawn
    (plot,) = (tmp_path / "plots").iterdir()
    assert f"(plots/{plot.name})" in drawn


def test_a_script_that_dies_keeps_its_rows_and_says_so(tmp_path):
    with pytest.raises(ValueError, match="'time, ms' holds nan"):
        tables.record("toy", [toy, dies], tmp_path)
    (result,) = (saved := results.load(tmp_path)).values()
    assert [len(table.rows) for table in result.tables] == [2, 1]
    assert "cut short" in page.render("", saved)


def python(name, code, **options):
    return Part(name, [sys.executable, "-S", "-c", code], **options)


@pytest.mark.skipif(os.name == "nt", reason="time limits are for GPU machines, which run Linux")
def test_parts_go_on_after_one_dies_or_hangs(capfd):
    hang = "import time; time.sleep(600)"
    parts = [
        python("killed", "import os; os.kill(os.getpid(), 9)"),
        python("wrong", "raise SystemExit(2)"),
        python("hung", hang, share=1e-3),
        python("fine", "pass"),
    ]
    assert not run_parts(parts, seconds=120)
    summary = " ".join(capfd.readouterr().out.split())
    for outcome in "killed died of SIGKILL", "wrong failed with status 2", "hung ran out of time", "fine passed":
        assert outcome in summary
    assert not run_parts([python("hung", hang)], seconds=0.1)
    assert run_parts([python("optional", hang, must_finish=False)], seconds=0.1)


def test_every_array_function_is_timed():
    names = set(jaxloss.__all__) - set(jaxloss.mfu.__all__) | {"batch_flops"}  # The rest of mfu runs on the host.
    functions = {name for name in names if inspect.isfunction(getattr(jaxloss, name))}
    assert functions - set(re.findall(r"`(\w+)`", " ".join(CASES))) == set()
