"""From problems to prompt tokens, and from completions to rewards."""

import asyncio
import functools
import json
import math
import multiprocessing
import re
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from grpokern._cli import main
from grpokern._data.load import load_problems
from grpokern._rollout.prompts import encode_prompts
from grpokern.rewards import boxed_reward, math_reward
from grpokern.rewards._functions import load_named, needs_answers
from grpokern.training._task import Task

WORDS = ["<s>", "</s>", "?", "a", "b", "system", "user", "assistant"]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}assistant"
CHAT = [{"role": "user", "content": "a"}]
ROWS = [{"prompt": "a", "answer": index, "Level": index % 2} for index in range(7)]
TEXTS = [f"It is {index}" for index in range(7)]


def load_reward(spec):
    return load_named({"reward": spec})["reward"]


def make_tokenizer(template=TEMPLATE, adds="$A", bos="<s>"):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(adds, special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=words, bos_token=bos, eos_token="</s>", chat_template=template)


def make_task(rows=ROWS, reward=None, tokenizer=None, context=64, **options):
    problems, _ = load_problems("unused", rows, 0, need_answers=False)
    return Task(tokenizer or make_tokenizer(), reward or (lambda **_: []), problems, context, **options), problems


def grade(reward, rows=ROWS, **options):
    task, problems = make_task(rows, reward)
    return task.grade(problems, TEXTS, [[3]] * 7, **options)


def spelt(ids):
    return " ".join(WORDS[token] for token in ids)


@pytest.mark.parametrize(
    ("adds", "opening", "prompt", "expected"),
    [
        ("<s> $A", "{{ bos_token }}", CHAT, "<s> user a assistant"),
        ("<s> $A", "", CHAT, "<s> user a assistant"),
        ("<s> $A </s>", "", CHAT, "<s> user a assistant"),
        ("$A", "{{ bos_token }}", CHAT, "<s> user a assistant"),
        ("$A", "", CHAT, "user a assistant"),
        ("<s> $A", "", "a", "<s> a"),
        ("<s> $A", "", "<s>user a", "<s> user a"),
        ("$A", "", "<s>user a", "<s> user a"),
    ],
)
def test_one_bos_for_a_model_that_has_one(adds, opening, prompt, expected):
    assert spelt(encode_prompts([prompt], make_tokenizer(opening + TEMPLATE, adds))[0]) == expected


def test_an_added_eos_is_not_taken_for_a_bos():
    assert spelt(encode_prompts([CHAT], make_tokenizer(adds="$A </s>", bos="</s>"))[0]) == "user a assistant"


@pytest.mark.parametrize(
    ("row", "template", "plain", "with_system"),
    [
        ({"question": "a"}, TEMPLATE, "user a assistant", "system b user a assistant"),
        ({"prompt": "a"}, TEMPLATE, "a", "system b user a assistant"),
        ({"prompt": CHAT}, TEMPLATE, "user a assistant", "system b user a assistant"),
        ({"prompt": [{"role": "system", "content": "a"}, *CHAT]}, TEMPLATE, *["system a user a assistant"] * 2),
        ({"question": "a"}, None, "a", "b a"),
    ],
)
def test_prompts(row, template, plain, with_system):
    for system_prompt, expected in (None, plain), ("b", with_system):
        task, (problem,) = make_task([row], tokenizer=make_tokenizer(template), system_prompt=system_prompt)
        assert spelt(task.prompt_ids(problem)) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "has no chat template"), ("{{ raise_exception('No system role') }}", "No system role")],
)
def test_a_chat_that_cannot_be_encoded_is_named(template, message):
    with pytest.raises(ValueError, match=rf"dataset\[1\]: .*{message}"):
        make_task([{"prompt": "a"}, {"prompt": CHAT}], tokenizer=make_tokenizer(template))


def test_long_prompts_are_reported_and_never_cut():
    rows = [{"prompt": "a " * length} for length in (5, 70, 6, 7)]
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(3)  # as some saved tokenizers have it
    with pytest.raises(ValueError, match=r"dataset\[1\]: the prompt has 70 tokens; the model's context is 64"):
        make_task(rows, tokenizer=tokenizer)
    task, problems = make_task(rows, max_prompt_tokens=6)
    with pytest.warns(UserWarning, match=r"2 of 4 prompts .* left out: dataset\[1\] has 70; dataset\[3\] has 7"):
        assert [len(task.prompt_ids(problem)) for problem in task.fitting(problems)] == [5, 6]
    assert task.fitting([]) == []
    task, problems = make_task(rows, max_prompt_tokens=4)
    with pytest.raises(ValueError, match=r"4 of 4 prompts .* the shortest has 5"):
        task.fitting(problems)


