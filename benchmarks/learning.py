"""Does the loop learn, and as well on our kernels as on Hugging Face's code?

A small Qwen2-shaped model is taught the built-in sums by supervised steps until it samples the right
answer about a third of the time. From that one start, `grpo.train` runs twice: with `grpokern.generate` and
`score`, and with `model.generate` and the model's forward pass in their place. Each run logs its own log-prob gap.
Nothing is downloaded.
"""

import argparse
import json
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Config, Qwen2ForCausalLM, Qwen2Tokenizer

from grpokern import grpo
from grpokern._data import arithmetic
from harness import record
from stock import stock_score

START_ACCURACY = 0.3
MAX_NEW_TOKENS = 5  # three digits, the EOS and one to spare


def build_tokenizer() -> Any:
    """Bytes, and merges for the words that every problem has."""
    merges = [("W", "h"), ("Wh", "a"), ("Wha", "t"), ("Ġ", "i"), ("Ġi", "s"), ("Ġ", "+"), ("?", "Ċ")]
    pieces = ["<|endoftext|>", *sorted(ByteLevel.alphabet()), *map("".join, merges)]
    kind: Any = Qwen2Tokenizer
    return kind(vocab={piece: index for index, piece in enumerate(pieces)}, merges=merges)


def build_model(tokenizer: Any) -> Any:
    sizes: dict[str, Any] = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    heads: dict[str, Any] = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    return Qwen2ForCausalLM(
        Qwen2Config(
            vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, initializer_range=0.06, **sizes, **heads
        )
    )


def warm_start(model: Any, tokenizer: Any) -> None:
    """Supervised steps on training problems, until the chance of sampling a whole right answer is high enough."""
    rows = arithmetic.problems()["train"]
    prompts = torch.tensor(tokenizer([row["question"] + "\n" for row in rows]).input_ids)
    answers = [torch.tensor([*ids, tokenizer.eos_token_id]) for ids in tokenizer([r["answer"] for r in rows]).input_ids]
    labels = torch.nn.utils.rnn.pad_sequence(answers, batch_first=True, padding_value=-100).to(model.device)
    inputs = torch.cat([prompts.to(model.device), labels[:, :-1].clamp(min=0)], 1)

    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95), weight_decay=0.1, fused=True)
    for step in range(1, 5001):
        batch = torch.randint(len(rows), (128,)).to(model.device)
        logits = model(inputs[batch], use_cache=False, logits_to_keep=labels.shape[1]).logits
        losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels[batch], reduction="none").sum(1)
        accuracy = (-losses).exp().mean().item()
        if accuracy >= START_ACCURACY:
            print(f"warm start: {step} supervised steps, sampled accuracy {accuracy:.3f} on a training batch")
            return
        losses.mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    raise SystemExit(f"the warm start did not reach an accuracy of {START_ACCURACY}")


def stock_generate(
    model: Any, prompts: list[list[int]], *, tokenizer: Any, n: int, max_new_tokens: int, seed: int, **options: Any
) -> SimpleNamespace:
    """What the loop reads of a `Rollout`, from `model.generate`. The task's prompts all have one length."""
    torch.manual_seed(seed)
    eos, inputs = tokenizer.eos_token_id, torch.tensor(prompts, device=model.device).repeat_interleave(n, 0)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=model.device.type == "cuda"):
        out = model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=max_new_tokens,
            do_sample=True,
            temperature=options["temperature"],
            top_k=0,
            pad_token_id=eos,
            output_scores=True,
            return_dict_in_generate=True,
        )
    tokens = out.sequences[:, inputs.shape[1] :]
    mask = (tokens == eos).cumsum(1) - (tokens == eos).long() == 0
    completions = [row[:length] for row, length in zip(tokens.tolist(), mask.sum(1).tolist(), strict=True)]
    return SimpleNamespace(
        prompt_ids=inputs.tolist(),
        completion_ids=completions,
        logprobs=torch.stack(out.scores, 1).log_softmax(-1).gather(-1, tokens[..., None])[..., 0] * mask,
        truncated=[row[-1] != eos for row in completions],
        texts=tokenizer.batch_decode(completions, skip_special_tokens=True),
    )


def run(name: str, config: grpo.Config) -> dict[str, float]:
    folder = grpo.train(config)
    before, after = map(json.loads, (folder / "eval.jsonl").read_text().splitlines())
    gaps = [json.loads(line)["logprob_gap"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    rewards = {"before": before["reward"], "after": after["reward"], "margin_95": 1.96 * after["reward_stderr"]}
    record(way=name, problems=after["problems"], **rewards, mean_logprob_gap=sum(gaps) / len(gaps))
    return dict(after)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--learning-rate", type=float, default=1.5e-4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    tokenizer = build_tokenizer()
    model = build_model(tokenizer).to(args.device)
    warm_start(model, tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        start = Path(scratch, "start")
        model.save_pretrained(start)
        tokenizer.save_pretrained(start)
        config = grpo.Config(
            model=str(start),
            data="arithmetic",
            seed=args.seed,
            steps=args.steps,
            prompts_per_step=128,
            max_new_tokens=MAX_NEW_TOKENS,
            learning_rate=args.learning_rate,
            eval_problems=1000,
            device=args.device,
        )
        ours = run("grpokern", replace(config, out=f"{scratch}/ours"))
        with mock.patch.multiple(grpo, generate=stock_generate, score=stock_score):
            stock = run("stock", replace(config, out=f"{scratch}/stock"))
    difference, margin = ours["reward"] - stock["reward"], math.hypot(ours["reward_stderr"], stock["reward_stderr"])
    record(way="ours - stock", after=difference, margin_95=1.96 * margin)


if __name__ == "__main__":
    main()
