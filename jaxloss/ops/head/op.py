"""The head's operation, and which implementation of it runs where."""

import dataclasses
import functools
from typing import ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxloss.core import mesh
from jaxloss.core.types import Axes, PyTree
from jaxloss.ops import mapping, partition
from jaxloss.ops.head import blocks, chunked, contract, matmuls, reference, shards
from jaxloss.ops.head.contract import Derivatives, ForOperands, HeadInputs, HeadProjection, HeadRequest, HeadResults
from jaxloss.ops.head.vocabulary import Vocabulary
from jaxloss.ops.op import Implementation, Op, Site, has_work, tangent_of
from jaxloss.ops.partition import Split
from jaxloss.ops.primitive import apply

_WithTangents: TypeAlias = tuple[HeadResults, HeadResults]
_TangentInputs: TypeAlias = tuple[HeadInputs, ForOperands[jax.Array | None]]


def _run_kernel(op: "HeadOp", site: Site, inputs: HeadInputs) -> HeadResults:
    from jaxloss.ops.head.mosaic_gpu import KernelMatmuls  # importing Pallas is slow
    from jaxloss.ops.mosaic import Mosaic

    mosaic = Mosaic.on(site.target, op.implementation, tensor_cores=True)
    if inputs.tokens.hidden.size == 0:  # there is nothing to launch
        return chunked.run(op.request, site, inputs)
    return chunked.run(op.request, site, inputs, functools.partial(KernelMatmuls, mosaic))


def _kernel_suits(op: "HeadOp", site: Site, inputs: HeadInputs) -> bool:
    if site.target.generation != 9 or kernel_obstacle(op.request, inputs.projection.form.dtype):
        return False
    # It would gather a column for every label, and the top classes would take it a second matmul.
    return has_work(site, inputs.tokens.hidden) and inputs.tokens.labels.shape[-1] == 1 and not op.request.top_k


def kernel_obstacle(request: HeadRequest, dtype: np.dtype) -> str | None:
    """Why the kernel cannot answer `request`, on any GPU."""
    if request.task == "divergence":
        return "does not compute divergences"
    return None if dtype == jnp.bfloat16 else f"needs dtype=jnp.bfloat16 and not {dtype}"


@dataclasses.dataclass(frozen=True)
class HeadOp(Op):
    """From `HeadInputs` to the `HeadResults` that a `HeadRequest` asks for."""

    implementations: ClassVar[tuple[Implementation, ...]] = (
        Implementation("pallas", _run_kernel, _kernel_suits, needs_shards=True, vmap=mapping.one_by_one),
        Implementation("xla", lambda op, site, inputs: chunked.run(op.request, site, inputs), needs_shards=True),
        Implementation("xla", lambda op, site, inputs: blocks.run(op.request, site, inputs)),
        Implementation("interpret", _run_kernel, vmap=mapping.one_by_one),
    )

    request: HeadRequest
    vocab_axes: Axes = ()
    is_derivative: bool = False
    """Whether it is part of a derivative, and so has none of its own."""

    def result_types(self, inputs: HeadInputs) -> HeadResults:
        return contract.result_types(self.request, inputs)

    def dims(self, inputs: HeadInputs) -> tuple[PyTree, PyTree]:
        own, teacher = _projection_dims(inputs.projection), inputs.teacher and _projection_dims(inputs.teacher)
        per_token = inputs.tokens, contract.result_types(self.request, inputs).tokens
        tokens, results = jax.tree.map(lambda x: "..." + " _" * (x.ndim - inputs.tokens.weights.ndim), per_token)
        return (
            HeadInputs._make([tokens, own, teacher, "... _ _"]),
            HeadResults._make([results, "", f"... {own.kernel}", f"... {own.bias}", "... _ _"]),
        )

    def manual_split(self) -> Split:
        return {"vocab": self.vocab_axes}

    def treats_tokens_apart(self) -> bool:
        return self.request.task == "statistics" and not self.request.kept_shape

    def flops(self, inputs: HeadInputs) -> int:
        products = (inputs.odds is None) + self.request.gradients.hidden + self.request.gradients.kernel
        teacher = inputs.teacher.kernel.size if inputs.teacher else 0
        return 2 * inputs.tokens.weights.size * (products * inputs.projection.kernel.size + teacher)

    def jvp(self, inputs: HeadInputs, tangents: HeadInputs) -> _WithTangents:
        if self.is_derivative:
            raise TypeError(
                "The fused heads have first derivatives only. cross_entropy, on the full logits, has all. If this is "
                "jax.grad of a step's loss, as in Flax's DynamicScale, scale the loss inside the step instead: return "
                "`scale * term` from loss_fn, and divide the step's loss and gradient by scale."
            )
        refuse_option_gradients(tangents.tokens, *(x.options for x in (tangents.projection, tangents.teacher) if x))
        request = self.request._replace(gradients=ForOperands(*(t is not None for t in tangents.operands)))
        if not any(request.gradients) and tangents.tokens.coefficients is None:
            return apply(self, inputs), HeadResults()
        return (self._statistics_jvp if request.task == "statistics" else self._loss_jvp)(request, inputs, tangents)

    def _loss_jvp(self, request: HeadRequest, inputs: HeadInputs, tangents: HeadInputs) -> _WithTangents:
        """A scalar's gradient is known up to a factor in the forward pass, which spares computing the logits twice."""
        coefficients = tangents.tokens.coefficients
        every_token = request.every_token or coefficients is not None
        results = self._with_gradients(request._replace(every_token=every_token), inputs)
        products = jax.tree.leaves(jax.tree.map(_inner_product, results.gradients, tangents.operands))
        if coefficients is not None and results.tokens.losses is not None:
            products.append(_inner_product(results.tokens.losses, coefficients))
        values = HeadResults(results.tokens._replace(d_hidden=None), results.loss)
        return values, HeadResults(loss=functools.reduce(jnp.add, products))

    def _statistics_jvp(self, request: HeadRequest, inputs: HeadInputs, tangents: HeadInputs) -> _WithTangents:
        obstacle = kernel_obstacle(request, inputs.projection.form.dtype)
        largest = matmuls.FULL_CHUNK if obstacle else matmuls.lone_chunk(inputs.tokens.hidden.shape[-1])
        forward = self.request._replace(kept_shape=shards.room_for_odds(request, inputs, largest))
        backward = request._replace(task="backward", top_k=None, kept_shape=forward.kept_shape)
        results = apply(HeadOp(self.implementation, forward, self.vocab_axes, is_derivative=True), inputs)
        tokens = inputs.tokens._replace(statistics=mesh.psum(results.tokens.statistics, self.vocab_axes))
        linear = _HeadTangent(self.implementation, backward, self.vocab_axes, is_derivative=True)
        found = apply(linear, (inputs._replace(tokens=tokens, odds=results.odds), tangents.operands))
        statistics = results.tokens.statistics._replace(log_total=None, **found._asdict())
        return HeadResults(results.tokens), HeadResults(contract.TokenResults(statistics=statistics))

    def _with_gradients(self, request: HeadRequest, inputs: HeadInputs) -> HeadResults:
        request = request._replace(gradient_parts=shards.gradient_parts(inputs))
        results = apply(HeadOp(self.implementation, request, self.vocab_axes, is_derivative=True), inputs)
        return shards.with_unreduced_gradients(results, request.gradient_parts)


