"""Small random configs of any transformers type. See `compare_with_torch.py`."""

import dataclasses
import random

import transformers

from jaxloss.mfu.tables import Table

# A multiple of every chunk and pool below, and longer than every window and top-k.
SEQ_LEN = 24


def draw_config(model_type: str, rng: random.Random) -> Table:
    """As a `config.json` would hold it. Fields whose defaults keep the model small are sometimes left out."""
    cls = transformers.CONFIG_MAPPING[model_type]
    sizes, optional, undeclared = _draw_values(rng)
    declared = {field.name for field in dataclasses.fields(cls)}
    config = {name: value for name, value in sizes.items() if name in declared}
    config |= {name: value for name, value in optional.items() if name in declared and rng.random() < 0.6}
    for types, values in undeclared.items():
        if model_type in types.split() or not types:
            config |= {name: value for name, value in values.items() if rng.random() < 0.5}
    if "layer_types" in declared and (rng.random() < 0.4 or model_type == "lfm2_moe"):
        kinds = sorted({*(cls().layer_types or ()), *_OTHER_KINDS.get(model_type, ())})
        config["layer_types"] = rng.choices(kinds, k=sizes["num_hidden_layers"])
    return _settle(model_type, config, rng) | {"model_type": model_type}


_OTHER_KINDS = {
    **dict.fromkeys(("laguna", "mellum", "deepseek_v4", "step3p5"), ("sliding_attention",)),
    **dict.fromkeys(("lfm2", "lfm2_moe"), ("conv", "full_attention")),
    "minimax_m3_vl_text": ("indexed_attention",),
    "granitemoehybrid": ("mamba", "attention"),
}


def _draw_values(rng: random.Random) -> tuple[Table, Table, Table]:
    """The fields that every config gets, those that it may get, and those that its class reads without declaring."""
    size, pick = rng.randint, rng.choice
    layers, heads, kv_heads = size(2, 7), pick([4, 8]), pick([1, 2, 4])
    some_layers = sorted(rng.sample(range(layers), size(1, layers - 1)))

    def named(names: str, value: object) -> dict[str, object]:
        return dict.fromkeys(names.split(), value)

    def each(names: str, low: int, high: int, step: int = 1) -> dict[str, int]:
        return {name: step * size(low, high) for name in names.split()}

    def flags(names: str) -> dict[str, bool]:
        return {name: pick([True, False]) for name in names.split()}

    sizes = {
        **named("vocab_size vocab_size_per_layer_input", size(50, 90)),
        **named("hidden_size n_embd d_model", heads * pick([8, 16])),
        **named("num_hidden_layers n_layer num_layers", layers),
        **named("num_attention_heads n_head num_heads attention_heads", heads),
        **named("num_key_value_heads num_kv_heads", kv_heads),
        **named("num_local_experts num_experts n_routed_experts moe_num_experts", 4 * size(3, 4)),
        **named("num_experts_per_tok moe_k moe_topk top_k_experts", size(1, 3)),
        **named("n_group topk_group", 1),
        **named("pad_token_id bos_token_id eos_token_id", 0),
        **each("intermediate_size intermediate_size_mlp ffn_dim moe_intermediate_size", 9, 60),
        **each("shared_expert_intermediate_size moe_shared_expert_intermediate_size", 9, 60),
        **each("kv_lora_rank q_lora_rank o_lora_rank laurel_rank hidden_size_per_layer_input", 5, 30),
        **each("qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim", 2, 6, 2),
        **each("index_n_heads linear_num_heads mamba_d_state state_size ssm_state_size mamba_head_dim", 2, 7),
        **each("index_head_dim", 2, 4, 8),
        **named("qk_rope_head_dim rotary_dim", 4),
        **named("mamba_n_heads mamba_num_heads linear_num_value_heads", pick([4, 8])),
        **named("linear_num_key_heads n_groups mamba_n_groups o_groups", pick([1, 2])),
        **named("chunk_size mamba_chunk_size block_size", 8),
        "mamba_d_ssm": pick([None, 40]),
        "index_topk": 4,
        "index_kpool": 2,
        "compress_rates": {"compressed_sparse_attention": pick([2, 3]), "heavily_compressed_attention": pick([6, 8])},
    }
    optional = {
        **each("sliding_window window_size", 3, 11),
        **each("n_inner ffn_hidden_size word_embed_proj_dim shared_intermediate_size moe_latent_size", 9, 60),
        **each("prefix_dense_intermediate_size block_multiple_of", 9, 60),
        **each("first_k_dense_replace num_dense_layers max_window_layers moe_layer_start_index", 0, 3),
        **each("n_shared_experts num_shared_experts moe_num_shared_experts", 1, 3),
        **each("decoder_sparse_step moe_layer_interval interleave_moe_layer_step no_rope_layer_interval", 1, 3),
        **each("global_attn_every_n_layers sliding_window_pattern prefix_dense_sliding_window_pattern", 1, 3),
        **each("attn_layer_period expert_layer_period hc_mult mamba_expand expand", 2, 3),
        **each("attn_layer_offset expert_layer_offset num_kv_shared_layers", 0, 1),
        **each("linear_conv_kernel_dim mamba_d_conv conv_kernel conv_L_cache mamba_dt_rank time_step_rank", 2, 5),
        **flags("use_sliding_window multi_query new_decoder_architecture tie_word_embeddings block_auto_adjust_ff_dim"),
        **flags("attention_k_eq_v enable_moe_block use_double_wide_mlp gating"),
        **named("mlp_only_layers moe_layers attn_layer_indices full_attn_idxs", some_layers),
        "attention_chunk_size": pick([4, 6]),
        "block_ffn_dim_multiplier": pick([1.0, 1.5]),
        "moe_layer_end_index": pick([-1, 3]),
        "mlp_layer_types": rng.choices(["dense", "sparse"], k=layers),
        "indexer_types": ["full", *rng.choices(["full", "shared"], k=layers - 1)],
        "num_attention_heads_per_layer": rng.choices([4, 8, 12], k=layers),
    }
    undeclared = {
        "": {"head_dim": 8 * size(1, 3)},
        "cohere2 gemma3_text": each("sliding_window_pattern", 1, 3),
        "qwen3_next qwen3_5_text qwen3_5_moe_text": each("full_attention_interval", 1, 3),
        "cohere2_moe kimi_linear glm4_moe_lite hy_v3 hy_v4 glm5_next_text": each("first_k_dense_replace", 0, 2),
        "gemma4_text gemma4_unified_text": each("global_head_dim", 1, 4, 8) | each("num_global_key_value_heads", 1, 2),
        "glm_moe_dsa": each("index_topk_freq index_skip_topk_offset", 1, 3)
        | {"index_topk_pattern": ("FSF" * 3)[:layers]},
        "mamba falcon_mamba lfm2": each("intermediate_size block_ff_dim", 9, 60),
        "mimo_v2_flash": each("sliding_window_size", 3, 9),
        "nemotron_h": {"hybrid_override_pattern": "".join(rng.choices("M*E-", k=layers))},
        "deepseek_v4": {"compress_ratios": rng.choices([0, 4, 128], k=layers + 1)},
        "kimi_linear": {
            "linear_attn_config": each("head_dim num_heads short_conv_kernel_size", 2, 4)
            | {"kda_layers": [layer + 1 for layer in some_layers]}
            | {"full_attn_layers": [layer + 1 for layer in range(layers) if layer not in some_layers]}
        },
    }
    return sizes, optional, undeclared


