"""MaxText's resolved config and its model files, by the entries of `data/maxtext_blocks.json`."""

import enum

from jaxloss.mfu.readers.fields import Fields, checked_depth, label, uncountable, unsettled
from jaxloss.mfu.readers.model_type import ModelType
from jaxloss.mfu.readers.unread import refuse_unread
from jaxloss.mfu.spec import ModelSpec
from jaxloss.mfu.tables import table


def recognises(fields: Fields) -> bool:
    names_block = isinstance(fields.get("decoder_block"), str | enum.Enum)
    return names_block or any(name in fields for name in ("base_emb_dim", "base_num_decoder_layers", "base_config"))


def read(fields: Fields) -> ModelSpec:
    blocks = table("maxtext_blocks")
    if "emb_dim" not in fields:
        _refuse_inherited_sizes(fields)
        fields.defaults = blocks["base.yml"]
    name, block = _block(fields)
    has_expert_dim = name == "qwen3_custom_moe" or (block.experts is not None and "dim" not in block.experts)
    keys = [key for key in blocks["scaled_sizes"] if key != "moe_intermediate_size" or has_expert_dim]
    sizes = {key: _resolved_size(fields, **blocks["scaled_sizes"][key]) for key in keys}
    sizes["num_hidden_layers"] *= 2 if name == "gemma2" else 1  # Its block is a local and a global layer.
    fields.defaults = {**blocks["common"]["defaults"], **fields.defaults, **sizes}
    block.prepare(fields, blocks["common"])

    predictions = checked_depth("mtp_num_layers", fields.optional("mtp_num_layers") or 0)
    if name == "deepseek" and (fields.flag("use_index_share") or (fields.optional("hc_mult") or 1) > 1):
        fields.refuse({"mtp_num_layers": 0})
    if name == "deepseek4" and (sizes["num_key_value_heads"] != 1 or not fields.flag("use_indexer")):
        raise uncountable("the formula for compressed attention needs num_kv_heads=1 and use_indexer=True")
    spec = block.spec(fields, predictions)
    refuse_unread(fields, spec, own=blocks["own_fields"])
    return spec


def _block(fields: Fields) -> tuple[str, ModelType]:
    """The block that builds the model, with the MLP or the experts that the config asks for."""
    blocks, name = table("maxtext_blocks")["blocks"], label(fields.get("decoder_block") or "llama2")
    if fields.flag("use_m3_model") and name != "qwen3":  # Qwen3 is the same model in both of MaxText's backends.
        name = f"m3/{fields.get('model_name')}"
    if name not in blocks:
        raise uncountable(f"there is no formula for MaxText's decoder_block {name!r}")
    block = ModelType.named(name, blocks)
    fields.consulted.update(("use_multimodal", "use_audio"))  # Stating that they are off is true of what is counted.
    if name in ("gemma3", "llama4") and fields.flag("use_multimodal"):  # MaxText's figure includes their image encoder.
        raise unsettled("use_multimodal=True, but only the text decoder can be counted", "use_multimodal=False")

    experts, activations = fields.optional("num_experts") or 1, fields.items("mlp_activations") or ()
    if experts > 1 and block.experts is None and "num_experts" not in block.accepts:
        raise unsettled(f"num_experts={experts}, but decoder_block {name!r} has no experts", "decoder_block=...")
    if len(activations) != 2:
        if len(activations) != 1 or experts > 1 or block.mlp != "gated_mlp":
            reason = f"mlp_activations={activations} must name two activations, or one for a dense MLP without a gate"
            raise unsettled(reason, "mlp_activations=...")
        block = block._replace(mlp="ungated_mlp")
    return name, block if experts > 1 else block._replace(experts=None)


def _resolved_size(fields: Fields, name: str, turn: int) -> int:
    """Of three doublings of `global_parameter_scale`, the first goes to the sizes of turn 2 and the last to turn 0."""
    if name in fields or "emb_dim" in fields:
        return fields.size(name)
    scale = fields.optional("global_parameter_scale") or 1
    if scale.bit_count() != 1:
        raise ValueError(f"global_parameter_scale must be a power of two, got {scale}")
    return fields.size(f"base_{name}") << (scale.bit_length() - 1 + turn) // 3


def _refuse_inherited_sizes(fields: Fields) -> None:
    """MaxText lays the file that a run's `model_name` names over the run's own sizes."""
    parent, model = fields.get("base_config"), fields.get("model_name")
    is_run = parent is not None or "override_model_config" in fields
    if is_run and model not in (None, "default"):
        raise ValueError(f"this MaxText config takes its sizes from model_name {model!r}: give models/{model}.yml")
    if parent is not None and not str(parent).endswith("base.yml"):
        raise ValueError(f"this MaxText config inherits from base_config {parent!r}: give the resolved config")
