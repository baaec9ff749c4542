"""What every implementation of the router statistics is asked for, and what it answers."""

from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxloss.core.checks import accumulation_dtype

Score: TypeAlias = Literal["softmax", "sigmoid"]
Implementation: TypeAlias = Literal["pallas", "xla", "interpret"] | None


class Request(NamedTuple):
    """Which statistics to gather in one pass over the logits."""

    score: Score | None = None
    top_k: int | None = None
    z: bool = False


class Tokens(NamedTuple):
    """Arrays with one row per token. Their leading dimensions are groups of tokens that are summed apart."""

    logits: jax.Array  # [*groups, *tokens, experts]
    mask: jax.Array | None = None  # [*groups, *tokens, 1], boolean
    choices: jax.Array | None = None  # [*groups, *tokens, top_k], int32: counted when no top_k is requested


class Statistics(NamedTuple):
    """Sums over each group's unmasked tokens; ``None`` where they were not requested."""

    probabilities: jax.Array | None = None  # [*groups, experts]
    counts: jax.Array | None = None  # [*groups, experts], int32
    z: jax.Array | None = None  # [*groups, 1]: logsumexp²


def sum_dtype(dtype: np.dtype) -> np.dtype:
    """Floats and integers are summed in 32 bits or more."""
    if jnp.issubdtype(dtype, jnp.floating):
        return accumulation_dtype(dtype)
    return dtype if dtype.itemsize >= 4 else np.dtype(np.int32)
