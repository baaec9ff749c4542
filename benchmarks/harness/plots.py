"""Bar charts of times."""

import hashlib
import itertools
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness.results import Result, Table, cell

_OURS = ("#0b6bcb", "#7fb8f0")
_OTHERS = ("#6b7280", "#d99a2b", "#b9bec7", "#8c5a8f", "#5a9a78")


class Panel(NamedTuple):
    title: str
    subtitle: str
    labels: list[str]
    times: dict[str, list[float | None]]  # for each series, one time per label
    unit: str


def panel(table: Table, title: str, subtitle: str, series: dict[str, str] | None = None, **where: object) -> Panel:
    """The rows of `table` whose cells equal `where`. `series` maps columns to their names in the legend."""
    series = series or {column: column.rpartition(", ")[0] or column for column in table.plot}
    rows = [row for row in table.rows if where.items() <= row.items()]
    words = [c for c, x in rows[0].items() if isinstance(x, str) and len({row[c] for row in rows}) > 1]
    labels = [", ".join(cell(row[c]) for c in words) for row in rows]
    if len(set(labels)) < len(labels) and "tokens" in rows[0]:
        labels = [f"{label}, {cell(row['tokens'])} tokens" for label, row in zip(labels, rows, strict=True)]
    times = {name: [row.get(column) for row in rows] for column, name in series.items()}
    present = {name: values for name, values in times.items() if any(values)}
    return Panel(title, subtitle, labels, present, next(iter(series)).rpartition(", ")[2])


def headline(results: dict[str, Result]) -> dict[str, list[Panel]]:
    """The plot that the README leads with, if its figures are among `results`."""
    router = results.get("nvidia-h100/router-0.1.0")
    head = results.get("nvidia-h200/output_head-prototype")
    if router is None or head is None:
        return {}
    router_series = {"kernels, µs": "jaxloss kernels", "rounds, µs": "best plain jnp", "textbook, µs": "textbook jnp"}
    head_series = {
        "prototype, ms": "jaxloss prototype",
        "prototype with 60% ignored, ms": "jaxloss prototype, 60% of labels ignored",
        "optax, ms": "optax",
        "torch.compile, ms": "torch.compile",
        "Liger, ms": "Liger",
    }
    panels = [
        panel(
            router.tables[0],
            "MoE balance loss on an H100",
            f"{router.code}; value and gradient, 524,288 tokens, bfloat16",
            router_series,
            tokens=524_288,
            dtype="bfloat16",
        ),
        panel(head.tables[0], "Output head on an H200", f"{head.code}; value and gradient, bfloat16", head_series),
    ]
    return {"headline.png": panels}


def digest(panels: list[Panel]) -> str:
    """Saved in each image, so that a test can tell whether it shows today's data without comparing pixels."""
    return hashlib.sha256(repr(panels).encode()).hexdigest()


def redraw(figures: dict[str, list[Panel]], folder: Path) -> None:
    """Makes `folder` hold these plots and no others."""
    folder.mkdir(exist_ok=True)
    for path in folder.glob("*.png"):
        if path.name not in figures:
            path.unlink()
    for name, panels in figures.items():
        bars = max(len(panel.labels) * (len(panel.times) + 1) for panel in panels)
        figure = Figure(figsize=(2 + 5 * len(panels), 1.9 + 0.125 * bars), layout="constrained")
        for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
            _draw(axes, panel)
        figure.savefig(folder / name, dpi=130, metadata={"Description": digest(panels), "Software": None})


def _draw(axes: Axes, panel: Panel) -> None:
    ours, others = itertools.cycle(_OURS), itertools.cycle(_OTHERS)
    first, height = next(iter(panel.times.values())), 1 / (len(panel.times) + 1)
    for i, (name, times) in enumerate(panel.times.items()):
        rows = [row for row, time in enumerate(times) if time and first[row]]
        color = next(ours if i == 0 or name.startswith("jaxloss") else others)
        places = [row + (i - (len(panel.times) - 1) / 2) * height for row in rows]
        bars = axes.barh(places, [times[row] / first[row] for row in rows], height, color=color, label=name)
        axes.bar_label(bars, [f"{cell(times[row])} {panel.unit}" for row in rows], padding=3, fontsize=7.5)
    axes.set_yticks(range(len(panel.labels)), panel.labels)
    axes.set_ylim(len(panel.labels) - 0.5, -0.5)
    axes.margins(x=0.14)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_xlabel(f"time relative to {next(iter(panel.times))} (shorter is faster)")
    axes.set_title(panel.title, loc="left", fontweight="bold", pad=20)
    axes.annotate(panel.subtitle, (0, 1), (0, 6), "axes fraction", "offset points", fontsize=9, color="#4b5563")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=4.5, ncols=3, frameon=False, fontsize=8.5)
