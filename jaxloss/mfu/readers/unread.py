"""The guard of every reader: a field that it passed over must not be one that shapes the model."""

import difflib
import numbers
import re
from collections.abc import Collection, Sequence

from jaxloss.mfu.readers import sections
from jaxloss.mfu.readers.fields import Fields, label, uncountable
from jaxloss.mfu.readers.sections import FIELD_OF, NAMES_OF, Section, entries, is_section, nested_fields, suggests
from jaxloss.mfu.spec import ModelSpec, sizes_named

# Words in the name of a switch, and the size of a ModelSpec that it would cancel by being off.
_SWITCHES = {"mla|latent": "kv_lora_rank", "shared": "shared_expert_dim", "window|sliding": "window"}


def refuse_unread(
    fields: Fields, spec: ModelSpec, *, own: Collection[str] = (), defaulted: Collection[str] = (), strict: bool = False
) -> None:
    """Refuses a size that was not read and that `spec` does not have, in any section.

    `own` are fields of this kind of config that its model does not always use. `defaulted` are the sizes that took a
    default, for which a misspelt name is refused too. With `strict`, and always in a section about one part, so is any
    field whose name suggests structure.
    """
    passed = {*fields.consulted, *own, *fields.dismissed}
    for section in fields.sections:
        found = entries(section.fields)
        fields.consulted.update(fields.dismissed & found.keys())
        found = {name: found[name] for name in sorted(found.keys() - passed)}
        found = {name: each for name, each in found.items() if not (name in sections.READ and is_section(each))}
        for name, value in found.items():
            is_strict = (strict or section.is_part) and not suggests("incidental", name)
            if _contradicts(name, value, spec, defaulted) or (is_strict and _changes_model(name.lower(), value, spec)):
                raise _unread(fields, section, name, value, name)
        for holder, name, value in nested_fields(Section(section.path, found)):
            # A known size is judged by its value, unless its section is that of some structure.
            words = "_".join((*holder.path[len(section.path) :], "" if name in FIELD_OF else name))
            is_suspect = _is_size(value) and suggests("structural", words) and not suggests("incidental", name)
            if is_suspect or _contradicts(name, value, spec, defaulted):
                raise _unread(fields, holder, name, value, holder.path[len(section.path)])


def _unread(fields: Fields, section: Section, name: str, value: object, dismissal: str) -> ValueError:
    keys = [key for key in NAMES_OF.get(FIELD_OF.get(name, ""), ()) if key in fields.consulted and key != name]
    reason = f"this kind of config reads {keys[0]}, not {name}" if keys and name == dismissal else "it is not read"
    return uncountable(
        f"{name}={value!r}{section.where} may change the FLOPs, but {reason}. State its effect, if it has one, and "
        f"dismiss it: ModelSpec.from_config(config, {dismissal}=None), or --set {dismissal}=None on the command line"
    )


def _contradicts(name: str, value: object, spec: ModelSpec, defaulted: Collection[str]) -> bool:
    """Whether `name` is a conventional one for a size, and `spec` has no such size of that value."""
    name = name.lower().rpartition(".")[2]
    if FIELD_OF.get(name) == "gated_mlp":
        return isinstance(value, bool) and value != spec.gated_mlp
    if not _is_size(value) or not (field := FIELD_OF.get(name) or _misspelt(name, defaulted)):
        return False
    if "shared" in field or "dense" in field:  # Configs count these in several ways, so only their absence is sure.
        return not (spec.shared_expert_dim if "shared" in field else spec.num_layers != spec.num_moe_layers)
    sizes = sizes_named(spec, field) or ([1] if "num_experts" in field else [])
    if field == "mlp_dim" or name == "hidden_dim":
        sizes += sizes_named(spec, "mlp_dim") + sizes_named(spec, "expert_dim")
    # Latent attention and recurrent layers have no heads of these kinds, yet their configs often describe some.
    return str(value).removesuffix(".0") not in map(str, sizes) and bool(sizes or "head" not in field)


def _misspelt(name: str, defaulted: Collection[str]) -> str | None:
    for field in defaulted:
        if field.startswith(f"{name}_") or difflib.get_close_matches(name, NAMES_OF[field], cutoff=0.8):
            return field
    return None


def _is_size(value: object) -> bool:
    return isinstance(value, numbers.Real | str) and bool(re.fullmatch(r"[1-9]\d*(\.0)?", str(value)))


def _changes_model(name: str, value: object, spec: ModelSpec) -> bool:
    if not suggests("structural", name):
        is_setting = "att" in name and not callable(value) and not is_section(value)
        return is_setting and suggests("unusual_attention", label(value))
    if value is False:
        is_grouped = "gqa" in name and spec.num_kv_heads != spec.num_heads
        return is_grouped or any(re.search(words, name) and getattr(spec, size) for words, size in _SWITCHES.items())
    if isinstance(value, float):  # Most are weights of losses.
        return bool(value and re.search("frac|ratio|mult", name))
    if isinstance(value, Sequence):
        return bool(value) and not callable(value[0])  # A module's list of submodules is no setting.
    return isinstance(value, int) and value != 0
