"""What every implementation of the router statistics is asked for, and what it answers."""

from typing import Literal, NamedTuple, TypeAlias

import jax

Score: TypeAlias = Literal["softmax", "sigmoid"]
Implementation: TypeAlias = Literal["pallas", "xla", "interpret"] | None
IMPLEMENTATIONS = (None, "pallas", "xla", "interpret")


class Request(NamedTuple):
    """Which statistics to gather in one pass over the logits."""

    score: Score | None = None
    top_k: int | None = None
    z: bool = False


class Tokens(NamedTuple):
    """Arrays with one row per token. Their leading dimensions are groups of tokens that are summed apart."""

    logits: jax.Array  # [*groups, *tokens, experts]
    mask: jax.Array | None = None  # [*groups, *tokens, 1], boolean
    choices: jax.Array | None = None  # [*groups, *tokens, top_k], int32: counted in place of the top-k


class Statistics(NamedTuple):
    """Sums over each group's unmasked tokens; ``None`` where they were not requested."""

    probabilities: jax.Array | None = None  # [*groups, experts]
    counts: jax.Array | None = None  # [*groups, experts], int32
    z: jax.Array | None = None  # [*groups, 1]: logsumexp²
