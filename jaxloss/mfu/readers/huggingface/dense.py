"""The Hugging Face types whose layers are attention and an MLP."""

from jaxloss.mfu.readers.huggingface import patterns, sublayers
from jaxloss.mfu.readers.huggingface.model_type import ModelType, Sizes
from jaxloss.mfu.readers.huggingface.patterns import (
    FULL,
    all_but_first_of,
    all_but_last_of,
    always,
    by_pattern,
    qwen_local,
)
from jaxloss.mfu.readers.huggingface.sublayers import ungated_mlp

_NO_HEAD_DIM: dict[str, tuple[str, ...]] = {"head_dim": ()}
_PLAIN_HEADS = _NO_HEAD_DIM | {"num_key_value_heads": ()}
_GPT2 = _PLAIN_HEADS | {
    "hidden_size": ("n_embd", "hidden_size"),
    "num_hidden_layers": ("n_layer", "num_hidden_layers"),
    "num_attention_heads": ("n_head", "num_attention_heads"),
    "intermediate_size": ("n_inner",),
}
_N_EMBED = {"hidden_size": ("hidden_size", "n_embed")}
_NUM_LAYERS = {"num_hidden_layers": ("num_layers", "num_hidden_layers")}
_BLOOM = _GPT2 | _N_EMBED | {"intermediate_size": ()}
_FALCON = (
    _NO_HEAD_DIM | _N_EMBED | {"intermediate_size": ("ffn_hidden_size",), "num_key_value_heads": ("num_kv_heads",)}
)
_FFN_DIM = _PLAIN_HEADS | {"intermediate_size": ("ffn_dim",)}
_XGLM = {"hidden_size": ("d_model", "hidden_size"), "num_attention_heads": ("attention_heads", "num_attention_heads")}


def latent_sizes(
    query_rank: int | None, rank: int, plain: int, rotary: int, value: int | None
) -> dict[str, int | None]:
    ranks = {"q_lora_rank": query_rank, "kv_lora_rank": rank}
    return ranks | {"qk_nope_head_dim": plain, "qk_rope_head_dim": rotary, "v_head_dim": value}


def _ungated(sizes: Sizes, keys: dict[str, tuple[str, ...]] | None = None) -> ModelType:
    return ModelType(sizes, keys=keys or {}, rest=ungated_mlp)


_QWEN2_VL = ModelType(Sizes(152064, 8192, 80, 64, 29568, 8), keys=_NO_HEAD_DIM)

