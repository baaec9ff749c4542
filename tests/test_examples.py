"""Every example, run as a user runs it."""

import dataclasses
import importlib
import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxloss

ROOT = Path(__file__).parents[1]
STEPS = 3
PRINTED = 2e-5  # two numbers that agree to 1e-5, each printed with five decimals


def run(script, *args, devices=1, cwd=None):
    env = {
        "PYTHONPATH": str(ROOT),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # compiling is most of these short runs
        "HF_HUB_OFFLINE": "1",
        "PYTHONUTF8": "1",
    }
    command = [sys.executable, ROOT / "examples" / script, *map(str, args)]
    result = subprocess.run(command, env=os.environ | env, cwd=cwd, capture_output=True, encoding="utf-8", timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def logged(name, output):
    values = np.array(re.findall(rf"step +\d+ .*\b{name} (-?[\d.]+)", output), float)
    assert values.size, output
    return values


def cells(line):
    return re.split(r" {2,}", line.strip())


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


@pytest.fixture
def run_here(example, monkeypatch, capsys, tmp_path):
    """Runs a script that needs one device in this process, which spares importing JAX and Flax again."""

    def run_main(script, options):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [script, *options.split()])
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            example(script).main()
        return capsys.readouterr().out

    return run_main


@pytest.fixture(scope="module")
def same_curve(tmp_path_factory):
    """The rows of its table, and the folder that it ran in."""
    folder = tmp_path_factory.mktemp("same_curve")
    _, header, _, *rows = run("same_curve.py", "--steps", STEPS, "--cuts", "4x2", cwd=folder).splitlines()
    table = [dict(zip(cells(header), cells(row), strict=True)) for row in rows[: rows.index("")]]
    return {(row["method"], row["devices × micro-batches"]): row for row in table}, folder


@pytest.fixture(scope="module")
def true_last_loss(same_curve):
    """From the run on one device that uses nothing of jaxloss."""
    return float(same_curve[0]["mean of means", "1 × 1"]["last loss"])


def test_only_jaxloss_keeps_the_curve(same_curve, example):
    table, folder = same_curve
    ours, usual = table["jaxloss", "4 × 2"], table["mean of means", "4 × 2"]
    for gap in ("curve gap", "weight gap"):
        assert float(ours[gap]) < 1e-5
        assert float(usual[gap]) > 1e-2
    flops = jaxloss.compute_flops_per_token(example("model").CONFIG, example("data").ROW_LENGTH)
    assert float(ours["GFLOP/s"]) == pytest.approx(float(ours["tokens/s"]) * flops / 1e9, abs=0.051)
    assert (folder / "loss_curves.png").read_bytes().startswith(b"\x89PNG")


def test_linen_step_follows_the_one_device_curve(true_last_loss):
    output = run("linen_step.py", "--steps", STEPS, devices=4)
    loss, lm, balance = (logged(name, output) for name in ("loss", "lm", "balance"))
    assert loss[-1] == pytest.approx(true_last_loss, abs=PRINTED)
    assert loss == pytest.approx(lm + 0.01 * balance, abs=PRINTED)


@pytest.mark.slow
def test_two_processes_follow_the_one_device_curve(true_last_loss):
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", 2]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda i: run("multi_host.py", "--steps", STEPS, *cluster, "--process-id", i), (0, 1))
    assert (logged("tokens here", first) != logged("tokens here", second)).any()
    assert logged("loss", first).tolist() == logged("loss", second).tolist()
    assert logged("loss", first)[-1] == pytest.approx(true_last_loss, abs=PRINTED)
    assert "on 2 devices" in first


@pytest.mark.slow
def test_nnx_step_logs_the_same_on_any_mesh():
    alone, split = (run("nnx_step.py", "--steps", STEPS, devices=devices) for devices in (1, 4))
    assert re.match(r"mesh 2 × 2, .*\(None, 'model'\)", split)
    for name in ("loss", "lm", "balance", "router_z", "accuracy"):
        assert logged(name, split) == pytest.approx(logged(name, alone), abs=PRINTED)
    assert (np.diff(logged("loss", split)) < 0).all()
    loads = [np.array(re.findall(r"([\d.]+)%", output), float).reshape(STEPS, -1) for output in (alone, split)]
    assert loads[0].tolist() == loads[1].tolist()
    assert loads[0].sum(1) == pytest.approx(100, abs=0.2)


@pytest.mark.parametrize("gated_mlp", [False, True])
def test_flops_are_the_models_matmuls_without_the_idle_experts(example, gated_mlp):
    model, length = example("model"), example("data").ROW_LENGTH
    config = dataclasses.replace(model.CONFIG, gated_mlp=gated_mlp)
    tokens = np.zeros((1, length), np.int32)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        params = model.initial_state.eval_shape(length, config).params
        executed = jaxloss.count_flops(jax.grad(lambda p: model.forward(p, tokens, config)[0].sum()), params)
    expert = (3 if gated_mlp else 2) * config.hidden_size * config.mlp_dim
    idle = 6 * config.num_layers * (config.num_experts - config.num_experts_per_tok) * expert
    assert jaxloss.compute_flops_per_token(config, length) == executed / length - idle


