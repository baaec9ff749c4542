"""Prompts and completions to fine-tune on."""

import importlib
import inspect
import json
from pathlib import Path

from data import read_text

MODULES = ("ast", "base64", "dataclasses", "inspect", "logging", "pydoc", "shutil", "statistics", "textwrap", "typing")
NAMES = ("Anna", "Ben", "Maria", "Omar", "Julia", "David", "Nina", "Paul")
CITIES = ("Paris", "Tokyo", "Denver", "Cairo", "Madrid", "Sydney", "Boston", "Berlin", "Dublin", "Seoul", "Rome")


def docstring_pairs() -> list[tuple[str, str]]:
    """A question about each documented function of some standard modules, answered by its docstring's first line."""
    return [
        (f"Question: What does the function {name} of Python's {module} module do?\nAnswer:", f" {summary}")
        for module in MODULES
        for name, function in inspect.getmembers(importlib.import_module(module), inspect.isfunction)
        if (summary := (inspect.getdoc(function) or "").partition("\n")[0]).endswith(".") and not name.startswith("_")
    ]


def flight_pairs() -> list[tuple[str, str]]:
    """Unfinished sentences, each with the one word that completes it."""
    return [(f"{name} flew to {city}. The plane landed in", f" {city}") for name in NAMES for city in CITIES]


def read_pairs(path: Path) -> list[tuple[str, str]]:
    """The pairs of a JSON Lines file."""
    lines = enumerate(read_text(path).split("\n"), 1)  # splitlines would also cut at a U+2028 inside a string
    return [parse_pair(line, f"{path}, line {number}") for number, line in lines if line.strip()]


def parse_pair(line: str, place: str) -> tuple[str, str]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise SystemExit(f"{place} is not one JSON object: {error.msg} at column {error.colno}.") from None
    match record:
        case {"prompt": str(prompt), "completion": str(completion)} if completion:
            return prompt, completion
    raise SystemExit(f'{place} must be {{"prompt": "…", "completion": "…"}}: two strings, the second not empty.')
