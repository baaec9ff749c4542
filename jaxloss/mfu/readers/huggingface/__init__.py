"""Hugging Face configs, read as transformers 5.27 builds them."""

from typing import Any

from jaxloss.mfu.plain import plainest_fields
from jaxloss.mfu.readers.fields import Fields, label, uncountable, unsettled
from jaxloss.mfu.readers.huggingface.dense import DENSE_TYPES
from jaxloss.mfu.readers.huggingface.hybrid import HYBRID_TYPES
from jaxloss.mfu.readers.huggingface.mixtures import MIXTURE_TYPES
from jaxloss.mfu.readers.huggingface.model_type import SIZE_KEYS, ModelType
from jaxloss.mfu.readers.huggingface.multimodal import enter_text_model
from jaxloss.mfu.readers.huggingface.patterns import listed_kinds
from jaxloss.mfu.readers.synonyms import names_of

MODEL_TYPES = DENSE_TYPES | MIXTURE_TYPES | HYBRID_TYPES

_NEUTRAL = {
    **dict.fromkeys(("is_encoder_decoder", "add_cross_attention", "per_layer_config")),
    "use_bidirectional_attention": "vision",
    "moe_layer_freq": 1,  # DeepSeek's own code reads it, and transformers does not.
}
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def recognises(fields: Fields) -> bool:
    return isinstance(fields.get("model_type"), str)  # Levanter's is a class.


def read(fields: Fields) -> dict[str, Any]:
    _refuse_other_heads(fields)
    name = enter_text_model(fields)
    if name not in MODEL_TYPES:
        raise uncountable(f"there is no formula for model_type {name!r}")
    model = MODEL_TYPES[name]
    fields.defaults, fields.spellings = model.all_defaults(), model.keys
    fields.refuse({field: value for field, value in _NEUTRAL.items() if field not in model.options})
    _refuse_foreign_names(fields, name)

    kinds = _layer_kinds(fields, model)
    layers = [(*model.mixers[kind](fields, index), *model.rest(fields, index)) for index, kind in enumerate(kinds)]
    nominal = {"num_heads": fields.optional("num_attention_heads"), "mlp_dim": fields.get("intermediate_size")}
    values = plainest_fields(layers, fields.size("hidden_size"), nominal | {"gated_mlp": True})
    return values | {
        "vocab_size": fields.size("vocab_size"),
        "projected_embedding_dim": fields.optional(*model.keys.get("projected_embedding_dim", ())),
    }


def _refuse_other_heads(fields: Fields) -> None:
    """A reward model, a classifier or a bare decoder does not multiply by the vocabulary."""
    classes = fields.items("architectures")
    if classes and not all(str(name).endswith(_LANGUAGE_MODELS) for name in classes):
        raise ValueError(
            f"architectures={classes} has no language-model head, as far as its name shows. State the head: "
            "ModelSpec.from_config(config, architectures=None) counts one over the vocabulary, and adding vocab_size=N "
            "counts one with N outputs. On the command line, use --set architectures=None --set vocab_size=N."
        )


def _refuse_foreign_names(fields: Fields, model_type: str) -> None:
    """A size under another project's name would silently give way to this type's default."""
    own = {*fields.spell(*fields.defaults), *fields.defaults.keys() - SIZE_KEYS.values()}
    for field, key in SIZE_KEYS.items():
        keys, is_used = fields.spell(key), "expert" not in field or fields.defaults["num_local_experts"]
        if keys and is_used and not any(key in fields for key in keys):
            others = (*names_of(field), "hidden_dim") if field == "hidden_size" else names_of(field)
            foreign = next((name for name in others if name in fields and name not in own), None)
            if foreign:
                raise unsettled(f"model_type {model_type!r} reads {keys[0]}, not {foreign}", f"{keys[0]}=...")


def _layer_kinds(fields: Fields, model: ModelType) -> list[str]:
    kinds = [label(kind) for kind in model.kinds(fields, listed_kinds(fields))]
    if unknown := set(kinds) - model.mixers.keys():
        raise uncountable(f"there is no formula for this model's {', '.join(sorted(unknown))} layers in layer_types")
    return kinds
