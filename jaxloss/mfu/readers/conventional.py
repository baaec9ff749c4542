"""Flax's examples, DeepMind's gemma, Tunix, and any config or module with conventional field names."""

import itertools
import re
from typing import Any, NamedTuple

from jaxloss.mfu.readers.attention import all_but_every, count_local, latent_attention
from jaxloss.mfu.readers.fields import Fields, label, uncountable, unsettled
from jaxloss.mfu.readers.synonyms import names_of
from jaxloss.mfu.readers.unread import refuse_unread


class _Kind(NamedTuple):
    """What a project's model code settles and its config leaves unsaid."""

    signature: str  # The fields that identify the project.
    gated_mlp: bool | None
    global_period: int | None = None  # Every so many layers, one ignores the window.


_KINDS = {
    "Flax lm1b model": _Kind("emb_dim qkv_dim mlp_dim output_vocab_size", False),
    "Flax lm1b training": _Kind("emb_dim qkv_dim mlp_dim logits_via_embedding", False),
    "Gemma 3 and later": _Kind("num_embed embed_dim hidden_dim local_base_frequency", True, 6),
    "Gemma": _Kind("num_embed embed_dim hidden_dim", True),
    "Tunix": _Kind("embed_dim hidden_dim head_dim num_kv_heads shd_config", True),
    "Tunix without its sharding": _Kind("embed_dim hidden_dim head_dim num_kv_heads rope_theta norm_eps", True),
    "Levanter": _Kind("hidden_dim intermediate_dim attn_backend", None),
}
# A Levanter config names its model's class. Its Mistral and Mixtral have a `sliding_window`, and do not apply it.
_LEVANTER_MODELS = {
    **dict.fromkeys(("llamalmheadmodel", "qwenlmheadmodel", "qwen3lmheadmodel"), _Kind("", True)),
    **dict.fromkeys(("mistrallmheadmodel", "mixtrallmheadmodel"), _Kind("", True, 1)),
}
_OPTIONAL_SIZES = ("num_kv_heads", "global_num_kv_heads", "global_head_dim", "projected_embedding_dim")
# Gemma 3n and the small Gemma 4s, encoder-decoders, and a Levanter router that runs every expert.
_NEUTRAL = dict.fromkeys(
    (
        "per_layer_input_dim",
        "use_altup",
        "use_laurel",
        "frac_shared_layers",
        "kv_cache_sharing_config",
        "is_encoder_decoder",
        "dense_router_gradient",
    )
)


def read(fields: Fields) -> dict[str, Any]:
    kind = next((kind for kind in _KINDS.values() if all(name in fields for name in kind.signature.split())), None)
    if kind is _KINDS["Levanter"]:
        kind = _LEVANTER_MODELS.get(label(fields.get("model_type")), kind)
    fields.refuse(_NEUTRAL)
    # Flax's wmt example has the model config of lm1b. Only its module and its training config give it away.
    if hasattr(fields.config, "encode") or "reverse_translation" in fields:
        raise uncountable("there is no formula for an encoder-decoder model")

    hidden_size, mlp_dim = _widths(fields, kind)
    num_layers = _num_layers(fields)
    num_heads = fields.size(*names_of("num_heads"))
    values = {
        "vocab_size": _vocab_size(fields),
        "hidden_size": hidden_size,
        "num_layers": num_layers,
        "num_heads": num_heads,
        "mlp_dim": mlp_dim,
        "head_dim": _head_dim(fields, num_heads),
        **_window(fields, kind, num_layers),
        **_experts(fields, num_layers, mlp_dim),
        **(latent_attention(fields) if fields.optional("kv_lora_rank") else {}),
        **{name: fields.optional(*names_of(name)) or None for name in _OPTIONAL_SIZES},
        "global_keys_are_values": bool(fields.flag(*names_of("global_keys_are_values"))),
        "gated_mlp": _gated_mlp(fields, kind),
    }
    refuse_unread(fields, values)
    return values


def _widths(fields: Fields, kind: _Kind | None) -> tuple[int, int]:
    """`hidden_dim` is the model's width in Levanter and the MLP's in Gemma: it is whichever has no other name."""
    width_names, mlp_names = names_of("hidden_size"), names_of("mlp_dim")
    width, mlp_dim, either = fields.optional(*width_names), fields.optional(*mlp_names), fields.optional("hidden_dim")
    if not either:
        return fields.size(*width_names), fields.size(*mlp_names)
    if width and mlp_dim:
        is_settled = either in (width, mlp_dim) or bool(fields.stated.keys() & {"hidden_size", "mlp_dim"})
    else:
        # If it equals the one other size, it may be only a second name for that.
        is_settled = bool(width or mlp_dim) and (kind is not None or either not in (width, mlp_dim))
    if not is_settled:
        reason = f"hidden_dim={either} could be the model's width (hidden_size) or the MLP's (mlp_dim)"
        raise unsettled(reason, "hidden_size=..." if mlp_dim else "mlp_dim=...")
    return width or either, mlp_dim or either


