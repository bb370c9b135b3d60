"""The rollouts on which engines are compared, and the one way in which each engine plays them."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from shapes import Workload, config_of

Ids = list[int]
Sampler = Callable[[list[Ids], int, int], list[Ids]]  # from prompts, samples of each and new tokens


class Case(NamedTuple):
    work: Workload
    lora: bool = False
    portable: bool = False  # our sm_80 kernels, whatever the GPU
    turns: int = 1
    reply_tokens: int = 0  # that each row gets after a turn, as from a tool
    cache_bytes: int | None = None  # of an Engine, which like vLLM's then need not grow while it is timed

    @property
    def longest(self) -> int:
        return self.work.prompt_length + self.turns * (self.work.new_tokens + self.reply_tokens)

    @property
    def label(self) -> str:
        work, turns = self.work, f"{self.turns} turns of " * (self.turns > 1)
        # Each engine draws its own weights, and those decide how many experts a step reads.
        notes = " with LoRA" * self.lora + " (routing differs)" * hasattr(config_of(work.shape), "num_experts")
        return f"{work.shape}{notes}, {work.prompts}x{work.samples}, {turns}{work.new_tokens} tokens"

    def shortened(self) -> Self:
        """To warm an engine up."""
        return self._replace(work=self.work._replace(new_tokens=min(16, self.work.new_tokens)), turns=1)


CASES = {
    "0.5b-16": Case(Workload("qwen2.5-0.5b", 2, 8, 128, 256)),
    "0.5b-64": Case(Workload("qwen2.5-0.5b", 8, 8, 128, 256)),
    "0.5b-256": Case(Workload("qwen2.5-0.5b", 32, 8, 128, 256)),
    "0.5b-portable": Case(Workload("qwen2.5-0.5b", 8, 8, 128, 256), portable=True),
    "0.6b-long-answers": Case(Workload("qwen3-0.6b", 1, 8, 256, 2048)),
    "1b-1024": Case(Workload("llama3.2-1b", 128, 8, 128, 256)),
    "1.5b": Case(Workload("qwen2.5-1.5b", 16, 8, 256, 1024)),
    "1.5b-turns": Case(Workload("qwen2.5-1.5b", 8, 8, 1024, 128), turns=8, reply_tokens=256, cache_bytes=8 << 30),
    "1.7b-long-prompts": Case(Workload("qwen3-1.7b", 4, 16, 4096, 512)),
    "1.7b-lora": Case(Workload("qwen3-1.7b", 8, 8, 256, 1024), lora=True),
    "1.7b-lora-portable": Case(Workload("qwen3-1.7b", 8, 8, 256, 1024), lora=True, portable=True),
    "4b": Case(Workload("qwen3-4b", 8, 8, 256, 1024)),
    "7b": Case(Workload("qwen2.5-7b", 32, 8, 256, 512)),
    "8b": Case(Workload("qwen3-8b", 8, 8, 1024, 512)),
    "qwen3.5-0.8b": Case(Workload("qwen3.5-0.8b", 8, 8, 256, 512)),
    "qwen3.5-4b": Case(Workload("qwen3.5-4b", 8, 8, 256, 512)),
    "gemma3-1b": Case(Workload("gemma3-1b", 8, 8, 256, 1024)),
    "30b-a3b": Case(Workload("qwen3-30b-a3b", 8, 8, 256, 512)),
    "tiny": Case(Workload("tiny", 2, 4, 8, 8)),  # these two try the script out, with or without a GPU
    "tiny-turns": Case(Workload("tiny", 2, 4, 8, 8), lora=True, turns=3, reply_tokens=5),
}
_VOCABS = {case.work.shape: config_of(case.work.shape).vocab_size for case in CASES.values()}


def play(sample: Sampler, case: Case) -> None:
    """On new tokens each time, so that no cache has them from the time before."""
    work, draw = case.work, np.random.default_rng()
    prompts, n = draw.integers(_VOCABS[work.shape], size=(work.prompts, work.prompt_length)).tolist(), work.samples
    for turn in range(1, case.turns + 1):
        said = sample(prompts, n, work.new_tokens)
        if list(map(len, said)) != [work.new_tokens] * work.rows:
            raise RuntimeError(f"the engine did not give {work.rows} rows of {work.new_tokens} tokens")
        if turn < case.turns:
            replies = draw.integers(_VOCABS[work.shape], size=(work.rows, case.reply_tokens)).tolist()
            prompts, n = [prompts[row // n] + said[row] + replies[row] for row in range(work.rows)], 1
