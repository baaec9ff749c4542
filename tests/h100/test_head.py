"""What the compilers make of the output head for an H100."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from h100.gpus import A100, gpus, launches, needs_cuda
from jax import P
from jax.sharding import AxisType, NamedSharding
from lm import textbook
from routes import needs_head_kernel
from support import instructions

import jaxloss
from benchmarks.shapes import HEADS

pytestmark = needs_cuda
MIB, WHOLE = 2**20, (P(), P())


def compiled_for(mesh, function, tokens, model, *, gradient=True, dtype=jnp.bfloat16, specs=WHOLE):
    width, vocab = HEADS[model]
    arrays = [((tokens, width), dtype, specs[0]), ((width, vocab), dtype, specs[1]), ((tokens,), jnp.int32, specs[0])]
    types = [jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec)) for shape, dtype, spec in arrays]
    return jax.jit(jax.value_and_grad(function, (0, 1)) if gradient else function).lower(*types).compile()


def loss(**options):
    return lambda *args: jaxloss.linear_cross_entropy(*args, **options).compute()


def statistics(**options):
    return lambda *args: sum((x**2).sum() for x in jax.tree.leaves(jaxloss.token_statistics(*args, **options)))


def temporary(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def written(compiled, *shape):
    """The opcodes outside fusions that write an array with as many entries as `shape`."""
    found, fused = [], False
    for line in compiled.as_text().splitlines():
        if line.endswith("{") and not line.startswith(" "):
            fused = bool(re.search("fus|wrapped", line.split()[0]))
        elif not fused and (match := re.search(r"%([a-z_]+)\S* = (.*?) (fusion|copy|transpose)\(", line)):
            sizes = (math.prod(map(int, s.split(","))) for s in re.findall(r"\[([\d,]+)\]", match[2]))
            found += [match[1]] * (math.prod(shape) in sizes)
    return found


@needs_head_kernel
@pytest.mark.parametrize(
    ("tokens", "model", "chunk"),
    [
        (8192, "Llama 3 8B", 8192),
        (16_384, "Qwen3-0.6B", 4096),
        pytest.param(2**17, "Gemma 2 2B", 4096, marks=pytest.mark.slow),
    ],
)
def test_the_kernel_copies_neither_the_odds_nor_the_kernel(tokens, model, chunk):
    compiled, (width, vocab) = compiled_for(gpus(1), loss(), tokens, model), HEADS[model]
    assert launches(compiled) == 4  # the second has no rows unless a logit is far above its label's
    assert written(compiled, chunk, vocab) == ["input_scatter_fusion"]  # the labels' entries, in place
    assert written(compiled, width, vocab) == ["loop_convert_fusion"]  # the gradient, scaled by its cotangent
    assert temporary(compiled) <= 2 * vocab * (2 * width + 4096) + 4 * tokens * width * 2


@needs_head_kernel
def test_the_value_alone_stores_no_logits():
    assert temporary(compiled_for(gpus(1), loss(), 8192, "Gemma 2 2B", gradient=False)) < 200 * MIB


@needs_head_kernel
def test_log_probabilities_of_one_chunk_take_three_matmuls_and_no_float32_kernel():
    compiled = compiled_for(gpus(1), statistics(), 4096, "Qwen3-0.6B")
    assert launches(compiled) == 4
    assert "f32[1024,151936]" not in compiled.as_text()


@needs_head_kernel
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(loss(), id="plain", marks=pytest.mark.slow),
        pytest.param(
            lambda x, w, y: loss(bias=w[0], softcap=30.0, temperature=0.7, label_smoothing=0.1, metrics=True)(x, w, y),
            id="every option",
        ),
        pytest.param(statistics(entropy=True, softcap=30.0), id="entropy", marks=pytest.mark.slow),
    ],
)
def test_no_spills_and_only_accesses_that_have_run_on_hardware(function, monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    compiled_for(gpus(1), function, 8000, "GPT-2")
    report = "".join(capfd.readouterr())
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}
    accesses = set(re.findall(r"^\s*(?:@\S+\s+)?((?:ld|st|atom|red|tanh)(?:matrix)?\.(?!param)[\w.]+)", report, re.M))
    # Matrices move only to and from the swizzled staging buffer, whose rows are aligned.
    staged = {"st.shared.v2.b32", *(f"{op}matrix.sync.aligned.m8n8.x4.shared.b16" for op in ("ld", "st"))}
    assert staged <= accesses <= staged | {"ld.global.b32", "ld.b32", "ld.v2.b32", "st.b32"}


@needs_head_kernel
@pytest.mark.parametrize("kind", [AxisType.Auto, pytest.param(AxisType.Explicit, marks=pytest.mark.slow)])
def test_eight_gpus_keep_their_hidden_states(kind):
    compiled = compiled_for(gpus(4, 2, kind=kind), loss(), 32_768, "Qwen3-0.6B", specs=(P("data"), P(None, "context")))
    assert launches(compiled) == 4
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    reduced = instructions(compiled, "all-reduce(?:-start)?")
    assert max(size for size, looped in reduced if looped) <= 4096  # a few numbers per token


@pytest.mark.parametrize(
    ("target", "dtype"), [({"target": A100}, jnp.bfloat16), ({}, jnp.float32)], ids=["A100", "float32"]
)
def test_xla_makes_one_pass_over_a_padded_chunk(target, dtype):
    compiled = compiled_for(gpus(1, **target), loss(), 16_384, "GPT-2", dtype=dtype)
    assert launches(compiled) == 0
    passes = [name for name in written(compiled, 4096, 50_304) if not re.search("gemm|scatter", name)]
    assert len(passes) == 2 and all("reduce" in name for name in passes)  # the second is in the loop that rarely runs


@pytest.mark.parametrize("beta", [0.0, pytest.param(0.5, marks=pytest.mark.slow)])
def test_a_divergence_takes_a_fraction_of_the_full_logits_memory(beta):
    def fused(hidden, kernel, labels):
        teacher = jax.lax.optimization_barrier((hidden, kernel))
        return jaxloss.linear_divergence(hidden, kernel, *teacher, mask=labels >= 0, beta=beta).compute()

    def full(hidden, kernel, labels):
        head = hidden.astype(jnp.float32), kernel.astype(jnp.float32)
        teacher = jax.lax.stop_gradient(jax.lax.optimization_barrier(head))
        return textbook.divergence(head, teacher, (labels >= 0).astype(jnp.float32), beta)

    ours, theirs = (temporary(compiled_for(gpus(1), f, 8192, "Qwen3-0.6B")) for f in (fused, full))
    assert ours < theirs / 8  # more than half of it is the kernel's float32 gradient
