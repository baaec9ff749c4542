"""The Hugging Face types that have recurrent layers, sparse attention or shared keys and values."""

from functools import partial
from typing import Any

from jaxloss.mfu.readers.huggingface import gemma, long_context, patterns, sublayers
from jaxloss.mfu.readers.huggingface.dense import latent_sizes
from jaxloss.mfu.readers.huggingface.mixtures import (
    AFTER_ONE_DENSE,
    DEEPSEEK_EXPERTS,
    GRANITE_EXPERTS,
    LISTED_EXPERTS,
    QWEN2_EXPERTS,
    expert_sizes,
    mixture,
)
from jaxloss.mfu.readers.huggingface.model_type import ModelType, Sizes
from jaxloss.mfu.readers.huggingface.patterns import FULL, INDEXED, LINEAR, SLIDING, all_of, always, from_layer, where
from jaxloss.mfu.readers.huggingface.sublayers import attention, experts, gated_mlp, nothing, together

_QWEN_SIZES = {
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128},
    **{"linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "full_attention_interval": 4},
    **{"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "decoder_sparse_step": 1},
}
_QWEN_LAYERS: dict[str, Any] = {
    "kinds": where(patterns.all_but_last_of("full_attention_interval"), LINEAR),
    "mixers": {FULL: sublayers.gated_attention, LINEAR: long_context.gated_delta_net},
}
_MAMBA_1 = {"mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2, "mamba_dt_rank": "auto"}
_MAMBA_2 = {"mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2, "mamba_n_heads": 128, "mamba_n_groups": 1}
_NO_D_SSM: dict[str, tuple[str, ...]] = {"mamba_d_ssm": ()}
_BLOCK_TYPES = _NO_D_SSM | {"layer_types": ("layer_types", "layers_block_type")}
# A pure state-space model has neither attention heads nor an MLP.
_MAMBA_KEYS = _NO_D_SSM | {
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size", "layer_types"), ()),
    **{"mamba_d_state": ("state_size",), "mamba_d_conv": ("conv_kernel",), "mamba_expand": ("expand",)},
    **{"mamba_dt_rank": ("time_step_rank",), "mamba_n_heads": ("num_heads",), "mamba_n_groups": ("n_groups",)},
}
_MAMBA = ModelType(
    Sizes(50280, 768, 32),
    _MAMBA_1,
    _MAMBA_KEYS | {"mamba_d_ssm": ("intermediate_size",)},
    all_of(LINEAR),
    {LINEAR: long_context.mamba},
    nothing,
)
_LFM2_MIXERS = {FULL: attention, "conv": long_context.short_conv}
_GEMMA4 = mixture(
    Sizes(262144, 2304, 30, 8, 9216, 4, 256),
    gemma.gemma4_rest,
    {"sliding_window": 512, "global_head_dim": 512, "hidden_size_per_layer_input": 256},
    keys={"num_experts_per_tok": ("top_k_experts",)},
    kinds=patterns.gemma4_kinds,
    mixers={
        FULL: partial(gemma.gemma4_attention, is_global=True),
        SLIDING: partial(gemma.gemma4_attention, is_global=False),
    },
    options=("per_layer_config",),
)


def _index_sizes(heads: int, top_k: int = 2048) -> dict[str, Any]:
    return {"index_n_heads": heads, "index_head_dim": 128, "index_topk": top_k, "index_skip_topk_offset": 2}


def _delta_sizes(heads: int) -> dict[str, Any]:
    return {"linear_num_heads": heads, "linear_head_dim": 128, "linear_conv_kernel_dim": 4}


HYBRID_TYPES = {
    # Linear attention.
    "kimi_linear": mixture(
        Sizes(163840, 2304, 27, 32, 9216, num_experts=256, num_experts_per_tok=8),
        LISTED_EXPERTS,
        expert_sizes(1024, shared=1, dense=1) | latent_sizes(None, 512, 128, 64, 128) | _delta_sizes(32),
        keys={"num_experts_per_tok": ("num_experts_per_token", "num_experts_per_tok")},
        kinds=where(patterns.kimi_linear_full, FULL, LINEAR),
        mixers={FULL: sublayers.latent_attention, LINEAR: long_context.kimi_delta_attention},
    ),
    "minimax": mixture(
        Sizes(32000, 4096, 32, 32, 14336, 8, None, 8, 2),
        experts,
        kinds=where(patterns.all_but_first_of(2), LINEAR),
        mixers={FULL: sublayers.optionally_windowed_attention, LINEAR: long_context.lightning_attention},
    ),
    "olmo_hybrid": ModelType(
        Sizes(100352, 3840, 32, 30, 11008),
        {"linear_conv_kernel_dim": 4},
        kinds=where(patterns.olmo_hybrid_linear, LINEAR),
        mixers={FULL: attention, LINEAR: long_context.gated_delta_net},
    ),
    "qwen3_5_text": ModelType(Sizes(248320, 4096, 32, 16, 12288, 4, 256), _QWEN_SIZES, **_QWEN_LAYERS),
    "qwen3_5_moe_text": mixture(
        Sizes(248320, 2048, 40, 16, None, 2, 256, 256, 8),
        partial(QWEN2_EXPERTS, is_sparse=always),
        _QWEN_SIZES,
        **_QWEN_LAYERS,
    ),
    "qwen3_next": mixture(
        Sizes(151936, 2048, 48, 16, 5632, 2, 256, 512, 10), QWEN2_EXPERTS, _QWEN_SIZES, **_QWEN_LAYERS
    ),
    # State-space layers and convolutions.
    "bamba": ModelType(
        Sizes(128000, 4096, 32, 32, 14336, 8),
        _MAMBA_2,
        _NO_D_SSM | {"layer_types": ()},
        where(lambda fields, layer: layer in (fields.items("attn_layer_indices") or ()), FULL, LINEAR),
        {FULL: attention, LINEAR: long_context.mamba2},
    ),
    "falcon_h1": ModelType(
        Sizes(128000, 4096, 32, 32, 14336, 8),
        _MAMBA_2 | {"mamba_d_ssm": 1024},
        kinds=all_of("hybrid"),
        mixers={"hybrid": together(long_context.mamba2, attention)},
    ),
    "falcon_mamba": _MAMBA,
    "granitemoehybrid": mixture(
        Sizes(32000, 4096, 32, 32, 11008, None, None, 8, 2),
        partial(GRANITE_EXPERTS, dense=partial(gated_mlp, key="shared_intermediate_size")),
        _MAMBA_2 | {"shared_intermediate_size": 1024},
        keys=_BLOCK_TYPES,
        kinds=all_of(LINEAR),
        mixers={FULL: attention, LINEAR: long_context.mamba2},
    ),
    "jamba": mixture(
        Sizes(65536, 4096, 32, 32, 14336, 8, None, 16, 2),
        partial(experts, is_sparse=patterns.jamba_sparse),
        _MAMBA_1 | {"attn_layer_period": 8, "attn_layer_offset": 4, "expert_layer_period": 2, "expert_layer_offset": 1},
        keys=_NO_D_SSM | {"layer_types": ()},
        kinds=where(patterns.periodic("attn"), FULL, LINEAR),
        mixers={FULL: attention, LINEAR: long_context.mamba},
    ),
    "lfm2": ModelType(
        Sizes(65536, 2560, 32, 32, 12288, 8),
        {"conv_L_cache": 3, "block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256},
        kinds=where(patterns.lfm2_full, FULL, "conv"),
        mixers=_LFM2_MIXERS,
        rest=sublayers.lfm2_mlp,
    ),
    "lfm2_moe": mixture(
        Sizes(65536, 2048, 32, 32, 7168, 8, None, 32, 4),
        partial(experts, dim="moe_intermediate_size", is_sparse=from_layer("num_dense_layers")),
        expert_sizes(1792) | {"conv_L_cache": 3, "num_dense_layers": 2},
        kinds=patterns.only_listed,
        mixers=_LFM2_MIXERS,
    ),
    "mamba": _MAMBA,
    "mamba2": ModelType(
        Sizes(32768, 4096, 64),
        _MAMBA_2 | {"mamba_d_state": 128, "mamba_n_groups": 8},
        _MAMBA_KEYS,
        all_of(LINEAR),
        {LINEAR: long_context.mamba2},
        nothing,
    ),
    "nemotron_h": mixture(
        Sizes(131072, 4096, None, 32, 21504, 8, 128, 8, 2),
        nothing,
        _MAMBA_2
        | {"mamba_d_state": 128, "mamba_n_groups": 8, "mamba_head_dim": 64, "hybrid_override_pattern": "ME*-"}
        | {"moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688},
        keys=_BLOCK_TYPES
        | {"mamba_d_state": ("ssm_state_size",), "mamba_n_heads": ("mamba_num_heads",), "num_hidden_layers": ()}
        | {"mamba_n_groups": ("n_groups", "mamba_n_groups"), "mamba_d_conv": ("conv_kernel", "mamba_d_conv")},
        kinds=patterns.nemotron_h_kinds,
        mixers={
            FULL: attention,
            LINEAR: long_context.nemotron_h_mamba,
            "mlp": sublayers.ungated_mlp,
            "moe": sublayers.nemotron_h_experts,
        },
    ),
    # Sparse attention.
    "deepseek_v32": mixture(
        Sizes(129280, 7168, 61, 128, 18432, num_experts=256, num_experts_per_tok=8),
        LISTED_EXPERTS,
        expert_sizes(2048, shared=1, dense=3) | latent_sizes(1536, 512, 128, 64, 128) | _index_sizes(64),
        kinds=all_of(INDEXED),
        mixers={INDEXED: long_context.indexed_attention},
    ),
    "deepseek_v4": mixture(
        Sizes(129280, 4096, 43, 64, None, 1, 512, 256, 6),
        together(
            partial(experts, dim="moe_intermediate_size", always_shared=1),
            long_context.hyper_connections,
            long_context.hyper_head,
        ),
        expert_sizes(2048)
        | _index_sizes(64, 512)
        | {"q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128, "hc_mult": 4},
        keys={"moe_intermediate_size": ("moe_intermediate_size", "intermediate_size")},
        kinds=patterns.deepseek_v4_kinds,
        mixers={
            SLIDING: long_context.compressed_attention,
            "heavily_compressed_attention": long_context.heavily_compressed_attention,
            "compressed_sparse_attention": long_context.compressed_sparse_attention,
        },
    ),
    "glm_moe_dsa": mixture(
        Sizes(154880, 6144, 78, 64, 12288, num_experts=256, num_experts_per_tok=8),
        LISTED_EXPERTS,
        expert_sizes(2048, shared=1, dense=3) | latent_sizes(2048, 512, 192, 64, 256) | _index_sizes(32),
        kinds=all_of(INDEXED),
        mixers={INDEXED: long_context.glm_indexed_attention},
    ),
    "glm5_next_text": mixture(
        Sizes(154880, 4096, 45, 64, 12288, num_experts=288, num_experts_per_tok=8),
        together(
            partial(DEEPSEEK_EXPERTS, is_sparse=patterns.listed_sparse_or(from_layer(3))),
            long_context.hyper_connections,
        ),
        expert_sizes(2048, shared=1)
        | latent_sizes(1536, 512, 256, 0, 256)
        | _index_sizes(32)
        | _delta_sizes(64)
        | {"index_kpool": 16, "index_kpool_always_select_tail": True, "hc_mult": 4},
        kinds=patterns.glm5_next_kinds,
        mixers={INDEXED: long_context.glm_pooled_attention, LINEAR: long_context.kimi_delta_attention},
    ),
    "hy_v4": mixture(
        Sizes(120832, 2816, 34, 32, 6912, num_experts=256, num_experts_per_tok=8),
        together(
            AFTER_ONE_DENSE, partial(long_context.hyper_connections, mixes_streams=False), long_context.hyper_head
        ),
        expert_sizes(768, shared=1) | latent_sizes(1536, 512, 192, 64, 256) | _index_sizes(16) | {"hc_mult": 4},
        kinds=all_of(INDEXED),
        mixers={INDEXED: long_context.hy4_attention},
    ),
    # Shared keys and values, and per-layer embeddings.
    "gemma3n_text": ModelType(
        Sizes(262400, 2048, 35, 8, 16384, 2, 256),
        {"hidden_size_per_layer_input": 256, "altup_num_inputs": 4, "num_kv_shared_layers": 15, "laurel_rank": 64},
        mixers={FULL: gemma.gemma3n_attention},
        rest=gemma.gemma3n_rest,
    ).sliding(patterns.all_but_last_of(5), 512),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4._replace(
        defaults={"sliding_window": 1024, "global_head_dim": 512},
        keys={"hidden_size_per_layer_input": (), "enable_moe_block": ()},
    ),
}
