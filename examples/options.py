"""The command-line options that the examples share."""

import argparse


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {number}")
    return number


def training_parser(description: str | None, *, steps: int, batch_size: int = 32) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=positive, default=steps, help="optimizer steps (default: %(default)s)")
    parser.add_argument(
        "--batch-size", type=positive, default=batch_size, help="rows per step on all devices (default: %(default)s)"
    )
    return parser


def check_cut(batch_size: int, devices: int, microbatches: int) -> None:
    if batch_size % (devices * microbatches):
        raise SystemExit(
            f"--batch-size {batch_size} is not a multiple of {devices} devices × {microbatches} micro-batches."
        )
