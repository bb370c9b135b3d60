"""Data files as people and their tools save them."""

import datetime
import json
from fractions import Fraction

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grpokern._data.load import load_problems
from grpokern.rewards import math_reward
from grpokern.rewards._answers import gold_answer

ROWS = [
    {"question": 'Zoë says "a, b; c".\nHow many?', "answer": "007", "id": "NA"},
    {"question": "What is 2^53 + 1?", "answer": "9007199254740993", "id": "1e3"},
    {"question": "What is 1 - 1.25?", "answer": "-0.25", "id": "2024-01-02"},
]
FRAME = pd.DataFrame(ROWS)
CSV = FRAME.to_csv(index=False)
HEADER, BODY = CSV.split("\n", 1)
CHAT = [{"role": "system", "content": "It's maths."}, {"role": "user", "content": "1 + 1?"}]

SAVED = {
    "clean.csv": CSV,
    "capitals.CSV": CSV,
    "excel.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": FRAME.to_csv(index=False, sep=";"),
    "sep line.csv": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "tabs.csv": FRAME.to_csv(index=False, sep="\t"),
    "tabs.tsv": FRAME.to_csv(index=False, sep="\t"),
    "quoted.csv": FRAME.to_csv(index=False, quoting=1),
    "index.csv": FRAME.to_csv(),
    "spaces.csv": f"question , answer , id \n{BODY.replace(',007,', ', 007 , ')}",
    "title.csv": f"My problems,,\nExported,today,\n,,\n{CSV}",
    "blank rows.csv": f"{HEADER}\n\n  \n{BODY},,\n,,\n",
    "empty column.csv": FRAME.assign(**{"": ""}).to_csv(index=False),
    "joined.csv": FRAME[:1].to_csv(index=False) + "\ufeff" + FRAME[1:].to_csv(index=False),
    "list.json": json.dumps(ROWS, indent=2),
    "list.jsonl": json.dumps(ROWS),
    "lines.json": FRAME.to_json(orient="records", lines=True),
    "columns.json": FRAME.to_json(),
    "by id.json": FRAME.to_json(orient="index"),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "splits.json": json.dumps({"train": ROWS, "test": ROWS[:1]}),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "joined.jsonl": "".join(f"\ufeff{json.dumps(row)}\n" for row in ROWS),
    "no suffix": FRAME.to_json(orient="records", lines=True),
}


def load(path, text=None, need_answers=True, **options):
    if text is not None:
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_problems(str(path), None, 256, need_answers=need_answers, **options)


@pytest.mark.parametrize("name", SAVED)
def test_every_form_gives_the_same_rows(tmp_path, name):
    assert [problem.columns for problem in load(tmp_path / name, SAVED[name])[0]] == ROWS


def test_column_names_in_any_case_and_order(tmp_path):
    (problem,), _ = load(tmp_path / "a.csv", "ANSWER,Question\n4,2 + 2?\n")
    assert (problem.prompt, problem.is_question, problem.columns["answer"]) == ("2 + 2?", True, "4")


def test_one_column_and_a_long_cell(tmp_path):
    train, _ = load(tmp_path / "a.csv", f"prompt\nOnce; upon \n{'a' * 200_000}\n", need_answers=False)
    assert [(problem.prompt, problem.is_question) for problem in train] == [
        ("Once; upon ", False),
        ("a" * 200_000, False),
    ]


def test_a_file_of_one_row(tmp_path):
    for row in {"prompt": CHAT, "tags": ["a", "b"]}, {"prompt": "Sort", "tests": [{"in": 1}, {"in": 2}]}:
        (problem,), _ = load(tmp_path / "a.jsonl", json.dumps(row), need_answers=False)
        assert {"prompt": problem.prompt, **problem.columns} == row


def test_chats_in_every_format(tmp_path):
    frame = pd.DataFrame([{"prompt": CHAT, "answer": 2}])
    frame.to_csv(tmp_path / "python.csv")
    frame.assign(prompt=json.dumps(CHAT)).to_csv(tmp_path / "json.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.json")
    assert [load(path)[0][0].prompt for path in tmp_path.iterdir()] == [CHAT] * 4


