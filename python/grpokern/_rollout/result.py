"""What `generate` returns."""

from dataclasses import dataclass
from html import escape

import torch

from grpokern._base.public import public

_SHOWN_ROWS = 64  # in a notebook


@public("grpokern")
@dataclass(frozen=True, kw_only=True)
class Stats:
    seconds: float
    tokens: int  # sampled
    prefill_tokens: int  # computed outside decode steps, again after a preemption
    steps: int
    preemptions: int
    kv_cache_bytes: int  # the arena's final size
    cached_tokens: int = 0  # of the distinct prompts, that were found in the cache


@public("grpokern")
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Rollout:
    """One row per sample, prompt-major."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]  # the EOS is kept
    logprobs: torch.Tensor  # [rows, longest], float32, zero past a row's end
    mask: torch.Tensor  # [rows, longest], bool
    truncated: list[bool]  # ended by max_new_tokens
    texts: list[str] | None  # None without a tokenizer
    stats: Stats
    # For each row [prompt and completion but the last token, layers with experts, choices], int16 on the CPU
    experts: list[torch.Tensor] | None = None

    def __len__(self) -> int:
        return len(self.completion_ids)

    def __repr__(self) -> str:
        return f"<Rollout: {len(self)} rows, {self.stats.tokens} tokens in {self.stats.seconds:.2f} s>"

    def _repr_html_(self) -> str:
        texts = self.texts or [str(ids) for ids in self.completion_ids[:_SHOWN_ROWS]]
        totals = self.logprobs[:_SHOWN_ROWS].sum(1).tolist()
        rows = "".join(
            f"<tr><td>{row}</td><td>{len(self.completion_ids[row])}</td><td>{total:.2f}</td>"
            f"<td>{'yes' if self.truncated[row] else 'no'}</td>"
            # MathJax would otherwise typeset whatever lies between two dollar signs.
            f'<td style="text-align:left"><pre style="white-space:pre-wrap">{escape(texts[row])}</pre></td></tr>'
            for row, total in enumerate(totals)
        )
        head = "".join(f"<th>{name}</th>" for name in ("row", "tokens", "log-prob", "truncated", "completion"))
        return f"<table><caption>{len(totals)} of {len(self)} rows</caption><tr>{head}</tr>{rows}</table>"
