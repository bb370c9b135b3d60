"""`grpokern profile`: the flags of `train` that shape a step, and where the report goes."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from grpokern.training import Config
from grpokern.training._flags import add_flags, config_from

SUMMARY = "show where the time of a training step and of a decode step goes"

_OF_A_RUN = ("config", "out", "resume", "steps", "save_every", "keep_models", "log_samples", "report_to")
_OF_THE_RATE = ("learning_rate", "warmup_steps", "lr_schedule")
_OF_EVALUATION = ("eval_data", "eval_problems", "eval_every", "eval_samples", "eval_temperature")
_OF_EPISODES = ("environment", "tools", "max_turns", "max_turn_tokens", "tool_timeout", "parallel_episodes")
_OWN = ("data", "top_p")  # have flags of their own here
_SKIPPED = (*_OF_A_RUN, *_OF_THE_RATE, *_OF_EVALUATION, *_OF_EPISODES, *_OWN)
_NEED_DATA: tuple[str, ...] = ("reward", "prompt_column", "answer_column", "system_prompt", "max_prompt_tokens")
_NEED_DATA += ("chat_template_kwargs", "stop")
_SAMPLING = {"top_k": int, "top_p": float, "min_p": float, "repetition_penalty": float}
_PICTURES = (".png", ".svg", ".pdf")
_PROMPT_LENGTH = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--data", help="as in grpokern train (default: random prompts and full-length responses)")
    source.add_argument("--prompt-length", type=int, metavar="N", help=f"of random prompts (default: {_PROMPT_LENGTH})")
    parser.add_argument("--decode-only", action="store_true", help="leave out the training step and its memory")
    parser.add_argument("--random-weights", action="store_true", help="read the model's config, but not its weights")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the numbers here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help=f"also draw them here: {', '.join(_PICTURES)}")
    add_flags(parser, skip=_SKIPPED)
    options = parser.add_argument_group(
        "sampling in the decode step, as in grpokern.generate; --top-p also in the training step"
    )
    for name, kind in _SAMPLING.items():
        options.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N" if kind is int else "X")


def run(args: argparse.Namespace) -> None:
    _check(args)
    config = config_from(args, Config, skip=_SKIPPED)
    config = config if args.data is None else replace(config, data=args.data)
    config = config if args.top_p is None else replace(config, top_p=args.top_p)
    from grpokern._perf.profile import profile  # loads torch, which --help and a bad setting should not wait for
    from grpokern._perf.table import as_text

    report = profile(
        config,
        (args.prompt_length or _PROMPT_LENGTH) if args.data is None else None,
        decode_only=args.decode_only,
        random_weights=args.random_weights,
        sampling={name: getattr(args, name) for name in _SAMPLING if getattr(args, name) is not None},
    )
    print(as_text(report))
    if args.json:
        args.json.write_text(json.dumps(report, indent=1) + "\n")
    if args.plot:
        from grpokern._perf.plot import save_plot

        save_plot(report, args.plot)


def _check(args: argparse.Namespace) -> None:
    if args.prompt_length is not None and args.prompt_length < 1:
        raise ValueError(f"--prompt-length must be at least 1, not {args.prompt_length}")
    if getattr(args, "max_new_tokens", None) == 1:
        raise ValueError("--max-new-tokens must be at least 2, to tell a decode step from the set-up")
    for name in _NEED_DATA:
        if args.data is None and name in args:
            raise ValueError(f"--{name.replace('_', '-')} needs --data")
    if args.plot and args.plot.suffix.lower() not in _PICTURES:
        raise ValueError(f"--plot must end in one of {', '.join(_PICTURES)}, not {args.plot}")
    for path in filter(None, [args.json, args.plot]):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"{path} must be a file in a folder that exists")
