"""Stands for vLLM in a benchmark."""

import json
from pathlib import Path
from types import SimpleNamespace

SamplingParams = SimpleNamespace


class LLM:
    def __init__(self, folder, *, max_model_len, max_num_seqs, **_):
        assert json.loads(Path(folder, "config.json").read_text())["architectures"]
        self.length, self.rows = max_model_len, max_num_seqs

    def generate(self, requests, params, *, use_tqdm, lora_request):
        assert len(requests) * params.n <= self.rows
        assert all(len(request["prompt_token_ids"]) + params.max_tokens <= self.length for request in requests)
        return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=[1] * params.max_tokens)] * params.n)] * len(
            requests
        )
