"""Taking a device's tokens through a `Task`, a chunk at a time, and its gradients through the other two matmuls.

Tokens have two axes here, ``[blocks, tokens]``. A chunk takes as many from each block, and none leaves its block.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxloss.core.types import Axes
from jaxloss.ops.head import formulas, tasks
from jaxloss.ops.head.contract import HeadInputs, HeadRequest, HeadResults, TokenInputs, result_types
from jaxloss.ops.head.divergence import DivergenceTask
from jaxloss.ops.head.matmuls import Matmuls
from jaxloss.ops.head.tasks import Task
from jaxloss.ops.op import Site


def run(
    request: HeadRequest, site: Site, inputs: HeadInputs, make_matmuls: Callable[..., Matmuls] = Matmuls
) -> HeadResults:
    """The head on one device's shard."""
    shape = inputs.tokens.weights.shape
    in_step = sum(site.split.values(), ()) if site.split["vocab"] else ()
    tokens = jax.tree.map(lambda x: x.reshape(1, math.prod(shape), *x.shape[len(shape) :]), inputs.tokens)
    results = run_on_blocks(request, site, inputs._replace(tokens=tokens), make_matmuls, in_step)
    parts = range(len(request.gradient_parts))
    d_kernel, d_bias = jax.tree.map(lambda x: jnp.expand_dims(x, parts), (results.d_kernel, results.d_bias))
    per_token = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[2:]), results.tokens)
    return results._replace(tokens=per_token, d_kernel=d_kernel, d_bias=d_bias)


