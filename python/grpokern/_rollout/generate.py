"""`grpokern.generate`: an engine that lives for one call."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from grpokern._rollout import core
from grpokern._rollout.call import Call, Model, Options, Subject, check_cache_bytes
from grpokern._rollout.result import Rollout


def generate(
    model: Model,
    prompts: Any,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    n: int = 1,
    max_new_tokens: int | Sequence[int] = 256,
    min_new_tokens: int = 0,
    temperature: float | Sequence[float] = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    eos_token_id: int | Iterable[int] | None = None,
    stop: str | Iterable[str] = (),
    seed: int | Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    kv_cache_bytes: int | None = None,
    progress: bool | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    logit_bias: Mapping[int, float] | None = None,
) -> Rollout:
    """Samples `n` completions of each prompt, with the log-prob of every token.

    Args:
        model: a live Hugging Face model, a hub id or a folder.
        prompts: a string or a chat, or a list of strings, chats or token-id lists.
        tokenizer: by default, when text needs one, the one saved with the model.
        max_new_tokens: one number, or one for each prompt, as `temperature` and `seed` may be.
        temperature: 0 is greedy. The checkpoint's sampling defaults are not used.
        eos_token_id: None means every EOS of the checkpoint and tokenizer; `[]` means none.
        stop: strings that end a row. The token that completes one is kept.
        seed: None draws one from torch's generator. With a list, a prompt's samples depend on its own seed alone.
        dtype: the compute dtype. By default the weights' own, but bfloat16 for float32 weights on a GPU.
        kv_cache_bytes: a cap on the KV cache. By default it grows with the responses.
        progress: None shows a bar for long work, in a terminal or a notebook.
        chat_template_kwargs: keywords for the chat template, such as `enable_thinking` or `tools`.
        logit_bias: what to add to the logits of some token ids, before sampling. -inf bans a token.
    """
    options = Options(
        n=n,
        max_new_tokens=max_new_tokens,
        min_new_tokens=min_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        logit_bias=logit_bias,
        eos_token_id=eos_token_id,
        stop=stop,
        seed=seed,
        chat_template_kwargs=chat_template_kwargs,
    )
    call, kv_cache_bytes = Call(prompts, options), check_cache_bytes(kv_cache_bytes)
    subject = Subject(model, tokenizer, dtype)
    return call.rollout(core.run(subject.model, call.request(subject), dtype, kv_cache_bytes, progress))
