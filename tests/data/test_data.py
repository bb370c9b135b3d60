import json
import re
from unittest.mock import Mock

import datasets
import pyarrow as pa
import pytest

from grpokern._data.load import load_eval_problems, load_problems

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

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
        (b'{"question": "a", "answer": ""}', "'answer' can't be graded: it is empty"),
        (b'{"question": "a", "answer": "#DIV/0!"}', "'answer' can't be graded.*#DIV/0!"),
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
    with pytest.warns(UserWarning, match="the 10 that are held out have 20 rows, and each counts once"):
        train, held_out = load(dataset=rows)
    assert (len(train), len(held_out)) == (180, 10)
    assert not {problem.prompt for problem in train} & {problem.prompt for problem in held_out}
    assert [p.prompt for p in load(dataset=numbered(100)[::-1])[1]] == [p.prompt for p in held_out]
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
    for dataset in (
        table,
        table.to_dict(),
        table.to_pandas(),
        table.to_iterable_dataset(),
        iter(rows),
        pa.Table.from_pylist(rows),
    ):
        assert [{"prompt": problem.prompt, **problem.columns} for problem in load(dataset=dataset)[0]] == rows


def test_gsm8k_loads_whole(gsm8k):
    assert [len(part) for part in load(gsm8k / "train.jsonl")] == [7473 - 256, 256]
    assert len(load(gsm8k / "test.jsonl", held_out=0)[0]) == 1319


def test_math500_loads_whole_with_no_warning(gsm8k):
    path = str(gsm8k.parent / "math" / "math500.jsonl")
    assert len(load(path, held_out=0)[0]) == len(load_eval_problems(path, None, None, need_answers=True)) == 500


def test_golds_that_are_algebra_or_a_list_of_one():
    golds = [r"2\sqrt{3}", ["9.6\n"]]
    assert [p.columns["answer"] for p in load(dataset=[{"prompt": "a", "answer": gold} for gold in golds])[0]] == golds


def evaluated(rows, need_answers=True, limit=None, **options):
    return load_eval_problems("unused", rows, limit, need_answers=need_answers, **options)


def copies(count, times):
    """Shaped as DAPO-Math is."""
    return [
        {
            "prompt": [{"role": "user", "content": f"Say {index % count}"}],
            "reward_model": {"ground_truth": str(index % count)},
            "extra_info": {"index": f"row {index}"},
        }
        for index in range(count * times)
    ]


@pytest.mark.parametrize("need_answers", [True, False])
def test_evaluation_counts_a_repeated_problem_once(need_answers, tmp_path):
    options = {"need_answers": need_answers, "answer_column": "reward_model.ground_truth"}
    (tmp_path / "rows.json").write_text(json.dumps(copies(5, 4)))
    for read in (
        lambda: evaluated(copies(5, 4), limit=5, **options),
        lambda: load(dataset={"train": copies(1, 3), "test": copies(5, 4)}, held_out=5, **options)[1],
        lambda: load(dataset=[copies(9, 1)[8]], eval_data=str(tmp_path / "rows.json"), held_out=5, **options)[1],
    ):
        with pytest.warns(UserWarning, match=r"20 rows for evaluation hold 5 problems.*\[5\] repeats .*\[0\]"):
            assert sorted(problem.columns["answer"] for problem in read()) == list("01234")


def test_training_keeps_every_copy_in_order_with_its_own_columns():
    rows = copies(5, 4)
    train, _ = load(dataset=rows, held_out=0, answer_column="reward_model.ground_truth")
    assert [(p.prompt, p.columns["extra_info"]) for p in train] == [(row["prompt"], row["extra_info"]) for row in rows]


def test_one_prompt_with_several_answers():
    rows = [{"question": "Guess", "answer": answer, "source": n} for n, answer in enumerate([1000, "1,000", 7])]
    with pytest.warns(UserWarning) as caught:
        assert [problem.columns["answer"] for problem in evaluated(rows)] == [1000, 7]
    assert "3 rows for evaluation hold 2 problems" in str(caught[0].message)
    assert re.search(r"1 prompts .* different answers.*dataset\[0\] and dataset\[2\]", str(caught[1].message))


