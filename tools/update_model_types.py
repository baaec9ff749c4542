"""Rewrites the defaults in `jaxloss/mfu/data/model_types.json` from the installed transformers.

    pip install transformers
    python tools/update_model_types.py              # every type in the file
    python tools/update_model_types.py new_type     # also add an entry, as for a Llama
    python tools/update_model_types.py --check      # write nothing, and fail if the file is out of date

A type gets a default for each field that its config class declares and that any type has a default for. The rest of
an entry is written by hand and kept, as are the defaults that a class computes instead of declaring.
"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterable
from pathlib import Path

import transformers

PATH = Path(__file__).parents[1] / "jaxloss/mfu/data/model_types.json"
_WIDTH = 120


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", help="values of model_type to add")
    parser.add_argument("--check", action="store_true")
    args = parser.parse_args()
    if unknown := [name for name in args.types if name not in transformers.CONFIG_MAPPING]:
        parser.error(f"transformers {transformers.__version__} has no model_type {', '.join(unknown)}")

    before = PATH.read_text("utf-8")
    types = json.loads(before) | {"transformers": transformers.__version__}
    decoders = types["decoders"] = dict(sorted(({name: {} for name in args.types} | types["decoders"]).items()))
    fields = dict.fromkeys(field for entry in decoders.values() for field in entry.get("defaults", ()))
    for name, entry in decoders.items():
        if name in transformers.CONFIG_MAPPING:
            inherited = decoders.get(entry.get("like"), {}) | entry
            declared = declared_defaults(name, fields, types["common"]["keys"] | inherited.get("keys", {}))
            entry["defaults"] = dict(sorted((inherited.get("defaults", {}) | declared).items()))
    after = formatted(types) + "\n"
    if args.check:
        sys.exit(after != before and f"{PATH.name} differs from transformers {transformers.__version__}")
    PATH.write_text(after, "utf-8")


def declared_defaults(model_type: str, fields: Iterable[str], keys: dict[str, list[str]]) -> dict[str, float | str]:
    cls = transformers.CONFIG_MAPPING[model_type]
    declared = {field.name: field.default for field in dataclasses.fields(cls)}
    defaults = {}
    for field in fields:
        values = [declared.get(cls.attribute_map.get(key, key)) for key in keys.get(field, [field])]
        if found := [value for value in values if isinstance(value, int | float | str)]:
            defaults[field] = found[0]
    return defaults


def formatted(value: object, indent: str = "", taken: int = 0) -> str:
    """JSON in which whatever fits on its line stays there. `taken` columns of that line are in use."""
    line, inner = json.dumps(value), indent + "  "
    if taken + len(line) < _WIDTH or not isinstance(value, dict | list):
        return line
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + formatted(item, inner, len(inner)) for item in value) + f"\n{indent}]"
    heads = {f"{inner}{json.dumps(key)}: ": item for key, item in value.items()}
    lines = ",\n".join(head + formatted(item, inner, len(head)) for head, item in heads.items())
    return f"{{\n{lines}\n{indent}}}"


if __name__ == "__main__":
    main()
