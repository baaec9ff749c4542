"""What each of MaxText's `decoder_block`s builds. Layers past the last are those of multi-token prediction."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxloss.mfu.layers import CompressedAttention, PerLayerEmbedding, Projection, Sublayer
from jaxloss.mfu.readers.attention import is_last_of
from jaxloss.mfu.readers.fields import Fields, label, uncountable, unsettled
from jaxloss.mfu.readers.maxtext import sublayers
from jaxloss.mfu.readers.maxtext.sublayers import attention, experts_or_mlp, resolved_size

_Layer = tuple[Sublayer, ...]

# Fields that change the model, and the values at which they do not. A block is refused with any that it does not list.
OPTIONS = {
    **dict.fromkeys(("mtp_num_layers", "use_indexer", "engram_layers", "share_kv_projections", "enable_mhc_lite")),
    "mhc_expansion_rate": 1,
    **dict.fromkeys(("moe_expert_input_dim", "moe_router_input_dim", "attention_output_dim"), -1),
}
# The pattern of a small Gemma 4 follows from its name, which its model file does not hold.
_GEMMA4_SMALL_PERIODS = {"gemma4-e2b": 5, "gemma4-e4b": 6}
_GEMMA4_SMALL_NAMES = {35: "gemma4-e2b", 42: "gemma4-e4b"}


class Block(NamedTuple):
    layer: Callable[[Fields, int], _Layer]
    options: str = ""
    attention_type: str = "global"
    layers: int = 1  # In one of `num_decoder_layers`.
    ending: Callable[[Fields], _Layer] = lambda fields: ()  # Between the last layer and the head.


def _window(fields: Fields, layer: int, period: int | None) -> int | None:
    """Every `period` layers, one ignores the sliding window. Without a period, all of them do."""
    if period is None:
        return None
    window = fields.optional("sliding_window_size") or None
    return None if is_last_of(period, layer) else window


def _dense(fields: Fields, layer: int, period: int | None = None) -> _Layer:
    if (experts := fields.optional("num_experts") or 1) > 1:
        reason = f"num_experts={experts}, but decoder_block {label(fields.get('decoder_block'))!r} has no experts"
        raise unsettled(reason, "decoder_block=...")
    return attention(fields, window=_window(fields, layer, period)), sublayers.mlp(fields)


def _sparse(fields: Fields, layer: int, dim: str = "moe_mlp_dim", period: int | None = None) -> _Layer:
    return attention(fields, window=_window(fields, layer, period)), experts_or_mlp(fields, dim=dim)


def _envy(fields: Fields, layer: int) -> _Layer:
    return attention(fields), experts_or_mlp(fields, is_last_of(fields.size("interleave_moe_layer_step"), layer))


def _refuse_image_encoder(fields: Fields) -> None:
    """For Gemma 3 and Llama 4, MaxText's own count includes it, so the text decoder's would look like a fault."""
    if fields.flag("use_multimodal"):
        raise unsettled("use_multimodal=True, but only the text decoder can be counted", "use_multimodal=False")


def _gemma3(fields: Fields, layer: int) -> _Layer:
    _refuse_image_encoder(fields)
    return _dense(fields, layer, period=6)


def _llama4(fields: Fields, layer: int) -> _Layer:
    _refuse_image_encoder(fields)
    chunk = fields.optional("chunk_attn_window_size")
    has_global = fields.get("nope_layer_interval") not in (None, 0, -1)
    is_local = chunk and not (has_global and is_last_of(fields.size("nope_layer_interval"), layer))
    is_sparse = is_last_of(fields.size("interleave_moe_layer_step"), layer)
    mixer = attention(fields, window=chunk, chunked=True) if is_local else attention(fields)
    return mixer, experts_or_mlp(fields, is_sparse, shared_dim="moe_mlp_dim")


def _gemma4_heads(fields: Fields, is_global: bool) -> dict[str, Any]:
    if not is_global:
        return {"window": fields.size("sliding_window_size")}
    own = {name: size for name in ("num_kv_heads", "head_dim") if (size := fields.optional(f"global_{name}"))}
    return own | {"kv_projections": 1 if fields.flag("share_kv_projections") else 2}


def _gemma4(fields: Fields, layer: int) -> _Layer:
    heads = _gemma4_heads(fields, is_last_of(6, layer))
    return attention(fields, **heads), experts_or_mlp(fields, shared_dim="mlp_dim")


def _gemma4_small(fields: Fields, layer: int) -> _Layer:
    depth = resolved_size(fields, "num_decoder_layers")
    name = str(fields.get("model_name") or _GEMMA4_SMALL_NAMES.get(depth))
    if name not in _GEMMA4_SMALL_PERIODS:
        raise unsettled(
            f"the layers' pattern depends on whether this is {' or '.join(_GEMMA4_SMALL_PERIODS)}", "model_name=..."
        )
    shares_kv = layer >= depth - (fields.optional("num_kv_shared_layers") or 0)
    heads = _gemma4_heads(fields, is_last_of(_GEMMA4_SMALL_PERIODS[name], layer))
    embedding = fields.optional("hidden_size_per_layer_input")
    return (
        attention(fields, **heads | ({"kv_projections": 0} if shares_kv else {})),
        sublayers.mlp(fields, times=2 if shares_kv and fields.flag("use_double_wide_mlp") else 1),
        *([PerLayerEmbedding(dim=embedding)] if embedding else []),
    )


def _qwen3_next(fields: Fields, layer: int) -> _Layer:
    mixer: Sublayer = sublayers.gated_delta_net(fields)
    if is_last_of(fields.size("inhomogeneous_layer_cycle_interval"), layer):
        mixer = attention(fields, gate_dim=resolved_size(fields, "num_query_heads") * fields.size("head_dim"))
    has_shared = bool(fields.optional("shared_experts"))
    fields.refuse({"shared_experts": 1})  # It builds one, however many are asked for.
    return mixer, experts_or_mlp(fields, shared_dim="moe_mlp_dim", shared_expert_gate=has_shared)


def _qwen3_custom(fields: Fields, layer: int) -> _Layer:
    """Attention writes a narrow latent, the experts work on that, and a last matrix widens it again."""
    latent, width = fields.size("attention_output_dim", "moe_expert_input_dim"), resolved_size(fields, "emb_dim")
    fields.size("num_experts", minimum=2)
    return (
        attention(fields, output_dim=latent),
        experts_or_mlp(fields, expert_input_dim=latent, router_input_dim=latent),
        *([Projection(inputs=latent, outputs=width)] if latent != width else []),
    )


def _after_dense_layers(fields: Fields, layer: int) -> Sublayer:
    is_sparse = layer >= (fields.optional("first_num_dense_layers") or 0)
    return experts_or_mlp(fields, is_sparse, shared_dim="moe_mlp_dim")


def _deepseek(fields: Fields, layer: int) -> _Layer:
    if fields.flag("use_index_share") or sublayers.num_streams(fields) > 1:
        fields.refuse({"mtp_num_layers": 0})
    has_engram = layer in (fields.items("engram_layers") or ())
    return (
        *([sublayers.engram(fields)] if has_engram else []),
        *sublayers.sparse_latent_attention(fields, has_indexer=_has_own_indexer(fields, layer)),
        _after_dense_layers(fields, layer),
        *sublayers.hyper_connections(fields),
    )


def _has_own_indexer(fields: Fields, layer: int) -> bool:
    if not fields.flag("use_index_share"):
        return True
    pattern = [letter for letter in str(fields.get("index_share_pattern")).upper() if letter.isalnum()]
    if pattern[:1] != ["F"] or set(pattern) - {"F", "S"}:
        raise ValueError(
            "index_share_pattern must consist of F (a full indexer) and S (a shared one), and start with F"
        )
    return pattern[layer % len(pattern)] == "F"


def _hy4(fields: Fields, layer: int) -> _Layer:
    past_dense = layer - (fields.optional("first_num_dense_layers") or 0)
    has_indexer = past_dense < 0 or past_dense % fields.size("inhomogeneous_layer_cycle_interval") == 0
    gate_dim = resolved_size(fields, "num_query_heads") * fields.size("v_head_dim")
    return (
        *sublayers.sparse_latent_attention(fields, has_indexer=has_indexer, trained=False, gate_dim=gate_dim),
        _after_dense_layers(fields, layer),
        *sublayers.hyper_connections(fields, mixes_streams=False),
    )


def _deepseek4(fields: Fields, layer: int) -> _Layer:
    ratios, depth = fields.items("compress_ratios") or (), resolved_size(fields, "num_decoder_layers")
    if len(ratios) < depth:
        raise ValueError(f"compress_ratios has {len(ratios)} entries for {depth} layers")
    ratio = ratios[layer] if layer < depth else 0
    if ratio not in (0, 4, 128):
        raise uncountable(f"there is no formula for a layer with {ratio!r} in compress_ratios")
    if resolved_size(fields, "num_kv_heads") != 1 or not fields.flag("use_indexer"):
        raise uncountable("the formula for compressed attention needs num_kv_heads=1 and use_indexer=True")
    mixer = CompressedAttention(
        num_heads=resolved_size(fields, "num_query_heads"),
        **{name: fields.size(name) for name in ("head_dim", "q_lora_rank", "o_groups", "o_lora_rank")},
        window=fields.size("sliding_window_size"),
        tokens_per_key=ratio,
        top_k=fields.size("indexer_topk") if ratio == 4 else None,
    )
    return (
        *([sublayers.indexer(fields, tokens_per_key=ratio, key_projections=4)] if mixer.top_k else []),
        mixer,
        experts_or_mlp(fields, shared_dim="moe_mlp_dim"),
        *sublayers.hyper_connections(fields),
    )


BLOCKS = {
    **dict.fromkeys(
        ("default", "llama2", "mistral", "gemma", "gpt3", "qwen2", "qwen3"), Block(_dense, "mtp_num_layers")
    ),
    "gemma2": Block(functools.partial(_dense, period=2), layers=2),
    "gemma3": Block(_gemma3),
    "gemma4": Block(_gemma4, "share_kv_projections"),
    "gemma4_small": Block(_gemma4_small),
    "olmo3": Block(functools.partial(_dense, period=4)),
    "mixtral": Block(functools.partial(_sparse, dim="mlp_dim"), "mtp_num_layers"),
    "gpt_oss": Block(functools.partial(_sparse, dim="mlp_dim", period=2)),
    "qwen3_moe": Block(_sparse, "mtp_num_layers"),
    "qwen3_custom_moe": Block(_qwen3_custom, "attention_output_dim moe_expert_input_dim"),
    "qwen3_next": Block(_qwen3_next),
    "qwen3_5": Block(_qwen3_next),
    "envy": Block(_envy),
    "llama4": Block(_llama4),
    "deepseek": Block(_deepseek, "mtp_num_layers use_indexer engram_layers mhc_expansion_rate", "mla"),
    "glm5": Block(_deepseek, "use_indexer", "mla"),
    "hy4": Block(_hy4, "use_indexer mhc_expansion_rate", "mla", ending=sublayers.hyper_head),
    "deepseek4": Block(
        _deepseek4, "mtp_num_layers use_indexer mhc_expansion_rate", "compressed", ending=sublayers.hyper_head
    ),
}
# With `use_m3_model`, `model_name` chooses the model.
M3_BLOCKS = dict.fromkeys(("granite-3.0-1b-a400m", "granitemoe"), Block(_sparse))
