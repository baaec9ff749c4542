"""Compares `compute_flops_per_token` with torch's FLOP counter, for every Hugging Face type, on small random configs.

    pip install -e . torch==2.13.0 transformers==5.27.1
    python tools/compare_with_torch.py                  # every type
    python tools/compare_with_torch.py qwen3_next --configs 50 --seed 1
    python tools/compare_with_torch.py --configs 3 --seed 2 --save tests/mfu/data/random.jsonl

Each config is read as it was drawn, and as transformers saves it. Each type's defaults are compared with
transformers' too. The exit status is 1 if any count differs, or if a type could not be built.
"""

import argparse
import collections
import copy
import json
import random
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from random_configs import SEQ_LEN, draw_config
from torch_count import flops_per_token

import jaxloss
from jaxloss.mfu.tables import Table, table

MODEL_TYPES, WRAPPERS = table("model_types")["decoders"], table("model_types")["multimodal"]
_ATTEMPTS = 40  # transformers rejects many random configs.
# The types whose code comes with their checkpoints, and the class of transformers that they are compared with.
_SAME_CLASS = {name: entry["like"] for name, entry in MODEL_TYPES.items() if name not in transformers.CONFIG_MAPPING}
_SAME_CLASS["kimi_k3"] = "kimi_k25"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=[*MODEL_TYPES, *WRAPPERS], help="default: all")
    parser.add_argument("--configs", type=int, default=5, help="for each type (default: 5)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, help="write the configs and torch's counts to this JSON Lines file")
    args = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")

    cases, failed = [], []
    for name in args.types:
        rng = random.Random(f"{name} {args.seed}")
        faults = list(default_faults(name))
        for index in range(args.configs):
            try:
                config, saved, expected = measure(name, rng)
            except RuntimeError as error:
                faults.append(str(error))
                break
            cases.append({"name": f"{name}_{index}", "seq_len": SEQ_LEN, "flops_per_token": expected, "config": config})
            for form, each in ("drawn", config), ("saved", saved):
                if (found := count(each, SEQ_LEN)) != expected:
                    faults.append(f"torch {expected}, jaxloss {found} as {form}: {json.dumps(config)}")
        print(name, *faults or ["equal"], sep="\n    " if faults else ": ", flush=True)
        failed += [name] if faults else []
    if args.save:
        args.save.write_text("".join(json.dumps(case) + "\n" for case in cases))
    print(f"{len(args.types) - len(failed)} of {len(args.types)} types agree on {len(cases)} configs.", *failed)
    sys.exit(bool(failed))


def count(config: Table, seq_len: int) -> int | str:
    try:
        return jaxloss.compute_flops_per_token(config, seq_len)
    except (ValueError, TypeError) as error:
        return f"refused ({error})"


def default_faults(name: str) -> Iterator[str]:
    """A config that omits every size must read like the one that transformers fills in."""
    bare = {"text_config": {"model_type": WRAPPERS[name]["text_type"]}} if name in WRAPPERS else {}
    found, expected = count({"model_type": name} | bare, 2**15), count(as_saved(make_config(name, bare)), 2**15)
    if found != expected:
        yield f"defaults: {found} from jaxloss's, {expected} from transformers'"


def make_config(name: str, fields: Table) -> transformers.PreTrainedConfig:
    return transformers.CONFIG_MAPPING[_SAME_CLASS.get(name, name)].from_dict(copy.deepcopy(fields))


def as_saved(config: transformers.PreTrainedConfig) -> Table:
    return json.loads(config.to_json_string(use_diff=False))


def measure(name: str, rng: random.Random) -> tuple[Table, Table, int]:
    """A random config that transformers can run, its saved form, and its FLOPs per token."""
    errors = collections.Counter()
    for _ in range(_ATTEMPTS):
        if name in WRAPPERS:
            config = {"model_type": name, "text_config": draw_config(WRAPPERS[name]["text_type"], rng)}
        else:
            config = draw_config(_SAME_CLASS.get(name, name), rng) | {"model_type": name}
        try:
            built = make_config(name, {key: value for key, value in config.items() if key != "model_type"})
            return config, as_saved(built), round(flops_per_token(build(built.get_text_config()), SEQ_LEN))
        except Exception as error:  # Its checks raise errors of many types.
            errors[f"{error!r:.300}"] += 1
    raise RuntimeError(f"transformers ran none of {_ATTEMPTS} configs: {errors.most_common(2)}")


def build(config: transformers.PreTrainedConfig) -> torch.nn.Module:
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM.from_config(config, **options).eval()
    if config.model_type == "step3p5":  # No auto class knows it.
        return _WithHead(transformers.Step3p7TextModel._from_config(config, **options)).eval()
    return _WithHead(transformers.AutoModel.from_config(config, **options)).eval()


class _WithHead(torch.nn.Module):
    """The text decoder of a multimodal model, which has no language-model class of its own."""

    def __init__(self, decoder: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.decoder = decoder
        self.head = torch.nn.Linear(decoder.config.hidden_size, decoder.config.vocab_size)

    def forward(self, **inputs: torch.Tensor | bool) -> torch.Tensor:
        return self.head(self.decoder(**inputs).last_hidden_state)


if __name__ == "__main__":
    main()
