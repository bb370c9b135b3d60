"""A step of `grpokern train` whose questions all follow one long system prompt, with every group mixed.

It uses only `grpo.train` and its log, so the same file times any release. The model has random weights and no EOS.
"""

import argparse
import json
import random
import tempfile
from contextlib import suppress
from pathlib import Path
from string import ascii_letters
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Qwen2Tokenizer

from grpokern import grpo
from harness import record, wait_for_turn

GPU = torch.cuda.is_available()
# shapes.py imports private modules, which differ between releases.
SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SHAPES = {"qwen2.5-1.5b": (151936, 1536, 8960, 28, 12), "tiny": (2048, 128, 128, 1, 2)}


class Measured(BaseException):
    """Ends the run before it writes a checkpoint. No handler of a reward's errors catches it."""


def save_model(shape: str, folder: Path) -> None:
    sizes = dict(zip(SIZES, SHAPES[shape], strict=True))
    config = AutoConfig.for_model("qwen2", **sizes, num_key_value_heads=2, tie_word_embeddings=True, eos_token_id=None)
    with torch.device("cuda" if GPU else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    # With no merges, each letter of a prompt is one token.
    words = [*ascii_letters, *(f"<{token}>" for token in range(len(ascii_letters), config.vocab_size))]
    unset: dict[str, Any] = dict.fromkeys(["unk_token", "eos_token", "pad_token"])
    Qwen2Tokenizer({word: token for token, word in enumerate(words)}, [], **unset).save_pretrained(folder)
    assert AutoTokenizer.from_pretrained(folder).encode("abc") == [0, 1, 2]


def problems(args: argparse.Namespace) -> list[dict[str, str]]:
    rng = random.Random(0)
    system = rng.choices(ascii_letters, k=args.system_tokens)
    questions = [rng.choices(ascii_letters, k=args.question_tokens) for _ in range(args.questions)]
    return [{"prompt": "".join(system + question)} for question in questions]


def measure(args: argparse.Namespace, folder: Path) -> list[dict[str, Any]]:
    """The metrics of each step after the first, which warms up."""
    log = folder / "run" / "metrics.jsonl"

    def alternating(completions: list[str], **_: Any) -> list[float]:
        if log.exists() and len(log.read_text().splitlines()) > args.steps:
            raise Measured
        return [float(row % 2) for row in range(len(completions))]

    config = grpo.Config(
        model=str(folder / "model"),
        out=str(folder / "run"),
        steps=args.steps + 2,
        save_every=args.steps + 2,
        prompts_per_step=args.questions,
        group_size=args.samples,
        max_new_tokens=args.new_tokens,
        reward_truncated=True,
        eval_problems=0,
    )
    with suppress(Measured):
        grpo.train(config, alternating, problems(args))
    return [json.loads(line) for line in log.read_text().splitlines()[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-1.5b")
    defaults = {"system-tokens": 4096, "questions": 32, "question-tokens": 64, "samples": 8, "new-tokens": 128}
    for name, default in (defaults | {"steps": 3}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    with tempfile.TemporaryDirectory() as folder:
        save_model(args.shape, Path(folder) / "model")
        wait_for_turn()
        steps = measure(args, Path(folder))
    assert len(steps) == args.steps
    assert all((step["zero_advantage_share"], step["length"]) == (0, args.new_tokens) for step in steps)
    median = sorted(steps, key=lambda step: step["step_seconds"])[(args.steps - 1) // 2]
    record(shape=args.shape, **{name: value for name, value in median.items() if name.endswith("_seconds")})


if __name__ == "__main__":
    main()
