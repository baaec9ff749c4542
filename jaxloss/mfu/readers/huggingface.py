"""Hugging Face configs, read as transformers builds them."""

from typing import Any

from jaxloss.mfu.readers.attention import count_local, latent_attention
from jaxloss.mfu.readers.fields import Fields, uncountable, unsettled
from jaxloss.mfu.readers.huggingface_types import MODEL_TYPES, TEXT_MODELS, ModelType
from jaxloss.mfu.readers.synonyms import names_of
from jaxloss.mfu.spec import ModelSpec

_NEUTRAL = {
    **dict.fromkeys(("is_encoder_decoder", "add_cross_attention", "use_bidirectional_attention", "per_layer_config")),
    "moe_layer_freq": 1,  # DeepSeek's own code reads it, and transformers does not.
}


def recognises(fields: Fields) -> bool:
    return isinstance(fields.get("model_type"), str)  # Levanter's is a class.


def read(fields: Fields) -> ModelSpec:
    name = fields.get("model_type")
    if any(str(head).endswith(("Classification", "QuestionAnswering")) for head in fields.items("architectures") or ()):
        raise uncountable(f"architectures={fields.get('architectures')} has no language-model head")
    if name in TEXT_MODELS:
        name = TEXT_MODELS[name]
        fields.enter("text_config")
    if name not in MODEL_TYPES:
        raise uncountable(f"there is no formula for model_type {name!r}")
    model = MODEL_TYPES[name]
    fields.defaults = model.all_defaults()
    fields.refuse(_NEUTRAL)
    _refuse_foreign_names(fields, model, name)

    keys = model.keys
    hidden_size, num_heads = fields.size(*keys.hidden_size), fields.size(*keys.num_heads)
    num_layers = fields.size(*keys.num_layers, minimum=0)
    return ModelSpec(
        vocab_size=fields.size("vocab_size"),
        hidden_size=hidden_size,
        num_layers=num_layers,
        num_heads=num_heads,
        mlp_dim=fields.size(*keys.mlp_dim)
        if model.sizes.mlp_dim
        else fields.optional(*keys.mlp_dim) or 4 * hidden_size,
        gated_mlp=model.gated_mlp,
        projected_embedding_dim=fields.optional(*keys.projected_embedding_dim),
        **_heads(fields, model, hidden_size // num_heads),
        **_window(fields, model, num_layers),
        **_experts(fields, model, num_layers),
    )


def _refuse_foreign_names(fields: Fields, model: ModelType, model_type: str) -> None:
    """A size under another project's name would silently give way to this type's default."""
    for field, keys in model.keys._asdict().items():
        if keys and not any(key in fields for key in keys):
            others = (*names_of(field), "hidden_dim") if field == "hidden_size" else names_of(field)
            foreign = next((name for name in others if name in fields and name not in model.defaults), None)
            if foreign:
                raise unsettled(f"model_type {model_type!r} reads {keys[0]}, not {foreign}", f"{keys[0]}=...")


def _heads(fields: Fields, model: ModelType, default_head_dim: int) -> dict[str, Any]:
    if model.latent:
        return latent_attention(fields)
    return {
        "num_kv_heads": 1 if model.multi_query(fields) else fields.optional(*model.keys.num_kv_heads),
        "head_dim": fields.optional(*model.keys.head_dim) or default_head_dim,
    }


def _window(fields: Fields, model: ModelType, num_layers: int) -> dict[str, Any]:
    key, kind = ("attention_chunk_size", "chunked") if model.chunked else ("sliding_window", "sliding")
    if (listed := fields.items("layer_types")) is not None:
        local = count_local("layer_types", listed, num_layers, [f"{kind}_attention"] if model.is_local else [])
    elif model.is_local and fields.optional(key):
        local = sum(model.is_local(fields, layer) for layer in range(num_layers))
    else:
        local = 0
    return {"window": fields.size(key), "num_local_layers": local, "chunked": model.chunked} if local else {}


def _experts(fields: Fields, model: ModelType, num_layers: int) -> dict[str, Any]:
    experts = model.experts
    if experts is None:
        return {}
    num_experts = fields.size(*model.keys.num_experts, minimum=0)
    moe_layers = sum(experts.is_sparse(fields, layer) for layer in range(num_layers))
    if not (num_experts and moe_layers):
        return {}
    expert_dim = fields.size(experts.dim)
    shared = experts.always_shared + (fields.optional(*experts.shared_count) or 0)
    return {
        "num_experts": num_experts,
        "num_experts_per_tok": fields.size(*model.keys.num_experts_per_tok),
        "num_moe_layers": moe_layers,
        "expert_dim": expert_dim,
        "shared_expert_dim": fields.optional(*experts.shared_dim) or shared * expert_dim,
        "shared_expert_gate": experts.shared_gate,
    }
