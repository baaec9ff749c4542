"""The Hugging Face types whose layers are attention and experts."""

from functools import partial
from typing import Any

from jaxloss.mfu.readers.huggingface import patterns, sublayers
from jaxloss.mfu.readers.huggingface.dense import latent_sizes
from jaxloss.mfu.readers.huggingface.model_type import ModelType, Sizes
from jaxloss.mfu.readers.huggingface.patterns import (
    CHUNKED,
    FULL,
    SLIDING,
    all_but_last_of,
    always,
    by_pattern,
    from_layer,
    listed_sparse_or,
)
from jaxloss.mfu.readers.huggingface.sublayers import experts

EXPERT_KEYS = {
    "num_local_experts": ("num_local_experts", "num_experts", "n_routed_experts"),
    "n_shared_experts": ("n_shared_experts", "num_shared_experts"),
}
_FIRST_K_DENSE = from_layer("first_k_dense_replace")
# Narrow experts with shared ones, after some dense layers. The types differ in how they say which those are.
DEEPSEEK_EXPERTS = partial(
    experts, dim="moe_intermediate_size", is_sparse=_FIRST_K_DENSE, shared_count=("n_shared_experts",)
)
LISTED_EXPERTS = partial(DEEPSEEK_EXPERTS, is_sparse=listed_sparse_or(_FIRST_K_DENSE))
AFTER_ONE_DENSE = partial(DEEPSEEK_EXPERTS, is_sparse=listed_sparse_or(from_layer(1)))
QWEN2_EXPERTS = partial(
    experts,
    dim="moe_intermediate_size",
    is_sparse=patterns.qwen_sparse,
    shared_dim=("shared_expert_intermediate_size",),
    shared_gate=True,
)
GRANITE_EXPERTS = partial(experts, shared_dim=("shared_intermediate_size",))
_QWEN3_EXPERTS = partial(experts, dim="moe_intermediate_size", is_sparse=patterns.qwen_sparse)
_LATENT = {FULL: sublayers.latent_attention}


def expert_sizes(dim: int, shared: int | None = None, dense: int | None = None) -> dict[str, Any]:
    return {"moe_intermediate_size": dim, "n_shared_experts": shared, "first_k_dense_replace": dense}


def mixture(sizes: Sizes, rest: sublayers.Builder, defaults: dict[str, Any] | None = None, **others: Any) -> ModelType:
    return ModelType(sizes, defaults or {}, **others | {"keys": EXPERT_KEYS | others.get("keys", {})}, rest=rest)