@pytest.mark.parametrize(
    "versions",
    [({"secret": 1}, {"secret": 2}), ({"a": {"b": 1}}, {"a": {"b": "1"}}), ({"to": [{"id": 1}]}, {"to": [{"id": 2}]})],
)
def test_rows_that_a_user_s_reward_can_tell_apart_all_count(versions):
    with pytest.warns(UserWarning, match="different columns, and each version counts"):
        problems = evaluated([{"prompt": "Guess", **columns} for columns in versions], need_answers=False)
    assert tuple(problem.columns for problem in problems) == versions


LATEX = r"""\frac{1}{2} 2\times3 \boxed{4} \left(1\right) x\neq0 \text{cm} \theta \beta \begin{cases} \binom{4}{2}
\triangle \rfloor \tfrac{1}{2} \nabla \tan(x) $\tan~x$ $x\to0$ $2\ne3$ \(\nu\) \forall"""


@pytest.mark.parametrize("latex", LATEX.split())
def test_latex_that_json_read_as_an_escape_is_named(tmp_path, latex):
    damaged = re.sub(r"\\(?![bfnrt])", r"\\\\", latex)  # as JSON, valid but with single backslashes
    for prompt in f'"Find {damaged}."', f'[{{"role": "user", "content": "Find {damaged}."}}]':
        (tmp_path / "a.jsonl").write_text(f'{LINES[1]}\n{{"prompt": {prompt}, "answer": 1}}')
        with pytest.warns(UserWarning, match="line 2: 'prompt' has the control character .*backslash doubled"):
            assert len(load(tmp_path / "a.jsonl")[0]) == 2
    assert load(dataset=[{"prompt": f"Find {latex}.", "answer": 1}])[0][0].prompt == f"Find {latex}."


@pytest.mark.parametrize(
    "text",
    [
        "def f():\n\text = 1\n\tangle = 2\neq = 3\nu = 4\ne = 5\n\ttimes(eq)\nnot x",
        "name\tan apple\tto\top\r\nhorse\r\nright",
        "It costs $5\nor $6.\na) $5\ne) $6\ni. $7",
        "$$\nu = 3\n$$ and $x$\ne is $e$",
        "Solve these\neq 1: x = y\neq 2: y = 3",
        "page one\fpage two",
    ],
)
def test_real_tabs_and_line_breaks_are_no_alarm(text):
    assert load(dataset=[{"prompt": text, "answer": 1}])[0][0].prompt == text


def test_a_gold_that_lost_a_backslash(tmp_path):
    for gold in "\frac{1}{2}", "3\times 10^4", "It is \\boxed{\frac12}", ["\frac{1}{2}"]:
        with pytest.raises(ValueError, match=r"dataset\[0\]: 'answer' has the control character.*LaTeX's \\(fr|ti)"):
            load(dataset=[{"prompt": "a", "answer": gold}])
    (tmp_path / "a.csv").write_text("question,answer\na,\frac{1}{2}\n")
    with pytest.raises(ValueError, match="line 2: 'answer' has the control character"):
        load(tmp_path / "a.csv")
    rows = [{"prompt": "a", "answer": f"2 \times {n} = {2 * n}\n#### {2 * n}"} for n in range(3)]
    with pytest.warns(UserWarning, match=r"dataset\[0\]: 'answer' has the control .*\(2 more like it\)"):
        assert len(load(dataset=rows)[0]) == 3


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet", "dataset"])
def test_a_huge_prompt_or_gold_is_refused(tmp_path, form):
    huge = "é" * 5_000_000
    for row in [
        {"question": huge, "answer": "1"},
        {"question": json.dumps([{"role": "user", "content": huge}], ensure_ascii=False), "answer": "1"},
        {"question": "a", "answer": huge},
    ]:
        table, path = datasets.Dataset.from_list([ROWS[1], row]), tmp_path / f"a.{form}"
        if form != "dataset":
            getattr(table, f"to_{form.removesuffix('l')}")(path)
        with pytest.raises(ValueError, match=r"(line [23]|\[1\]): .* has 10,000,0\d\d bytes .* limit of 8 MiB"):
            load(path, table if form == "dataset" else None)


def test_a_column_for_the_reward_has_no_size_limit():
    (problem,), _ = load(dataset=[{"prompt": "a", "answer": "a" * 10**7, "tests": "b" * 10**7}], need_answers=False)
    assert list(map(len, problem.columns.values())) == [10**7] * 2
