"""Batches of uneven rows, each a prompt that is only read and a completion that is learned."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

Batch = dict[str, np.ndarray]
Pair = tuple[Sequence[int], Sequence[int]]

IGNORED = -100
ROW_LENGTH = 80


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 text: {error.reason} at byte {error.start}. Save it as UTF-8.") from None
    if "\0" in text:
        raise SystemExit(f"{path} is not UTF-8 text: it holds NUL bytes. Save it as UTF-8.")
    return text


def text_pairs(path: Path | None = None) -> list[Pair]:
    """The lines of a file, or of Python's language reference, as bytes cut at random into prompt and completion."""
    text = read_text(path) if path else "\n".join(topics.values())
    lines = [" ".join(line.split()).encode() for line in text.splitlines()]
    rows = [line[start : start + ROW_LENGTH] for line in lines for start in range(0, len(line) - 1, ROW_LENGTH)]
    rng = np.random.default_rng(0)
    cuts = [rng.integers(1, len(row)) for row in rows]
    return [(row[:cut], row[cut:]) for row, cut in zip(rows, cuts, strict=True)]


def pad(pairs: Sequence[Pair], length: int) -> Batch:
    """Arrays of shape `[rows, length]`. The labels line up with the inputs: shifting them is the loss's job."""
    input_ids = np.zeros((len(pairs), length), np.int32)
    labels = np.full_like(input_ids, IGNORED)
    mask = np.zeros_like(input_ids, bool)
    for row, (prompt, completion) in enumerate(pairs):
        end = len(prompt) + len(completion)
        input_ids[row, :end] = [*prompt, *completion]
        labels[row, len(prompt) : end] = list(completion)
        mask[row, :end] = True
    return {"input_ids": input_ids, "labels": labels, "mask": mask}


def batches(pairs: Sequence[Pair], batch_size: int, steps: int, length: int = ROW_LENGTH) -> Iterator[Batch]:
    """Random batches, the same ones on every call."""
    if len(pairs) < batch_size:
        raise SystemExit(f"The data is too short: it makes {len(pairs)} rows, and --batch-size is {batch_size}.")
    rng = np.random.default_rng(0)
    draws = (rng.choice(len(pairs), batch_size, replace=False) for _ in range(steps))
    return (pad([pairs[index] for index in draw], length) for draw in draws)
