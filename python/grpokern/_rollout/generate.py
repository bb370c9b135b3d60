"""`grpokern.generate`: its arguments in, a Rollout out."""

import os
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from grpokern._base.checks import MAX_ROWS, integer, listed
from grpokern._models.decoder import find_decoder
from grpokern._models.loading import has_tokenizer, load_model, load_tokenizer
from grpokern._rollout import engine
from grpokern._rollout.prompts import as_batch, check_template_kwargs, encode_prompts, is_text
from grpokern._rollout.result import Rollout, Stats


def generate(
    model: torch.nn.Module | str | os.PathLike[str],
    prompts: Any,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    n: int = 1,
    max_new_tokens: int = 256,
    min_new_tokens: int = 0,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    eos_token_id: int | Iterable[int] | None = None,
    stop: str | Iterable[str] = (),
    seed: int | None = None,
    dtype: torch.dtype | None = None,
    kv_cache_bytes: int | None = None,
    progress: bool | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Rollout:
    """Samples `n` completions of each prompt, with the log-prob of every token.

    Args:
        model: a live Hugging Face model, a hub id or a folder.
        prompts: a string or a chat, or a list of strings, chats or token-id lists.
        tokenizer: by default, when text needs one, the one saved with the model.
        temperature: 0 is greedy. The checkpoint's sampling defaults are not used.
        eos_token_id: None means every EOS of the checkpoint and tokenizer; `[]` means none.
        stop: strings that end a row. The token that completes one is kept.
        seed: None draws one from torch's generator.
        dtype: the compute dtype. By default the weights' own, but bfloat16 for float32 weights on a GPU.
        kv_cache_bytes: a cap on the KV cache. By default it grows with the responses.
        progress: None shows a bar for long work, in a terminal or a notebook.
        chat_template_kwargs: keywords for the chat template, such as `enable_thinking` or `tools`.
    """
    n = integer("n", n, 1, MAX_ROWS)
    sampling = engine.check_sampling(
        seed, temperature, top_k, top_p, min_p, repetition_penalty, min_new_tokens, max_new_tokens
    )
    if kv_cache_bytes is not None:
        kv_cache_bytes = integer("kv_cache_bytes", kv_cache_bytes, 1, (1 << 63) - 1)
    stops = engine.check_stops(stop)
    template_kwargs = check_template_kwargs(chat_template_kwargs)
    batch = as_batch(prompts)
    if len(batch) * n > MAX_ROWS:
        raise ValueError(f"n: {len(batch)} prompts x {n} samples is past the limit of {MAX_ROWS} rows")

    by_name = isinstance(model, str | os.PathLike)
    if isinstance(model, str | os.PathLike):
        model = load_model(model, dtype=dtype)
    decoder = find_decoder(model)
    if tokenizer is None and (stops or any(map(is_text, batch))):
        if not decoder.name_or_path:
            raise ValueError("tokenizer: text prompts and stop strings need one, and this model was not loaded by name")
        tokenizer = load_tokenizer(decoder.name_or_path)
    eos_source = tokenizer
    if tokenizer is None and eos_token_id is None and by_name and has_tokenizer(decoder.name_or_path):
        eos_source = load_tokenizer(decoder.name_or_path)  # a chat model's config may lack the end of a turn

    started = time.perf_counter()
    prompt_ids = encode_prompts(
        batch, tokenizer, context=decoder.config.max_position_embeddings, template_kwargs=template_kwargs
    )
    vocab = decoder.config.vocab_size
    _check_prompts(prompt_ids, vocab, decoder.config.max_position_embeddings)
    rows = [row for ids in prompt_ids for row in [engine.Prompt(tuple(ids))] * n]
    endings = engine.Endings(_eos_ids(eos_token_id, decoder, eos_source, vocab), stops, tokenizer)
    samples, counters = engine.run(model, rows, sampling, endings, dtype, kv_cache_bytes, progress)

    lengths = np.array([len(sample.draws) for sample in samples])
    mask = np.arange(lengths.max()) < lengths[:, None]
    logprobs = np.zeros(mask.shape, np.float32)
    logprobs[mask] = np.concatenate([sample.draws["logprob"] for sample in samples])
    completion_ids = [sample.draws["token"].tolist() for sample in samples]
    return Rollout(
        prompt_ids=[list(row.ids) for row in rows],
        completion_ids=completion_ids,
        logprobs=torch.from_numpy(logprobs).to(decoder.device),
        mask=torch.from_numpy(mask).to(decoder.device),
        truncated=[sample.truncated for sample in samples],
        texts=None if tokenizer is None else tokenizer.batch_decode(completion_ids, skip_special_tokens=True),
        stats=Stats(seconds=time.perf_counter() - started, **counters),
    )


def _check_prompts(prompt_ids: list[list[int]], vocab: int, context: int) -> None:
    for index, ids in enumerate(prompt_ids):
        if len(ids) > context:
            raise ValueError(f"prompts[{index}] has {len(ids)} tokens, past the model's context of {context}")
        for token in (min(ids), max(ids)):
            if not 0 <= token < vocab:
                raise ValueError(f"prompts[{index}] has the token id {token}, outside the vocabulary of {vocab}")


def _eos_ids(given: Any, decoder: Any, tokenizer: PreTrainedTokenizerBase | None, vocab: int) -> list[int]:
    if given is not None:
        return sorted({integer("eos_token_id", token, 0, vocab - 1) for token in listed(given)})
    sources = (decoder.config, decoder.generation_config, tokenizer)
    return sorted({token for source in sources for token in listed(getattr(source, "eos_token_id", None))})