def _vocab_size(fields: Fields) -> int:
    if "vocab_size" not in fields.stated and (outputs := fields.optional("output_vocab_size")):
        return outputs
    return fields.size(*names_of("vocab_size"))


def _num_layers(fields: Fields) -> int:
    # In gemma it is a property, which dataclasses.asdict leaves out.
    if fields.get(*names_of("num_layers")) is None and (kinds := fields.items("attention_types")):
        return len(kinds)
    return fields.layer_count(*names_of("num_layers"))


def _head_dim(fields: Fields, num_heads: int) -> int | None:
    head_dim, all_heads = fields.optional(*names_of("head_dim")), fields.optional("qkv_dim", "qkv_features")
    if not all_heads or "head_dim" in fields.stated:
        return head_dim or None
    if (head_dim or all_heads // num_heads) * num_heads != all_heads:
        raise unsettled(f"qkv_dim={all_heads} is not num_heads={num_heads} times the head size", "head_dim=...")
    return all_heads // num_heads


def _gated_mlp(fields: Fields, kind: _Kind | None) -> bool:
    gated, activations = fields.flag(*names_of("gated_mlp")), fields.items("mlp_activations")
    if gated is not None:
        return gated
    if activations and len(activations) <= 2:
        return len(activations) == 2
    # "swiglu" settles it. "gelu" and "silu" do not: both are used with a gate and without.
    if any(
        label(fields.get(name)).endswith("glu") for name in ("activation", "mlp_activation", "hidden_act", "mlp_type")
    ):
        return True
    if kind is None or kind.gated_mlp is None or activations:
        raise unsettled(
            "the config does not say whether the MLP is gated: gated_mlp is True for three matrices (SwiGLU, GeGLU) "
            "and False for two",
            "gated_mlp=...",
        )
    return kind.gated_mlp


def _window(fields: Fields, kind: _Kind | None, num_layers: int) -> dict[str, Any]:
    window = fields.optional(*names_of("window"))
    if fields.flag("use_sliding_window") is False:
        window = None
        fields.consulted.add("max_window_layers")
    local, listed = fields.optional("num_local_layers"), _listed_local_layers(fields, num_layers)
    local = listed if local is None else local
    if local and not window:
        raise unsettled(f"{local} layers are local, but the config gives no window", "window=...")
    if window and local is None and kind is not None:
        if kind.global_period is None:
            raise unsettled(f"the config does not say which layers have the window of {window}", "num_local_layers=...")
        local = all_but_every(kind.global_period, num_layers)
    chunked = bool(fields.flag("chunked"))
    return {"window": window, "num_local_layers": local, "chunked": chunked} if window else {}


def _listed_local_layers(fields: Fields, num_layers: int) -> int | None:
    kinds, pattern = fields.items("attention_types", "layer_types"), fields.items("attention_pattern")
    if kinds:
        return count_local("attention_types or layer_types", kinds, num_layers)
    if pattern:
        return count_local(
            "attention_pattern", list(itertools.islice(itertools.cycle(pattern), num_layers)), num_layers
        )
    return None


def _experts(fields: Fields, num_layers: int, mlp_dim: int) -> dict[str, Any]:
    num_experts, enabled = fields.optional(*names_of("num_experts")), fields.flag("enable_moe", "use_moe")
    per_token_names = names_of("num_experts_per_tok")
    if enabled is None and not any(name in fields for name in names_of("num_experts")):
        return {}
    if not ((num_experts or 0) > 1 if enabled is None else enabled):
        # A dense model's config often keeps its settings for experts.
        fields.consulted.update(name for name in fields.names() if re.search("expert|moe|dense", name))
        return {}
    if fields.get(*per_token_names) is None:
        per_token_names += ("top_k",)  # Only as a last resort, since samplers have one too.
    expert_dim = fields.optional(*names_of("expert_dim")) or None
    shared_dim = fields.optional(*names_of("shared_expert_dim"))
    shared = fields.optional("num_shared_experts", "n_shared_experts", "shared_experts") or 0
    if shared > 1 and shared_dim and "shared_expert_dim" not in fields.stated:
        raise unsettled(f"{shared_dim} could be the width of each shared expert or of all", "shared_expert_dim=...")
    moe_layers = fields.optional("num_moe_layers")
    dense_layers = fields.optional("num_dense_layers", "first_num_dense_layers", "first_k_dense_replace")
    return {
        "num_experts": fields.size(*names_of("num_experts")),
        "num_experts_per_tok": fields.size(*per_token_names),
        "num_moe_layers": max(num_layers - dense_layers, 0) if moe_layers is None and dense_layers else moe_layers,
        "expert_dim": expert_dim,
        "shared_expert_dim": shared * (expert_dim or mlp_dim) if shared_dim is None else shared_dim,
        "shared_expert_gate": bool(fields.flag("shared_expert_gate")),
    }
