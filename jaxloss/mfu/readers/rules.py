"""Which layers of a model are of which kind, by the rules that the tables in `data/` give."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from jaxloss.mfu.readers.fields import Fields, checked_depth, unsettled
from jaxloss.mfu.scalars import as_count
from jaxloss.mfu.tables import Table

# Every layer or none; those that meet all of a mapping's conditions; or those that meet any rule of a list.
Rule: TypeAlias = "bool | Table | Sequence[Rule]"
_Meaning = TypeVar("_Meaning")


def holds(rule: Rule, fields: Fields, layer: int) -> bool:
    if not isinstance(rule, dict):
        return rule if isinstance(rule, bool) else any(holds(each, fields, layer) for each in rule)
    layer -= _number(fields, rule.get("counting_from", 0))
    conditions = ((name, argument) for name, argument in rule.items() if name != "counting_from")
    return layer >= 0 and all(CONDITIONS[name](fields, layer, argument) for name, argument in conditions)


def entry(fields: Fields, name: str, layer: int) -> object:
    """This layer's entry in the list `name`, if any. A layer past the last is one of multi-token prediction."""
    listed = text if isinstance(text := fields.get(name), str) else fields.items(name)
    if listed is not None and len(listed) < fields.depth():
        raise ValueError(f"{fields.spell(name)[0]} has {len(listed)} entries for {fields.depth()} layers")
    return listed[layer] if listed and layer < fields.depth() else None


def meaning(fields: Fields, name: str, layer: int, meanings: Mapping[str, _Meaning]) -> _Meaning | None:
    """What this layer's entry in the list `name` stands for."""
    if fields.get(name) is None or layer >= fields.depth():
        return None
    value = int(given) if isinstance(given := entry(fields, name, layer), bool) else given
    word = value if isinstance(value, str) else str(as_count(name, value, minimum=0))
    if word not in meanings:
        raise ValueError(f"{name} holds {given!r}, but its entries must be {' or '.join(meanings)}")
    return meanings[word]


def _number(fields: Fields, argument: int | str) -> int:
    """`argument` is a number, or the key that holds it. Configs turn a rule off with 0 or -1."""
    return fields.size(argument, minimum=-1) if isinstance(argument, str) else argument


def _is_last_of(fields: Fields, layer: int, period: int | str) -> bool:
    return (length := _number(fields, period)) > 0 and (layer + 1) % length == 0


def _is_on(fields: Fields, layer: int, key: str) -> bool:
    """`key` is that of a switch or of a size."""
    return bool(fields.flag(key) if isinstance(fields.get(key), bool | str) else fields.optional(key))


def _is_in(fields: Fields, layer: int, key: str) -> bool:
    text = fields.get(key)
    listed = re.findall(r"[^\s,]+", text) if isinstance(text, str) else fields.items(key) or ()
    return layer in listed or str(layer) in listed


def _has_rope(fields: Fields, layer: int, wanted: bool) -> bool:
    if fields.items("no_rope_layers"):  # Despite its name, 1 means rotary.
        return bool(entry(fields, "no_rope_layers", layer)) == wanted
    return _is_last_of(fields, layer, "no_rope_layer_interval") != wanted


def _glm_indexer(fields: Fields, layer: int, key: str) -> bool:
    listed = meaning(fields, key, layer, {"F": True, "S": False, "full": True, "shared": False})
    position = max(layer + 1 - fields.size("index_skip_topk_offset", minimum=0), 0)
    return position % (fields.optional("index_topk_freq") or 1) == 0 if listed is None else listed


def _maxtext_indexer(fields: Fields, layer: int, key: str) -> bool:
    if not fields.flag("use_index_share"):
        return True
    pattern = [letter for letter in str(fields.get(key)).upper() if letter.isalnum()]
    if pattern[:1] != ["F"] or set(pattern) - {"F", "S"}:
        raise ValueError(f"{key} must consist of F (full) and S (shared), and start with F")
    return pattern[layer % len(pattern)] == "F"


def _gemma4_small_local(fields: Fields, layer: int, key: str) -> bool:
    """The pattern follows from the model's name, which MaxText's model file does not hold."""
    name = fields.get(key) or {35: "gemma4-e2b", 42: "gemma4-e4b"}.get(fields.depth())
    if name not in ("gemma4-e2b", "gemma4-e4b"):
        raise unsettled("the layers' pattern depends on whether this is gemma4-e2b or gemma4-e4b", f"{key}=...")
    return not _is_last_of(fields, layer, 5 if name == "gemma4-e2b" else 6)


def _gpt_neo_local(fields: Fields, layer: int, key: str) -> bool:
    """`key` holds a list of patterns, each with its number of repeats."""
    kinds: list[object] = []
    for item in fields.items(key) or [[["global", "local"], 12]]:
        match item:
            case [[*pattern], int(repeats)] if set(pattern) <= {"global", "local"}:
                checked_depth(key, len(kinds) + len(pattern) * repeats)
                kinds += pattern * repeats
            case _:
                raise ValueError(f"{key} holds {item!r:.80}, but its entries must be [pattern, repeats]")
    if len(kinds) != fields.depth():
        raise ValueError(f"{key} has {len(kinds)} entries for {fields.depth()} layers")
    return kinds[layer] == "local"


# Each takes the config, the layer's index, and a key of the config, a number or a flag.
CONDITIONS: dict[str, Callable[..., bool]] = {
    "if": _is_on,
    "if_above_one": lambda fields, layer, key: (fields.optional(key) or 0) > 1,
    "if_absent": lambda fields, layer, key: fields.get(key) is None,
    "in": _is_in,
    "not_in": lambda fields, layer, key: not _is_in(fields, layer, key),
    "numbered_from_one_in": lambda fields, layer, key: _is_in(fields, layer + 1, key),
    "from_layer": lambda fields, layer, first: layer >= _number(fields, first),
    "before_layer": lambda fields, layer, end: layer < _number(fields, end),
    "up_to_layer": lambda fields, layer, last: not 0 <= _number(fields, last) < layer,
    "first_of": lambda fields, layer, period: _is_last_of(fields, layer - 1, period),
    "all_but_first_of": lambda fields, layer, period: not _is_last_of(fields, layer - 1, period),
    "last_of": _is_last_of,
    "all_but_last_of": lambda fields, layer, period: not _is_last_of(fields, layer, period),
    "last_of_at_most": lambda fields, layer, period: _is_last_of(fields, layer, min(period, fields.depth())),
    "is_last": lambda fields, layer, wanted: (layer + 1 >= fields.depth()) == wanted,
    "has_rope": _has_rope,
    "glm_indexer": _glm_indexer,
    "maxtext_indexer": _maxtext_indexer,
    "gemma4_small_local": _gemma4_small_local,
    "gpt_neo_local": _gpt_neo_local,
}