DENSE_TYPES = {
    # Two-matrix MLPs.
    "apertus": _ungated(Sizes(131072, 4096, 32, 32, 14336)),
    "arcee": _ungated(Sizes(32000, 2560, 32, 32, 18432)),
    "biogpt": _ungated(Sizes(42384, 1024, 24, 16, 4096), _PLAIN_HEADS),
    "bloom": _ungated(Sizes(250880, 64, 2, 8), _BLOOM),
    "codegen": _ungated(Sizes(50400, 4096, 28, 16), _GPT2),
    "falcon": ModelType(
        Sizes(65024, 4544, 32, 71),
        {"multi_query": True},
        _FALCON,
        mixers={FULL: sublayers.falcon_attention},
        rest=ungated_mlp,
    ),
    "gpt2": _ungated(Sizes(50257, 768, 12, 12), _GPT2),
    "gpt_bigcode": ModelType(
        Sizes(50257, 768, 12, 12),
        {"multi_query": True},
        _GPT2,
        mixers={FULL: sublayers.multi_query_attention},
        rest=ungated_mlp,
    ),
    "gpt_neo": ModelType(
        Sizes(50257, 2048, 24, 16),
        {"window_size": 256},
        _PLAIN_HEADS | _NUM_LAYERS | {"num_attention_heads": ("num_heads", "num_attention_heads")},
        patterns.gpt_neo_kinds,
        {"global": sublayers.attention, "local": sublayers.windowed(sublayers.attention, "window_size")},
        ungated_mlp,
    ),
    "gpt_neox": _ungated(Sizes(50432, 6144, 44, 64, 24576), _PLAIN_HEADS),
    "gptj": _ungated(Sizes(50400, 4096, 28, 16), _GPT2),
    "jais2": _ungated(Sizes(150272, 3328, 32, 26, 26624)),
    "nanochat": _ungated(Sizes(50304, 768, 12, 6, 8192)),
    "nemotron": _ungated(Sizes(256000, 6144, 32, 48, 24576)),
    "opt": _ungated(Sizes(50272, 768, 12, 12, 3072), _FFN_DIM | {"projected_embedding_dim": ("word_embed_proj_dim",)}),
    "persimmon": _ungated(Sizes(262144, 4096, 36, 64, 16384), _PLAIN_HEADS),
    "phi": _ungated(Sizes(51200, 2048, 24, 32, 8192)),
    "starcoder2": _ungated(Sizes(49152, 3072, 30, 24, 12288, 2)).sliding(always),
    "xglm": _ungated(Sizes(256008, 1024, 24, 16, 4096), _FFN_DIM | _NUM_LAYERS | _XGLM),
    # Gated MLPs.
    "bitnet": ModelType(Sizes(128256, 2560, 30, 20, 6912, 5)),
    "cohere": ModelType(Sizes(256000, 8192, 40, 64, 22528)),
    "ernie4_5": ModelType(Sizes(103424, 1024, 18, 16, 3072, 2, 128)),
    "exaone": ModelType(Sizes(102400, 4096, 32, 32, 14336, 8), keys=_NUM_LAYERS),
    "gemma": ModelType(Sizes(256000, 3072, 28, 16, 24576, 16, 256)),
    "glm": ModelType(Sizes(151552, 4096, 40, 32, 13696, 2, 128)),
    "glm4": ModelType(Sizes(151552, 4096, 40, 32, 13696, 2, 128)),
    "glm4v_text": ModelType(Sizes(151552, 4096, 40, 32, 13696, 2), keys=_NO_HEAD_DIM),
    "granite": ModelType(Sizes(32000, 4096, 32, 32, 11008)),
    "helium": ModelType(Sizes(48000, 2560, 24, 20, 7040, 20, 128)),
    "hunyuan_v1_dense": ModelType(Sizes(290943, 4096, 32, 32, 11008)),
    "hyperclovax": ModelType(Sizes(32000, 4096, 32, 32, 11008)),
    "internlm3": ModelType(Sizes(128512, 4096, 48, 32, 10240, 2, 128)),
    "iquestcoder": ModelType(Sizes(76800, 5120, 80, 40, 27648, 8, 128)),
    "llama": ModelType(Sizes(32000, 4096, 32, 32, 11008)),
    "olmo": ModelType(Sizes(50304, 4096, 32, 32, 11008)),
    "olmo2": ModelType(Sizes(50304, 4096, 32, 32, 11008)),
    "qwen3_vl_text": ModelType(Sizes(151936, 4096, 32, 32, 22016, 32, 128)),
    "seed_oss": ModelType(Sizes(155136, 4096, 64, 80, 27648, 8, 128)),
    "stablelm": ModelType(Sizes(50304, 2560, 32, 32, 6912, 32), keys=_NO_HEAD_DIM),
    # Gated MLPs, and a sliding window.
    "cohere2": ModelType(Sizes(256000, 8192, 40, 64, 22528)).sliding(by_pattern, 4096, sliding_window_pattern=4),
    "cwm": ModelType(Sizes(128256, 6144, 64, 48, 21504, 8, 128)).sliding(all_but_first_of(4), 8192),
    "exaone4": ModelType(Sizes(102400, 4096, 32, 32, 16384, 32)).sliding(by_pattern, 4096, sliding_window_pattern=4),
    "gemma2": ModelType(Sizes(256000, 2304, 26, 8, 9216, 4, 256)).sliding(all_but_last_of(2), 4096),
    "gemma3_text": ModelType(Sizes(262208, 2304, 26, 8, 9216, 4, 256)).sliding(
        by_pattern, 4096, sliding_window_pattern=6
    ),
    "granite_swa": ModelType(Sizes(100352, 2560, 24, 20, 8192, 4)).sliding(all_but_first_of(4), 128),
    "ministral": ModelType(Sizes(32000, 4096, 32, 32, 14336, 8)).sliding(always, 4096),
    "ministral3": ModelType(Sizes(131072, 4096, 34, 32, 14336, 8, 128)).sliding(always),
    "mistral": ModelType(Sizes(32000, 4096, 32, 32, 14336, 8)).sliding(always, 4096),
    "olmo3": ModelType(Sizes(50304, 4096, 32, 32, 11008)).sliding(all_but_last_of(4), 4096),
    "phi3": ModelType(Sizes(32064, 3072, 32, 32, 8192)).sliding(always),
    "qwen2": ModelType(Sizes(151936, 4096, 32, 32, 22016, 32)).sliding(qwen_local, 4096, max_window_layers=28),
    "qwen2_vl_text": _QWEN2_VL.sliding(qwen_local, 4096, max_window_layers=80),
    "qwen2_5_vl_text": _QWEN2_VL.sliding(qwen_local, 4096, max_window_layers=80),
    "qwen3": ModelType(Sizes(151936, 4096, 32, 32, 22016, 32, 128)).sliding(qwen_local, 4096, max_window_layers=28),
    "smollm3": ModelType(Sizes(128256, 2048, 36, 16, 11008, 4)).sliding(
        patterns.smollm3_local, no_rope_layer_interval=4
    ),
    "vaultgemma": ModelType(Sizes(256000, 2304, 26, 8, 9216, 4, 256)).sliding(all_but_last_of(2), 4096),
    # Gated MLPs, and latent attention.
    "minicpm3": ModelType(
        Sizes(73448, 2560, 62, 40, 6400),
        latent_sizes(768, 256, 64, 32, None),
        mixers={FULL: sublayers.minicpm3_attention},
    ),
    "youtu": ModelType(
        Sizes(128256, 2048, 32, 16, 6144),
        latent_sizes(1536, 512, 128, 64, 128),
        mixers={FULL: sublayers.latent_attention},
    ),
}
