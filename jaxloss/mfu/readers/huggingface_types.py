"""Each Hugging Face `model_type` as data: its keys, its defaults and its pattern of layers, as of transformers 5.27."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxloss.mfu.readers.fields import Fields

_LayerTest = Callable[[Fields, int], bool]


def _always(fields: Fields, layer: int) -> bool:
    return True


def _last_of(period: int, layer: int) -> bool:
    return (layer + 1) % period == 0


def _all_but_every(period: int) -> _LayerTest:
    return lambda fields, layer: not _last_of(period, layer)


def _gemma3_local(fields: Fields, layer: int) -> bool:
    return not _last_of(fields.size("sliding_window_pattern"), layer)


def _window_enabled(fields: Fields, layer: int) -> bool:
    return bool(fields.flag("use_sliding_window"))


def _qwen_local(fields: Fields, layer: int) -> bool:
    return _window_enabled(fields, layer) and layer >= fields.size("max_window_layers", minimum=0)


def _qwen2_moe_local(fields: Fields, layer: int) -> bool:
    return _window_enabled(fields, layer) and layer % 2 == 0 and layer < fields.size("max_window_layers", minimum=0)


def _has_rope(fields: Fields, layer: int) -> bool:
    if flags := fields.items("no_rope_layers"):  # Despite its name, 1 means rotary.
        if layer >= len(flags):
            raise ValueError(f"no_rope_layers has {len(flags)} entries, fewer than the layers")
        return bool(flags[layer])
    return not _last_of(fields.size("no_rope_layer_interval"), layer)


def _smollm3_local(fields: Fields, layer: int) -> bool:
    return _window_enabled(fields, layer) and not _has_rope(fields, layer)


def _qwen_sparse(fields: Fields, layer: int) -> bool:
    return _last_of(fields.size("decoder_sparse_step"), layer) and layer not in (fields.items("mlp_only_layers") or ())


def _deepseek_sparse(fields: Fields, layer: int) -> bool:
    return layer >= fields.size("first_k_dense_replace", minimum=0)


def _ernie_sparse(fields: Fields, layer: int) -> bool:
    first = fields.size("moe_layer_start_index", minimum=0)
    last = fields.size("moe_layer_end_index", minimum=-1)
    return _last_of(fields.size("moe_layer_interval"), layer) and first <= layer and (last == -1 or layer <= last)


def _llama4_sparse(fields: Fields, layer: int) -> bool:
    listed = fields.items("moe_layers")
    return _last_of(fields.size("interleave_moe_layer_step"), layer) if listed is None else layer in listed


class Keys(NamedTuple):
    """The config keys that give each field of `ModelSpec`. With none, the model does not read it from its config."""

    vocab_size: tuple[str, ...] = ("vocab_size",)
    hidden_size: tuple[str, ...] = ("hidden_size",)
    num_layers: tuple[str, ...] = ("num_hidden_layers",)
    num_heads: tuple[str, ...] = ("num_attention_heads",)
    mlp_dim: tuple[str, ...] = ("intermediate_size",)
    num_kv_heads: tuple[str, ...] = ("num_key_value_heads",)
    head_dim: tuple[str, ...] = ("head_dim",)
    num_experts: tuple[str, ...] = ()
    num_experts_per_tok: tuple[str, ...] = ()
    projected_embedding_dim: tuple[str, ...] = ()


class Sizes(NamedTuple):
    """Default sizes. `None` is derived from the others: an MLP four times the width, a key head for each query head."""

    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    mlp_dim: int | None = None
    num_kv_heads: int | None = None
    head_dim: int | None = None
    num_experts: int | None = None
    num_experts_per_tok: int | None = None


class Experts(NamedTuple):
    dim: str = "intermediate_size"
    is_sparse: _LayerTest = _always
    shared_count: tuple[str, ...] = ()  # The key for the number of shared experts, each as wide as a routed one,
    shared_dim: tuple[str, ...] = ()  # or for their summed width.
    always_shared: int = 0
    shared_gate: bool = False


class ModelType(NamedTuple):
    sizes: Sizes
    keys: Keys = Keys()
    defaults: Mapping[str, Any] = {}
    gated_mlp: bool = True
    multi_query: Callable[[Fields], bool] = lambda fields: False
    latent: bool = False
    is_local: _LayerTest | None = None  # For configs that have a window and no `layer_types`.
    chunked: bool = False
    experts: Experts | None = None

    def all_defaults(self) -> dict[str, Any]:
        return {keys[0]: size for keys, size in zip(self.keys, self.sizes, strict=False) if keys} | {**self.defaults}


_PLAIN_HEADS = Keys(num_kv_heads=(), head_dim=())
_GPT2 = _PLAIN_HEADS._replace(
    hidden_size=("n_embd", "hidden_size"),
    num_layers=("n_layer", "num_hidden_layers"),
    num_heads=("n_head", "num_attention_heads"),
    mlp_dim=("n_inner",),
)
_BLOOM = _GPT2._replace(hidden_size=("hidden_size", "n_embed"), mlp_dim=())
_OPT = _PLAIN_HEADS._replace(mlp_dim=("ffn_dim",), projected_embedding_dim=("word_embed_proj_dim",))
_FALCON = Keys(
    hidden_size=_BLOOM.hidden_size, mlp_dim=("ffn_hidden_size",), num_kv_heads=("num_kv_heads",), head_dim=()
)
_MOE = Keys(
    num_experts=("num_local_experts", "num_experts", "n_routed_experts"), num_experts_per_tok=("num_experts_per_tok",)
)
_ERNIE = Keys(num_experts=("moe_num_experts", "num_experts"), num_experts_per_tok=("moe_k", "num_experts_per_tok"))

_WINDOW = {"sliding_window": 4096}
_QWEN = _WINDOW | {"max_window_layers": 28, "decoder_sparse_step": 1}
_LATENT = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DEEPSEEK_EXPERTS = Experts("moe_intermediate_size", _deepseek_sparse, shared_count=("n_shared_experts",))

MODEL_TYPES = {
    # Two-matrix MLPs.
    "bloom": ModelType(Sizes(250880, 64, 2, 8), _BLOOM, gated_mlp=False),
    "falcon": ModelType(
        Sizes(65024, 4544, 32, 71),
        _FALCON,
        {"multi_query": True},
        gated_mlp=False,
        multi_query=lambda fields: bool(fields.flag("multi_query")) and not fields.flag("new_decoder_architecture"),
    ),
    "gpt2": ModelType(Sizes(50257, 768, 12, 12), _GPT2, gated_mlp=False),
    "gpt_bigcode": ModelType(
        Sizes(50257, 768, 12, 12),
        _GPT2,
        {"multi_query": True},
        gated_mlp=False,
        multi_query=lambda fields: bool(fields.flag("multi_query")),
    ),
    "gpt_neox": ModelType(Sizes(50432, 6144, 44, 64, 24576), _PLAIN_HEADS, gated_mlp=False),
    "gptj": ModelType(Sizes(50400, 4096, 28, 16), _GPT2, gated_mlp=False),
    "opt": ModelType(Sizes(50272, 768, 12, 12, 3072), _OPT, gated_mlp=False),
    "phi": ModelType(Sizes(51200, 2048, 24, 32, 8192), gated_mlp=False),
    "starcoder2": ModelType(Sizes(49152, 3072, 30, 24, 12288, 2), gated_mlp=False, is_local=_always),
    # Gated MLPs.
    "cohere": ModelType(Sizes(256000, 8192, 40, 64, 22528)),
    "gemma": ModelType(Sizes(256000, 3072, 28, 16, 24576, 16, 256)),
    "gemma2": ModelType(Sizes(256000, 2304, 26, 8, 9216, 4, 256), defaults=_WINDOW, is_local=_all_but_every(2)),
    "gemma3_text": ModelType(
        Sizes(262208, 2304, 26, 8, 9216, 4, 256),
        defaults=_WINDOW | {"sliding_window_pattern": 6},
        is_local=_gemma3_local,
    ),
    "glm4": ModelType(Sizes(151552, 4096, 40, 32, 13696, 2, 128)),
    "granite": ModelType(Sizes(32000, 4096, 32, 32, 11008)),
    "llama": ModelType(Sizes(32000, 4096, 32, 32, 11008)),
    "mistral": ModelType(Sizes(32000, 4096, 32, 32, 14336, 8), defaults=_WINDOW, is_local=_always),
    "olmo2": ModelType(Sizes(50304, 4096, 32, 32, 11008)),
    "olmo3": ModelType(Sizes(50304, 4096, 32, 32, 11008), defaults=_WINDOW, is_local=_all_but_every(4)),
    "phi3": ModelType(Sizes(32064, 3072, 32, 32, 8192), is_local=_always),
    "qwen2": ModelType(Sizes(151936, 4096, 32, 32, 22016, 32), defaults=_QWEN, is_local=_qwen_local),
    "qwen3": ModelType(Sizes(151936, 4096, 32, 32, 22016, 32, 128), defaults=_QWEN, is_local=_qwen_local),
    "smollm3": ModelType(
        Sizes(128256, 2048, 36, 16, 11008, 4), defaults={"no_rope_layer_interval": 4}, is_local=_smollm3_local
    ),
    "stablelm": ModelType(Sizes(50304, 2560, 32, 32, 6912, 32), Keys(head_dim=())),
    # Mixtures of experts.
    "deepseek_v2": ModelType(
        Sizes(102400, 4096, 32, 32, 11008, num_experts=64),
        _MOE,
        _LATENT | {"moe_intermediate_size": 1407, "n_shared_experts": 2, "first_k_dense_replace": 0},
        latent=True,
        experts=_DEEPSEEK_EXPERTS,
    ),
    "deepseek_v3": ModelType(
        Sizes(129280, 7168, 61, 128, 18432, num_experts=256, num_experts_per_tok=8),
        _MOE,
        _LATENT | {"moe_intermediate_size": 2048, "n_shared_experts": 1, "first_k_dense_replace": 3},
        latent=True,
        experts=_DEEPSEEK_EXPERTS,
    ),
    "ernie4_5_moe": ModelType(
        Sizes(103424, 2560, 28, 20, 12288, 4, num_experts=64, num_experts_per_tok=6),
        _ERNIE,
        {"moe_intermediate_size": 1536, "moe_num_shared_experts": 2}
        | {"moe_layer_start_index": 1, "moe_layer_end_index": -1, "moe_layer_interval": 1},
        experts=Experts("moe_intermediate_size", _ernie_sparse, shared_count=("moe_num_shared_experts",)),
    ),
    "glm4_moe": ModelType(
        Sizes(151552, 4096, 46, 96, 10944, 8, num_experts=128, num_experts_per_tok=8),
        _MOE,
        {"moe_intermediate_size": 1408, "n_shared_experts": 1, "first_k_dense_replace": 1},
        experts=_DEEPSEEK_EXPERTS,
    ),
    "gpt_oss": ModelType(
        Sizes(201088, 2880, 36, 64, 2880, 8, 64, num_experts=128, num_experts_per_tok=4),
        _MOE,
        {"sliding_window": 128},
        is_local=_all_but_every(2),
        experts=Experts(),
    ),
    "granitemoe": ModelType(
        Sizes(32000, 4096, 32, 32, 11008, num_experts=8, num_experts_per_tok=2), _MOE, experts=Experts()
    ),
    "granitemoeshared": ModelType(
        Sizes(32000, 4096, 32, 32, 11008, num_experts=8, num_experts_per_tok=2),
        _MOE,
        experts=Experts(shared_dim=("shared_intermediate_size",)),
    ),
    "llama4_text": ModelType(
        Sizes(202048, 5120, 48, 40, 16384, 8, 128, num_experts=16, num_experts_per_tok=1),
        _MOE._replace(mlp_dim=("intermediate_size_mlp",)),
        {"intermediate_size": 8192, "interleave_moe_layer_step": 1}
        | {"attention_chunk_size": 8192, "no_rope_layer_interval": 4},
        is_local=_has_rope,
        chunked=True,
        experts=Experts(is_sparse=_llama4_sparse, always_shared=1),
    ),
    "mixtral": ModelType(
        Sizes(32000, 4096, 32, 32, 14336, 8, num_experts=8, num_experts_per_tok=2),
        _MOE,
        is_local=_always,
        experts=Experts(),
    ),
    "olmoe": ModelType(
        Sizes(50304, 2048, 16, 16, 2048, num_experts=64, num_experts_per_tok=8), _MOE, experts=Experts()
    ),
    "phimoe": ModelType(
        Sizes(32064, 4096, 32, 32, 6400, 8, num_experts=16, num_experts_per_tok=2),
        _MOE,
        is_local=_always,
        experts=Experts(),
    ),
    "qwen2_moe": ModelType(
        Sizes(151936, 2048, 24, 16, 5632, 16, num_experts=60, num_experts_per_tok=4),
        _MOE,
        _QWEN | {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
        is_local=_qwen2_moe_local,
        experts=Experts(
            "moe_intermediate_size", _qwen_sparse, shared_dim=("shared_expert_intermediate_size",), shared_gate=True
        ),
    ),
    "qwen3_moe": ModelType(
        Sizes(151936, 2048, 24, 32, 6144, 4, num_experts=128, num_experts_per_tok=8),
        _MOE,
        _QWEN | {"moe_intermediate_size": 768},
        is_local=_window_enabled,
        experts=Experts("moe_intermediate_size", _qwen_sparse),
    ),
}
# Multimodal types, and the decoder in their `text_config`: all that a text token goes through.
TEXT_MODELS = {"gemma3": "gemma3_text", "llama4": "llama4_text"}
