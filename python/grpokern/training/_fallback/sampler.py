"""Draws the tokens inside a greedy call of transformers' `generate`, and notes their log-probs.

Its own sampling takes noise from torch's global generator, for a whole batch at once. Here a token's noise follows from
its row's seed and its place, so it does not depend on the batch, or on the ranks.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from grpokern._rollout.request import Request
from grpokern._rollout.spelling import Packed

_STRIDE = 0x9E3779B97F4A7C15  # between the seeds of a row's tokens. It is odd, so that they differ in their low bits


@dataclass(eq=False)
class Row:
    prompt: list[int]
    seed: int
    temperature: float
    limit: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False  # by an EOS or a stop string
    tail: bytes = b""  # of its text: enough to hold the start of any stop string

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def ended(self) -> bool:
        return self.stopped or len(self.tokens) == self.limit


def rows_of(request: Request) -> list[Row]:
    ids, ends = request.prompts
    prompts, rows = [part.tolist() for part in np.split(ids, ends[:-1])], request.rows
    columns = rows.prompt, rows.seed.view(np.uint64), rows.number, rows.temperature, rows.max_new_tokens
    return [
        Row(prompts[prompt], np.random.SeedSequence(seed, spawn_key=[key]).generate_state(1, np.uint64).item(), *rest)
        for prompt, seed, key, *rest in zip(*(column.tolist() for column in columns), strict=True)
    ]


class Sampler:
    """For one call. Its rows go on from where they are."""

    def __init__(
        self, request: Request, rows: Sequence[Row], device: torch.device, halt: threading.Event | None
    ) -> None:
        self._request, self._rows, self._halt = request, rows, halt
        self._generator = torch.Generator(device)
        self._temperatures = torch.tensor([[row.temperature or 1.0] for row in rows], dtype=torch.float32).to(device)
        self._bias_ids, self._biases = (torch.tensor(part).to(device) for part in request.bias)
        self._eos = set(request.eos.tolist())
        self._stops = [_string(request.stops, index) for index in range(len(request.stops[1]))]

        rules = request.rules
        self._penalty, self._cuts = LogitsProcessorList(), LogitsProcessorList()
        if rules.repetition_penalty != 1:
            self._penalty.append(RepetitionPenaltyLogitsProcessor(rules.repetition_penalty))
        if rules.top_k:
            self._cuts.append(TopKLogitsWarper(rules.top_k))
        if rules.top_p < 1:
            self._cuts.append(TopPLogitsWarper(rules.top_p))
        if rules.min_p:
            self._cuts.append(MinPLogitsWarper(rules.min_p))

    def choose(self, ids: Any, logits: Tensor) -> Tensor:
        """A logits processor, which leaves one token for each row."""
        scores: Any = logits.index_add(1, self._bias_ids, self._biases.expand(len(logits), -1))
        scores = self._penalty(ids, scores)
        for row, own in zip(self._rows, scores, strict=True):
            if len(row.tokens) < self._request.rules.min_new_tokens:
                own[[token for token in self._eos if token < len(own)]] = -torch.inf
        scores = self._cuts(ids, scores / self._temperatures)

        noise = torch.ones_like(scores)
        for row, own in zip(self._rows, noise, strict=True):
            if row.temperature and not row.ended:
                seed = (row.seed + _STRIDE * len(row.tokens)) % (1 << 64)
                own.exponential_(generator=self._generator.manual_seed(seed))
        best, tokens = (scores - noise.clamp_min(torch.finfo(noise.dtype).tiny).log()).max(1, keepdim=True)  # Gumbel's
        logprobs = (logits / self._temperatures).log_softmax(1).gather(1, tokens).where(best.isfinite(), torch.nan)
        for row, token, logprob in zip(self._rows, tokens[:, 0].tolist(), logprobs[:, 0].tolist(), strict=True):
            if not row.ended:
                self._add(row, token, logprob)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens, 0.0)

    def ended(self, ids: Tensor, scores: object, **_: object) -> Tensor:
        """A stopping criterion."""
        halted = self._halt is not None and self._halt.is_set()
        return torch.tensor([halted or row.ended for row in self._rows], device=ids.device)

    def _add(self, row: Row, token: int, logprob: float) -> None:
        if not np.isfinite(logprob):
            raise FloatingPointError(
                f"model: the logits for new token {len(row.tokens)} are not finite, or leave no token to draw"
            )
        row.tokens.append(token)
        row.logprobs.append(logprob)
        row.stopped = token in self._eos
        if self._stops:
            text = row.tail + _string(self._request.spellings, token)
            row.stopped |= any(stop in text for stop in self._stops)
            row.tail = text[-max(map(len, self._stops)) :]


def _string(packed: Packed, index: int) -> bytes:
    """Empty past the last: a model may have more ids than its tokenizer."""
    text, ends = packed
    return text[ends[index - 1] if index else 0 : ends[index]].tobytes() if index < len(ends) else b""
