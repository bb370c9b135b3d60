"""A made-up workload, in which every step does the most work that its settings allow."""

import dataclasses
import random
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpokern._models.description import text_config
from grpokern.training import Config, Setup
from grpokern.training._setup import prepare


def random_prompts(vocab: int, count: int, length: int) -> list[list[int]]:
    rng = random.Random(0)
    return [rng.choices(range(vocab), k=length) for _ in range(count)]


def word_tokenizer(vocab: int, **settings: Any) -> Any:
    """Token 7 is the word `<7>`."""
    words = Tokenizer(models.WordLevel({f"<{token}>": token for token in range(vocab)}, "<0>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, **settings)


def as_words(ids: list[int]) -> str:
    return " ".join(f"<{token}>" for token in ids)


def made_up_setup(config: Config, model: Any, prompt_length: int) -> Setup:
    """The loop's setup with random prompts, no EOS, and mixed rewards in every group. `model` loses its EOS."""
    text = text_config(model)
    if prompt_length >= (context := text.max_position_embeddings):
        raise ValueError(f"the prompt length is {prompt_length}, but the model's context is {context}")
    text.eos_token_id = model.config.eos_token_id = model.generation_config.eos_token_id = None
    vocab = text.vocab_size
    rows = [{"prompt": as_words(ids)} for ids in random_prompts(vocab, config.prompts_per_step, prompt_length)]
    config = dataclasses.replace(config, eval_problems=0, reward_truncated=True)
    return prepare(config, _alternating, rows, model=model, tokenizer=word_tokenizer(vocab))


def _alternating(completions: list[str], **_: Any) -> list[float]:
    return [float(row % 2) for row in range(len(completions))]
