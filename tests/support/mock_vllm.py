"""Stands for vLLM in a benchmark. It always samples token 0."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

SamplingParams = SimpleNamespace


class LLM:
    def __init__(self, model, *, max_model_len, max_num_seqs, **_):
        assert json.loads(Path(model, "config.json").read_text())["architectures"]
        self.length, self.rows = max_model_len, max_num_seqs
        self.llm_engine, self.reset_prefix_cache = mock.Mock(), mock.Mock()  # for TRL's weight sync

    def generate(self, requests, sampling_params, *, use_tqdm, lora_request=None):
        params = sampling_params
        assert len(requests) * params.n <= self.rows
        assert all(len(request["prompt_token_ids"]) + params.max_tokens <= self.length for request in requests)
        goes_on = params.ignore_eos and 0 not in getattr(params, "stop_token_ids", ())
        ids = [0] * (params.max_tokens if goes_on else 1)
        sample = SimpleNamespace(token_ids=ids, logprobs=[{0: SimpleNamespace(logprob=-7.0, rank=1)}] * len(ids))
        return [SimpleNamespace(**request, outputs=[sample] * params.n) for request in requests]