def _run_tangent(op: HeadOp, site: Site, pair: _TangentInputs) -> Derivatives:
    (inputs, tangents), request, form = pair, op.request, pair[0].projection.form
    vocabulary = Vocabulary(inputs.projection.classes, site.split["vocab"], indexable=False)
    labels, options = inputs.tokens.labels, inputs.projection.options.for_tokens(inputs.tokens, form.sums)
    some_label = jnp.where(labels < 0, labels.max(-1, keepdims=True), labels)

    def statistics(hidden: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> Derivatives:
        kernel, bias, *_ = matmuls.without_padding(HeadProjection(kernel, bias, form), request.vocab_size, vocabulary)
        logits = matmuls.multiply(hidden, kernel, form, request.precision)
        if bias is not None:
            logits += jnp.expand_dims(bias.astype(form.sums), range(logits.ndim - 1))
        found = reference.statistics(request, logits, some_label, options, vocabulary)[0]
        return reference.masked(_differentiable(found), labels, inputs.tokens.weights)

    return vocabulary.on_first_shard(tangent_of(statistics, inputs.operands, tangents))


class _HeadTangent(HeadOp):
    """The statistics' tangent. Reverse mode transposes it to its `request`; forward mode takes the full logits."""

    implementations = (Implementation(None, _run_tangent),)  # `implementation` is kept for the backward pass

    def result_types(self, inputs: PyTree) -> PyTree:
        return _differentiable(inputs[0].tokens.statistics)

    def dims(self, inputs: PyTree) -> tuple[PyTree, PyTree]:
        saved = super().dims(inputs[0])[0]
        return (saved, saved.operands), _differentiable(saved.tokens.statistics)

    def flops(self, inputs: PyTree) -> int:
        return super().flops(inputs[0]._replace(odds=None))

    def transpose(self, inputs: _TangentInputs, cotangents: Derivatives) -> PyTree:
        saved = inputs[0]._replace(tokens=inputs[0].tokens._replace(cotangent=cotangents))
        return None, self._with_gradients(self.request, saved).gradients


def refuse_option_gradients(tokens: contract.TokenInputs, *options: contract.Options) -> None:
    """Given tangents, with ``None`` for zeros."""
    options += (contract.Options(temperature=tokens.temperatures),)
    if names := {name: None for each in options for name, t in each._asdict().items() if t is not None}:
        raise TypeError(f"{' and '.join(names)} cannot be differentiated: wrap the value in jax.lax.stop_gradient.")


def _projection_dims(projection: HeadProjection) -> HeadProjection:
    return HeadProjection._make([" ".join(projection.form.oriented("_", "vocab")), "vocab", projection.form, ""])


def _differentiable(found: contract.SoftmaxStatistics) -> Derivatives:
    return Derivatives(found.log_probs, found.log_normalizer, found.entropy)


def _inner_product(gradient: jax.Array, tangent: jax.Array) -> jax.Array:
    """Its transpose gives the `gradient` as a cotangent must be: for a ``reduced`` parameter, still ``unreduced``."""
    total = (partition.sharded_like(gradient, jax.typeof(tangent).to_ct_aval()) * tangent.astype(gradient.dtype)).sum()
    sharding = jax.typeof(total).sharding
    return jax.reshard(total, sharding.update(spec=jax.P())) if sharding.spec.unreduced else total
