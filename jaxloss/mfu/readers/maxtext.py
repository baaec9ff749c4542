"""MaxText's resolved config, and its model YAML files."""

import enum
from typing import Any, NamedTuple

from jaxloss.mfu.readers.attention import all_but_every, latent_attention
from jaxloss.mfu.readers.fields import Fields, label, uncountable, unsettled
from jaxloss.mfu.spec import ModelSpec


class _Block(NamedTuple):
    """What a `decoder_block` makes of the config."""

    layers: int = 1  # In one of `num_decoder_layers`.
    global_period: int | None = None  # Every so many layers, one ignores the sliding window. None: all of them do.
    chunked: bool = False
    latent: bool = False
    own_global_heads: bool = False
    expert_dim: str | None = None  # The size that routed experts take. None: it has no experts.
    shared_dim: str | None = None
    leading_dense: bool = False
    interleaved: bool = False


_BLOCKS = {
    **dict.fromkeys(("default", "llama2", "mistral", "gemma", "gpt3", "qwen2", "qwen3"), _Block()),
    "gemma2": _Block(layers=2, global_period=2),
    "gemma3": _Block(global_period=6),
    "gemma4": _Block(global_period=6, own_global_heads=True, expert_dim="moe_mlp_dim", shared_dim="mlp_dim"),
    "olmo3": _Block(global_period=4),
    "mixtral": _Block(expert_dim="mlp_dim"),
    "gpt_oss": _Block(global_period=2, expert_dim="mlp_dim"),
    "qwen3_moe": _Block(expert_dim="moe_mlp_dim"),
    "deepseek": _Block(latent=True, expert_dim="moe_mlp_dim", shared_dim="moe_mlp_dim", leading_dense=True),
    "llama4": _Block(chunked=True, expert_dim="moe_mlp_dim", shared_dim="moe_mlp_dim", interleaved=True),
}
# What a model file inherits from base.yml.
_BASE_YML = {
    "decoder_block": "llama2",
    "head_dim": 128,
    "mlp_activations": ("silu", "linear"),
    "num_experts_per_tok": 1,
    "interleave_moe_layer_step": 1,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_NEUTRAL = {
    **dict.fromkeys(("mtp_num_layers", "use_indexer", "engram_layers", "use_multimodal", "use_audio")),
    "mhc_expansion_rate": 1,
    "moe_expert_input_dim": -1,
}
# Of three doublings of global_parameter_scale, the first goes to the heads and MLP and the second to the width.
_DOUBLING_OFFSET = {"num_decoder_layers": 0, "emb_dim": 1}


def recognises(fields: Fields) -> bool:
    names_block = isinstance(fields.get("decoder_block"), str | enum.Enum)
    return names_block or any(name in fields for name in ("base_emb_dim", "base_num_decoder_layers", "base_config"))


def read(fields: Fields) -> ModelSpec:
    if "emb_dim" not in fields:
        _refuse_inherited_sizes(fields)
        fields.defaults = _BASE_YML
    name = label(fields.get("decoder_block") or _BASE_YML["decoder_block"])
    if name not in _BLOCKS:
        raise uncountable(f"there is no formula for MaxText's decoder_block {name!r}")
    block = _BLOCKS[name]
    fields.refuse(_NEUTRAL)

    activations = fields.items("mlp_activations")
    if not activations or len(activations) > 2:
        raise unsettled(
            f"mlp_activations must name one activation, or two for a gate, got {activations}", "mlp_activations=..."
        )
    num_layers = block.layers * _size(fields, "num_decoder_layers")
    experts = _experts(fields, name, num_layers)
    if experts and len(activations) != 2:
        raise uncountable("MaxText's experts are always gated, but mlp_activations names one activation")
    return ModelSpec(
        vocab_size=fields.size("vocab_size"),
        hidden_size=_size(fields, "emb_dim"),
        num_layers=num_layers,
        num_heads=_size(fields, "num_query_heads"),
        mlp_dim=_size(fields, "mlp_dim"),
        gated_mlp=len(activations) == 2,
        **_heads(fields, name),
        **_window(fields, block, num_layers),
        **experts,
    )


def _refuse_inherited_sizes(fields: Fields) -> None:
    """MaxText lays the file that a run's `model_name` names over the run's own sizes."""
    parent, model = fields.get("base_config"), fields.get("model_name")
    is_run = parent is not None or "override_model_config" in fields
    if is_run and model not in (None, "default"):
        raise ValueError(f"this MaxText config takes its sizes from model_name {model!r}: give models/{model}.yml")
    if parent is not None and not str(parent).endswith("base.yml"):
        raise ValueError(f"this MaxText config inherits from base_config {parent!r}: give the resolved config")


def _size(fields: Fields, name: str) -> int:
    """A size as MaxText resolves it: `base_<name>`, doubled in turn with the others by `global_parameter_scale`."""
    if name in fields or "emb_dim" in fields:
        return fields.size(name)
    scale = fields.optional("global_parameter_scale") or 1
    if scale.bit_count() != 1:
        raise ValueError(f"global_parameter_scale must be a power of two, got {scale}")
    return fields.size(f"base_{name}") << (scale.bit_length() - 1 + _DOUBLING_OFFSET.get(name, 2)) // 3


def _heads(fields: Fields, name: str) -> dict[str, Any]:
    block = _BLOCKS[name]
    # The blocks choose their own attention, whatever this field asks for.
    expected = "mla" if block.latent else "global"
    if (asked := label(fields.get("attention_type") or expected)) != expected:
        raise uncountable(f"there is no formula for decoder_block {name!r} with attention_type {asked!r}")
    if block.latent:
        return latent_attention(fields)
    heads = {"num_kv_heads": _size(fields, "num_kv_heads"), "head_dim": fields.size("head_dim")}
    if not block.own_global_heads:
        fields.refuse({"share_kv_projections": False})
        return heads
    return heads | {
        "global_num_kv_heads": fields.optional("global_num_kv_heads") or None,
        "global_head_dim": fields.optional("global_head_dim") or None,
        "global_keys_are_values": bool(fields.flag("share_kv_projections")),
    }


def _window(fields: Fields, block: _Block, num_layers: int) -> dict[str, Any]:
    if block.chunked and (chunk := fields.optional("chunk_attn_window_size")):
        has_global = fields.get("nope_layer_interval") not in (None, 0, -1)
        local = all_but_every(fields.size("nope_layer_interval"), num_layers) if has_global else num_layers
        return {"window": chunk, "num_local_layers": local, "chunked": True}
    if block.global_period and (block.own_global_heads or fields.optional("sliding_window_size")):
        local = all_but_every(block.global_period, num_layers)
        return {"window": fields.size("sliding_window_size"), "num_local_layers": local}
    return {}


def _experts(fields: Fields, name: str, num_layers: int) -> dict[str, Any]:
    block, num_experts = _BLOCKS[name], fields.optional("num_experts") or 1
    if num_experts == 1:
        return {}
    if block.expert_dim is None:
        raise unsettled(f"num_experts={num_experts}, but decoder_block {name!r} has no experts", "decoder_block=...")
    if block.leading_dense:
        num_layers = max(num_layers - (fields.optional("first_num_dense_layers") or 0), 0)
    if block.interleaved:
        num_layers //= fields.size("interleave_moe_layer_step")
    shared = (fields.optional("shared_experts") or 0) * _size(fields, block.shared_dim) if block.shared_dim else 0
    return {
        "num_experts": num_experts,
        "num_experts_per_tok": fields.size("num_experts_per_tok"),
        "num_moe_layers": num_layers,
        "expert_dim": _size(fields, block.expert_dim),
        "shared_expert_dim": shared,
    }