def _settle(model_type: str, config: Table, rng: random.Random) -> Table:
    """Makes the fields agree that transformers needs to agree."""
    if "kv_lora_rank" in config:
        config.pop("head_dim", None)
        config["num_key_value_heads"] = config["num_attention_heads"]
        if rng.random() < 0.3 and "index_topk" not in config:
            config["q_lora_rank"] = None
    if model_type == "glm5_next_text":
        config["qk_rope_head_dim"] = 0
    if model_type == "gpt_neo":
        config["attention_types"] = [[["local"], 1], [[rng.choice(["global", "local"])], config["num_layers"] - 1]]
    if model_type == "hunyuan_v1_moe" and rng.random() < 0.5:
        config["moe_topk"] = rng.choices([1, 2, 3], k=config["num_hidden_layers"])
    if model_type == "gemma3n_text":
        config |= {"num_kv_shared_layers": rng.randint(0, 1), "altup_num_inputs": rng.randint(2, 4)}
        if rng.random() < 0.5:
            config["intermediate_size"] = rng.choices(range(9, 60), k=config["num_hidden_layers"])
    if model_type == "minimax_m3_vl_text":
        config = _minimax_m3(config, rng)
    if model_type == "step3p5":
        config = _step3(config, rng)
    if model_type == "mamba2":
        config["head_dim"] = config.get("expand", 2) * config["hidden_size"] // config["num_heads"]
    if model_type == "deepseek_v4":
        config["num_key_value_heads"] = 1
        config.pop("mlp_layer_types", None)
    if model_type.startswith(("qwen2_vl", "qwen2_5_vl", "glm4v")):
        # Its rotary channels are divided among time, height and width.
        pairs = config["hidden_size"] // config["num_attention_heads"] // 2
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}
        config["rope_parameters"] = rope | {"mrope_section": [pairs - 2, 1, 1]}
    return config


def _minimax_m3(config: Table, rng: random.Random) -> Table:
    """Its indexer has a head for each key head. Published files list the layers in fields of their own."""
    layers, heads = config["num_hidden_layers"], config["num_key_value_heads"]
    config |= {"head_dim": 16, "index_n_heads": heads, "index_block_size": 2, "index_topk_blocks": rng.randint(2, 4)}
    config |= {"dense_intermediate_size": rng.randint(9, 60), "shared_intermediate_size": rng.randint(9, 60)}
    if "layer_types" not in config:
        config["sparse_attention_config"] = {
            "sparse_attention_freq": rng.choices([0, 1], k=layers),
            "sparse_index_dim": 8 * rng.randint(2, 4),
            "sparse_block_size": rng.choice([3, 4]),
        }
    return config | {"moe_layer_freq": rng.choices([0, 1], k=layers)}


def _step3(config: Table, rng: random.Random) -> Table:
    """As its published files spell it."""
    config |= {"head_dim": 16, "share_expert_dim": rng.randint(9, 60), "sliding_window": rng.randint(3, 11)}
    config |= {"moe_num_experts": config.pop("n_routed_experts"), "moe_top_k": config.pop("num_experts_per_tok")}
    config |= {"num_attention_groups": config.pop("num_key_value_heads")}
    config |= {"attention_other_setting": {"num_attention_heads": rng.choice([4, 8, 12])}}
    del config["num_local_experts"]
    if rng.random() < 0.5:
        config["moe_layers_enum"] = ",".join(map(str, range(1, config["num_hidden_layers"], 2)))
    return config
