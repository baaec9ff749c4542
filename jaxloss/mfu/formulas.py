"""Training FLOPs per token of a `ModelSpec`. The private functions count forward multiply-adds."""

import dataclasses
from fractions import Fraction
from typing import Any

from jaxloss.mfu.checks import as_count, as_flag
from jaxloss.mfu.spec import ModelSpec

# Two FLOPs, done once forward and twice backward: for the gradient of each operand.
_FLOPS_PER_MULTIPLY_ADD = 6


@dataclasses.dataclass(frozen=True)
class FlopsBreakdown:
    """Training FLOPs per token, by part of the model.

    Attributes:
        attention_projections: queries, keys, values and output.
        attention_scores: `QKᵀ` and its product with `V`, the only part that depends on the sequence length.
        mlp: dense MLPs.
        experts: routers, active routed experts and shared experts.
        head: the output head.
    """

    attention_projections: int
    attention_scores: int
    mlp: int
    experts: int
    head: int

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def compute_flops_per_token(config: Any, seq_len: int, *, causal: bool = False) -> int:
    """Matmul FLOPs of one training token: three times those of the forward pass.

    `6 · (weights that the token multiplies + Σ_layers heads · (key size + value size) · keys attended to)`

    The embedding lookup is free, the output head counts once whether tied or not, and only active experts count.

    Args:
        config: a `ModelSpec`, or anything that `ModelSpec.from_config` reads.
        seq_len: tokens in a row.
        causal: a token attends to `w = min(seq_len, window)` keys, as in the PaLM paper (arXiv:2204.02311), or with
            `causal` to `w − w² / (2 · seq_len)`, which leaves out what the causal mask hides.

    >>> gpt2 = {"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257}
    >>> compute_flops_per_token(gpt2, 1024)
    854438400
    """
    return flops_breakdown(config, seq_len, causal=causal).total


def flops_breakdown(config: Any, seq_len: int, *, causal: bool = False) -> FlopsBreakdown:
    """`compute_flops_per_token`, by part of the model.

    >>> spec = ModelSpec(vocab_size=10, hidden_size=4, num_layers=1, num_heads=2, mlp_dim=16, gated_mlp=False)
    >>> flops_breakdown(spec, 8)
    FlopsBreakdown(attention_projections=384, attention_scores=384, mlp=768, experts=0, head=240)
    """
    spec = config if isinstance(config, ModelSpec) else ModelSpec.from_config(config)
    seq_len, causal = as_count("seq_len", seq_len), as_flag("causal", causal)

    local_layers = _layers_with(spec.window, spec.num_local_layers, spec)
    projections, scores = 0, 0
    for is_local, layers in ((True, local_layers), (False, spec.num_layers - local_layers)):
        weights, per_key = _latent_attention(spec) if spec.kv_lora_rank else _attention(spec, is_local)
        window = min(spec.window, seq_len) if is_local and spec.window else seq_len
        projections += layers * weights
        scores += layers * per_key * _half_pairs(seq_len, window, spec.chunked, causal)

    moe_layers = _layers_with(spec.num_experts, spec.num_moe_layers, spec)
    return FlopsBreakdown(
        attention_projections=_FLOPS_PER_MULTIPLY_ADD * projections,
        attention_scores=round(Fraction(_FLOPS_PER_MULTIPLY_ADD * scores, 2 * seq_len)),
        mlp=_FLOPS_PER_MULTIPLY_ADD * (spec.num_layers - moe_layers) * _mlp(spec, spec.mlp_dim),
        experts=_FLOPS_PER_MULTIPLY_ADD * moe_layers * _experts(spec),
        head=_FLOPS_PER_MULTIPLY_ADD * _head(spec),
    )


def _layers_with(feature: int | None, count: int | None, spec: ModelSpec) -> int:
    if not feature:
        return 0
    return spec.num_layers if count is None else count


def _attention(spec: ModelSpec, is_local: bool) -> tuple[int, int]:
    """In the projections, and for each key attended to."""
    head_dim = spec.head_dim or spec.hidden_size // spec.num_heads
    kv_heads, kv_projections = spec.num_kv_heads or spec.num_heads, 2
    if not is_local:
        head_dim = spec.global_head_dim or head_dim
        kv_heads = spec.global_num_kv_heads or kv_heads
        kv_projections = 1 if spec.global_keys_are_values else 2
    projected_heads = 2 * spec.num_heads + kv_projections * kv_heads
    return spec.hidden_size * projected_heads * head_dim, 2 * spec.num_heads * head_dim


def _latent_attention(spec: ModelSpec) -> tuple[int, int]:
    """As `_attention`. Keys and values are expanded from a low-rank latent; all heads share one rotary key."""
    width, heads = spec.hidden_size, spec.num_heads
    plain, rotary, value = spec.qk_nope_head_dim or 0, spec.qk_rope_head_dim or 0, spec.v_head_dim or 0
    query_size = heads * (plain + rotary)
    queries = spec.q_lora_rank * (width + query_size) if spec.q_lora_rank else width * query_size
    keys_and_values = width * rotary + spec.kv_lora_rank * (width + heads * (plain + value))
    return queries + keys_and_values + heads * value * width, query_size + heads * value


def _half_pairs(seq_len: int, window: int, chunked: bool, causal: bool) -> int:
    """The query-key pairs of one row, in halves, which keeps the area of a causal triangle an integer."""
    if chunked:
        chunks, rest = divmod(seq_len, window)
        return (chunks * window**2 + rest**2) * (1 if causal else 2)
    return 2 * seq_len * window - (window**2 if causal else 0)


def _mlp(spec: ModelSpec, inner: int) -> int:
    return (3 if spec.gated_mlp else 2) * spec.hidden_size * inner


def _experts(spec: ModelSpec) -> int:
    routers = spec.hidden_size * (spec.num_experts + spec.shared_expert_gate)
    routed = (spec.num_experts_per_tok or 0) * (spec.expert_dim or spec.mlp_dim)
    return routers + _mlp(spec, routed + spec.shared_expert_dim)


def _head(spec: ModelSpec) -> int:
    if spec.projected_embedding_dim is None or spec.projected_embedding_dim == spec.hidden_size:
        return spec.hidden_size * spec.vocab_size
    return spec.projected_embedding_dim * (spec.vocab_size + 2 * spec.hidden_size)