PAIRS = [("a b c", "d"), ("b", "a c d d a"), ("d d a b c a", "b c"), ("", "c a")]
WORDS = ["a", "b", "c", "d", "<|endoftext|>"]
JSON_LINES = "".join(json.dumps({"prompt": prompt, "completion": text}) + "\n" for prompt, text in PAIRS)


def write_tiny_gpt2(folder, width=8, words=WORDS):
    """A random checkpoint with one layer, laid out as on the Hub."""
    safetensors = pytest.importorskip("safetensors.numpy")
    rng = np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    shapes = {"wte.weight": (len(WORDS), width), "wpe.weight": (16, width)}
    for name in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        shapes |= {f"{name}.weight": (width,), f"{name}.bias": (width,)}
    linears = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for name, (inputs, outputs) in linears.items():
        shapes |= {f"h.0.{name}.weight": (inputs * width, outputs * width), f"h.0.{name}.bias": (outputs * width,)}
    weights = {name: rng.normal(0, 0.7, shape).astype(np.float32) for name, shape in shapes.items()}
    safetensors.save_file({f"transformer.{name}": x for name, x in weights.items()}, folder / "model.safetensors")

    config = {"vocab_size": len(WORDS), "n_positions": 16, "n_embd": width, "n_layer": 1, "n_head": 2}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizers = pytest.importorskip("tokenizers", minversion="1.0")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(WORDS[-1:])
    tokenizer.padding = tokenizers.Padding(length=8)  # left by some earlier training, and to be ignored
    tokenizer.save(str(folder / "tokenizer.json"))
    return weights


def textbook_probabilities(weights, text):
    """The distribution of the word after each word of `text`, in float64."""

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(name, x):
        return x @ weights[f"h.0.{name}.weight"] + weights[f"h.0.{name}.bias"]

    def softmax(x):
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    ids = [WORDS.index(word) for word in text.split()]
    x = weights["wte.weight"][ids].astype(float) + weights["wpe.weight"][: len(ids)]
    q, k, v = linear("attn.c_attn", norm("h.0.ln_1", x)).reshape(len(ids), 3, 2, -1).transpose(1, 2, 0, 3)
    scores = np.where(np.tri(len(ids)), q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1]), -np.inf)
    x += linear("attn.c_proj", np.hstack(softmax(scores) @ v))
    h = linear("mlp.c_fc", norm("h.0.ln_2", x))
    x += linear("mlp.c_proj", h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) / 2)
    return softmax(norm("ln_f", x) @ weights["wte.weight"].T)


def textbook_gpt2_loss(weights):
    """The mean loss of the completions of `PAIRS`, one unpadded row at a time."""
    losses = []
    for prompt, completion in PAIRS:
        text = f"{prompt} {completion} <|endoftext|>"
        probabilities, ids = textbook_probabilities(weights, text), [WORDS.index(word) for word in text.split()]
        losses += [-np.log(probabilities[t - 1, ids[t]]) for t in range(max(len(prompt.split()), 1), len(ids))]
    return np.mean(losses)


def saved_weights(folder):
    return importlib.import_module("safetensors.numpy").load_file(folder / "model.safetensors")


def test_finetuning_starts_at_the_textbook_loss_and_saves_a_better_model(run_here, tmp_path):
    before = textbook_gpt2_loss(write_tiny_gpt2(tmp_path))
    (tmp_path / "pairs.jsonl").write_text(JSON_LINES)
    options = f"--model . --pairs pairs.jsonl --batch-size {len(PAIRS)} --steps {STEPS} --learning-rate 0.01 --save new"
    output = run_here("finetune_gpt2", options)

    full, fused = logged("loss", output).reshape(2, STEPS)
    assert fused[0] == pytest.approx(before, abs=PRINTED)
    assert fused == pytest.approx(full, abs=PRINTED)
    assert textbook_gpt2_loss(saved_weights(tmp_path / "new")) < fused[-1] < before
    name, seconds, memory = cells(output.splitlines()[-1])
    assert name == "linear_cross_entropy" and float(seconds) > 0 and float(memory) > 0


def test_distillation_lowers_the_textbook_divergence_of_held_out_rows(run_here, tmp_path):
    student, teacher = write_tiny_gpt2(tmp_path / "student"), write_tiny_gpt2(tmp_path / "teacher", width=12)
    words = np.random.default_rng(0).choice(WORDS[:4], 5 * 16 + 7)
    (tmp_path / "text").write_text(" ".join(words))

    def divergence(student):
        rows = " ".join(words[64:80]), " ".join(words[80:])
        p, q = (np.vstack([textbook_probabilities(weights, row) for row in rows]) for weights in (teacher, student))
        return (p * np.log(p / q)).sum(1).mean()

    options = "--model student --teacher teacher --text text --batch-size 2 --steps 6 --learning-rate 0.02 --save new"
    before, _, after = logged("held out", run_here("distil_gpt2", options))
    assert before == pytest.approx(divergence(student), abs=PRINTED)
    assert after == pytest.approx(divergence(saved_weights(tmp_path / "new")), abs=PRINTED)
    assert after < before / 2


