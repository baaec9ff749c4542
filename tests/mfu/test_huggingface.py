import json
import types
from pathlib import Path

import pytest

from jaxloss.mfu import ModelSpec, compute_flops_per_token
from jaxloss.mfu.readers.huggingface_types import MODEL_TYPES


def cases(*names):
    lines = (line for name in names for line in (Path(__file__).parent / f"data/{name}.jsonl").read_text().splitlines())
    return {case["name"]: case for case in map(json.loads, lines)}


COUNTED, REFUSED = cases("tiny", "sparse", "published_shapes"), cases("not_plain_decoders")


@pytest.mark.parametrize("name", COUNTED)
def test_equals_torch_flop_counter(name):
    case = COUNTED[name]
    for config in case["config"], types.SimpleNamespace(**case["config"]):
        flops = compute_flops_per_token(config, case["seq_len"])
        assert type(flops) is int
        assert flops == case["flops_per_token"]


def test_every_model_type_has_a_measured_case():
    assert {case["config"]["model_type"] for case in cases("tiny").values()} == MODEL_TYPES.keys()


@pytest.mark.parametrize("name", REFUSED)
def test_other_architectures_are_refused(name):
    with pytest.raises(ValueError, match=rf"{name}.*ModelSpec.*count_flops"):
        compute_flops_per_token(REFUSED[name]["config"], 128)


@pytest.mark.parametrize(
    ("model_type", "name"), [("gpt2", "gpt2"), ("mixtral", "Mixtral-8x7B-v0.1"), ("deepseek_v3", "DeepSeek-V3")]
)
def test_defaults_are_the_model_that_transformers_took_them_from(model_type, name):
    case = COUNTED[name]
    assert compute_flops_per_token({"model_type": model_type}, case["seq_len"]) == case["flops_per_token"]


def test_null_query_rank_differs_from_an_absent_one():
    assert ModelSpec.from_config({"model_type": "deepseek_v3"}).q_lora_rank == 1536
    assert ModelSpec.from_config({"model_type": "deepseek_v3", "q_lora_rank": None}).q_lora_rank == 0


@pytest.mark.parametrize("tied", [True, False])
def test_embedding_is_free_and_the_head_counts_once(tied):
    sizes = {"vocab_size": 10, "hidden_size": 4, "num_hidden_layers": 0, "num_attention_heads": 1}
    assert compute_flops_per_token({"model_type": "llama", "tie_word_embeddings": tied} | sizes, 8) == 240


def test_a_transformers_model_is_read_through_its_saved_form():
    class Config:
        per_layer_config = object()  # On every config object of transformers 5, and in no plain model's file.
        to_dict = to_diff_dict = staticmethod(lambda: {"model_type": "gpt2"})

    assert compute_flops_per_token(types.SimpleNamespace(config=Config()), 1024) == COUNTED["gpt2"]["flops_per_token"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"layer_types": ["full_attention", "linear_attention"] * 16}, "linear_attention.*count_flops"),
        ({"layer_types": ["sliding_attention"] * 32}, "sliding_attention"),
        ({"layer_types": ["full_attention"]}, "layer_types has 1 entries for 32 layers"),
        ({"d_model": 512}, "reads hidden_size, not d_model"),
        ({"hidden_dim": 512}, "reads hidden_size, not hidden_dim"),
        ({"hidden_size": None}, "no hidden_size"),
        ({"hidden_size": "4096"}, "hidden_size must be one number"),
        ({"num_key_value_heads": 5}, "does not divide"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "no language-model head"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"model_type": "gpt2", "n_embd": 96, "hidden_size": 48}, "n_embd=96 and hidden_size=48"),
        ({"model_type": "deepseek_v3", "moe_layer_freq": 2}, "moe_layer_freq"),
        ({"model_type": "deepseek_v2"}, "no num_experts_per_tok"),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, "llava"),
    ],
)
def test_bad_configs_name_the_field(fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ModelSpec.from_config({"model_type": "llama"} | fields)


def test_stated_fields_use_the_configs_own_names():
    assert ModelSpec.from_config({"model_type": "olmo3"}, num_hidden_layers=8).num_local_layers == 6
    with pytest.raises(ValueError, match="stating num_layers would change nothing"):
        ModelSpec.from_config({"model_type": "olmo3", "num_hidden_layers": 4}, num_layers=8)
