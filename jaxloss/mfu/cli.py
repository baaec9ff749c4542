"""The command line: FLOPs per token of a config file, and MFU at a given throughput."""

import argparse
import collections
import dataclasses
import json
import sys
import warnings
from collections.abc import Sequence
from fractions import Fraction
from typing import NoReturn

from jaxloss.mfu.formulas import flops_breakdown
from jaxloss.mfu.scalars import as_count
from jaxloss.mfu.spec import ModelSpec
from jaxloss.mfu.utilization import compute_mfu, peak_flops


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {' '.join(message.split())}\n")


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    has_peak = args.device is not None or args.peak_tflops is not None
    if args.tokens_per_second is not None and not has_peak:
        parser.error("--tokens-per-second needs --device or --peak-tflops")
    if args.tokens_per_second is None and has_peak:
        parser.error("MFU needs --tokens-per-second")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            report = _report(args)
    except (ValueError, TypeError, OSError, ImportError) as error:
        parser.error(str(error))
    print(report)
    for message in {str(warning.message) for warning in caught}:
        print(f"{parser.prog}: warning: {message}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxloss", description="Training FLOPs per token of a model, and its MFU.")
    parser.add_argument("config", help="a Hugging Face config.json or folder, MaxText YAML, or your own JSON or YAML")
    parser.add_argument("--seq-len", type=int, required=True, help="tokens in a row")
    packing = "rows are packed with documents like these; the count is then per token that is not padding"
    parser.add_argument("--document-lengths", type=int, nargs="+", metavar="N", help=packing)
    parser.add_argument("--frozen", action="store_true", help="the weights get no gradient, as under LoRA")
    parser.add_argument("--no-backward", dest="backward", action="store_false", help="count a forward pass alone")
    stating = "state a field of the config, such as gated_mlp=true"
    parser.add_argument("--set", type=_stated_field, action="append", default=[], metavar="FIELD=VALUE", help=stating)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    mfu = parser.add_argument_group("MFU")
    mfu.add_argument(
        "--tokens-per-second", type=float, help="of all the devices together; with --document-lengths, without padding"
    )
    mfu.add_argument("--num-devices", type=int, default=1, help="JAX devices that reach that rate (default: 1)")
    peak = mfu.add_mutually_exclusive_group()
    peak.add_argument("--device", help="a device_kind or short name, such as 'H100 SXM' or 'TPU v6e'")
    peak.add_argument("--peak-tflops", type=float, help="the peak of one device, in TFLOP/s")
    mfu.add_argument("--dtype", default="bfloat16", help="which peak of --device to use (default: bfloat16)")
    return parser


def _stated_field(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected FIELD=VALUE, got {text!r}")
    try:
        # The error messages show Python's spelling of the constants.
        return name, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except json.JSONDecodeError:
        return name, value
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"the value of {name} cannot be read: {error}") from None


def _report(args: argparse.Namespace) -> str:
    spec = ModelSpec.from_config(args.config, **dict(args.set))
    lengths = [as_count("--document-lengths", length) for length in args.document_lengths or ()]
    if max(lengths, default=0) > as_count("seq_len", args.seq_len):
        raise ValueError(f"a document of {max(lengths)} tokens does not fit a row of --seq-len {args.seq_len}")
    passes = {"frozen": args.frozen, "backward": args.backward}
    full, causal = (_mean_flops(spec, lengths or [args.seq_len], causal=each, **passes) for each in (False, True))
    run = {"seq_len": args.seq_len, "document_lengths": args.document_lengths, **passes}
    report = {"model": dataclasses.asdict(spec), **run, "flops_per_token": {"non_causal": full, "causal": causal}}

    modes = {"packed": lengths, "frozen": args.frozen, "forward only": not args.backward}
    notes = "".join(f", {mode}" for mode, is_on in modes.items() if is_on)
    rows = [(f"FLOPs per token at {args.seq_len:,}{notes}", "non-causal", "share", "causal")]
    for part, flops in full.items():
        if flops or part != "other":
            rows.append((part.replace("_", " "), f"{flops:,}", f"{flops / full['total']:.1%}", f"{causal[part]:,}"))

    if args.tokens_per_second is not None:
        devices = args.num_devices
        peak = args.peak_tflops * 1e12 if args.device is None else peak_flops(args.device, args.dtype)
        mfu, causal_mfu = (compute_mfu(each["total"], args.tokens_per_second, devices, peak) for each in (full, causal))
        report |= {"peak_flops_per_device": peak, "num_devices": devices}
        report["mfu_percent"] = {"non_causal": mfu, "causal": causal_mfu}
        rows.append((f"MFU of {devices} x {peak / 1e12:g} TFLOP/s", f"{mfu:.2f}%", "", f"{causal_mfu:.2f}%"))
    return json.dumps(report, indent=2) if args.json else _table(rows)


def _mean_flops(spec: ModelSpec, lengths: Sequence[int], **options: bool) -> dict[str, int]:
    """By part and in total, for the average token of documents that have these lengths."""
    sums: collections.Counter[str] = collections.Counter()
    for length, documents in collections.Counter(lengths).items():
        parts = vars(flops_breakdown(spec, length, **options))
        sums.update({part: flops * length * documents for part, flops in parts.items()})
    means = {part: round(Fraction(flops, sum(lengths))) for part, flops in sums.items()}
    return means | {"total": sum(means.values())}


def _table(rows: Sequence[Sequence[str]]) -> str:
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("   ".join([label.ljust(label_width), *map(str.rjust, cells, widths)]) for label, *cells in rows)
