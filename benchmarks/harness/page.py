"""Drawing docs/benchmarks.md from the results. Only what lies between its markers is replaced."""

import re
from pathlib import Path

from tabulate import tabulate

from benchmarks.harness import plots
from benchmarks.harness.results import ROOT, Result, Table, cell, slug

PAGE = ROOT / "docs" / "benchmarks.md"
_MARKED = re.compile(r"(<!-- results of (\w+) -->\n).*?(<!-- end of results -->)", re.DOTALL)


def redraw(results: dict[str, Result], page: Path = PAGE) -> None:
    page.write_text(render(page.read_text("utf-8"), results), "utf-8")
    plots.redraw(figures(results), page.parent / "plots")


def render(text: str, results: dict[str, Result]) -> str:
    """`text` with every script's results between its markers, which are added at the end if it has none."""
    marked = {match[2] for match in _MARKED.finditer(text)}
    for script in sorted({result.script for result in results.values()} - marked):
        heading = script.replace("_", " ").capitalize()
        text += f"\n## {heading}\n\n<!-- results of {script} -->\n<!-- end of results -->\n"

    def fill(match: re.Match[str]) -> str:
        # Runs of the scripts come before figures that were recorded for other code.
        ordered = sorted(results.items(), key=lambda item: bool(item[1].code))
        parts = [_result(name, result) for name, result in ordered if result.script == match[2]]
        return f"{match[1]}\n{''.join(parts)}{match[3]}"

    return _MARKED.sub(fill, text)


def figures(results: dict[str, Result]) -> dict[str, list[plots.Panel]]:
    """The panels of each plot, by its file's name."""
    drawn = {
        _plot_name(name, table): [plots.panel(table, table.title, f"{result.hardware}; {_code(result)}")]
        for name, result in results.items()
        for table in result.tables
        if table.plot
    }
    return drawn | plots.headline(results)


def _code(result: Result) -> str:
    return result.code or f"commit {result.commit}"


def _plot_name(name: str, table: Table) -> str:
    return f"{slug(name)}-{slug(table.title)}.png"


def _result(name: str, result: Result) -> str:
    versions = ", ".join(f"{package} {version}" for package, version in result.versions.items())
    cut_short = "" if result.complete else " The run was cut short, so rows are missing."
    heading = f"### {result.hardware}" + (f": {result.code}" if result.code else "")
    source = f"Measured on {result.date} at commit {result.commit}, with {versions}.{cut_short}"
    return f"{heading}\n\n{source}\n\n" + "".join(_table(name, table) for table in result.tables)


def _table(name: str, table: Table) -> str:
    columns = list(dict.fromkeys(column for row in table.rows for column in row))
    alignment = ["left" if any(isinstance(row.get(c), str) for row in table.rows) else "right" for c in columns]
    cells = [[cell(row.get(column)) for column in columns] for row in table.rows]
    grid = tabulate(cells, columns, "pipe", colalign=alignment, disable_numparse=True)
    plot = f"![{table.title}, as a bar chart](plots/{_plot_name(name, table)})" if table.plot else ""
    return "".join(f"{part}\n\n" for part in (f"**{table.title}.** {table.method}".strip(), plot, grid) if part)
