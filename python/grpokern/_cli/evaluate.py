"""`grpokern eval`: accuracy and pass@k, with confidence intervals."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from grpokern._base.checks import MAX_ROWS, integer, number
from grpokern.training._config import Config, with_data_defaults
from grpokern.training._flags import add_flags, config_from

SUMMARY = "measure a model's accuracy and pass@k"

_SHARED = {"data", "prompt_column", "answer_column", "system_prompt", "max_prompt_tokens", "reward", "device"}
_SHARED |= {"max_new_tokens", "reward_truncated", "top_p", "stop", "chat_template_kwargs"}
_SHARED |= {"environment", "tools", "max_turns", "max_turn_tokens", "tool_timeout", "parallel_episodes"}
_OTHERS = {"config", *(setting.name for setting in dataclasses.fields(Config))} - _SHARED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="hub id or folder, such as a run's model or adapter")
    add_flags(parser, skip=_OTHERS)
    add("--load-in-4bit", action="store_true", dest="in_4bit", help="keep the weights in NF4, as a run with it did")
    add("--held-out", action="store_true", help="only the problems that training on this data holds out")
    add("--problems", type=int, metavar="N", help="most problems to use (default: all; 256 with --held-out)")
    add("-n", "--samples", type=int, default=1, metavar="N", help="completions of each problem (default: 1)")
    add("-k", type=int, nargs="+", metavar="K", help="the k of pass@k (default: 1, 2, 4, ... and the samples)")
    add("--temperature", type=float, default=1.0, metavar="X", help="0 is greedy (default: 1, as in training)")
    add("--seed", type=int, default=0, metavar="N", help="fixes the sampling (default: 0)")
    add("--out", metavar="FILE", help="a new JSONL file for every completion and its reward")
    add("--json", action="store_true", help="print the result as a JSON object")


def run(args: argparse.Namespace) -> None:
    config = dataclasses.replace(config_from(args, Config, skip=_OTHERS), model=args.model, seed=args.seed)
    config = with_data_defaults(config, None)
    n = integer("samples", args.samples, 1, MAX_ROWS)
    ks = sorted({integer("k", k, 1, n) for k in args.k or [n, *(1 << p for p in range(n.bit_length()))]})
    if number("temperature", args.temperature, 0, 1e30) == 0 and n > 1:
        raise ValueError("samples must be 1 at temperature 0, where all would be the same")
    if args.problems is not None:
        integer("problems", args.problems, 1, MAX_ROWS)

    from grpokern._base.atomic import replacing
    from grpokern.training._batch import check_rewarded, sample_record, with_reward_metrics
    from grpokern.training._evaluation import mean_reward, pass_at
    from grpokern.training._ranks import find_ranks
    from grpokern.training._run.logs import json_line

    ranks, out = find_ranks(config.device), args.out and Path(args.out).expanduser()
    if out:
        ranks.on_first(lambda: _check_new(out))
    batch = _sample(config, args, ranks)
    check_rewarded(batch)

    rewards = batch.rewards.numpy()
    result = {"model": config.model, "data": config.data, "samples": n, "temperature": args.temperature}
    result |= {"accuracy": pass_at(1, rewards), "pass_at_k": {k: pass_at(k, rewards) for k in ks}}
    result = with_reward_metrics(batch, result | {"max_new_tokens": config.max_new_tokens} | mean_reward(batch))
    ranks.say(json_line(result).rstrip() if args.json else _table(result))
    if out and ranks.index == 0:
        with replacing(out) as file:
            file.writelines(json_line(sample_record(batch, row)).encode() for row in range(rewards.size))
            _check_new(out)  # another command may have made it by now


def _check_new(path: Path) -> None:
    if path.exists():
        raise FileExistsError(f"out {path} exists: choose another file")
    path.parent.mkdir(parents=True, exist_ok=True)


def _sample(config: Config, args: argparse.Namespace, ranks: Any) -> Any:
    import torch

    from grpokern import grpo
    from grpokern._data.load import load_eval_problems, load_problems
    from grpokern._data.problem import check_no_images
    from grpokern._models.loading import load_model, load_tokenizer, takes_images
    from grpokern._rollout.prompts import check_template_kwargs
    from grpokern.rewards._functions import needs_answers
    from grpokern.training._fallback.choice import fall_back_if_refused
    from grpokern.training._setup import Setup, load_code, task_for

    check_template_kwargs(config.chat_template_kwargs)
    reward, environment = load_code(config)
    reading: dict[str, Any] = {"prompt_column": config.prompt_column, "answer_column": config.answer_column}
    reading["need_answers"] = needs_answers(reward)
    if args.held_out:
        problems = load_problems(config.data, None, args.problems or config.eval_problems, **reading)[1]
    else:
        problems = load_eval_problems(config.data, None, args.problems, **reading)
    if not problems:
        raise ValueError(f"training on {config.data} holds no problem out")
    if len(problems) * args.samples > MAX_ROWS:
        raise ValueError(f"{len(problems)} problems x {args.samples} samples is past the limit of {MAX_ROWS}")

    tokenizer = load_tokenizer(config.model)
    if takes_images(config.model):
        check_no_images(problems)
    # The precision that training samples in.
    dtype = torch.bfloat16 if ranks.device.type == "cuda" else torch.float32
    model = load_model(config.model, dtype=dtype, device=ranks.device, in_4bit=args.in_4bit)
    task = task_for(config, model, tokenizer, reward, problems, None, environment)
    fall_back_if_refused(model, config, task, trained=False, quiet=ranks.index > 0)
    setup = Setup(config, ranks, model, task, [], problems)
    return grpo._sample(setup, setup.held_out, args.samples, 0, seed=setup.seed(0), temperature=args.temperature)


def _table(result: dict[str, Any]) -> str:
    from grpokern.training._evaluation import Z

    reward, margin = result["reward"], Z * result["reward_stderr"]
    rows = {"accuracy": result["accuracy"]} | {f"pass@{k}": row for k, row in result["pass_at_k"].items() if k > 1}
    rows["mean reward"] = {"value": reward, "low": reward - margin, "high": reward + margin}
    return "\n".join(
        [
            f"{result['problems']} problems x {result['samples']} samples at temperature {result['temperature']:g}",
            f"{'':12}  value  95% interval",
            *(f"{name:12} {row['value']:6.3f}  {row['low']:.3f} to {row['high']:.3f}" for name, row in rows.items()),
            f"Mean length {result['length']:.1f} tokens. {result['truncated_share']:.1%} were cut off at "
            f"{result['max_new_tokens']}." + (f" Mean turns {result['turns']:.1f}." if "turns" in result else ""),
        ]
    )