def test_grpo_makes_the_answers_likelier_with_one_gradient_under_two_cuts(run_here, tmp_path):
    before = write_tiny_gpt2(tmp_path)
    tasks = {"a b c": "b", "d": "b"}
    lines = [json.dumps({"prompt": prompt, "completion": answer}) for prompt, answer in tasks.items()]
    (tmp_path / "pairs").write_text("\n".join(lines))
    output = run_here("grpo_gpt2", "--model . --pairs pairs --batch-size 64 --steps 20 --learning-rate 0.03 --save new")

    uncut, cut = np.array(re.findall(r"loss (\S+)  gradient norm (\S+)  from uncut (\S+)", output), float)
    assert cut[0] == pytest.approx(uncut[0], abs=PRINTED)
    assert cut[2] < 1e-5 * cut[1]
    assert logged("kl", output)[0] == 0 < logged("kl", output)[-1]
    assert logged("reward", output)[-1] > logged("reward", output)[0] + 0.3
    for prompt, answer in tasks.items():
        old, new = (
            textbook_probabilities(weights, prompt)[-1] for weights in (before, saved_weights(tmp_path / "new"))
        )
        assert old[WORDS.index(answer)] < 0.5 < 0.8 < new[WORDS.index(answer)]


def test_the_reward_checks_the_answer_and_the_end(example):
    pytest.importorskip("tokenizers", minversion="1.0")
    expected = {" Rome.": 1, " Rome\n": 1, " Rome<|endoftext|>": 1, " Rome": 0.5, " Rome at noon.": 0.5, " Paris.": 0}
    assert {text: example("grpo_gpt2").reward(text, " Rome") for text in expected} == expected


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        ("distil_gpt2", "--teacher other", "different vocabularies"),
        ("distil_gpt2", "--teacher . --text empty", "too short: it makes 0 rows"),
        ("grpo_gpt2", "--pairs empty", "holds no pairs"),
        ("grpo_gpt2", "--pairs long", "needs a row of 17 tokens; the model takes 16"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(run_here, tmp_path, script, options, message):
    write_tiny_gpt2(tmp_path)
    write_tiny_gpt2(tmp_path / "other", words=["b", "a", *WORDS[2:]])
    (tmp_path / "empty").touch()
    (tmp_path / "long").write_text(json.dumps({"prompt": "a " * 12, "completion": "b"}))
    with pytest.raises(SystemExit, match=message):
        run_here(script, f"--model . {options}")


def test_another_architecture_is_refused(example, tmp_path):
    pytest.importorskip("safetensors")
    (tmp_path / "config.json").write_text('{"activation_function": "relu"}')
    with pytest.raises(SystemExit, match="activation_function='relu'"):
        example("gpt2").load(tmp_path)


def test_built_in_pairs_fill_many_batches(example):
    pairs = dict(example("pairs").docstring_pairs())
    assert len(pairs) > 100
    assert "median" in pairs["Question: What does the function median of Python's statistics module do?\nAnswer:"]


@pytest.mark.parametrize(("start", "newline", "end"), [("\ufeff", "\n", ""), ("", "\r\n", "\r\n"), ("", "\n", " \n")])
def test_files_read_the_same_however_they_were_saved(example, tmp_path, start, newline, end):
    def saved(text):
        (tmp_path / "file").write_bytes((start + text.replace("\n", newline) + end).encode())
        return tmp_path / "file"

    assert example("pairs").read_pairs(saved(JSON_LINES)) == PAIRS
    rows = [prompt + completion for prompt, completion in example("data").text_pairs(saved("café  noir\n" + "x" * 90))]
    assert rows == ["café noir".encode(), b"x" * 80, b"x" * 10]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read .*file"),
        (b"\x89PNG\r\n", "not UTF-8 text"),
        (JSON_LINES.encode("utf-16-le"), "NUL bytes"),
        (b"", "too short: it makes 0 rows"),
        (JSON_LINES.encode(), "too short: it makes 4 rows"),
        (JSON_LINES.encode() + b'{"prompt": "a', "line 5 is not one JSON object"),
        (b'\n{"prompt": "a", "completion": 3}', "line 2 must be .*two strings"),
    ],
    ids=["missing", "binary", "utf-16", "empty", "short", "truncated", "wrong type"],
)
def test_bad_files_get_one_line_that_names_the_cause(example, tmp_path, content, message):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(SystemExit, match=rf"^.*{message}.*\Z"):
        example("data").batches(example("pairs").read_pairs(tmp_path / "file"), batch_size=8, steps=1)
