"""`grpokern profile`: its flags, and where the report goes."""

import argparse
import json
from pathlib import Path

from grpokern._config import Config

SUMMARY = "show where the time of a decode step goes"
_SAMPLING = {"top_k": int, "top_p": float, "min_p": float, "repetition_penalty": float}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a hub id or a folder")
    parser.add_argument("--random-weights", action="store_true", help="read only the model's config")
    parser.add_argument("--device")
    for name, default in {"prompts-per-step": 8, "group-size": 8, "prompt-length": 128, "max-new-tokens": 256}.items():
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N")
    for name, kind in _SAMPLING.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help="as in grpokern.generate")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the numbers here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw them here, as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> None:
    names = ("model", "device", "prompts_per_step", "group_size", "max_new_tokens")
    config = Config(**{name: getattr(args, name) for name in names})
    from grpokern._profile import profile
    from grpokern._profile_table import as_text

    sampling = {name: getattr(args, name) for name in _SAMPLING if getattr(args, name) is not None}
    report = profile(config, args.prompt_length, random_weights=args.random_weights, sampling=sampling)
    print(as_text(report))
    if args.json:
        args.json.write_text(json.dumps(report, indent=1) + "\n")
    if args.plot:
        from grpokern._profile_plot import save_plot

        save_plot(report, args.plot)