def test_parquet_keeps_its_types(tmp_path):
    FRAME.to_parquet(tmp_path / "text.parquet")
    assert [problem.columns for problem in load(tmp_path / "text.parquet")[0]] == ROWS
    for kind, value, said in [
        (pa.int64(), 9007199254740993, "9007199254740993"),
        (pa.float32(), 1250.1, "1,250.10"),
        (pa.decimal128(30, 10), 0, "0"),
    ]:
        pq.write_table(pa.table({"question": ["a"], "answer": pa.array([value], kind)}), tmp_path / "a.parquet")
        assert math_reward([said], [load(tmp_path / "a.parquet")[0][0].columns["answer"]]) == [1.0]
    pq.write_table(pa.table({"question": ["a"], "answer": [datetime.datetime(2024, 1, 2)]}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"a\.parquet\[0\].*is a date"):
        load(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("007", 7),
        ('"1,250"', 1250),
        ('"$1,250.00"', 1250),
        ("1.250", Fraction(5, 4)),
        ("1e3", 1000),
        ("1.00E+03", 1000),
        ("6.02e23", 602 * 10**21),
        ("12345678901234567890123", 12345678901234567890123),
        ("'0012", 12),
        ('"=""007"""', 7),
        ("1/2", Fraction(1, 2)),
        ("\N{MINUS SIGN}10", -10),
        ("\N{FULLWIDTH DIGIT FOUR}\N{FULLWIDTH DIGIT TWO}", 42),
        ("5 marbles", 5),
    ],
)
def test_gold_answers_keep_their_value(tmp_path, cell, value):
    train, _ = load(tmp_path / "a.csv", f"question,answer\na,0.5\nb,{cell}\n")
    assert gold_answer(train[1].columns["answer"]) == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("b,", "is empty"),
        ("b,NA", "ends with 'NA'"),
        ("b,1.23457E+11", "a spreadsheet rounded"),
        *((f"b,{date}", "is a date") for date in ("2-Jan", "Mar-04", "02. Jan", "1/2/2024", "2024-01-02 00:00:00")),
        *((f"b,{cell}", "formula or error") for cell in ("#DIV/0!", "#N/A", "Err:502", "=B2")),
        *((f"b,{cell}", "may be negative") for cell in ("(10)", "($10.00)", "10-")),
        *((f'b,"{cell}"', "write decimals with a point") for cell in ("12,5", "1,5", "12,50", "0,125", "1.250,5")),
        ("b,1,250", "names 2 columns, but this row has 3.*double quotes"),
        ("b", "names 2 columns, but this row has 1"),
        ('"b,1\nc,2', "opens with a double quote"),
        ("Total,12", "row of totals"),
        (",3", "'question' must be some text"),
        ("\"[{'role': 'user', 'content': 'a'\",1", "starts like a chat"),
    ],
)
def test_a_bad_csv_row_is_named(tmp_path, line, message):
    with pytest.raises(ValueError, match=rf"a\.csv, line 4: .*{message}"):
        load(tmp_path / "a.csv", f'question,answer\n"two\nlines",1\n{line}\n')


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV.encode("cp1252"), "line 2: the text is not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "line 1: the text is not UTF-8"),
        ("a.json", json.dumps(ROWS).encode("utf-16-le"), "must be UTF-8"),
        ("a.csv", "question;answer\na;1.250\n", "line 2: .*thousands or decimals"),
        ("a.csv", "question;answer\na;1,250\n", "line 2: .*thousands or decimals"),
        ("a.csv", "text,kind\na,problem\nb,puzzle\n", r"first row must name.*\['text', 'kind'\]; prompt_column"),
        ("a.csv", "question,answer,answer\na,1,2\n", "two columns are named 'answer'"),
        ("a.csv", HEADER, "has no rows"),
        ("a.csv", "", "has no rows"),
        ("a.json", json.dumps(ROWS, indent=2)[:-2] + ",\n]", "breaks at line 1[67]"),
        ("a.json", json.dumps([ROWS[0], {"question": "a", "answer": None}]), r"a\.json\[1\]: .*is empty"),
        ("a.json", '{"question": ["a", "b"], "answer": [1]}', "columns of one length"),
        ("a.json", "[" * 100_000, "line 1: maximum recursion"),
        ("a.jsonl", str(ROWS[0]), "line 1: .*double quotes"),
        ("a.parquet", FRAME.to_parquet()[:-20], "not a whole Parquet file"),
        ("a.xlsx", b"PK", "save its sheet as CSV"),
        ("a.jsonl.gz", b"\x1f\x8b", r"not a whole \.gz file"),
        ("a.jsonl", r'{"question": "\sqrt{4}?", "answer": 2}', "line 1: .*each backslash doubled"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message) as raised:
        load(tmp_path / name, content)
    assert name in str(raised.value)


def test_folders(tmp_path):
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    (tmp_path / "clone" / "data").mkdir(parents=True)
    FRAME[:2].to_parquet(tmp_path / "clone" / "data" / "train-00000-of-00002.parquet")
    FRAME[2:].to_parquet(tmp_path / "clone" / "data" / "train-00001-of-00002.parquet")
    FRAME[:1].to_csv(tmp_path / "clone" / "my_val.csv")
    for name in "saved", "clone":
        assert [[problem.columns for problem in part] for part in load(tmp_path / name)] == [ROWS, ROWS[:1]]
    assert len(load(tmp_path / "saved" / "train")[0]) == 3

    for version in 1, 2:
        FRAME.to_csv(tmp_path / "clone" / "data" / f"test_v{version}.csv")
    with pytest.raises(ValueError, match=r"several versions of a split.*test_v1\.csv.*test_v2\.csv"):
        load(tmp_path / "clone")
