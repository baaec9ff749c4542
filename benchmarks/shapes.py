"""The sizes of real models, which the benchmarks and the tests share."""

from typing import NamedTuple


class Head(NamedTuple):
    """An output head, whose kernel is ``[width, vocab]``."""

    width: int
    vocab: int


class Router(NamedTuple):
    experts: int
    top_k: int


class Decoder(NamedTuple):
    """A dense transformer whose MLP is four times as wide as the model."""

    layers: int
    heads: int
    width: int
    vocab: int


HEADS = {
    "Pythia-14M": Head(128, 50_304),
    "SmolLM2-135M": Head(576, 49_152),
    "GPT-2": Head(768, 50_257),
    "Gemma 3 270M": Head(640, 262_144),
    "Qwen3-0.6B": Head(1024, 151_936),
    "TinyLlama 1.1B": Head(2048, 32_000),
    "Gemma 2 2B": Head(2304, 256_000),
    "Llama 3 8B": Head(4096, 128_256),
}

ROUTERS = {
    "Mixtral 8x7B": Router(8, 2),
    "gpt-oss-20b": Router(32, 4),
    "Qwen1.5-MoE-A2.7B": Router(60, 4),
    "DeepSeek-V2-Lite": Router(64, 6),
    "Qwen3-30B-A3B": Router(128, 8),
    "DeepSeek-V2": Router(160, 6),
    "DeepSeek-V3": Router(256, 8),
    "Kimi K2": Router(384, 8),
    "Qwen3-Next": Router(512, 10),
}

DECODERS = {
    "Pythia-14M": Decoder(6, 4, *HEADS["Pythia-14M"]),
    "GPT-2": Decoder(12, 12, *HEADS["GPT-2"]),
}
