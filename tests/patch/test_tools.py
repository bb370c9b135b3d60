"""A patched GRPOTrainer whose model calls tools: one cache for a generation's turns, and stock's gradient."""

from importlib.resources import files
from unittest import mock

import pytest
import torch
from tokenizers import AddedToken
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer

import grpokern
from grpokern._rollout import core
from hub import hub  # noqa: F401
from models import tiny_model
from trainers import assert_same, datasets, flat, make_trainer, recorded_rollouts, replay, train

CALL = '<tool_call>\n{"name": "double", "arguments": {"value": 21}}\n</tool_call>'
PROMPTS = [[{"role": "user", "content": f"Double {number}."}] for number in range(0, 400, 50)]


def double(value: int) -> int:
    """Doubles a number.

    Args:
        value: the number.
    """
    return 2 * value


class Counter:
    def reset(self, **_):
        self.calls = 0

    def double(self, value: int) -> int:
        """Doubles a number, more each time.

        Args:
            value: the number.
        """
        self.calls += 1
        return value << self.calls


def tool_trainer(folder, backend, extra):
    """One token spells a whole call, and the model leans to it and to the EOS."""
    vocab = {piece: index for index, piece in enumerate([*sorted(ByteLevel.alphabet()), "<|im_end|>"])}
    template = (files("trl") / "chat_templates" / "qwen3.jinja").read_text()
    tokenizer = Qwen2Tokenizer(vocab=vocab, merges=[], chat_template=template, eos_token="<|im_end|>")
    tokenizer.add_tokens([AddedToken(CALL, normalized=False)])
    head_dim = 64 if backend.device.type == "cuda" else 8
    model = tiny_model(
        "qwen2", vocab_size=len(tokenizer), head_dim=head_dim, initializer_range=0.05, tie_word_embeddings=False
    )
    bias = [[[len(tokenizer) - 1], 9.0], [[tokenizer.eos_token_id], 8.5]]
    return make_trainer(
        folder,
        target=backend,
        model=model,
        data=datasets.Dataset.from_dict({"prompt": PROMPTS}),
        tokenizer=tokenizer,
        extra=extra,
        gradient_accumulation_steps=2,
        max_completion_length=400,
        max_tool_calling_iterations=2,
        generation_kwargs={"sequence_bias": bias},
    )


@pytest.mark.parametrize("extra", [{"tools": [double]}, {"environment_factory": Counter}], ids=["tools", "environment"])
def test_turns_share_a_cache_and_the_gradient_is_stocks(tmp_path, backend, extra, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    patched, turns, complete = (
        grpokern.patch(tool_trainer(tmp_path, backend, extra), strict=True),
        [],
        core.Core.complete,
    )

    def spy(self, request, report):
        drawn = complete(self, request, report)
        turns.append((self, drawn.counters))
        return drawn

    def closed_before_the_update(*_, **__):
        assert all(engine.engine is None for engine, _ in turns)

    next(parameter for parameter in patched.model.parameters()).register_hook(closed_before_the_update)
    with recorded_rollouts() as rollouts, mock.patch.object(core.Core, "complete", spy):
        ours = train(patched)
    assert all(log["tools/call_frequency"] > 0 and not log["tools/failure_frequency"] for log in ours.logs[:2])
    later = [counters for (engine, counters), (before, _) in zip(turns[1:], turns, strict=False) if engine is before]
    assert len(later) == len(turns) - 2 >= 2, "each of two generations has an engine"
    assert all(counters["prefill_tokens"] < counters["cached_tokens"] / 3 for counters in later)

    if backend.device.type == "cpu":
        assert_same(ours, train(replay(tool_trainer(tmp_path, backend, extra), rollouts)))
    else:
        stock = replay(tool_trainer(tmp_path, backend, extra), rollouts, tolerance=0.5)
        expected = flat(train(stock).gradients[0])
        assert torch.dist(flat(ours.gradients[0]), expected) < 0.1 * expected.norm()