class Judge:
    async def __call__(self, answer, **_):
        await asyncio.sleep(0)
        return answer


def scaled(answer, factor, **_):
    return [value * factor for value in answer]


@functools.wraps(scaled)
def decorated(**keywords):
    return scaled(factor=1, **keywords)


@pytest.mark.parametrize(
    "reward",
    [
        lambda answer: answer,
        lambda prompts, completions, completion_ids, answer, Level: answer,
        lambda answer, level: [value if value % 2 == odd else -1 for value, odd in zip(answer, level, strict=True)],
        lambda answer, **_: (value for value in answer),
        lambda answer, **_: np.array(answer),
        lambda answer, **_: torch.tensor(answer)[:, None],
        lambda **columns: [
            dict(zip(columns, row, strict=True))["answer"] for row in zip(*columns.values(), strict=True)
        ],
        lambda **columns: json.loads(json.dumps(columns))["answer"],
        functools.partial(scaled, factor=1),
        decorated,
        Judge(),
    ],
)
def test_any_callable(reward):
    task, problems = make_task(reward=reward)
    for _ in range(2):
        assert task.grade(problems, TEXTS, [[3]] * 7).values == list(range(7))


def test_async_rewards_run_together_on_one_loop_also_in_a_notebook():
    barrier = asyncio.Barrier(2)  # it binds to the loop that first uses it

    async def judge(completions, **_):
        await asyncio.wait_for(barrier.wait(), 30)
        return [1] * len(completions)

    async def cell():
        return grade([judge, judge])

    assert grade([judge, judge]).values == asyncio.run(cell()).values == [2] * 7


def test_rewards_are_summed_where_they_apply():
    def odd(answer, completions, **_):
        completions.clear()
        return [value if value % 2 else None for value in answer]

    def early(completions, **_):
        return [0.5 if index < 2 else None for index in range(len(completions))]

    grades = grade([odd, early])
    np.testing.assert_equal(grades.values, [0.5, 1.5, math.nan, 3, math.nan, 5, math.nan])
    assert grades.metrics == {"rewards/odd": 3, "rewards/early": 0.5}


def test_trl_s_other_keywords():
    def reward(completions, **keywords):
        for value in 1, 2:
            keywords["log_metric"]("calls", value)
        keywords["log_extra"]("upper", [text.upper() for text in completions])
        return [keywords["trainer_state"].global_step / keywords["trainer_state"].max_steps] * len(completions)

    grades = grade(reward, step=3, steps=12)
    assert (grades.values, grades.metrics) == ([0.25] * 7, {"calls": 1.5})
    assert grades.extras == {"upper": [text.upper() for text in TEXTS]}


def test_trl_s_own_rewards():
    rewards = pytest.importorskip("trl.rewards")
    functions = [rewards.think_format_reward, rewards.get_soft_overlong_punishment(4, 2)]
    task, problems = make_task([{"prompt": CHAT}], functions)
    assert task.grade(problems * 2, ["<think>a</think>b", "b"], [[3] * 3, [3]]).values == [0.5, 0]


@pytest.mark.parametrize("column", ["answer", "solution"])
def test_trl_s_rewards_take_text_problems_and_bare_answers(column):
    rewards = pytest.importorskip("trl.rewards")
    golds = ["p - q", r"3\sqrt{13}", r"3\sqrt{13}", 18, "It is $9 * 2.\n#### 18", r"So $\boxed{x}$.", ["$2k$"], "12.5%"]
    said = ["-q + p", r"\sqrt{117}", "3", "18", "18", "x", "2k", r"12.5\%"]
    texts = [rf"<think>a</think> $\boxed{{{answer}}}$" for answer in said]
    seen = []

    @functools.wraps(rewards.think_format_reward)
    def own(completions, **_):
        seen.extend(completions)
        return [0] * len(completions)

    reasoning = functools.partial(rewards.reasoning_accuracy_reward, reasoning_delimiters=["</think>"])
    cosine = rewards.get_cosine_scaled_reward(1, max_value_wrong=0, min_value_correct=1)
    functions = [*load_reward("trl.rewards:accuracy_reward"), reasoning, cosine, rewards.think_format_reward, own]
    task, problems = make_task([{"problem": f"a {i}", column: gold} for i, gold in enumerate(golds)], functions)
    assert task.grade(problems, texts, [[3]] * 8).values == [4, 4, 1, 4, 4, 4, 4, 4]
    assert seen == texts


