"""Chats and long texts, from data and from `generate`'s arguments to the text that the model gets."""

from datetime import datetime

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpokern._data import load_problems
from grpokern._prompts import encode_prompts
from grpokern._task import Task

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% if 'tool_calls' in m %}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endif %}"
    "</>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
ASK = {"role": "user", "content": "Hi"}


def make_tokenizer(template=TEMPLATE):
    """One token for each byte, so that decoding gives back the rendered text."""
    backend = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)


def shown(source, template=TEMPLATE, prompt_column=None, **options):
    """What the model gets for each row of a file or a dataset."""
    data, dataset = (str(source), None) if hasattr(source, "exists") else ("unused", source)
    problems, _ = load_problems(data, dataset, 0, need_answers=False, prompt_column=prompt_column)
    task = Task(make_tokenizer(template), lambda **_: [], problems, 512, **options)
    return [task.tokenizer.decode(task.prompt_ids(problem)) for problem in task.fitting(problems)]


def generated(prompt, template=TEMPLATE):
    tokenizer = make_tokenizer(template)
    return tokenizer.decode(encode_prompts([prompt], tokenizer)[0])


@pytest.mark.parametrize(
    ("opening", "expected"),
    [
        ("{{ 'On ' + strftime_now('%d %b %Y') }}", "On 03 Feb 2001"),
        ('{% set how = "%A, %B %-d %H:%M" %}{{ strftime_now(how) }}', "Saturday, February 3 04:05"),
        (
            "  {% if not date_string is defined and strftime_now is defined %}\n"
            "{% set date_string = strftime_now('%Y-%m-%d') %}{% endif %}{{ date_string }}",
            "2001-02-03",
        ),
        ("\n{% macro day() %}{{ strftime_now('%j') }}{% endmacro %}{{ day() }}", "\n034"),
        ("{% if not date_string is defined %}{% set date_string = 'fixed' %}{% endif %}{{ date_string }}", "fixed"),
    ],
)
def test_now_pins_the_template_s_clock(opening, expected):
    texts = shown([{"question": "Hi"}, {"prompt": [ASK]}], opening + TEMPLATE, now=datetime(2001, 2, 3, 4, 5))
    assert texts == [f"{expected}<user>Hi</><assistant>"] * 2
