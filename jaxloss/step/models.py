"""The arguments of ``loss_fn`` as arrays: parameters to differentiate, and state that a call may change."""

import sys
from collections.abc import Callable
from typing import TypeAlias

import jax

from jaxloss.core.checks import is_inexact
from jaxloss.core.types import Axes, PyTree

OwnKey: TypeAlias = Callable[[jax.Array], jax.Array]
"""Turns keys into those of one micro-batch on one shard of the batch."""
Places: TypeAlias = dict[int, PyTree]
"""Values for some leaves of a tree, by their positions."""


class Model:
    """What a step is given besides the batch, in which arrays, NNX objects and Equinox modules may mix.

    Attributes:
      params: what is differentiated, arranged like the gradient. An NNX object has become a ``State``, and what is not
        a float array in an Equinox module has become ``None``.
      state: the other variables of the NNX objects in `params`, and all variables of those in the other arguments.
    """

    def __init__(self, params: PyTree, args: tuple, kwargs: dict, rng: jax.Array | None, wrt: object = None) -> None:
        if rng is not None and not hasattr(rng, "dtype"):
            raise TypeError(f"rng is {rng!r}, but must be a key, such as jax.random.key(0).")
        trained, frozen = self._trained, self._frozen = _Tree(params, wrt), _Tree((args, kwargs), wrt=False)
        self.state, self.other_arguments, self._rng = (trained.state, frozen.state), frozen.leaves, rng
        selected = trained.graph.params if trained.graph else {}
        self._places = {i: trained.leaves[i] for i, flag in enumerate(_is_trained(params)) if flag} | selected
        self.params = trained.structure.unflatten(map(self._places.get, range(len(trained.leaves))))
        if wrt is not None and not trained.graph:
            raise TypeError(
                f"wrt selects variables of a Flax NNX module, but params, a {type(params).__name__}, holds none. Pass "
                "frozen parameters after the batch instead."
            )
        if trained.graph and not jax.tree.leaves(self.params if wrt is None else selected):
            raise ValueError(f"wrt={trained.graph.wrt!r} selects none of the module's variables.")
        for path, leaf in jax.tree.leaves_with_path(self.params):
            if not (isinstance(leaf, float | complex) or is_inexact(leaf)):
                raise TypeError(
                    f"params{jax.tree_util.keystr(path)} is of type {getattr(leaf, 'dtype', type(leaf).__name__)}, "
                    "which has no gradient. Pass whatever is not trained after the batch."
                )

    @property
    def assigns_params(self) -> bool:
        """Whether a call may have assigned to a parameter."""
        return self._trained.graph is not None and self._trained.graph.assigns_params

    def call(self, fn: Callable[..., PyTree], params: PyTree, batch: PyTree, state: PyTree, own_key: OwnKey) -> tuple:
        """What `fn` returns for `batch`, the state after it, and the parameters if it may have assigned to them."""
        given = self._by_place(params)
        # The random streams in an nnx.State belong to no module, so nothing advances them.
        keys = {i: jax.tree.map(own_key, x) for i, x in enumerate(self._frozen.leaves) if _is_nnx(x, "RngKey")}
        model, read_model = self._trained.rebuild(given, state[0], own_key)
        (args, kwargs), read_arguments = self._frozen.rebuild(keys, state[1], own_key)
        rng = {} if self._rng is None else {"rng": own_key(self._rng)}
        output = fn(model, batch, *args, **kwargs, **rng)
        (assigned, model_state), (_, argument_state) = read_model(), read_arguments()
        after = map((given | assigned).get, range(len(self._trained.leaves)))
        params = self._trained.structure.unflatten(after) if self.assigns_params else ()
        return output, (model_state, argument_state), params

    def commit(self, state: PyTree, params: PyTree, untracked_axes: Axes, changed: Callable[[], PyTree]) -> None:
        """Write `state`, and any `params`, back to the caller's NNX objects. `changed` flags the leaves of both."""
        # The arguments go first, since a teacher may share variables with the model that has changed them.
        if graph := self._frozen.graph:
            graph.commit({}, state[1], untracked_axes, lambda: changed()[1][1])
        if graph := self._trained.graph:
            assigned = {} if params is None else self._by_place(params)
            graph.commit(assigned, state[0], untracked_axes, lambda: (changed()[0], changed()[1][0]))

    def _by_place(self, params: PyTree) -> Places:
        return {i: x for i, x in enumerate(self._trained.structure.flatten_up_to(params)) if i in self._places}


class _Tree:
    """A pytree whose leaves may be NNX objects."""

    def __init__(self, tree: PyTree, wrt: object) -> None:
        self.tree, self.graph = tree, None
        kinds = ("Pytree", "RngKey") if wrt is False else ("Pytree",)
        self.structure: PyTree
        self.leaves, self.structure = jax.tree.flatten(tree, lambda x: any(_is_nnx(x, kind) for kind in kinds))
        if objects := {i: leaf for i, leaf in enumerate(self.leaves) if _is_nnx(leaf)}:
            from jaxloss.step.nnx_graph import Graph

            self.graph = Graph(objects, wrt)
        self.state: PyTree = self.graph.state if self.graph else ()

    def rebuild(self, given: Places, state: PyTree, own_key: OwnKey) -> tuple[PyTree, Callable[[], tuple]]:
        """The tree for one call, and a function that reads its objects' parameters and state after the call."""
        objects = graph.rebuild(given, state, own_key) if (graph := self.graph) else {}
        new = given | objects
        tree = self.structure.unflatten(new.get(i, leaf) for i, leaf in enumerate(self.leaves)) if new else self.tree
        return tree, lambda: graph.read_back(objects, given, state) if graph else ({}, ())


def _is_trained(params: PyTree) -> list[bool]:
    """For each leaf, whether it is differentiated. A function or a dropout rate in an Equinox module is not."""
    module = getattr(sys.modules.get("equinox"), "Module", ())
    nodes = jax.tree.leaves(params, is_leaf=lambda node: _is_nnx(node) or isinstance(node, module))
    return [not isinstance(node, module) or is_inexact(x) for node in nodes for x in jax.tree.leaves(node, _is_nnx)]


def _is_nnx(node: object, kind: str = "Pytree") -> bool:
    # Nobody can hold a module without having imported its library, and on some versions of JAX importing NNX fails.
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), kind, ()))
