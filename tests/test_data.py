import json
import re
from unittest.mock import Mock

import datasets
import pytest

from grpokern._data import load_eval_problems, load_problems

ROWS = [
    {"question": "Zoë has 3 pens.\u2028How many?", "answer": "She has 3.\n#### 3"},
    {"question": "What is 1,000 + 250?", "answer": "1,250"},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def load(data="unused", dataset=None, held_out=256, need_answers=True, **options):
    return load_problems(str(data), dataset, held_out, need_answers=need_answers, **options)


def numbered(count):
    return [{"question": f"Say {index}", "answer": index} for index in range(count)]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES) + "\n",
        "\n".join(LINES),
        "\ufeff" + "\n".join(LINES),
        "\r\n".join(LINES) + "\r\n",
        "\r".join(LINES),
        "\n" + "\n \n".join(LINES) + "\n\n\n",
    ],
    ids=["clean", "no final newline", "BOM", "CRLF", "CR", "blank lines"],
)
def test_files_as_people_save_them(tmp_path, text):
    (tmp_path / "rows.jsonl").write_bytes(text.encode())
    train, held_out = load(tmp_path / "rows.jsonl")
    assert ([problem.columns for problem in train], held_out) == (ROWS, [])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"question": "Café?", "answer": 1}'.encode("cp1252"), "not UTF-8"),
        (b'{"question": "cut', "one JSON object on each line"),
        (b'["a", 1]', "must be an object"),
        (b'{"text": "a", "answer": 1}', r"no value for 'prompt'.*\['text', 'answer'\]"),
        (b'{"question": " ", "answer": 1}', "'question' must be some text"),
        (b'{"prompt": [{"role": "user"}], "answer": 1}', "'prompt' must be some text or a list of chat messages"),
        (b'{"question": "a"}', "no 'answer'"),
        (b'{"question": "a", "answer": ""}', "'answer' must be a number"),
        (b'{"question": "a", "answer": "Paris"}', "'answer' must be a number.*Paris"),
    ],
)
def test_a_bad_row_is_named(tmp_path, line, message):
    (tmp_path / "rows.jsonl").write_bytes(LINES[0].encode() + b"\n\n" + line)
    with pytest.raises(ValueError, match=rf"rows\.jsonl, line 3.*{message}"):
        load(tmp_path / "rows.jsonl")


def test_bad_sources(tmp_path):
    (tmp_path / "empty.jsonl").write_text("\n")
    for source, error, message in [
        ({"data": tmp_path / "empty.jsonl"}, ValueError, "has no rows"),
        ({"data": tmp_path}, ValueError, "is a folder"),
        ({"data": "data/missing.jsonl"}, FileNotFoundError, "is not a file"),
        ({"data": "arithmetics"}, FileNotFoundError, "is not a file, gsm8k, arithmetic"),
        ({"dataset": {"test": ROWS}}, ValueError, "no 'train' split"),
        ({"dataset": "rows.jsonl"}, TypeError, "dataset must be a sequence of rows"),
    ]:
        with pytest.raises(error, match=message):
            load(**source)


def test_own_reward_needs_no_answers():
    (problem,), _ = load(dataset=[{"prompt": "Once", "topic": "cats"}], need_answers=False)
    assert (problem.prompt, problem.columns) == ("Once", {"topic": "cats"})


def test_held_out_prompts_are_never_trained_on():
    rows = numbered(100) * 2
    train, held_out = load(dataset=rows)
    assert (len(train), len(held_out)) == (180, 10)
    assert not {problem.prompt for problem in train} & {problem.prompt for problem in held_out}
    assert [problem.prompt for problem in load(dataset=rows[::-1])[1]] == [problem.prompt for problem in held_out]
    assert [len(part) for part in load(dataset=rows, held_out=0)] == [200, 0]


def test_only_test_and_validation_splits_change_what_is_trained_on():
    """A resumed run must get the problems that it started with."""
    assert [len(part) for part in load(dataset={"train": numbered(100), "dev": ROWS})] == [90, 10]
    assert [len(part) for part in load(dataset={"train": numbered(100), "validation": ROWS})] == [100, 2]


def test_arithmetic_is_right_and_its_splits_share_no_sum():
    splits = load("arithmetic", held_out=10_000)
    terms = [[sorted(map(int, re.findall(r"\d+", problem.prompt))) for problem in split] for split in splits]
    assert sum(map(len, terms)) == 90 * 90 and len(terms[1]) > 1000
    assert not set(map(tuple, terms[0])) & set(map(tuple, terms[1]))
    assert [int(p.columns["answer"]) for split in splits for p in split] == [a + b for part in terms for a, b in part]


