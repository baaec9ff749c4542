"""Registering jaxloss's dataclasses as pytrees."""

from typing import Any

import jax


def register(cls: type, data: tuple[str, ...], static: tuple[str, ...] = ()) -> None:
    """Like ``jax.tree_util.register_dataclass``, but with the class as part of the structure.

    JAX takes two dataclasses with the same fields for one structure, so ``jit`` would run a mean's formula on a sum.
    """
    keys = tuple(map(jax.tree_util.GetAttrKey, data))

    def flatten(node: Any) -> tuple[list, tuple]:
        return [getattr(node, name) for name in data], (cls, *(getattr(node, name) for name in static))

    def flatten_with_keys(node: Any) -> tuple[list, tuple]:
        children, structure = flatten(node)
        return list(zip(keys, children, strict=True)), structure

    def unflatten(structure: tuple, children: Any) -> Any:
        return cls(*children, *structure[1:])

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
