"""Training FLOPs per token of a `ModelSpec`."""

import collections
import dataclasses
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

from jaxloss.mfu.checks import as_count, as_flag
from jaxloss.mfu.layers import Projection
from jaxloss.mfu.layers.work import Work
from jaxloss.mfu.plain import count_sublayers, plain_sublayers
from jaxloss.mfu.spec import ModelSpec


class Numbers(NamedTuple):
    """The type that a count is made in: exact fractions on the host, or arrays of floats for a packed batch."""

    of: Callable[[Any], Any]
    minimum: Callable[[Any, Any], Any]


@dataclasses.dataclass(frozen=True)
class FlopsBreakdown:
    """Training FLOPs per token, by part of the model.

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


def compute_flops_per_token(config: Any, seq_len: int, *, causal: bool = False, frozen: bool = False) -> int:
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

    >>> gpt2 = {"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257}
    >>> compute_flops_per_token(gpt2, 1024)
    854438400
    >>> compute_flops_per_token(gpt2, 1024, frozen=True)
    607374336
    """
    return flops_breakdown(config, seq_len, causal=causal, frozen=frozen).total


def flops_breakdown(config: Any, seq_len: int, *, causal: bool = False, frozen: bool = False) -> FlopsBreakdown:
    """`compute_flops_per_token`, by part of the model.

    >>> spec = ModelSpec(vocab_size=10, hidden_size=4, num_layers=1, num_heads=2, mlp_dim=16, gated_mlp=False)
    >>> flops_breakdown(spec, 8)
    FlopsBreakdown(attention_projections=384, attention_scores=384, mlp=768, experts=0, head=240, other=0)
    """
    spec, length = ModelSpec.from_config(config), Fraction(as_count("seq_len", seq_len))
    parts = flops_by_part(spec, length, as_flag("causal", causal), as_flag("frozen", frozen), Numbers(Fraction, min))
    return FlopsBreakdown(**{field.name: round(parts[field.name]) for field in dataclasses.fields(FlopsBreakdown)})


def flops_by_part(spec: ModelSpec, length: Any, causal: bool, frozen: bool, numbers: Numbers) -> dict[str, Any]:
    """Per token of a document of `length` tokens."""
    # Like terms are added first, as exact integers, so that an array meets each of them once.
    coefficients: dict[tuple[Any, ...], int] = collections.Counter()
    for work, count in _work(spec):
        passes = work.passes.frozen if frozen else work.passes.trained
        coefficients[work.part, work.keys, work.longer_than] += 2 * work.multiply_adds * passes * count

    parts: dict[str, Any] = collections.defaultdict(int)
    for (part, keys, longer_than), flops in coefficients.items():
        times = 1 if keys is None else keys.per_query(length, causal, numbers.minimum)
        parts[part] += numbers.of(flops) * times * numbers.of(length > longer_than)
    return parts


def _work(spec: ModelSpec) -> list[tuple[Work, int]]:
    """The model's matmuls, each with the number of times that a token goes through it."""
    width, predictions = spec.hidden_size, len(spec.mtp_layers)
    sublayers = plain_sublayers(vars(spec)) if spec.layers is None else count_sublayers(spec.layers)
    sublayers += count_sublayers([(Projection(inputs=2 * width, outputs=width), *layer) for layer in spec.mtp_layers])
    in_layers = [(work, count) for sublayer, count in sublayers.items() for work in sublayer.work(width)]
    return [*in_layers, (Work("head", _head(spec)), 1 + predictions)]


def _head(spec: ModelSpec) -> int:
    if spec.projected_embedding_dim is None or spec.projected_embedding_dim == spec.hidden_size:
        return spec.hidden_size * spec.vocab_size
    return spec.projected_embedding_dim * (spec.vocab_size + 2 * spec.hidden_size)
