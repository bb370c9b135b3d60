"""What the tests of training runs share."""

import json
from array import array
from unittest import mock

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModelForCausalLM, Qwen2Tokenizer

from grpokern import grpo
from grpokern.training import Batch
from grpokern.training._setup import prepare
from grpokern.training._task import Task
from models import hf_logprobs, tiny_model

ROWS = [{"prompt": f"Say {index}:", "answer": index} for index in range(40)]
STOPS = list(range(0, 257, 3))  # many EOS ids, so that random completions end


def save_start(folder, target=None, family="qwen2", **sizes):
    pieces = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    Qwen2Tokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[]).save_pretrained(folder)
    model = tiny_model(family, target, vocab_size=len(pieces), eos_token_id=STOPS, max_position_embeddings=64, **sizes)
    model.save_pretrained(folder)
    return str(folder)


def small_config(start, out):
    sizes = {"steps": 2, "prompts_per_step": 3, "group_size": 4, "max_new_tokens": 8}
    return grpo.Config(model=start, out=out, learning_rate=1e-3, device="cpu", **sizes)


def low_token(completion_ids, **_):
    return [float(ids[0] < 64) for ids in completion_ids]


def given_setup(model, config):
    """For updates on given tokens: no text is encoded."""
    with mock.patch.object(Task, "_encode", lambda *_: array("i", [0])):
        return prepare(config, low_token, ROWS, model=model, tokenizer=object())


def given_batch(model, prompts, completions, rewards):
    logprobs, rows = hf_logprobs(model, prompts, completions).cpu().split(list(map(len, completions))), len(prompts)
    return Batch(
        problems=[None] * len(rewards),
        rewards=rewards,
        prompt_ids=prompts,
        completion_ids=completions,
        logprobs=torch.nn.utils.rnn.pad_sequence(logprobs, batch_first=True),
        truncated=[False] * rows,
        texts=[""] * rows,
        extras=[{}] * rows,
        reward_metrics={},
    )


def records(folder, name="metrics"):
    rows = map(json.loads, (folder / f"{name}.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if not key.endswith("seconds")} for row in rows]


def weights(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).state_dict()


def assert_same_run(folder, other):
    for log in "metrics", "eval", "samples":
        assert records(folder, log) == records(other, log)
    torch.testing.assert_close(weights(folder / "model"), weights(other / "model"), atol=0, rtol=0)


def data_on_disk(folder):
    """Settings that name ROWS and low_token."""
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return {"data": str(folder / "rows.jsonl"), "reward": "runs:low_token"}


def flags_of(config):
    """For settings that are numbers or text."""
    given = {name: value for name, value in vars(config).items() if value != getattr(grpo.Config, name)}
    return [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
