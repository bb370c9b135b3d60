"""`generate` on transformers' own. The arguments are read, and the result is made, by the engine's code."""

import copy
import inspect
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedConfig, StoppingCriteriaList

from _grpokern import UnsupportedError
from grpokern._base.checks import listed
from grpokern._models.decoder import inner_model
from grpokern._rollout.call import Call, Options, Subject
from grpokern._rollout.core import Report, progress_bar
from grpokern._rollout.generate import generate
from grpokern._rollout.request import Drawn, Request
from grpokern._rollout.result import Rollout
from grpokern.training._fallback.model import (
    autocast,
    check_fits,
    context_of,
    ignores_padding,
    rope_switch,
    takes,
    vocab_of,
)
from grpokern.training._fallback.sampler import Row, Sampler, rows_of

_DEFAULTS = {name: inspect.signature(generate).parameters[name].default for name in Options.__annotations__}
# In a batch, with its padding. A GPU halves a batch that does not fit.
_MOST_TOKENS = {"cpu": 1 << 14, "cuda": 1 << 18}
_MOST_ROWS = 256  # each has several copies of its logits


class StockSubject(Subject):
    """Shows a `Call` what it reads of a model, under the names that the engine's families use."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = own = inner_model(model)
        self.tokenizer, self.by_name = tokenizer, False
        configs = own.config, own.config.get_text_config(decoder=True)
        eos = [token for config in configs for token in listed(getattr(config, "eos_token_id", None))]
        config = PreTrainedConfig()
        config.update({"vocab_size": vocab_of(own), "max_position_embeddings": context_of(own), "eos_token_id": eos})
        self.decoder = SimpleNamespace(
            config=config, generation_config=own.generation_config, device=own.device, name_or_path=own.name_or_path
        )

    def read(self, prompts: Any, options: dict[str, Any]) -> tuple[Call, Request, list[Row]]:
        for name in sorted(options.keys() - _DEFAULTS.keys()):
            raise UnsupportedError(f"{name} is not an option of generate for a model that the engine refuses")
        call = Call(prompts, cast(Options, _DEFAULTS | options))
        request = call.request(self)
        rows = rows_of(request)
        for index, row in enumerate(rows):
            check_fits(self.model, f"prompts[{index // call.n}]", len(row.prompt), row.limit)
        return call, request, rows


def stock_generate(model: Any, prompts: Any, *, tokenizer: Any = None, **options: Any) -> Rollout:
    subject = StockSubject(model, tokenizer)
    call, request, rows = subject.read(prompts, options)
    with progress_bar(request, call.options["progress"]) as report:
        complete(subject.model, request, rows, report=report)
    return call.rollout(drawn(rows))


def complete(
    model: Any,
    request: Request,
    rows: Sequence[Row],
    *,
    report: Report | None = None,
    halt: threading.Event | None = None,
) -> None:
    """Samples each row to its end by the request's rules, unless `halt` is set meanwhile."""
    # transformers fills what a call leaves unset from the model's generation_config, so this copy has none.
    model = copy.copy(model)
    model.generation_config = GenerationConfig()
    most = _MOST_ROWS
    while (waiting := [row for row in rows if not row.ended]) and not (halt and halt.is_set()):
        batch, steps = _next_batch(model, waiting, most)
        try:
            _sample(model, Sampler(request, batch, model.device, halt), batch, steps)
        except torch.OutOfMemoryError:
            if not (most := len(batch) // 2):
                raise
        if report:
            report(sum(row.limit if row.ended else len(row.tokens) for row in rows))


def drawn(rows: Sequence[Row]) -> Drawn:
    lengths = np.array([len(row.tokens) for row in rows], np.int32)
    tokens = np.zeros((len(rows), lengths.max()), np.int32)
    logprobs = np.zeros(tokens.shape, np.float32)
    for index, row in enumerate(rows):
        tokens[index, : lengths[index]], logprobs[index, : lengths[index]] = row.tokens, row.logprobs
    counters = {"tokens": int(lengths.sum()), "prefill_tokens": sum(len(row.prompt) for row in rows)}
    counters |= {"steps": int(lengths.max()) - 1, "preemptions": 0, "kv_cache_bytes": 0}
    return Drawn(tokens, logprobs, lengths, np.array([not row.stopped for row in rows]), counters, 0, None)


def _next_batch(model: Any, waiting: Sequence[Row], most: int) -> tuple[list[Row], int]:
    """The longest rows that can go together without a change to their results, and for how many tokens.

    A row that has ended is still fed tokens, so the batch stops before its longest would pass the context or change its
    RoPE table.
    """
    waiting = sorted(waiting, key=lambda row: -row.length)
    longest, switch, context = waiting[0].length, rope_switch(model), context_of(model)
    shortest = longest if not ignores_padding(model) else switch + 1 if longest > switch else 1
    batch = [row for row in waiting if row.length >= shortest][:most]
    end = context if longest > switch else min(context, switch + 1)
    steps = min(end - longest, max(row.limit - len(row.tokens) for row in batch))
    return batch[: max(1, _MOST_TOKENS[model.device.type] // (longest + steps))], steps


def _sample(model: Any, sampler: Sampler, rows: Sequence[Row], steps: int) -> None:
    prompts = [torch.tensor(row.prompt + row.tokens, device="cpu") for row in rows]
    ids = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left").to(model.device)
    mask = ids >= 0
    inputs = {"input_ids": ids.where(mask, ids[:, -1:])}  # a token of its own, as the repetition penalty counts padding
    if takes(model, "attention_mask"):
        inputs["attention_mask"] = mask.long()
    with torch.cuda.device(model.device) if model.device.type == "cuda" else nullcontext(), autocast(model):
        model.generate(
            **inputs,
            generation_config=GenerationConfig(max_new_tokens=steps, do_sample=False),
            logits_processor=LogitsProcessorList([sampler.choose]),
            stopping_criteria=StoppingCriteriaList([sampler.ended]),
            synced_gpus=False,
        )
