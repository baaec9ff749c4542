"""The Hugging Face types that wrap a text decoder, which is all that a text token goes through."""

from typing import NamedTuple

from jaxloss.mfu.readers.fields import Fields, unsettled
from jaxloss.mfu.readers.huggingface.model_type import SIZE_KEYS


class _Wrapper(NamedTuple):
    text_type: str
    any_decoder: bool = False  # Whether `text_config` may name another type.
    may_be_flat: bool = False  # Whether the decoder's fields may stand at the top level.


_WITH_THEIR_OWN_DECODER = (
    "gemma3 gemma3n gemma4 gemma4_unified glm4v glm4v_moe llama4 qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe"
)
_WITH_ANY_DECODER = {
    "aya_vision": "cohere2",
    "cohere2_vision": "cohere2",
    "glm46v": "glm4v_text",
    "idefics3": "llama",
    "internvl": "qwen2",
    "kimi_k25": "deepseek_v3",
    "lfm2_vl": "lfm2",
    "llava": "llama",
    "llava_next": "llama",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "smolvlm": "llama",
}
WRAPPERS = {
    **{name: _Wrapper(f"{name}_text") for name in _WITH_THEIR_OWN_DECODER.split()},
    **{name: _Wrapper(f"{name}_text", may_be_flat=True) for name in ("glm5_next", "qwen2_vl", "qwen2_5_vl")},
    **{name: _Wrapper(text_type, any_decoder=True) for name, text_type in _WITH_ANY_DECODER.items()},
}


def enter_text_model(fields: Fields) -> str:
    """Makes the text decoder's config the one that `fields` reads, and returns its type."""
    name = fields.get("model_type")
    if (wrapper := WRAPPERS.get(name)) is None:
        return name
    if fields.get("text_config") is not None:
        named = fields.nested("text_config").get("model_type") if wrapper.any_decoder else None
        fields.enter("text_config")
        return str(named or wrapper.text_type)
    # transformers would ignore sizes at the top level, and build a default decoder that the file does not show.
    has_sizes = any(key in fields.names() for key in SIZE_KEYS.values())
    if wrapper.any_decoder or (has_sizes and not wrapper.may_be_flat):
        reason = f"model_type {name!r} takes its sizes from a text_config, and this config has none"
        raise unsettled(reason, f"model_type={wrapper.text_type!r}")
    return wrapper.text_type
