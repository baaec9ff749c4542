"""MaxText's resolved config, and its model YAML files, as of MaxText 0.2.7."""

import enum
from typing import Any

from jaxloss.mfu.plain import plainest_fields
from jaxloss.mfu.readers.fields import Fields, checked_depth, label, uncountable
from jaxloss.mfu.readers.maxtext.blocks import BLOCKS, M3_BLOCKS, OPTIONS, Block
from jaxloss.mfu.readers.maxtext.sublayers import is_gated, resolved_size

# What a model file inherits from base.yml.
_BASE_YML = {
    "decoder_block": "llama2",
    "head_dim": 128,
    "mlp_activations": ("silu", "linear"),
    "num_experts_per_tok": 1,
    "interleave_moe_layer_step": 1,
    "inhomogeneous_layer_cycle_interval": 1,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "indexer_n_heads": 64,
    "indexer_head_dim": 128,
    "indexer_topk": 2048,
    "index_share_pattern": "FSSS",
    "gdn_num_key_heads": 16,
    "gdn_num_value_heads": 32,
    "gdn_key_head_dim": 128,
    "gdn_value_head_dim": 128,
    "gdn_conv_kernel_dim": 4,
    "engram_max_ngram_size": 3,
    "engram_num_heads": 8,
    "engram_head_dim": 1280,
    "engram_kernel_size": 4,
}


def recognises(fields: Fields) -> bool:
    names_block = isinstance(fields.get("decoder_block"), str | enum.Enum)
    return names_block or any(name in fields for name in ("base_emb_dim", "base_num_decoder_layers", "base_config"))


def read(fields: Fields) -> dict[str, Any]:
    if "emb_dim" not in fields:
        _refuse_inherited_sizes(fields)
        fields.defaults = _BASE_YML
    block = _block(fields)
    fields.consulted.update(("use_multimodal", "use_audio"))  # Stating that they are off is true of what is counted.
    depth = checked_depth("num_decoder_layers", block.layers * resolved_size(fields, "num_decoder_layers"))
    layers = [block.layer(fields, index) for index in range(depth)]
    layers[-1] += block.ending(fields)
    nominal = {
        "num_heads": resolved_size(fields, "num_query_heads"),
        "mlp_dim": resolved_size(fields, "mlp_dim"),
        "gated_mlp": is_gated(fields),
    }
    values = plainest_fields(layers, resolved_size(fields, "emb_dim"), nominal)
    if predictions := checked_depth("mtp_num_layers", fields.optional("mtp_num_layers") or 0):
        values["mtp_layers"] = [block.layer(fields, depth) + block.ending(fields)] * predictions
    return values | {"vocab_size": fields.size("vocab_size")}


def _block(fields: Fields) -> Block:
    """The block that builds the model, once the config is known to ask for nothing that the block lacks."""
    name = label(fields.get("decoder_block") or _BASE_YML["decoder_block"])
    block = BLOCKS.get(name)
    if fields.flag("use_m3_model") and name != "qwen3":  # Qwen3 is the same model in both of MaxText's backends.
        name = str(fields.get("model_name"))
        if (block := M3_BLOCKS.get(name)) is None:
            raise uncountable("there is no formula for this model of MaxText's m3 backend (use_m3_model=True)")
    if block is None:
        raise uncountable(f"there is no formula for MaxText's decoder_block {name!r}")
    fields.refuse({option: neutral for option, neutral in OPTIONS.items() if option not in block.options.split()})
    # The blocks choose their own attention, whatever this field asks for.
    if (asked := label(fields.get("attention_type") or block.attention_type)) != block.attention_type:
        raise uncountable(f"there is no formula for decoder_block {name!r} with attention_type {asked!r}")
    return block


def _refuse_inherited_sizes(fields: Fields) -> None:
    """MaxText lays the file that a run's `model_name` names over the run's own sizes."""
    parent, model = fields.get("base_config"), fields.get("model_name")
    is_run = parent is not None or "override_model_config" in fields
    if is_run and model not in (None, "default"):
        raise ValueError(f"this MaxText config takes its sizes from model_name {model!r}: give models/{model}.yml")
    if parent is not None and not str(parent).endswith("base.yml"):
        raise ValueError(f"this MaxText config inherits from base_config {parent!r}: give the resolved config")
