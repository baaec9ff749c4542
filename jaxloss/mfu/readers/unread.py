"""The guard of the reader of conventional names: a field that it passed over must not be one that shapes the model."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxloss.mfu.readers.fields import Fields, label, uncountable

_STRUCTURAL = re.compile(
    r"expert|moe|dense_layer|first_k|sparse_step|mlp_only"
    r"|window|sliding|chunk_att|att.*chunk|local_att|(layer|block)_type|pattern"
    r"|head|kv|multi_query|mqa|gqa|mla|query_groups|latent|[qv]_lora|^d_[kv]$"
    r"|(^|_)(mlp|ffn|ff|attn|attention|qk|key|value)_.*(dim|size|width|features)|gated|glu"
    r"|encoder|cross_att|mamba|ssm|d_state|conv(_|$)|linear_att|recurren|mtp"
)
_INCIDENTAL = re.compile(
    r"parallel|axis|axes|shard|remat|dtype|impl|backend|kernel$|fuse|block_size|cache(?!_shar)"
    r"|loss|coef|capacity|drop|jitter|noise|bias|norm|init|tie|scal"
    r"|shuffle|log_|file|ahead|overhead|(vision|audio)_encoder"
)
_UNUSUAL_ATTENTION = re.compile(r"linear|local|sliding|chunk|mla|latent|mqa|sparse|mamba")
# Words in the name of a switch, and the field of ModelSpec that it would cancel by being off.
_SWITCHES = {
    "gqa": "num_kv_heads",
    "mla|latent": "kv_lora_rank",
    "shared": "shared_expert_dim",
    "window|sliding": "window",
}


def refuse_unread(fields: Fields, spec: Mapping[str, Any]) -> None:
    for name in sorted(fields.names() - fields.consulted):
        if _INCIDENTAL.search(name) or not (_STRUCTURAL.search(name) or "att" in name):
            continue
        value = fields.get(name)
        if _changes_model(name, value, spec):
            raise uncountable(
                f"{name}={value!r} may change the FLOPs, and is not a field that jaxloss reads. State its effect in "
                f"ModelSpec's fields, if it has one, and dismiss it: ModelSpec.from_config(config, {name}=None)"
            )


def _changes_model(name: str, value: Any, spec: Mapping[str, Any]) -> bool:
    if not _STRUCTURAL.search(name):
        return not callable(value) and bool(_UNUSUAL_ATTENTION.search(label(value)))
    if value is False:
        return any(re.search(words, name) and spec.get(field) for words, field in _SWITCHES.items())
    if isinstance(value, float):  # Most are weights of losses.
        return bool(value and re.search("frac|ratio|mult", name))
    if isinstance(value, Sequence):
        return bool(value) and not callable(value[0])  # A module's list of submodules is no setting.
    return isinstance(value, int) and value != 0
