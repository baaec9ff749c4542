"""Softmax attention, whose cost grows with the number of keys."""

from collections.abc import Iterator

from jaxloss.mfu.layers.sublayer import Keys, Sublayer, Work, projections, scores


class Attention(Sublayer):
    """Multi-head, grouped-query or multi-query attention.

    Attributes:
        num_heads: query heads.
        head_dim: size of a query or key head.
        num_kv_heads: key and value heads; `num_heads` by default.
        v_head_dim: size of a value head; `head_dim` by default.
        window: the most keys that a token attends to; all by default.
        chunked: whether the window is a fixed block of the sequence (Llama 4) and does not slide.
        kv_projections: 2 for keys and values, 1 if the keys are also the values, 0 if both come from an earlier layer.
        gate_dim: outputs of a projection that gates the result (Qwen3-Next).
        output_dim: width of the result; the model's by default.
    """

    num_heads: int
    head_dim: int
    num_kv_heads: int | None = None
    v_head_dim: int | None = None
    window: int | None = None
    chunked: bool = False
    kv_projections: int = 2
    gate_dim: int = 0
    output_dim: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "num_kv_heads", self.num_kv_heads or self.num_heads)
        if self.num_heads % (self.num_kv_heads or 1):
            raise ValueError(f"num_kv_heads={self.num_kv_heads} does not divide num_heads={self.num_heads}")
        if self.chunked and not self.window:
            raise ValueError("chunked=True needs window")
        if self.kv_projections > 2:
            raise ValueError(f"kv_projections must be 0, 1 or 2, got {self.kv_projections}")

    def work(self, width: int) -> Iterator[Work]:
        heads, key, value = self.num_heads, self.head_dim, self.v_head_dim or self.head_dim
        keys_and_values = (self.num_kv_heads or heads) * sum((key, value)[: self.kv_projections])
        yield projections(width * (heads * key + keys_and_values + self.gate_dim))
        yield projections(heads * value * (self.output_dim or width))
        yield scores(heads * (key + value), Keys(self.window, self.chunked))


class LatentAttention(Sublayer):
    """Attention whose keys and values are expanded from a low-rank latent (DeepSeek-V2).

    Attributes:
        num_heads, chunked, gate_dim: as for `Attention`.
        kv_lora_rank: size of the latent.
        qk_nope_head_dim: size of the part of a key that is expanded from the latent.
        qk_rope_head_dim: size of the rotary part, which all heads share.
        v_head_dim: size of a value head.
        q_lora_rank: rank of the query projection; full by default.
        window: the most keys that a token attends to: a sliding window, or those that an `Indexer` selects.
    """

    num_heads: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    q_lora_rank: int = 0
    window: int | None = None
    chunked: bool = False
    gate_dim: int = 0

    def work(self, width: int) -> Iterator[Work]:
        heads, plain, rotary, value = self.num_heads, self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim
        yield _queries(width, self.q_lora_rank, heads * (plain + rotary))
        yield projections(width * rotary + self.kv_lora_rank * (width + heads * (plain + value)))
        yield projections(width * (self.gate_dim + heads * value))
        yield scores(heads * (plain + rotary + value), Keys(self.window, self.chunked))


class CompressedAttention(Sublayer):
    """Attention to a sliding window and to pooled earlier tokens, with one head that is key and value (DeepSeek-V4).

    Attributes:
        num_heads, head_dim: as for `Attention`.
        q_lora_rank: rank of the query projection.
        o_groups: groups of heads in the output projection.
        o_lora_rank: rank of each group's output projection.
        window: recent tokens that a token attends to.
        tokens_per_key: tokens that are pooled into one key. Without it, there is only the window.
        top_k: pooled keys that an `Indexer` selects; all by default. With it, the pools overlap.
    """

    num_heads: int
    head_dim: int
    q_lora_rank: int
    o_groups: int
    o_lora_rank: int
    window: int
    tokens_per_key: int = 0
    top_k: int | None = None

    def work(self, width: int) -> Iterator[Work]:
        all_heads = self.num_heads * self.head_dim
        yield _queries(width, self.q_lora_rank, all_heads)
        yield projections(width * self.head_dim + self.o_lora_rank * (all_heads + self.o_groups * width))
        yield scores(2 * all_heads, Keys(self.window))
        if self.tokens_per_key:
            pools = 2 if self.top_k else 1
            yield projections(pools * 2 * width * self.head_dim)  # Each pool has values and their weights.
            reach = self.top_k and self.top_k * self.tokens_per_key
            yield scores(2 * all_heads, Keys(reach, tokens_per_key=self.tokens_per_key))


class Indexer(Sublayer):
    """Scores every key cheaply, to select those that a sparse attention attends to (DeepSeek-V3.2).

    Attributes:
        num_heads, head_dim: as for `Attention`. The query heads share one key head.
        q_lora_rank: size of what its queries are projected from, which is usually the attention's query latent.
        skipped_up_to: the length up to which a document needs no selection, so that the indexer does not run.
        tokens_per_key: tokens that are pooled into one key.
        key_projections: projections of size `head_dim` that make its keys and their pooling weights.
        trained: whether it has a backward pass. With frozen weights it never has one.
        weighs_heads: whether the heads' scores are summed, with weights that depend on the token.
    """

    num_heads: int
    head_dim: int
    q_lora_rank: int
    skipped_up_to: int = 0
    tokens_per_key: int = 1
    key_projections: int = 1
    trained: bool = True
    weighs_heads: bool = True

    def work(self, width: int) -> Iterator[Work]:
        queries, weighed = self.num_heads * self.head_dim, self.num_heads * self.weighs_heads
        weights = projections(self.q_lora_rank * queries + width * (self.key_projections * self.head_dim + weighed))
        per_key = scores(queries + weighed, Keys(tokens_per_key=self.tokens_per_key))
        # No gradient flows through a selection, so only its own weights call for a backward pass.
        for work in weights, per_key:
            yield work._replace(longer_than=self.skipped_up_to, passes=3 if self.trained else 1, frozen_passes=1)


def _queries(width: int, rank: int, size: int) -> Work:
    return projections(rank * (width + size) if rank else width * size)