@pytest.mark.slow
def test_trl_s_accuracy_reward_on_math500():
    pytest.importorskip("trl.rewards")
    path = Path(__file__).parents[3] / "shared" / "data" / "math" / "math500.jsonl"
    if not path.is_file():
        pytest.skip("MATH-500 is not in ../shared/data/math")
    problems, _ = load_problems(str(path), None, 0, need_answers=False)
    task = Task(make_tokenizer(), load_reward("trl.rewards:accuracy_reward"), problems, 4096)
    golds = [problem.columns["answer"] for problem in problems]
    values = task.grade(problems, [rf"So it is $\boxed{{{gold}}}$." for gold in golds], [[3]] * 500).values
    # In a completion, TRL reads no argument that lacks its braces, as in \frac43.
    unbraced = re.compile(r"\\(?:frac(?:\{\d+\})?|sqrt) ?\d")
    missed = [gold for gold, value in zip(golds, values, strict=True) if value != 1]
    assert [gold for gold in missed if not unbraced.search(gold)] == [] and not np.isnan(values).any()


@pytest.mark.parametrize("bad", range(7))
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_reward_that_raises_is_traced_to_its_sample(bad, asynchronous):
    def inverse(answer, **_):
        return [1 / (value - bad) for value in answer]

    async def later(**keywords):
        return inverse(**keywords)

    with pytest.raises(ZeroDivisionError) as raised:
        grade(later if asynchronous else inverse)
    (note,) = raised.value.__notes__
    assert f"at {__file__}, line " in note and note.endswith(f"\non dataset[{bad}], completion 'It is {bad}'")


def leaves(answer, **_):
    return [sys.exit(0) if value == 4 else 1 for value in answer]


def leaves_lazily(answer, **_):
    yield from leaves(answer)


async def leaves_later(answer, **_):
    return leaves(answer)


async def leaves_in_a_task(answer, **_):
    return await asyncio.create_task(leaves_later(answer))


@pytest.mark.timeout(60)
@pytest.mark.parametrize("reward", [leaves, leaves_lazily, leaves_later, leaves_in_a_task])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_reward_that_exits_is_an_error(reward, wrapped, monkeypatch):
    if wrapped:
        exec(compile("def exit(code): raise SystemExit(code)", "tracker.py", "exec"), tracker := {})
        monkeypatch.setattr(sys, "exit", tracker["exit"])
    with pytest.raises(RuntimeError, match=rf"reward {reward.__name__} raised SystemExit\(0\)") as raised:
        grade(reward)
    (note,) = raised.value.__notes__
    assert f"at {__file__}, line " in note and note.endswith("on dataset[4], completion 'It is 4'")
    assert grade(Judge()).values == list(range(7))


@pytest.mark.timeout(60)
def test_async_rewards_work_after_a_fork():
    task, problems = make_task(reward=Judge())

    def check():
        assert task.grade(problems, TEXTS, [[3]] * 7).values == list(range(7))

    check()
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join()
    assert child.exitcode == 0
    check()


@pytest.mark.timeout(60)
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_ctrl_c_or_an_error_cancels_async_rewards(error):
    lock, started, cancelled = asyncio.Lock(), threading.Event(), threading.Event()

    async def stuck(**_):
        async with lock:
            try:
                started.set()
                await asyncio.Event().wait()
            finally:
                cancelled.set()

    async def stops(**_):
        await asyncio.to_thread(started.wait)
        if error is KeyboardInterrupt:
            await asyncio.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.Event().wait()
        raise error

    async def later(answer, **_):
        async with lock:
            return answer

    with pytest.raises(error):
        grade([stops, stuck])
    assert cancelled.wait(30) and grade(later).values == list(range(7))


def test_a_passing_fault_stops_the_run_and_blames_no_sample():
    faults = [ConnectionError("the judge is down")]

    def judge(completions, **_):
        if faults:
            raise faults.pop()
        return [1] * len(completions)

    with pytest.raises(ConnectionError) as raised:
        grade(judge)
    assert "on 7 completions together but on neither half of them, from dataset[0]" in raised.value.__notes__[0]


