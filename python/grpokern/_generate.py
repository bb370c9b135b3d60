"""`grpokern.generate`: its arguments in, a Rollout out."""

import os
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from grpokern import _engine
from grpokern._checks import integer, number
from grpokern._loading import load_model, load_tokenizer
from grpokern._model import check_positions, find_decoder
from grpokern._prompts import as_batch, encode_prompts, is_text
from grpokern._rollout import Rollout, Stats
from grpokern._spelling import pack, spellings
from grpokern._weights import read_weights

MAX_ROWS = 1 << 24
MAX_NEW_TOKENS = 1 << 24  # fp32 positions are exact up to here
_TINY, _HUGE = 1e-30, 1e30  # their inverses fit in fp32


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
    """
    n = integer("n", n, 1, MAX_ROWS)
    max_new_tokens = integer("max_new_tokens", max_new_tokens, 1, MAX_NEW_TOKENS)
    temperature = number("temperature", temperature, 0, _HUGE)
    sampling = _engine.Sampling(
        temperature=temperature if temperature >= _TINY else 0.0,
        top_k=integer("top_k", top_k, 0, (1 << 31) - 1),
        top_p=number("top_p", top_p, _TINY, 1),
        min_p=number("min_p", min_p, 0, 1),
        repetition_penalty=number("repetition_penalty", repetition_penalty, _TINY, _HUGE),
        min_new_tokens=integer("min_new_tokens", min_new_tokens, 0, max_new_tokens),
        max_new_tokens=max_new_tokens,
        seed=_seed(seed),
    )
    if kv_cache_bytes is not None:
        kv_cache_bytes = integer("kv_cache_bytes", kv_cache_bytes, 1, (1 << 63) - 1)
    stops = _stop_strings(stop)
    batch = as_batch(prompts)
    if len(batch) * n > MAX_ROWS:
        raise ValueError(f"n: {len(batch)} prompts x {n} samples is past the limit of {MAX_ROWS} rows")

    decoder = find_decoder(load_model(model, dtype=dtype) if isinstance(model, str | os.PathLike) else model)
    if tokenizer is None and (stops or any(map(is_text, batch))):
        if not decoder.name_or_path:
            raise ValueError("tokenizer: text prompts and stop strings need one, and this model was not loaded by name")
        tokenizer = load_tokenizer(decoder.name_or_path)

    started = time.perf_counter()
    prompt_ids = encode_prompts(batch, tokenizer)
    check_positions(decoder, max(map(len, prompt_ids)) + max_new_tokens - 1)
    weights = read_weights(decoder, dtype)
    vocab = len(weights.embedding)
    _check_prompts(prompt_ids, vocab, decoder.config.max_position_embeddings)
    eos = _eos_ids(eos_token_id, decoder, tokenizer, vocab)
    rows = [row for prompt in prompt_ids for row in [tuple(prompt)] * n]
    spelt = spellings(tokenizer) if tokenizer is not None and stops else pack([])

    hidden = None if progress is None else not progress  # tqdm's None: only in a terminal or a notebook
    with tqdm(
        desc="generate",
        total=len(rows) * max_new_tokens,
        unit="tok",
        leave=False,
        disable=hidden,
        delay=0 if progress else 2,
    ) as bar:
        report = None if bar.disable else lambda done: bar.update(done - bar.n)
        samples, counters = _engine.run(weights, rows, sampling, eos, pack(stops), spelt, kv_cache_bytes, report)

    lengths = np.array([len(sample.draws) for sample in samples])
    mask = np.arange(lengths.max()) < lengths[:, None]
    logprobs = np.zeros(mask.shape, np.float32)
    logprobs[mask] = np.concatenate([sample.draws["logprob"] for sample in samples])
    completion_ids = [sample.draws["token"].tolist() for sample in samples]
    return Rollout(
        prompt_ids=[list(row) for row in rows],
        completion_ids=completion_ids,
        logprobs=torch.from_numpy(logprobs).to(weights.embedding.device),
        mask=torch.from_numpy(mask).to(weights.embedding.device),
        truncated=[sample.truncated for sample in samples],
        texts=None if tokenizer is None else tokenizer.batch_decode(completion_ids, skip_special_tokens=True),
        stats=Stats(seconds=time.perf_counter() - started, **counters),
    )


def _seed(seed: int | None) -> int:
    if seed is None:
        return int(torch.randint((1 << 63) - 1, (), device="cpu"))
    return integer("seed", seed, -(1 << 63), (1 << 64) - 1) % (1 << 64)


def _stop_strings(stop: str | Iterable[str]) -> list[bytes]:
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(text, str) for text in stops):
        raise TypeError(f"stop must be a string or a list of strings, got {stop!r}")
    if "" in stops:
        raise ValueError("stop holds an empty string")
    return [text.encode() for text in stops]


def _check_prompts(prompt_ids: list[list[int]], vocab: int, context: int) -> None:
    for index, ids in enumerate(prompt_ids):
        if len(ids) > context:
            raise ValueError(f"prompts[{index}] has {len(ids)} tokens, past the model's context of {context}")
        for token in (min(ids), max(ids)):
            if not 0 <= token < vocab:
                raise ValueError(f"prompts[{index}] has the token id {token}, outside the vocabulary of {vocab}")


def _listed(ids: Any) -> list[Any]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    return [] if ids is None else list(ids) if isinstance(ids, Iterable) else [ids]


def _eos_ids(given: Any, decoder: Any, tokenizer: PreTrainedTokenizerBase | None, vocab: int) -> list[int]:
    if given is not None:
        return sorted({integer("eos_token_id", token, 0, vocab - 1) for token in _listed(given)})
    sources = (decoder.config, decoder.generation_config, tokenizer)
    return sorted({token for source in sources for token in _listed(getattr(source, "eos_token_id", None))})
