import enum
import json
from pathlib import Path

import pytest

from jaxloss.mfu import ModelSpec, compute_flops_per_token, compute_mfu, peak_flops

PUBLISHED = {
    case["name"]: case["flops_per_token"]
    for case in map(json.loads, (Path(__file__).parent / "data/published_shapes.jsonl").read_text().splitlines())
}


def model_file(block, width, heads, kv_heads, mlp, layers, vocab, **others):
    sizes = {"emb_dim": width, "num_query_heads": heads, "num_kv_heads": kv_heads, "mlp_dim": mlp}
    sizes["num_decoder_layers"] = layers
    return (
        {f"base_{name}": size for name, size in sizes.items()} | {"decoder_block": block, "vocab_size": vocab} | others
    )


def experts(count, active, width):
    return {"num_experts": count, "num_experts_per_tok": active, "base_moe_mlp_dim": width}


MODELS = {
    "Llama-3-8B": model_file("llama2", 4096, 32, 8, 14336, 32, 128256),
    "gpt2": model_file("gpt3", 768, 12, 12, 3072, 12, 50257, head_dim=64, mlp_activations=["gelu"]),
    "Mixtral-8x7B-v0.1": model_file("mixtral", 4096, 32, 8, 14336, 32, 32000, **experts(8, 2, 14336)),
    "Qwen3-30B-A3B": model_file("qwen3_moe", 2048, 32, 4, 768, 48, 151936, **experts(128, 8, 768)),
    "gemma-3-4b-it": model_file("gemma3", 2560, 8, 4, 10240, 34, 262208, head_dim=256, sliding_window_size=1024),
    "gpt-oss-20b": model_file("gpt_oss", 2880, 64, 8, 2880, 24, 201088, **experts(32, 4, 2880))
    | {"head_dim": 64, "sliding_window_size": 128},
    "DeepSeek-V3": model_file("deepseek", 7168, 128, 128, 18432, 61, 129280, **experts(256, 8, 2048))
    | {"attention_type": "mla", "q_lora_rank": 1536, "shared_experts": 1, "first_num_dense_layers": 3},
    "Llama-4-Maverick-17B-128E": model_file("llama4", 5120, 40, 8, 16384, 48, 202048, **experts(128, 1, 8192))
    | {"shared_experts": 1, "interleave_moe_layer_step": 2, "chunk_attn_window_size": 8192, "nope_layer_interval": 4},
}
LLAMA = MODELS["Llama-3-8B"]


@pytest.mark.parametrize("name", MODELS)
def test_model_files_equal_the_measured_models(name):
    assert compute_flops_per_token(MODELS[name], 1024 if name == "gpt2" else 4096) == PUBLISHED[name]


@pytest.mark.parametrize(
    ("name", "tokens_per_second", "seq_len", "device", "published"),
    [("Llama-3-8B", 7207, 8192, "TPU v6 lite", 45.46), ("Mixtral-8x7B-v0.1", 2909, 4096, "TPU v5", 52.56)],
)
def test_reproduces_published_mfu(name, tokens_per_second, seq_len, device, published):
    """From MaxText's docs/reference/models/tiering.md, which rounds the throughput to a whole token."""
    flops = compute_flops_per_token(MODELS[name], seq_len)
    low, high = (compute_mfu(flops, 256 * (tokens_per_second + d), 256, peak_flops(device)) for d in (-0.5, 0.5))
    assert round(low, 2) <= published <= round(high, 2)


def test_resolved_config_is_read_by_attribute_and_not_scaled_again():
    keys = LLAMA | {name.removeprefix("base_"): value for name, value in LLAMA.items()}
    keys |= {"base_emb_dim": 1, "global_parameter_scale": 8, "model_name": "llama3-8b", "base_config": "base.yml"}
    keys |= {"head_dim": 128, "mlp_activations": ["silu", "linear"], "num_experts": 1, "sliding_window_size": 0}
    keys |= {"kv_lora_rank": 512, "decoder_block": enum.Enum("DecoderBlockType", {"LLAMA2": "llama2"}).LLAMA2}

    class HyperParameters:
        def __getattr__(self, name):
            if name not in keys:
                raise AttributeError(name)
            return keys[name]

    assert compute_flops_per_token(HyperParameters(), 4096) == PUBLISHED["Llama-3-8B"]


@pytest.mark.parametrize("name", ["gemma-3-4b-it", "Qwen3-30B-A3B"])
def test_the_text_decoder_of_a_multimodal_model(name):
    config = MODELS[name] | {"use_multimodal": True, "use_audio": True}
    spec = ModelSpec.from_config(config, use_multimodal=False, use_audio=False)
    assert compute_flops_per_token(spec, 4096) == PUBLISHED[name]


def test_a_gemma2_block_is_two_layers():
    file = model_file("gemma2", 2304, 8, 4, 9216, 13, 256000, head_dim=256, sliding_window_size=4096)
    assert ModelSpec.from_config(file) == ModelSpec.from_config({"model_type": "gemma2"})


def test_gemma4_has_its_own_global_heads_and_a_dense_shared_expert():
    file = model_file("gemma4", 64, 4, 2, 48, 12, 100, **experts(8, 2, 16), shared_experts=1, sliding_window_size=8)
    spec = ModelSpec.from_config(file, global_head_dim=32, global_num_kv_heads=1, share_kv_projections=True)
    assert (spec.global_head_dim, spec.global_num_kv_heads, spec.global_keys_are_values) == (32, 1, True)
    assert (spec.num_local_layers, spec.expert_dim, spec.shared_expert_dim) == (10, 16, 48)


@pytest.mark.parametrize(
    ("scale", "factors"), [(2, (1, 2, 2, 1)), (4, (2, 2, 2, 1)), (8, (2, 2, 2, 2)), (16, (2, 4, 4, 2))]
)
def test_global_parameter_scale(scale, factors):
    spec = ModelSpec.from_config(LLAMA, global_parameter_scale=scale)
    assert (spec.hidden_size / 4096, spec.num_heads / 32, spec.mlp_dim / 14336, spec.num_layers / 32) == factors


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"decoder_block": "kimi_linear"}, "kimi_linear.*count_flops"),
        ({"decoder_block": "olmo3", "mtp_num_layers": 1}, "mtp_num_layers"),
        ({"decoder_block": "gemma3", "use_multimodal": True}, "use_multimodal=False"),
        ({"decoder_block": "gemma4_small"}, "model_name="),
        ({"use_indexer": True}, "use_indexer"),
        ({"mhc_expansion_rate": 4}, "mhc_expansion_rate"),
        ({"base_num_decoder_layers": 10**9}, "at most 4,096"),
        ({"mtp_num_layers": 10**9}, "at most 4,096"),
        ({"attention_type": "local_sliding", "sliding_window_size": 8}, "attention_type"),
        ({"num_experts": 8}, "'llama2' has no experts"),
        ({"base_mlp_dim": None}, "no base_mlp_dim"),
        ({"global_parameter_scale": 3}, "power of two"),
        ({"base_config": "base.yml", "model_name": "llama2-70b"}, "give models/llama2-70b.yml"),
        ({"base_config": "sft.yml"}, "inherits from base_config 'sft.yml'"),
    ],
)
def test_what_cannot_be_counted_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        ModelSpec.from_config(LLAMA | fields)