MIXTURE_TYPES = {
    # Experts as wide as the config's MLP.
    "cohere2_moe": mixture(
        Sizes(256000, 8192, 40, 64, 22528, None, 128, 8, 2),
        partial(LISTED_EXPERTS, dim="intermediate_size", dense=sublayers.cohere2_moe_mlp),
        {"first_k_dense_replace": 0, "prefix_dense_sliding_window_pattern": 1},
    ).sliding(patterns.cohere2_moe_local, 4096, sliding_window_pattern=4),
    "flex_olmo": mixture(Sizes(100352, 4096, 32, 32, 11008, None, None, 7, 5), experts),
    "gpt_oss": mixture(Sizes(201088, 2880, 36, 64, 2880, 8, 64, 128, 4), experts).sliding(all_but_last_of(2), 128),
    "granitemoe": mixture(Sizes(32000, 4096, 32, 32, 11008, None, None, 8, 2), experts),
    "granitemoe_swa": mixture(Sizes(32000, 4096, 32, 32, 11008, None, None, 8, 2), GRANITE_EXPERTS).sliding(
        patterns.all_but_first_of(4), 128
    ),
    "granitemoeshared": mixture(Sizes(32000, 4096, 32, 32, 11008, None, None, 8, 2), GRANITE_EXPERTS),
    "hunyuan_v1_moe": mixture(
        Sizes(290943, 4096, 32, 32, 11008, None, None, 1, 1),
        sublayers.hunyuan_experts,
        keys={"num_experts_per_tok": ("moe_topk", "num_experts_per_tok")},
    ),
    "minimax_m2": mixture(Sizes(200064, 3072, 62, 48, 1536, 8, 128, 256, 8), experts),
    "mixtral": mixture(Sizes(32000, 4096, 32, 32, 14336, 8, None, 8, 2), experts).sliding(always),
    "olmoe": mixture(Sizes(50304, 2048, 16, 16, 2048, None, None, 64, 8), experts),
    # Its router takes two experts, whatever the config says.
    "phimoe": mixture(
        Sizes(32064, 4096, 32, 32, 6400, 8, None, 16, 2), experts, keys={"num_experts_per_tok": ()}
    ).sliding(always),
    # Experts with a width of their own.
    "afmoe": mixture(
        Sizes(200192, 2048, 32, 16, 6144, None, 128, 64, 6),
        DEEPSEEK_EXPERTS,
        expert_sizes(1408, shared=2, dense=1),
        keys={"first_k_dense_replace": ("num_dense_layers",)},
        mixers={FULL: sublayers.gated_attention},
    ).sliding(all_but_last_of("global_attn_every_n_layers"), 1024, global_attn_every_n_layers=4),
    "dots1": mixture(Sizes(152064, 4608, 62, 32, 10944, 32), DEEPSEEK_EXPERTS, expert_sizes(1408, dense=0)).sliding(
        from_layer("max_window_layers"), 4096, max_window_layers=62
    ),
    "ernie4_5_moe": mixture(
        Sizes(103424, 2560, 28, 20, 12288, 4, None, 64, 6),
        partial(DEEPSEEK_EXPERTS, is_sparse=patterns.ernie_sparse),
        expert_sizes(1536, shared=2) | {"moe_layer_start_index": 1, "moe_layer_end_index": -1, "moe_layer_interval": 1},
        keys={
            "num_local_experts": ("moe_num_experts", "num_experts"),
            "num_experts_per_tok": ("moe_k", "num_experts_per_tok"),
            "n_shared_experts": ("moe_num_shared_experts",),
        },
    ),
    "exaone_moe": mixture(
        Sizes(102400, 4096, 32, 32, 16384, 32, None, 64, 8), LISTED_EXPERTS, expert_sizes(1024, shared=1, dense=1)
    ).sliding(by_pattern, 4096, sliding_window_pattern=4),
    "glm4_moe": mixture(
        Sizes(151552, 4096, 46, 96, 10944, 8, None, 128, 8), DEEPSEEK_EXPERTS, expert_sizes(1408, shared=1, dense=1)
    ),
    "glm4v_moe_text": mixture(
        Sizes(151424, 4096, 46, 96, 10944, 8, None, 128, 8), DEEPSEEK_EXPERTS, expert_sizes(1408, shared=1, dense=1)
    ),
    "hy_v3": mixture(Sizes(120832, 4096, 80, 64, 13312, 8, 128, 192, 8), AFTER_ONE_DENSE, expert_sizes(1536, shared=1)),
    "laguna": mixture(
        Sizes(100352, 2048, 40, 48, 8192, 8, 128, 256, 8),
        partial(AFTER_ONE_DENSE, shared_count=(), shared_dim=("shared_expert_intermediate_size",)),
        expert_sizes(512) | {"shared_expert_intermediate_size": 512, "gating": True},
        mixers={FULL: sublayers.laguna_attention},
    ).sliding(patterns.never, 512),
    "llama4_text": mixture(
        Sizes(202048, 5120, 48, 40, 16384, 8, 128, 16, 1),
        partial(experts, dim="moe_intermediate_size", is_sparse=patterns.llama4_sparse, always_shared=1),
        expert_sizes(8192)
        | {"interleave_moe_layer_step": 1, "attention_chunk_size": 8192, "no_rope_layer_interval": 4},
        keys={"intermediate_size": ("intermediate_size_mlp",), "moe_intermediate_size": ("intermediate_size",)},
        kinds=patterns.local_where(patterns.has_rope, CHUNKED, "attention_chunk_size"),
        mixers={
            FULL: sublayers.attention,
            CHUNKED: sublayers.windowed(sublayers.attention, "attention_chunk_size", chunked=True),
        },
    ),
    "mellum": mixture(
        Sizes(98304, 2304, 28, 32, 7168, 4, 128, 64, 8),
        partial(experts, dim="moe_intermediate_size", is_sparse=listed_sparse_or(always)),
        expert_sizes(896),
    ).sliding(patterns.never, 1024),
    "mimo_v2_flash": mixture(
        Sizes(152576, 4096, 48, 64, 16384, 4, 192, 256, 8),
        partial(AFTER_ONE_DENSE, shared_count=()),
        expert_sizes(2048) | {"v_head_dim": 128, "sliding_window": 129},
        kinds=patterns.where(lambda fields, layer: layer > 0 and layer % 6 != 5, SLIDING),
        mixers={FULL: sublayers.mimo_attention, SLIDING: sublayers.mimo_local_attention},
    ),
    "qwen2_moe": mixture(
        Sizes(151936, 2048, 24, 16, 5632, 16, None, 60, 4),
        QWEN2_EXPERTS,
        expert_sizes(1408) | {"shared_expert_intermediate_size": 5632, "decoder_sparse_step": 1},
    ).sliding(patterns.qwen2_moe_local, 4096, max_window_layers=28),
    "qwen3_moe": mixture(
        Sizes(151936, 2048, 24, 32, 6144, 4, None, 128, 8),
        _QWEN3_EXPERTS,
        expert_sizes(768) | {"decoder_sparse_step": 1},
    ).sliding(patterns.window_enabled, 4096),
    "qwen3_vl_moe_text": mixture(
        Sizes(151936, 2048, 24, 16, 5632, 16, None, 60, 4),
        _QWEN3_EXPERTS,
        expert_sizes(1408) | {"decoder_sparse_step": 1},
    ),
    "sarvam_moe": mixture(
        Sizes(262144, 4096, 19, 64, 8192, 4, 64, 128, 6), DEEPSEEK_EXPERTS, expert_sizes(1024, shared=1, dense=1)
    ),
    "solar_open": mixture(
        Sizes(196608, 4096, 48, 64, None, 8, 128, 128, 8),
        partial(DEEPSEEK_EXPERTS, is_sparse=always),
        expert_sizes(1280, shared=1),
    ),
    # Latent attention.
    "deepseek_v2": mixture(
        Sizes(102400, 4096, 32, 32, 11008, num_experts=64),
        DEEPSEEK_EXPERTS,
        expert_sizes(1407, shared=2, dense=0) | latent_sizes(1536, 512, 128, 64, 128),
        mixers=_LATENT,
    ),
    "deepseek_v3": mixture(
        Sizes(129280, 7168, 61, 128, 18432, num_experts=256, num_experts_per_tok=8),
        DEEPSEEK_EXPERTS,
        expert_sizes(2048, shared=1, dense=3) | latent_sizes(1536, 512, 128, 64, 128),
        mixers=_LATENT,
    ),
    "glm4_moe_lite": mixture(
        Sizes(154880, 2048, 47, 20, 10240, num_experts=64, num_experts_per_tok=4),
        AFTER_ONE_DENSE,
        expert_sizes(1536, shared=1) | latent_sizes(768, 512, 192, 64, 256),
        mixers=_LATENT,
    ),
    "mistral4": mixture(
        Sizes(131072, 4096, 36, 32, 12288, num_experts=128, num_experts_per_tok=4),
        DEEPSEEK_EXPERTS,
        expert_sizes(2048, shared=1, dense=0) | latent_sizes(1024, 256, 64, 64, 128),
        mixers=_LATENT,
    ),
    "sarvam_mla": mixture(
        Sizes(262144, 4096, 32, 64, 16384, num_experts=128, num_experts_per_tok=8),
        DEEPSEEK_EXPERTS,
        expert_sizes(2048, shared=1, dense=1) | latent_sizes(None, 512, 128, 64, 128),
        mixers=_LATENT,
    ),
}
# transformers has no class of that name: within Kimi K2.5, it reads it as DeepSeek-V3.
MIXTURE_TYPES["kimi_k2"] = MIXTURE_TYPES["deepseek_v3"]
