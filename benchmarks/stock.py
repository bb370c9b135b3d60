"""Hugging Face's own ways to sample and to score: the peers of several tables."""

from typing import Any

import torch
from torch import Tensor

from grpokern import Scores

PASS_ROWS = 16  # in a pass of the stock update


def hf_generate(model: Any, prompts: Any, n: int, tokens: int, **options: Any) -> Tensor:
    """The new tokens of `n` samples of each prompt, at temperature 1 with no EOS."""
    ids = torch.as_tensor(prompts, device=model.device).repeat_interleave(n, 0)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": None}
    out: Tensor = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, pad_token_id=0, **sampling, **options
    )
    assert out.shape[1] == ids.shape[1] + tokens
    return out[:, -tokens:]


def hf_logprobs(model: Any, ids: Tensor, length: int) -> Tensor:
    """Of each row's last `length` tokens, with its prompt replicated and whole logits."""
    logits: Tensor = model(ids, use_cache=False, logits_to_keep=length + 1).logits[:, :-1]
    return logits.float().log_softmax(-1).gather(-1, ids[:, -length:, None])[..., 0]


def stock_score(model: Any, prompts: list[list[int]], completions: list[list[int]], **_: Any) -> Scores:
    """What the loop reads of `score`'s result, for prompts of one length. It computes no entropy."""
    length = max(map(len, completions))
    rows = [prompt + ids + [-1] * (length - len(ids)) for prompt, ids in zip(prompts, completions, strict=True)]
    padded = torch.tensor(rows).to(model.device)
    mask = padded[:, -length:] >= 0
    logprobs = hf_logprobs(model, padded.clamp(min=0), length) * mask
    return Scores(logprobs=logprobs, mask=mask, entropy=torch.zeros_like(logprobs))
