"""FLOPs per token of a `ModelSpec`."""

import collections
import dataclasses
import functools
from fractions import Fraction

from jaxloss.mfu.layers import Projection
from jaxloss.mfu.layers.sublayer import Work
from jaxloss.mfu.scalars import as_count, as_flag
from jaxloss.mfu.spec import ModelSpec, count_sublayers


@dataclasses.dataclass(frozen=True)
class FlopsBreakdown:
    """FLOPs per token, by part of the model.

    Attributes:
        attention_projections: queries, keys, values and output, and the weights of layers that replace attention.
        attention_scores: `QKᵀ` and its product with `V`, an indexer's scores, and the recurrence of a linear layer.
        mlp: dense MLPs.
        experts: routers, active routed experts and shared experts.
        head: the output head.
        other: hyper-connections, added embeddings and single projections.
    """

    attention_projections: int
    attention_scores: int
    mlp: int
    experts: int
    head: int
    other: int = 0

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def compute_flops_per_token(
    config: object, seq_len: int, *, causal: bool = False, frozen: bool = False, backward: bool = True
) -> int:
    """Matmul FLOPs of one training token: three times those of the forward pass.

    `6 · (weights that the token multiplies + Σ_layers heads · (key size + value size) · keys attended to)`

    The embedding lookup is free, the output head counts once whether tied or not, and only active experts count.

    Args:
        config: a `ModelSpec`, or anything that `ModelSpec.from_config` reads.
        seq_len: tokens in a row.
        causal: a token attends to `w = min(seq_len, window)` keys, as in the PaLM paper (arXiv:2204.02311), or with
            `causal` to `w − w² / (2 · seq_len)`, which leaves out what the causal mask hides.
        frozen: whether the weights get no gradient, as under LoRA. Their matmuls then cost twice the forward pass's,
            and attention scores still three times. The adapters' own matmuls are not counted.
        backward: `False` counts a forward pass alone, as for a teacher or a reference model.

    >>> gpt2 = {"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257}
    >>> compute_flops_per_token(gpt2, 1024)
    854438400
    >>> compute_flops_per_token(gpt2, 1024, frozen=True)
    607374336
    >>> compute_flops_per_token(gpt2, 1024, backward=False)
    284812800
    """
    return flops_breakdown(config, seq_len, causal=causal, frozen=frozen, backward=backward).total


def flops_breakdown(
    config: object, seq_len: int, *, causal: bool = False, frozen: bool = False, backward: bool = True
) -> FlopsBreakdown:
    """`compute_flops_per_token`, by part of the model.

    >>> spec = ModelSpec(vocab_size=10, hidden_size=4, num_layers=1, num_heads=2, mlp_dim=16, gated_mlp=False)
    >>> flops_breakdown(spec, 8)
    FlopsBreakdown(attention_projections=384, attention_scores=384, mlp=768, experts=0, head=240, other=0)
    """
    spec, length = ModelSpec.from_config(config), Fraction(as_count("seq_len", seq_len))
    is_causal = as_flag("causal", causal)
    parts = {field.name: Fraction(0) for field in dataclasses.fields(FlopsBreakdown)}
    for term, flops in like_terms(spec, as_flag("frozen", frozen), as_flag("backward", backward)):
        if length > term.longer_than:
            parts[term.part] += flops * (term.keys.per_query(length, is_causal, min) if term.keys else 1)
    return FlopsBreakdown(**{part: round(flops) for part, flops in parts.items()})


@functools.lru_cache(maxsize=64)
def like_terms(spec: ModelSpec, frozen: bool, backward: bool) -> tuple[tuple[Work, int], ...]:
    """Each way in which work grows with a document, and the exact FLOPs that a token spends on it (for each key)."""
    width, embedding = spec.hidden_size, spec.projected_embedding_dim or spec.hidden_size
    head = embedding * (spec.vocab_size + (0 if embedding == width else 2 * width))
    predictions = [(Projection(inputs=2 * width, outputs=width), *layer) for layer in spec.mtp_layers]
    sublayers = count_sublayers([*spec.layers, *predictions])
    matmuls = [(work, count) for sublayer, count in sublayers.items() for work in sublayer.work(width)]
    terms = collections.Counter[Work]()
    for work, count in [*matmuls, (Work("head", head), 1 + len(predictions))]:
        passes = (work.frozen_passes if frozen else work.passes) if backward else 1
        terms[Work(work.part, 1, work.keys, work.longer_than)] += 2 * work.multiply_adds * passes * count
    return tuple(terms.items())
