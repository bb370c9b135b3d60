"""How far the log-probs of sampling are from those of training, for us and for Hugging Face.

Ours: `grpokern.generate` against `grpokern.score`. Stock: cached `model.generate` against the model's
forward pass. Each side is scored on its own samples of the same prompts, at temperature 1. Two passes
that round alike have a small gap however wrong both are, so the error of each against fp32 is given too.

A run's fp32 weights start as copies of bf16 ones. Training then fills their low bits, as random bits do here.
"""

import argparse
import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig

import grpokern
from grpokern._models.loading import load_model
from harness import record
from shapes import SHAPES, build


class Sampled(NamedTuple):
    sequences: Tensor  # [rows, prompt + new tokens]
    rollout: Tensor  # [rows, new tokens]: log-probs as sampled
    training: Tensor  # and as a trainer computes them


def logprobs_of(logits: Sequence[Tensor], sequences: Tensor) -> Tensor:
    """A position at a time, which saves memory."""
    pairs = zip(logits, sequences[:, -len(logits) :].T, strict=True)
    return torch.cat([x.float().log_softmax(1).gather(1, tokens[:, None]) for x, tokens in pairs], 1)


def forward(model: Any, sequences: Tensor, length: int) -> Tensor:
    return logprobs_of(model(sequences[:, :-1], use_cache=False, logits_to_keep=length).logits.unbind(1), sequences)


def ours(model: Any, prompts: Tensor, n: int, length: int, *, replay: bool = False) -> Sampled:
    options: dict[str, Any] = {"eos_token_id": [], "dtype": torch.bfloat16, "seed": 0, "progress": False}
    out = grpokern.generate(model, prompts.tolist(), n=n, max_new_tokens=length, **options)
    sequences = torch.cat([torch.tensor(out.prompt_ids), torch.tensor(out.completion_ids)], 1).to(model.device)
    scores = grpokern.score(model, out.prompt_ids, out.completion_ids, experts=out.experts if replay else None)
    return Sampled(sequences, out.logprobs, scores.logprobs)


def stock(model: Any, prompts: Tensor, n: int, length: int) -> Sampled:
    inputs = prompts.repeat_interleave(n, 0)
    out = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=length,
        do_sample=True,
        top_k=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    rollout = logprobs_of(out.logits, out.sequences)
    sequences = out.sequences
    del out  # with every logit
    return Sampled(sequences, rollout, forward(model, sequences, length))


def policies(model: Any, precise: Any) -> Iterator[tuple[str, Any]]:
    """`precise` is an fp32 copy of `model`, and always holds the values of the policy just yielded."""
    yield "bf16", model
    yield "fp32 copies of bf16", precise
    for parameter in precise.parameters():
        bits = parameter.view(torch.int32)
        bits |= torch.randint_like(bits, 1 << 16)
    yield "fp32 with all bits in use", precise


WAYS: dict[str, Callable[..., Sampled]] = {"ours": ours, "stock": stock, "replayed": partial(ours, replay=True)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="qwen2.5-0.5b", help=f"a folder, a hub id, or random weights: {list(SHAPES)}"
    )
    parser.add_argument("--device", default="cuda", help="for a model that is loaded")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--prompt-length", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=128)
    meaning = "replayed is ours with the rollout's experts, and compiled is ours"
    parser.add_argument("--ways", nargs="+", choices=[*WAYS, "compiled"], default=["ours", "stock"], help=meaning)
    args = parser.parse_args()
    ways = dict.fromkeys("ours" if name == "compiled" else name for name in args.ways)

    torch.manual_seed(0)
    model: Any = (
        build(args.model) if args.model in SHAPES else load_model(args.model, dtype=torch.bfloat16, device=args.device)
    )
    for parameter in model.parameters():  # without a GPU, a shape is built in fp32
        parameter.data = parameter.data.bfloat16()
    model.generation_config = GenerationConfig()  # no EOS, and none of the checkpoint's sampling defaults
    # Each prompt is the model's own continuation of one token: text that it finds likely, with no tokenizer.
    seeds = torch.randint(model.config.vocab_size, (args.prompts, 1)).tolist()
    out = grpokern.generate(model, seeds, max_new_tokens=args.prompt_length - 1, eos_token_id=[], progress=False)
    prompts = torch.cat([torch.tensor(seeds), torch.tensor(out.completion_ids)], 1).to(model.device)

    precise = copy.deepcopy(model).float()
    for setting, policy in policies(model, precise):
        for name in ways:
            with torch.autocast(model.device.type, torch.bfloat16, enabled=policy is precise):
                sequences, rollout, training = WAYS[name](policy, prompts, args.samples, args.new_tokens)
            gap, exact = (training - rollout).abs(), forward(precise, sequences, args.new_tokens)
            record(
                model=Path(args.model).name,
                weights=setting,
                way=name,
                tokens=gap.numel(),
                mean=gap.mean().item(),
                stderr=gap.mean(1).std().item() / len(gap) ** 0.5,  # between rows, whose tokens are not independent
                p99=gap.quantile(0.99).item(),
                rollout_error=(rollout - exact).abs().mean().item(),
                training_error=(training - exact).abs().mean().item(),
            )


if __name__ == "__main__":
    main()
