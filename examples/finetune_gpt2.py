"""Fine-tune GPT-2 on prompts and completions with the fused loss, and compare the step with one on full logits."""

import argparse
import shutil
from collections.abc import Callable
from pathlib import Path

import gpt2
import jax
import optax
from data import Batch, Pair, batches
from flax.training.train_state import TrainState
from huggingface_hub import snapshot_download
from model import Params
from options import check_cut, positive, training_parser
from pairs import docstring_pairs, read_pairs
from tabulate import tabulate
from tokenizers import Tokenizer

import jaxloss

HeadLoss = Callable[[jax.Array, jax.Array, jax.Array], jaxloss.PartialLoss]
FILES = ("config.json", "tokenizer.json", "model.safetensors")


def full_logits_cross_entropy(hidden: jax.Array, kernel: jax.Array, labels: jax.Array) -> jaxloss.PartialLoss:
    return jaxloss.cross_entropy(hidden @ kernel, labels)


def train(
    head_loss: HeadLoss, model: gpt2.GPT2, params: Params, data: list[Batch], args: argparse.Namespace
) -> tuple[Params, dict[str, object]]:
    """The trained parameters, and what a step cost."""

    def loss_fn(params: Params, batch: Batch) -> jaxloss.PartialLoss:
        hidden, kernel = model.apply({"params": params}, batch["input_ids"])
        return head_loss(hidden, kernel, jaxloss.shift_labels(batch["labels"]))

    @jax.jit(donate_argnames="state")
    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, jax.Array]:
        loss, grads = jaxloss.value_and_grad(loss_fn, microbatches=args.microbatches)(state.params, batch)
        return state.apply_gradients(grads=grads), loss

    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(args.learning_rate))
    compiled = train_step.lower(state, data[0]).compile()
    meter = jaxloss.ThroughputMeter(world_size=1)
    for step, batch in enumerate(data, 1):
        state, loss = compiled(state, batch)
        meter.update(loss, tokens=batch["mask"].size)
        print(f"{head_loss.__name__}  step {step:3}  loss {loss:.5f}", flush=True)

    return state.params, {
        "loss": head_loss.__name__,
        "seconds per step": data[0]["mask"].size / meter.read().tokens_per_second,
        "temporary MiB": compiled.memory_analysis().temp_size_in_bytes / 2**20,
    }


def find_checkpoint(name: str) -> Path:
    try:
        folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=list(FILES)))
    except (OSError, ValueError) as error:
        raise SystemExit(f"{name} is no folder, and the Hub did not serve it: {' '.join(str(error).split())}") from None
    if missing := [file for file in FILES if not (folder / file).is_file()]:
        raise SystemExit(f"{name} has no {' or '.join(missing)}.")
    return folder


def tokenize(pairs: list[tuple[str, str]], folder: Path) -> list[Pair]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.padding = tokenizer.truncation = None  # checkpoints keep whatever their last training run set
    encode = tokenizer.compile().encode
    # Encoded apart, so that no token straddles the end of the prompt. The last one teaches the model to stop.
    return [(encode(prompt).ids, encode(f"{text}<|endoftext|>").ids) for prompt, text in pairs]


def parse_args() -> argparse.Namespace:
    parser = training_parser(__doc__, steps=10, batch_size=64)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub or a folder (%(default)s)")
    parser.add_argument("--pairs", type=Path, help='JSON Lines with "prompt" and "completion" (default: docstrings)')
    parser.add_argument("--microbatches", type=positive, default=2, help="pieces per step (default: %(default)s)")
    parser.add_argument("--learning-rate", type=float, default=1e-4, help="of AdamW (default: %(default)s)")
    parser.add_argument("--save", type=Path, help="a new folder for the tuned model")
    args = parser.parse_args()
    check_cut(args.batch_size, 1, args.microbatches)
    if not args.learning_rate > 0:
        parser.error(f"--learning-rate must be positive, not {args.learning_rate}")
    if args.save and args.save.exists():
        parser.error(f"--save {args.save} exists already")
    return args


def main() -> None:
    args = parse_args()
    texts = read_pairs(args.pairs) if args.pairs else docstring_pairs()
    folder = find_checkpoint(args.model)
    model, params = gpt2.load(folder)

    pairs = tokenize(texts, folder)
    lengths = [len(prompt) + len(completion) for prompt, completion in pairs]
    if (length := max(lengths, default=0)) > model.n_positions:
        raise SystemExit(f"Pair {lengths.index(length) + 1} has {length} tokens; the model takes {model.n_positions}.")
    data = list(batches(pairs, args.batch_size, args.steps, length))
    learned = sum(map(jaxloss.count_loss_token, data)) / (args.steps * args.batch_size * length)
    print(f"{len(pairs)} pairs in rows of {length} tokens, of which {1 - learned:.0%} are prompt or padding")

    # A few steps are enough to time the alternative, and to see that its losses are the same.
    full = train(full_logits_cross_entropy, model, params, data[:4], args)[1]
    params, fused = train(jaxloss.linear_cross_entropy, model, params, data, args)
    print(tabulate([full, fused], "keys", floatfmt=("", ".3g", ".4g")))

    if args.save:
        args.save.mkdir(parents=True)
        gpt2.save_weights(params, args.save)
        for file in ("config.json", "tokenizer.json"):
            shutil.copyfile(folder / file, args.save / file)


if __name__ == "__main__":
    main()
