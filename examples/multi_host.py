"""Train on several hosts: start this once on each. The step is linen_step.py's, unchanged.

On a TPU pod or under Slurm, JAX finds the other hosts itself. Elsewhere, give each process the same --coordinator and
--processes, and its own --process-id.
"""

import argparse

import jax
import numpy as np
from data import ROW_LENGTH, Batch, batches, text_pairs
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from linen_step import MICROBATCHES, train_step
from model import CONFIG, initial_state
from options import check_cut, positive, training_parser

import jaxloss


def parse_args() -> argparse.Namespace:
    parser = training_parser(__doc__, steps=20)
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="an address of process 0")
    parser.add_argument("--processes", type=positive)
    parser.add_argument("--process-id", type=int, help="from 0")
    args = parser.parse_args()
    if [args.coordinator, args.processes, args.process_id].count(None) not in (0, 3):
        parser.error("give all of --coordinator, --processes and --process-id, or none")
    if args.coordinator is not None and args.process_id not in range(args.processes):
        parser.error(f"--process-id must be from 0 to {args.processes - 1}")
    return args


def connect(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    if coordinator is None:
        jax.distributed.initialize()
    else:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
        )


def own_rows(batch: Batch) -> Batch:
    """What this host's data loader would read. Hosts hold different numbers of tokens, and need not know it."""
    return {name: np.split(rows, jax.process_count())[jax.process_index()] for name, rows in batch.items()}


def main() -> None:
    args = parse_args()
    connect(args.coordinator, args.processes, args.process_id)
    check_cut(args.batch_size, jax.device_count(), MICROBATCHES)
    mesh = Mesh(jax.devices(), "data")
    jax.set_mesh(mesh)

    state = initial_state(ROW_LENGTH)
    meter = jaxloss.ThroughputMeter(jaxloss.compute_flops_per_token(CONFIG, ROW_LENGTH))
    for step, rows in enumerate(map(own_rows, batches(text_pairs(), args.batch_size, args.steps)), 1):
        batch = jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), rows)
        state, metrics = train_step(state, batch)
        meter.update(metrics, tokens=batch["mask"].size)
        tokens = rows["mask"].sum()
        print(f"process {jax.process_index()}  step {step:3}  tokens here {tokens}  loss {metrics['loss']:.5f}")

    if jax.process_index() == 0:
        speed = meter.read()
        mfu = "" if speed.mfu is None else f", MFU {speed.mfu:.2g}% (active experts only)"
        print(f"{speed.tokens_per_second:.0f} tokens/s on {jax.device_count()} devices{mfu}")


if __name__ == "__main__":
    main()
