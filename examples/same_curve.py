"""Train one model on the same batches, cut in several ways, with jaxloss and with the usual mean of means."""

import argparse
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path

import jax
import mean_of_means
import numpy as np
from curve_plot import plot_curves
from data import ROW_LENGTH, Batch, batches, text_pairs
from flax.training.train_state import TrainState
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from model import CONFIG, Params, forward, initial_state
from options import check_cut, positive, training_parser
from tabulate import tabulate
from tqdm import tqdm

import jaxloss

BALANCE = 0.01
TOP_K = CONFIG.num_experts_per_tok


def jaxloss_loss(params: Params, batch: Batch) -> dict[str, jaxloss.PartialLoss]:
    logits, router_logits = forward(params, batch["input_ids"])
    return {
        "lm": jaxloss.cross_entropy(logits, jaxloss.shift_labels(batch["labels"])),
        "balance": BALANCE * jaxloss.load_balancing_loss(router_logits, top_k=TOP_K, mask=batch["mask"]),
    }


def usual_loss(params: Params, batch: Batch) -> jax.Array:
    logits, router_logits = forward(params, batch["input_ids"])
    balance = mean_of_means.load_balancing_loss(router_logits, top_k=TOP_K, mask=batch["mask"])
    return mean_of_means.cross_entropy(logits, batch["labels"]) + BALANCE * balance


METHODS: dict[str, Callable[[int], Callable]] = {
    "jaxloss": lambda microbatches: jaxloss.value_and_grad(jaxloss_loss, microbatches=microbatches),
    "mean of means": lambda microbatches: mean_of_means.value_and_grad(usual_loss, microbatches=microbatches),
}


@dataclasses.dataclass(frozen=True)
class Cut:
    devices: int
    microbatches: int

    def __str__(self) -> str:
        return f"{self.devices} × {self.microbatches}"

    def on_this_machine(self) -> "Cut":
        """As many pieces, with micro-batches standing in for the devices that are missing."""
        devices = self.devices if self.devices <= jax.device_count() else math.gcd(self.devices, jax.device_count())
        return Cut(devices, self.devices * self.microbatches // devices)


UNCUT = Cut(1, 1)


@dataclasses.dataclass(frozen=True)
class Run:
    losses: np.ndarray
    weights: np.ndarray
    speed: jaxloss.Throughput


def train(method: str, cut: Cut, data: list[Batch]) -> Run:
    mesh = Mesh(jax.devices()[: cut.devices], "data")
    value_and_grad = METHODS[method](cut.microbatches)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, jax.Array]:
        loss, grads = value_and_grad(state.params, batch)
        return state.apply_gradients(grads=grads), loss

    state = jax.device_put(initial_state(ROW_LENGTH), NamedSharding(mesh, P()))
    meter = jaxloss.ThroughputMeter(jaxloss.compute_flops_per_token(CONFIG, ROW_LENGTH), world_size=cut.devices)
    losses = []
    for batch in tqdm(data, desc=f"{method:13} {cut}", unit="step"):
        state, loss = train_step(state, batch)
        meter.update(loss, tokens=batch["mask"].size)
        losses.append(loss.item())
    return Run(np.array(losses), ravel_pytree(jax.device_get(state.params))[0], meter.read())


def report(runs: dict[tuple[str, Cut], Run], reference: Run) -> None:
    rows = [
        {
            "method": method,
            "devices × micro-batches": str(cut),
            "last loss": run.losses[-1],
            "curve gap": np.abs(run.losses - reference.losses).max(),
            "weight gap": np.linalg.norm(run.weights - reference.weights) / np.linalg.norm(reference.weights),
            "tokens/s": run.speed.tokens_per_second,
            "GFLOP/s": run.speed.flops_per_second / 1e9,
            "MFU %": run.speed.mfu,
        }
        for (method, cut), run in runs.items()
    ]
    print(tabulate(rows, "keys", floatfmt=("", "", ".5f", ".1e", ".1e", ".0f", ".1f", ".2g"), missingval="n/a"))
    print(
        "\nGaps are from one device without jaxloss: the largest between the losses, and the relative one between the\n"
        f"final weights. Tokens include padding. FLOPs count the {TOP_K} experts that a token uses, though this model\n"
        f"runs all {CONFIG.num_experts}. MFU is against the device's bfloat16 peak, where that is known."
    )


def parse_args() -> argparse.Namespace:
    def cut(text: str) -> Cut:
        return Cut(*map(positive, text.split("x")))

    parser = training_parser(__doc__, steps=150)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on (default: Python's language reference)")
    parser.add_argument("--plot", type=Path, default="loss_curves.png", help="where to save it (default: %(default)s)")
    parser.add_argument(
        "--cuts",
        type=cut,
        nargs="+",
        default=[UNCUT, Cut(2, 2), Cut(4, 4), Cut(8, 4)],
        help="devices x micro-batches (default: 1x1 2x2 4x4 8x4)",
    )
    args = parser.parse_args()
    if args.plot.suffix not in (".png", ".svg", ".pdf") or not args.plot.parent.is_dir():
        parser.error(f"--plot {args.plot} must be a .png, .svg or .pdf file in a folder that exists")
    for each in args.cuts:
        check_cut(args.batch_size, each.devices, each.microbatches)
    return args


def main() -> None:
    args = parse_args()
    data = list(batches(text_pairs(args.text), args.batch_size, args.steps))

    jax.config.update("jax_num_cpu_devices", 8)  # used only where there is no GPU or TPU
    jax.config.update("jax_default_matmul_precision", "highest")  # GPUs and TPUs would round to 11 or 8 bits
    print(f"Training on {jax.device_count()} × {jax.devices()[0].device_kind}", flush=True)

    cuts = [cut.on_this_machine() for cut in args.cuts]
    plan = [*(("jaxloss", cut) for cut in cuts), *(("mean of means", cut) for cut in (UNCUT, *cuts))]
    runs = {(method, cut): train(method, cut, data) for method, cut in dict.fromkeys(plan)}
    reference = runs["mean of means", UNCUT]  # with one piece, the mean of means is the true mean

    report(runs, reference)
    curves = {method: {str(cut): runs[method, cut].losses for cut in cuts} for method in METHODS}
    plot_curves(curves, reference.losses, args.plot)
    print(f"\nSaved {args.plot}")


if __name__ == "__main__":
    main()
