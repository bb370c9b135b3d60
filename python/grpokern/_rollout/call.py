"""One call of `generate`, or of an Engine's: its arguments to a request, and what was drawn to a Rollout."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypedDict

import torch
from transformers import PreTrainedTokenizerBase

from _grpokern import packed_ids
from grpokern._base.checks import MAX_PACKED, MAX_ROWS, integer, listed
from grpokern._base.device import upload
from grpokern._models.decoder import find_decoder
from grpokern._models.description import text_config
from grpokern._models.loading import has_tokenizer, load_model, load_tokenizer
from grpokern._rollout.prompts import as_batch, check_template_kwargs, encode_prompts, is_text
from grpokern._rollout.request import Drawn, Endings, Ids, Request, build, check_bias, check_sampling, check_stops
from grpokern._rollout.result import Rollout, Stats

Model = torch.nn.Module | str | os.PathLike[str]


class Options(TypedDict, total=False):
    """`generate` has their defaults."""

    n: int
    max_new_tokens: int | Sequence[int]
    min_new_tokens: int
    temperature: float | Sequence[float]
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    logit_bias: Mapping[int, float] | None
    eos_token_id: int | Iterable[int] | None
    stop: str | Iterable[str]
    seed: int | Sequence[int] | None
    progress: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


def check_cache_bytes(kv_cache_bytes: int | None) -> int | None:
    return None if kv_cache_bytes is None else integer("kv_cache_bytes", kv_cache_bytes, 1, (1 << 63) - 1)


class Subject:
    """A model, and the tokenizer that goes with it."""

    def __init__(self, model: Model, tokenizer: PreTrainedTokenizerBase | None, dtype: torch.dtype | None) -> None:
        self.by_name = isinstance(model, str | os.PathLike)
        self.model: torch.nn.Module = load_model(model, dtype=dtype) if isinstance(model, str | os.PathLike) else model
        self.decoder, self.tokenizer = find_decoder(self.model), tokenizer

    @cached_property
    def saved_tokenizer(self) -> PreTrainedTokenizerBase:
        if not self.decoder.name_or_path:
            raise ValueError("tokenizer: text prompts and stop strings need one, and this model was not loaded by name")
        return load_tokenizer(self.decoder.name_or_path)

    @cached_property
    def has_saved_eos(self) -> bool:
        """A chat model's config may lack the end of a turn."""
        return self.by_name and has_tokenizer(self.decoder.name_or_path)

    def eos_ids(self, given: Any, tokenizer: PreTrainedTokenizerBase | None) -> list[int]:
        vocab = text_config(self.decoder).vocab_size
        if given is not None:
            return sorted({integer("eos_token_id", token, 0, vocab - 1) for token in listed(given)})
        if tokenizer is None and self.has_saved_eos:
            tokenizer = self.saved_tokenizer
        sources = (self.decoder.config, text_config(self.decoder), self.decoder.generation_config, tokenizer)
        return sorted({token for source in sources for token in listed(getattr(source, "eos_token_id", None))})


class Call:
    """Making one checks all that needs no model. `request` comes next, and then `rollout`."""

    def __init__(self, prompts: Any, options: Options) -> None:
        self.options, self.batch = options, as_batch(prompts)
        self.n = integer("n", options["n"], 1, MAX_ROWS)
        if len(self.batch) * self.n > MAX_ROWS:
            raise ValueError(f"n: {len(self.batch)} prompts x {self.n} samples is past the limit of {MAX_ROWS} rows")
        self.sampling = check_sampling(
            len(self.batch),
            seed=options["seed"],
            max_new_tokens=options["max_new_tokens"],
            temperature=options["temperature"],
            top_k=options["top_k"],
            top_p=options["top_p"],
            min_p=options["min_p"],
            repetition_penalty=options["repetition_penalty"],
            min_new_tokens=options["min_new_tokens"],
        )
        self.stops = check_stops(options["stop"])
        self.template_kwargs = check_template_kwargs(options["chat_template_kwargs"])

    def request(self, subject: Subject) -> Request:
        self.tokenizer = subject.tokenizer
        if self.tokenizer is None and (self.stops or any(map(is_text, self.batch))):
            self.tokenizer = subject.saved_tokenizer
        eos = subject.eos_ids(self.options["eos_token_id"], self.tokenizer)

        self.started, self.device = time.perf_counter(), subject.decoder.device
        config = text_config(subject.decoder)
        vocab, context = config.vocab_size, config.max_position_embeddings
        prompts = [ids for ids in map(packed_ids, self.batch) if ids is not None and _fits(ids, vocab, context)]
        if len(prompts) == len(self.batch):  # whole histories come again with each turn, so they are read only once
            self.prompt_ids = list(map(list, self.batch))
        else:
            self.prompt_ids = encode_prompts(
                self.batch, self.tokenizer, context=context, template_kwargs=self.template_kwargs
            )
            prompts = [_checked(f"prompts[{index}]", ids, vocab, context) for index, ids in enumerate(self.prompt_ids)]
        bias = check_bias(self.options["logit_bias"], vocab)
        return build(prompts, self.n, self.sampling, Endings(eos, self.stops, self.tokenizer), bias)

    def rollout(self, drawn: Drawn) -> Rollout:
        tokenizer = self.tokenizer
        completion_ids = [row[:length].tolist() for row, length in zip(drawn.tokens, drawn.lengths, strict=True)]
        return Rollout(
            prompt_ids=[list(ids) if sample else ids for ids in self.prompt_ids for sample in range(self.n)],
            completion_ids=completion_ids,
            # With no wait, since other requests may have work on the stream.
            logprobs=upload(torch.from_numpy(drawn.logprobs), self.device),
            mask=upload(torch.from_numpy(drawn.mask), self.device),
            truncated=drawn.truncated.tolist(),
            texts=None if tokenizer is None else tokenizer.batch_decode(completion_ids, skip_special_tokens=True),
            stats=Stats(seconds=time.perf_counter() - self.started, **drawn.counters),
            experts=None if drawn.experts is None else list(map(torch.from_numpy, drawn.experts)),
        )


def _fits(ids: Ids, vocab: int, context: int) -> bool:
    return 0 < len(ids) <= min(context, MAX_PACKED) and ids.max() < vocab


def _checked(name: str, ids: list[int], vocab: int, context: int) -> Ids:
    if len(ids) > context:
        raise ValueError(f"{name} has {len(ids)} tokens, past the model's context of {context}")
    if (packed := packed_ids(ids)) is not None and packed.max() < vocab:
        return packed
    token = min(ids) if min(ids) < 0 else max(ids)
    raise ValueError(f"{name} has the token id {token}, outside the vocabulary of {vocab}")