def run_on_blocks(
    request: HeadRequest, site: Site, inputs: HeadInputs, make_matmuls: Callable[..., Matmuls], in_step: Axes
) -> HeadResults:
    """Every device along the axes `in_step` runs as many chunks, as it must if they hold collectives."""
    matmuls = make_matmuls(inputs.projection, request, site)
    tokens = inputs.tokens._replace(hidden=inputs.tokens.hidden.astype(matmuls.form.dtype))
    blocks, length = tokens.weights.shape
    size = -(-max(matmuls.chunk_size(blocks * length), 1) // blocks)
    is_lone = not jax.export.is_symbolic_dim(length) and length <= size
    # Where XLA chooses the shardings, a backward pass might be split unlike the forward pass that kept its odds.
    keeps_odds = is_lone and request.kept_shape is not None and not site.target.auto_axes

    if inputs.teacher:
        task: Task = DivergenceTask(matmuls, make_matmuls(inputs.teacher, request, site), tokens)
    elif request.task == "cross_entropy":
        task = tasks.CrossEntropyTask(matmuls, tokens)
    elif request.task == "statistics":
        task = tasks.StatisticsTask(matmuls, tokens, keeps_odds)
    else:
        task = tasks.BackwardTask(matmuls, tokens, inputs.odds if keeps_odds else None)

    if is_lone and not matmuls.skips_rows:  # nothing is gained if the active tokens come first
        chunk = formulas.only_where(task.active, task.tokens)
        return _as_parts(task, _add_chunk(task, chunk, jnp.int32(task.active.size), HeadResults(), 0))
    return _as_parts(task, _active_tokens_first(task, size, is_lone, in_step))


def _active_tokens_first(task: Task, size: int, is_lone: bool, in_step: Axes) -> HeadResults:
    """Moves the active tokens to the front of each block, and runs as many chunks of `size` as they fill."""
    blocks, length = task.active.shape
    room = length + size if jax.export.is_symbolic_dim(length) else size * max(-(-length // size), 1)
    own, running = lax.broadcasted_iota(jnp.int32, (blocks, length), 1), jnp.cumsum(task.active, 1, jnp.int32)
    # An index beyond an array's end reads zeros and writes nothing.
    counts, places = running[:, -1:].sum(1, jnp.int32), jnp.where(task.active, running - 1, room + own)
    order = _in_each_block(_write, jnp.full((blocks, room), length, jnp.int32), places, own)

    def run_chunk(index: jax.Array | int, before: HeadResults) -> HeadResults:
        rows = lax.dynamic_slice_in_dim(order, index * size, size, axis=1)
        chunk = jax.tree.map(lambda x: _in_each_block(_read, x, rows), task.tokens)
        # One row always runs, so that a kernel writes the gradients even when nothing counts.
        return _add_chunk(task, chunk, jnp.clip(counts[0] - index * size, 1, size), before, index)

    def append_chunk(index: jax.Array, before: HeadResults) -> HeadResults:
        results = run_chunk(index, before)
        append = functools.partial(lax.dynamic_update_slice_in_dim, start_index=index * size, axis=1)
        return results._replace(tokens=jax.tree.map(append, before.tokens, results.tokens))

    if is_lone:
        results = run_chunk(0, HeadResults())
    else:
        chunks = (counts.max() + size - 1) // size
        chunks = lax.pmax(chunks, in_step) if in_step else chunks
        least = 1 if task.matmuls.skips_rows else 0  # the first chunk overwrites a gradient that starts as garbage
        results = lax.fori_loop(jnp.int32(0), jnp.maximum(chunks, least), append_chunk, _blank(task, order.shape))
    return results._replace(tokens=jax.tree.map(lambda x: _in_each_block(_read, x, places), results.tokens))


def _blank(task: Task, shape: tuple[int, ...]) -> HeadResults:
    """The results before the first chunk, with room for tokens of `shape`."""
    matmuls, wanted = task.matmuls, task.request.gradients
    allocate = lax.empty if matmuls.skips_rows else jnp.zeros
    types = result_types(task.request, HeadInputs(task.tokens, matmuls.projection)).tokens
    return HeadResults(
        jax.tree.map(lambda x: allocate((*shape, *x.shape[2:]), x.dtype), types),
        d_kernel=allocate(matmuls.kernel.shape, matmuls.sums) if wanted.kernel else None,
        d_bias=jnp.zeros(matmuls.columns, matmuls.sums) if wanted.bias else None,
    )


def _add_chunk(task: Task, chunk: TokenInputs, count: jax.Array, before: HeadResults, index: ArrayLike) -> HeadResults:
    """The results of the tokens in chunk `index`, and the gradients of the projection up to that chunk."""
    matmuls, wanted, shape = task.matmuls, task.request.gradients, chunk.weights.shape
    chunk = jax.tree.map(lambda x: x.reshape(math.prod(shape), *x.shape[2:]), chunk)
    (found, _, d_kernel, d_bias, odds), d_logits = task.outcome(matmuls.logits(chunk, count))
    if d_logits:
        rows, scale = d_logits.rows, jnp.ones_like(chunk.weights) if d_logits.scale is None else d_logits.scale
        if wanted.hidden:
            found = found._replace(d_hidden=scale[:, None] * matmuls.hidden_gradient(rows, count))
        if wanted.kernel:
            scaled = (scale[:, None] * chunk.hidden.astype(matmuls.sums)).astype(matmuls.backward)
            d_kernel = matmuls.kernel_gradient(scaled, rows, count, before.d_kernel, index)
        if wanted.bias:
            d_bias = matmuls.bias_gradient(scale, rows, count) + (0 if before.d_bias is None else before.d_bias)
    return HeadResults(jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), found), None, d_kernel, d_bias, odds)


def _as_parts(task: Task, results: HeadResults) -> HeadResults:
    """The chunks' `results` without their padding, as parts that add up over the shards of the vocabulary."""
    matmuls, (tokens, loss, d_kernel, d_bias, odds) = task.matmuls, results
    tokens = matmuls.vocabulary.on_first_shard(tokens._replace(d_hidden=None))._replace(d_hidden=tokens.d_hidden)
    if tokens.losses is not None:
        loss = formulas.with_coefficients(tokens.losses, task.tokens.coefficients).sum()
    if d_kernel is not None:
        d_kernel = lax.slice(d_kernel, (0, 0), matmuls.projection.kernel.shape).astype(matmuls.sums)
    d_bias = None if d_bias is None else d_bias[: matmuls.vocabulary.width]
    return task.finished(HeadResults(tokens, loss, d_kernel, d_bias, odds))


def _in_each_block(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    return function(*(x[0] for x in arrays))[None] if len(arrays[0]) == 1 else jax.vmap(function)(*arrays)


def _read(x: jax.Array, rows: jax.Array) -> jax.Array:
    return x.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _write(x: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    return x.at[rows].set(values, mode="drop", unique_indices=True, wrap_negative_indices=False)
