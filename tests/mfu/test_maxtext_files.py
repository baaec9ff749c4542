"""Every model file of MaxText 0.2.7, against the figure of MaxText's own formula."""

import json
from pathlib import Path

import pytest

from jaxloss.mfu import compute_flops_per_token

LINES = (Path(__file__).parent / "data/maxtext.jsonl").read_text().splitlines()
FILES = {case["name"]: case for case in map(json.loads, LINES)}
READ = [name for name, case in FILES.items() if "maxtext" in case]


def left_out_by_maxtext(config, seq_len):
    """In multiply-adds per token, as docs/models.md lists them. What MaxText counts in excess is negative."""
    width, layers, block = config["base_emb_dim"], config["base_num_decoder_layers"], config.get("decoder_block")
    streams, heads = config.get("mhc_expansion_rate", 1), config["base_num_query_heads"]
    missing = config.get("mtp_num_layers", 0) * width * (2 * width + config["vocab_size"])
    outer_products = layers * streams * width  # Two in a layer, each of half a multiply-add for each entry.
    if block in ("qwen3_next", "qwen3_5"):
        missing += layers // 4 * width * heads * config["head_dim"] + layers * width * config.get("shared_experts", 0)
    if block == "deepseek" and streams > 1:
        missing += 2 * layers * streams * width * (streams**2 + 3 * streams + 1)
    if block == "deepseek4":
        missing += streams * width * (streams + 1) - outer_products
    if block == "hy4":
        missing -= outer_products
    if block == "envy":  # Its dense MLPs are as wide as its one active expert, so only their routers are in excess.
        missing -= layers // 2 * width * config["num_experts"]
    if block == "olmo3":
        hidden_keys = max(seq_len - config["sliding_window_size"], 0) ** 2 / (2 * seq_len)
        missing -= (layers - layers // 4) * 2 * heads * config["head_dim"] * hidden_keys
    return missing


@pytest.mark.parametrize("name", READ)
def test_equals_maxtext_but_for_the_documented_terms(name):
    config = FILES[name]["config"]
    for seq_len, figure in FILES[name]["maxtext"].items():
        expected = figure + 6 * left_out_by_maxtext(config, int(seq_len))
        assert compute_flops_per_token(config, int(seq_len), causal=True) == expected


@pytest.mark.parametrize("name", sorted(FILES.keys() - READ))
def test_the_other_files_are_refused_and_the_docs_say_why(name):
    with pytest.raises(ValueError, match="there is no formula"):
        compute_flops_per_token(FILES[name]["config"], 1024)
    assert f"`{name}`" in (Path(__file__).parents[2] / "docs/models.md").read_text("utf-8")
