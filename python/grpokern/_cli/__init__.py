"""The `grpokern` command. torch is imported only by the commands that need it."""

import argparse
import json
import sys
from collections.abc import Sequence
from importlib.metadata import version

import _grpokern
from grpokern._base.checks import check_device_name
from grpokern._cli import evaluate, profile, train, tune
from grpokern.training._command import exit_status, printable

_COMMANDS = {"eval": evaluate, "profile": profile, "train": train, "tune": tune}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="grpokern", description="Fast GRPO on Hugging Face models.")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        # No abbreviations: a later flag could make one ambiguous.
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    add("info", "say which back ends were built and which devices are usable")
    _add_generate_arguments(add("generate", "sample completions of prompts"))
    runners = {"info": _info, "generate": _generate}
    for name, module in _COMMANDS.items():
        module.add_arguments(add(name, module.SUMMARY))
        runners[name] = module.run
    args = parser.parse_args(argv)
    return exit_status(f"grpokern {args.command}", lambda: runners[args.command](args))


def _info(_: argparse.Namespace) -> None:
    import torch

    from grpokern._base.device import try_gpu

    print(f"back ends built: {', '.join(_grpokern.backends())}")
    print(f"torch {torch.__version__}, transformers {version('transformers')}")
    print(f"cpu: usable: {_grpokern.describe('cpu', 0, (0, torch.get_num_threads()))}")
    for index in range(max(1, torch.cuda.device_count())):
        try:
            print(f"cuda:{index}: usable: {try_gpu(index)}")
        except ValueError as error:
            print(f"cuda:{index}: not usable: {error}")


def _add_generate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompts", nargs="+", metavar="PROMPT", help="a user message, put in the model's chat template")
    parser.add_argument("--model", required=True, help="a hub id or a folder")
    parser.add_argument("--raw", action="store_true", help="continue the text as it is, with no chat template")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each sample")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    options = parser.add_argument_group("sampling, as in grpokern.generate")
    options.add_argument("-n", "--n", type=int, default=argparse.SUPPRESS, help="samples of each prompt")
    for name in ("max-new-tokens", "min-new-tokens", "top-k", "seed", "kv-cache-bytes"):
        options.add_argument(f"--{name}", type=int, default=argparse.SUPPRESS, metavar="N")
    for name in ("temperature", "top-p", "min-p", "repetition-penalty"):
        options.add_argument(f"--{name}", type=float, default=argparse.SUPPRESS, metavar="X")
    options.add_argument("--stop", action="append", default=argparse.SUPPRESS, metavar="TEXT", help="may be repeated")


def _generate(args: argparse.Namespace) -> None:
    check_device_name(args.device)
    from grpokern._models.loading import find_device, load_tokenizer, loading_on
    from grpokern._rollout.generate import generate

    options = {k: v for k, v in vars(args).items() if k not in ("command", "model", "prompts", "raw", "json", "device")}
    tokenizer = load_tokenizer(args.model)
    chat = not args.raw and tokenizer.chat_template is not None
    prompts = [[{"role": "user", "content": text}] if chat and text else text for text in args.prompts]
    with loading_on(find_device(args.device)):
        out = generate(args.model, prompts, tokenizer=tokenizer, **options)
    n = len(out) // len(prompts)
    for row, text in enumerate(out.texts or []):
        if args.json:
            ids = out.completion_ids[row]
            record = {"prompt": args.prompts[row // n], "text": text, "completion_ids": ids}
            record |= {"logprobs": out.logprobs[row, : len(ids)].tolist(), "truncated": out.truncated[row]}
            print(json.dumps(record))
        else:
            print(printable(f"--- prompt {row // n + 1}, sample {row % n + 1}\n{text}" if len(out) > 1 else text))
    print(f"{out.stats.tokens} tokens in {out.stats.seconds:.2f} s", file=sys.stderr)
