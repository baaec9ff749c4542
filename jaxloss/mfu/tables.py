"""The tables in `data/`, each of which is read on its first use."""

import functools
import json
from pathlib import Path
from typing import Any, TypeAlias

Table: TypeAlias = dict[str, Any]  # JSON, whose layout only the code that reads it knows.


@functools.cache
def table(name: str) -> Table:
    return json.loads((Path(__file__).parent / "data" / f"{name}.json").read_bytes())