@pytest.mark.parametrize(
    "value",
    [math.nan, math.inf, torch.tensor(math.nan), "1", [1, 2], torch.ones(2), 10**400, 1j],
    ids=lambda value: str(value)[:12],
)
def test_a_value_that_is_no_finite_number_is_named(value):
    with pytest.raises(ValueError, match=r"(?s)reward gave .* for dataset\[5\], completion 'It is 5'"):
        grade([math_reward, lambda answer: [value if index == 5 else 0 for index in answer]])


@pytest.mark.parametrize(
    ("reward", "error", "message"),
    [
        (lambda **_: None, ValueError, "one number for each of 7 completions, not None"),
        (lambda **_: [1] * 6, ValueError, "one number for each of 7"),
        (lambda **_: dict.fromkeys(range(7), 1), ValueError, "one number for each of 7"),
        (lambda solution, **_: [], ValueError, r"takes 'solution', but the data gives it only .*'answer'"),
        (["math_reward"], TypeError, "a function or a list of functions"),
    ],
)
def test_a_misfit_is_named(reward, error, message):
    with pytest.raises(error, match=message):
        grade(reward)


@pytest.fixture
def project(tmp_path, monkeypatch):
    files = {
        "my_scores.py": "LIMIT = 3\nclass Judge:\n    def grade(self, **_): return [2]\njudge = Judge()\n"
        "def one(**_):\n    import my_late_helper\n    return [my_late_helper.ONE]\n",
        "my_late_helper.py": "ONE = 1\n",
        "odd, folder/json.py": "import json\nfrom my_sibling import THREE\ndef three(**_): return [THREE]\n",
        "odd, folder/my_sibling.py": "THREE = 3\n",
        "my_broken.py": "\nimport not_installed_anywhere\n",
        "my_exit.py": "import sys\nsys.exit()\n",
        "my_lazy.py": "def __getattr__(name):\n    raise (SystemExit if name == 'one' else AttributeError)\n",
        "my_typo.py": "def (:\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    for name in "my_scores", "my_late_helper", "my_sibling":
        sys.modules.pop(name, None)


def test_the_command_names_the_sample_that_a_reward_fails_on(project, start, capsys):
    Path("rows.csv").write_text("Task;Gold\nOne;1\nTwo;two\nThree;3\n")
    Path("whole.py").write_text("def reward(answer, **_):\n    return [int(text) for text in answer]\n")
    flags = "--data rows.csv --prompt-column task --answer-column gold --reward whole.py:reward --max-new-tokens 2"
    assert main(["train", "--model", start, "--device", "cpu", *flags.split()]) == 1
    message = capsys.readouterr().err
    assert "whole.py, line 2" in message and "on rows.csv, line 3, completion" in message


def test_rewards_by_name(project):
    functions = load_reward("my_scores:one, ./odd, folder/json.py:three,my_scores.py:judge.grade")
    assert [function() for function in functions] == [[1], [3], [2]]
    assert sys.modules["json"] is json
    assert not needs_answers(functions) and needs_answers(None) and needs_answers(boxed_reward)
    assert needs_answers(load_reward("my_scores:one,grpokern.rewards:math_reward"))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        *(
            (spec, "must be MODULE:FUNCTION")
            for spec in ("my_scores", "my_scores.py", "my_scores:", "my_scores:one,two")
        ),
        ("my_scorse:one", "no module 'my_scorse', installed or in /"),
        ("missing/my_scores.py:one", "no Python file /.*missing/my_scores.py"),
        ("my_scores:two", r"my_scores\.py has no 'two'; its functions are \['one'\]"),
        ("my_scores:LIMIT", "must be a function, but is of type int"),
        ("my_scores:Judge", "is a class"),
        ("my_broken:one", r"raised ModuleNotFoundError at .*my_broken\.py, line 2: .*not_installed_anywhere"),
        ("my_exit:one", r"importing my_exit raised SystemExit at .*my_exit\.py, line 2(: 0)?$"),
        ("my_exit.py:one", r"importing my_exit.py raised SystemExit"),
        ("my_lazy.py:one", r"importing my_lazy.py:one raised SystemExit"),
        ("my_typo.py:one", r"raised SyntaxError: .*my_typo\.py, line 1"),
    ],
)
def test_a_wrong_name_is_explained(project, spec, message):
    with pytest.raises(ValueError, match=message):
        load_reward(spec)
