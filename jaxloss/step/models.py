"""What a step differentiates: a pytree of parameters, or a Flax NNX module with state of its own."""

import sys
from collections.abc import Callable
from typing import Any

import jax


class Model:
    """Parameters to differentiate, and state that a call may change. A plain pytree has no such state."""

    state: Any = ()
    rewrites_params = False
    """Whether a call may have assigned to a parameter."""

    def __init__(self, params: Any) -> None:
        self.params = params

    def call(
        self, function: Callable[[Any], Any], params: Any, state: Any, own_key: Callable[[jax.Array], jax.Array]
    ) -> tuple[Any, Any, Any]:
        """`function` of the model, then its state and its parameters after the call.

        `own_key` turns a key into one for this micro-batch and shard.
        """
        return function(params), state, ()

    def commit(self, state: Any, params: Any, untracked_axes: Any) -> None:
        """Write the step's changes back to the caller's object."""


def as_model(params: Any, wrt: Any) -> Model:
    # Nobody can hold a module without having imported NNX, and on some versions of JAX that import fails.
    if nnx := sys.modules.get("flax.nnx"):
        nodes = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, nnx.Module))
        if any(isinstance(node, nnx.Module) for node in nodes):
            from jaxloss.step.nnx_model import NnxModel

            return NnxModel(params, nnx.Param if wrt is None else wrt)
    if wrt is not None:
        raise TypeError(
            f"wrt selects variables of a Flax NNX module, but params is a {type(params).__name__}. Pass frozen "
            "parameters after the batch instead."
        )
    return Model(params)
