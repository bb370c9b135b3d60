"""What the tests of episodes share: a tiny chat model, an environment, and a model that says what it is told to."""

import asyncio
from types import SimpleNamespace

import torch
from tokenizers import AddedToken
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer

from models import tiny_model

ROWS = [{"question": f"Say {index}.", "word": "ab"[index % 2] * (1 + index % 3)} for index in range(20)]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chat_tokenizer(template=CHATML, end="<|im_end|>", special=("<|im_start|>",)):
    """A token for each byte, and marks."""
    vocab = {piece: index for index, piece in enumerate([end, *sorted(ByteLevel.alphabet())])}
    tokenizer = Qwen2Tokenizer(vocab=vocab, merges=[], chat_template=template, eos_token=end)
    tokenizer.add_tokens([AddedToken(mark, special=True) for mark in special])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    return tokenizer


def chat_model(tokenizer, family="qwen2", **sizes):
    """With many EOS ids, so that some random turns end, and some don't."""
    return tiny_model(family, vocab_size=len(tokenizer), eos_token_id=list(range(0, 257, 5)), **sizes)


class Echo:
    """Episodes differ in their turns and in their replies' lengths, by what the model says."""

    def reset(self, word):
        self.word, self.said = word, ""

    def reply(self, messages):
        self.said += messages[-1]["content"]
        return None if len(self.said) % 4 == 0 else self.word + "!" * (len(self.said) % 3)

    def get_reward(self):
        return sum(map(ord, self.said)) % 5 / 4


def script(monkeypatch, engine, tokenizer, turns):
    """The model's turns are these texts, the last again and again. Returns the prompts that it is given."""
    prompts = []

    async def agenerate(_, batch, *, max_new_tokens, **__):
        await asyncio.sleep(0)
        prompts.extend(batch)
        index = tokenizer.decode(batch[0]).count("<|im_start|>assistant") - 1
        whole = tokenizer.encode(turns[min(index, len(turns) - 1)] + tokenizer.eos_token)
        ids = whole[:max_new_tokens]
        logprobs = -torch.ones(1, len(ids))
        return SimpleNamespace(completion_ids=[ids], logprobs=logprobs, truncated=[ids != whole], experts=None)

    monkeypatch.setattr(engine, "agenerate", agenerate)
    return prompts
