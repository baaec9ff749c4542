"""Measurements as data: one JSON file for each device and script, under benchmarks/results."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any, TypeAlias

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "benchmarks" / "results"

Row: TypeAlias = dict[str, str | int | float | None]


@dataclasses.dataclass
class Table:
    title: str
    method: str
    plot: list[str]  # columns of times in one unit, drawn relative to the first
    rows: list[Row]


@dataclasses.dataclass
class Result:
    script: str
    hardware: str
    versions: dict[str, str]
    date: str
    commit: str
    tables: list[Table]
    code: str = ""  # what was measured, where that is not jaxloss as it was at `commit`, or is a release
    complete: bool = False

    def save(self, path: Path) -> None:
        # One row to a line keeps the differences between two runs readable.
        text = json.dumps(dataclasses.asdict(self), indent=1, ensure_ascii=False, allow_nan=False)
        text = re.sub(r"(?ms)^    \{$.*?^    \}", lambda row: "    " + re.sub(r"\n *", " ", row[0].strip()), text)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n", "utf-8")


def load(folder: Path = RESULTS) -> dict[str, Result]:
    """Every result by its name, such as ``cpu/step``."""
    return {
        f"{path.parent.name}/{path.stem}": _from_json(json.loads(path.read_text("utf-8")))
        for path in sorted(folder.glob("*/*.json"))
    }


def _from_json(fields: dict[str, Any]) -> Result:
    return Result(**fields | {"tables": [Table(**table) for table in fields["tables"]]})


def slug(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9.]+", text.lower()))


def cell(value: str | int | float | None) -> str:
    """A value as a table or plot shows it: floats to three digits, without losing any before the point."""
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 999.5 else f"{value:.3g}"
