"""Hugging Face configs, read as transformers builds them, by the entries of `data/model_types.json`."""

import copy
from typing import cast

from jaxloss.mfu.readers.fields import Fields, uncountable, unsettled
from jaxloss.mfu.readers.model_type import ModelType
from jaxloss.mfu.readers.sections import FIELD_OF, sections
from jaxloss.mfu.readers.unread import refuse_unread
from jaxloss.mfu.spec import ModelSpec
from jaxloss.mfu.tables import table

_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_MAIN_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")


def recognises(fields: Fields) -> bool:
    return isinstance(fields.get("model_type"), str)  # Levanter's is a class.


def read(fields: Fields) -> ModelSpec:
    _refuse_other_heads(fields)
    types, outer = table("model_types"), copy.copy(fields)
    outer.consulted = set()
    name = _enter_text_model(fields)
    if name not in types["decoders"]:
        raise uncountable(f"there is no formula for model_type {name!r}")
    model = ModelType.named(name, types["decoders"])
    model.prepare(fields, types["common"])
    if not fields.spell("num_hidden_layers"):  # Its layers are those that it lists.
        listed = fields.items("layer_types") or str(fields.get(*model.listed_in))
        fields.defaults = {**fields.defaults, "num_hidden_layers": len(listed)}
    spec = model.spec(fields)

    window = [model.window] if model.local_layers is not None or fields.flag("use_sliding_window") is False else []
    keys = *fields.spell(*fields.defaults, *model.keys), *model.preferred, *model.preferred.values()
    own = {key.partition(".")[0] for key in (*keys, *model.accepts, *window)}
    omitted = [key for key in _MAIN_SIZES if not any(spelling in fields for spelling in fields.spell(key))]
    defaulted = [FIELD_OF[key] for key in omitted if fields.consulted.intersection(fields.spell(key))]
    refuse_unread(fields, spec, own=own, defaulted=defaulted)
    if outer.sections is not fields.sections:  # A size beside `text_config` was not read either, whatever its name.
        refuse_unread(outer, spec, own={"text_config", *fields.stated, *window})
        fields.consulted |= outer.consulted
    return spec


def _refuse_other_heads(fields: Fields) -> None:
    """A reward model, a classifier or a bare decoder does not multiply by the vocabulary."""
    classes = fields.items("architectures")
    if classes and not all(str(name).endswith(_LANGUAGE_MODELS) for name in classes):
        raise ValueError(
            f"architectures={classes} has no language-model head, as far as its name shows. State the head: "
            "ModelSpec.from_config(config, architectures=None) counts one over the vocabulary, and adding vocab_size=N "
            "counts one with N outputs. On the command line, use --set architectures=None --set vocab_size=N."
        )


def _enter_text_model(fields: Fields) -> str:
    """Makes the text decoder's config the one that `fields` reads, and returns its type."""
    name = cast(str, fields.get("model_type"))
    if (wrapper := table("model_types")["multimodal"].get(name)) is None:
        return name
    if fields.get("text_config") is not None:
        named = fields.get("text_config.model_type") if wrapper.get("any_decoder") else None
        fields.sections = list(sections(fields.section("text_config"), fields.dismissed, ("text_config",)))
        return str(named or wrapper["text_type"])
    # transformers would ignore sizes at the top level, and build a default decoder that the file does not show.
    has_sizes = any(name in fields for name in FIELD_OF.keys() - fields.stated.keys())
    if wrapper.get("any_decoder") or (has_sizes and not wrapper.get("may_be_flat")):
        reason = f"model_type {name!r} takes its sizes from a text_config, and this config has none"
        raise unsettled(reason, f"model_type={wrapper['text_type']!r}")
    return wrapper["text_type"]
