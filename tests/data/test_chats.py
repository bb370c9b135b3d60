"""Chats and long texts, from data and from `generate`'s arguments to the text that the model gets."""

import hashlib
import json
from datetime import datetime
from unittest.mock import Mock

import datasets
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpokern._data.load import load_problems
from grpokern._rollout.prompts import encode_prompts
from grpokern.training import _task
from grpokern.training._task import Task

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


def saved(rows, folder):
    """The same rows from every kind of source."""
    table = datasets.Dataset.from_list(rows)
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    table.to_parquet(folder / "a.parquet")
    table.save_to_disk(folder / "saved")
    files = [folder / "a.jsonl", folder / "a.parquet", folder / "saved", *folder.glob("saved/*.arrow")]
    return [rows, table, table.to_pandas(), table.to_iterable_dataset(), *files]


@pytest.mark.parametrize("start", ["Let me see. ", "<think>\n", ""])
def test_a_final_assistant_turn_is_continued_as_trl_does(start):
    chat = [ASK, {"role": "assistant", "content": start}]
    expected = f"<user>Hi</><assistant>{start}"
    assert shown([{"prompt": chat}]) == shown([{"question": json.dumps(chat)}]) == [generated(chat)] == [expected]
    assert shown([{"prompt": chat}], system_prompt="Be brief") == [f"<system>Be brief</>{expected}"]
    for cell in chat, json.dumps(chat):
        with pytest.raises(ValueError, match="'messages' ends with the assistant's reply"):
            shown([{"messages": cell}], prompt_column="messages")
    trl = pytest.importorskip("trl")
    assert trl.apply_chat_template({"prompt": chat}, make_tokenizer())["prompt"] == expected


@pytest.mark.parametrize(
    "spell",
    [
        json.dumps,
        repr,
        lambda chat: json.dumps([{"name": "me", **message} for message in chat], indent=2),
        lambda chat: str(np.array(chat)),
        lambda chat: list(map(json.dumps, chat)),
    ],
    ids=["JSON", "Python", "indented", "NumPy", "each message"],
)
def test_a_chat_stored_as_text(tmp_path, spell):
    for source in saved([{"prompt": spell([{"role": "system", "content": "It's maths"}, ASK]), "id": 0}], tmp_path):
        assert shown(source) == ["<system>It's maths</><user>Hi</><assistant>"]


def test_text_that_only_resembles_a_chat_stays_text():
    assert shown([{"prompt": '[{"name": "Ann"}]'}]) == ['[{"name": "Ann"}]']
    for text in '[{"role": "admin"}] as YAML:', json.dumps([ASK])[:-3], '[{"from": "human", "value": "Hi"}]':
        with pytest.warns(UserWarning, match=r"dataset\[0\]: 'prompt' starts like a chat.*gets it as text"):
            assert shown([{"prompt": text}]) == [text]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({"role": role}, f"has the role '{role}'") for role in ("User", " user ", "human")),
        ({"content": " "}, "empty"),
    ],
)
def test_a_doubtful_message_is_named_and_kept(change, message):
    with pytest.warns(UserWarning, match=rf"dataset\[0\]: 'prompt' .*{message}"):
        assert shown([{"prompt": [ASK | change]}]) == ["<{role}>{content}</><assistant>".format(**ASK | change)]


def calling(**arguments):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": arguments}}]}
    return [ASK, call, {"role": "tool", "content": "None left"}]


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ([{"role": "user", "content": None}], r"null 'content' in message 0 \(user\)"),
        ([{"role": "system", "content": float("nan")}, ASK], r"null 'content' in message 0 \(system\)"),
        ([ASK, {"role": "assistant", "content": None, "tool_calls": None}, ASK], "null 'content' in message 1"),
        ([{"role": "user", "content": [{"type": "text", "text": None}]}], "null 'text' in message 0"),
        ([{"role": None, "content": "Hi"}], "no 'role' in message 0"),
        (calling(a=1)[:2], "ends with the assistant's tool call"),
    ],
)
def test_a_message_with_nothing_to_say_is_refused(chat, message):
    with pytest.raises(ValueError, match=rf"dataset\[0\]: 'prompt' .*{message}"):
        shown([{"prompt": chat}])
    with pytest.raises(ValueError, match=rf"prompts\[0\] .*{message}"):
        generated(chat)


@pytest.mark.parametrize("content", ["{{ m.content }}", "{{ '' + m.content }}", "{{ m.content or '' }}"])
def test_a_null_beside_tool_calls_is_never_printed(content):
    template, chat = TEMPLATE.replace("{{ m.content }}", content), calling(a=1)
    expected = '<user>Hi</><assistant>{"arguments": {"a": 1}}</><tool>None left</><assistant>'
    assert shown([{"prompt": chat}], template) == [generated(chat, template)] == [expected]
    del chat[1]["content"]
    assert shown([{"prompt": chat}], template) == [expected]


def test_the_nulls_that_arrow_adds_are_dropped(tmp_path):
    chats = [calling(a="x"), calling(b={"c": [{"d": "y"}, {"e": 0.5}]})]
    for source in saved([{"prompt": chat} for chat in chats], tmp_path):
        assert shown(source) == list(map(generated, chats))


def test_a_null_argument_that_was_written_stays(tmp_path):
    for source in [[{"prompt": calling(a=None)}], *saved([{"prompt": json.dumps(calling(a=None))}], tmp_path)]:
        assert '{"arguments": {"a": null}}' in shown(source)[0]


def test_null_fields_do_not_change_which_prompts_are_held_out():
    """A resumed run must get the problems that it started with."""
    chats = [[{"role": "user", "content": f"Say {index}", "name": None}] for index in range(50)]
    chats.sort(key=lambda chat: hashlib.sha256(json.dumps(chat, sort_keys=True).encode()).digest())
    _, held_out = load_problems("unused", [{"prompt": chat} for chat in chats], 5, need_answers=False)
    assert [problem.prompt[0]["content"] for problem in held_out] == [chat[0]["content"] for chat in chats[:5]]


def test_a_repeated_prompt_is_encoded_once(monkeypatch):
    monkeypatch.setattr(_task, "encode_prompts", encode := Mock(wraps=encode_prompts))
    rows = [
        {column: cell, "id": n}
        for n in range(20)
        for column, cell in [("prompt", [dict(ASK)]), ("prompt", "Hi"), ("question", "Hi")]
    ]
    assert shown(rows) == ["<user>Hi</><assistant>", "Hi", "<user>Hi</><assistant>"] * 20
    assert encode.call_count == 3


@pytest.mark.parametrize("column", ["prompt", "question"])
def test_a_very_long_prompt_is_never_tokenised_whole(column):
    rows = [{"prompt": "Hi"}, {column: "word " * 1_500_000}]
    with pytest.raises(ValueError, match=r"dataset\[1\]: the prompt has far more than 512 tokens"):
        shown(rows)
    with pytest.warns(UserWarning, match=r"left out: dataset\[1\] has far more than 100"):
        assert shown(rows, max_prompt_tokens=100) == ["Hi"]


def test_long_prompts_for_generate():
    assert generated("word " * 20_000) == "word " * 20_000
    for prompt in "a" * 10**7, [{"role": "user", "content": "a" * 10**7}]:
        with pytest.raises(ValueError, match=r"prompts\[0\] has 10,000,00\d bytes of text, past the limit of 8 MiB"):
            generated(prompt)