@pytest.mark.parametrize(
    ("data", "asked"),
    [("gsm8k", ("openai/gsm8k", "main")), ("owner/name", ("owner/name", None)), ("owner/name:a", ("owner/name", "a"))],
)
def test_hub_names(monkeypatch, data, asked):
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(numbered(5))}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: {asked: datasets.DatasetDict(splits)}[name])
    train, held_out = load(data, held_out=3)
    assert [problem.columns for problem in train] == ROWS
    assert [problem.prompt[:3] for problem in held_out] == ["Say"] * 3


@pytest.mark.parametrize(
    ("failure", "error", "message"),
    [
        (ConnectionError("offline"), OSError, "owner/name is not a local file.*hub: offline"),
        (ValueError("Config name is missing"), ValueError, r"owner/name.*\[:CONFIG\]: Config name is missing"),
        (RuntimeError("Dataset scripts are no longer supported"), ValueError, "owner/name.*scripts"),
    ],
)
def test_hub_failures(monkeypatch, failure, error, message):
    monkeypatch.setattr(datasets, "load_dataset", Mock(side_effect=failure))
    with pytest.raises(error, match=message):
        load("owner/name")


def test_a_hub_dataset_with_only_a_test_split_serves_for_evaluation(monkeypatch):
    splits = datasets.DatasetDict(test=datasets.Dataset.from_list(numbered(5)))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: splits)
    assert [len(part) for part in load(dataset=ROWS, eval_data="owner/name", held_out=4)] == [2, 4]
    assert len(load_eval_problems("owner/name", None, None, need_answers=True)) == 5


def test_eval_data_takes_the_place_of_the_held_out_rows(tmp_path):
    (tmp_path / "other.csv").write_text("question,answer\nNew,1\nSay 3,3\n")
    with pytest.warns(UserWarning, match=r"1 prompts of eval_data are also trained on, such as .*other\.csv, line 3"):
        train, held_out = load(dataset=numbered(50), eval_data=str(tmp_path / "other.csv"))
    assert (len(train), {problem.prompt for problem in held_out}) == (50, {"New", "Say 3"})


def test_evaluation_reads_the_held_out_split_or_the_only_one():
    def count(dataset, limit=None):
        return len(load_eval_problems("unused", dataset, limit, need_answers=True))

    assert [count(numbered(9)), count(numbered(9), 4), count({"train": numbered(9), "validation": ROWS})] == [9, 4, 2]
    with pytest.raises(ValueError, match="no 'test' or 'validation' split"):
        count({"train": ROWS, "hard": ROWS})


def test_named_columns():
    row = {"prompt": "unused", "task": {"text": "Say 7"}, "answer": "Seven", "gold": "7", "level": 2}
    (problem,), _ = load(dataset=[row], prompt_column="task.text", answer_column="gold")
    assert (problem.prompt, problem.is_question) == ("Say 7", True)
    assert problem.columns == {"task": {"text": "Say 7"}, "answer": "7", "gold": "7", "level": 2}
    for options, message in [
        ({"prompt_column": "text"}, r"dataset\[0\]: no value for 'text' among the fields \['prompt', 'task'"),
        ({"answer_column": "solution", "need_answers": False}, r"dataset\[0\]: no 'solution' among the fields"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(dataset=[row], **options)


@pytest.mark.parametrize("empty", ["", " ", None, float("nan")])
def test_a_named_answer_is_never_empty(empty):
    rows = [{"prompt": "a", "gold": "Paris"}, {"prompt": "b", "gold": empty}]
    with pytest.raises(ValueError, match=r"dataset\[1\]: 'gold' is empty"):
        load(dataset=rows, answer_column="gold", need_answers=False)


def test_a_whole_conversation_is_no_prompt():
    chat = [{"role": "user", "content": "1 + 1?"}, {"role": "assistant", "content": "2"}]
    with pytest.raises(ValueError, match="'messages' ends with the assistant's reply"):
        load(dataset=[{"messages": chat, "answer": 2}], prompt_column="messages")


def test_tables_in_memory():
    rows = [{"prompt": [{"role": "user", "content": f"Say {index}"}], "answer": index} for index in range(3)]
    table = datasets.Dataset.from_list(rows)
    for dataset in table, table.to_dict(), table.to_pandas(), table.to_iterable_dataset(), iter(rows):
        assert [{"prompt": problem.prompt, **problem.columns} for problem in load(dataset=dataset)[0]] == rows


def test_gsm8k_loads_whole(gsm8k):
    assert [len(part) for part in load(gsm8k / "train.jsonl")] == [7473 - 256, 256]
    assert len(load(gsm8k / "test.jsonl", held_out=0)[0]) == 1319
