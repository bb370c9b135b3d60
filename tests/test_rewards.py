import json

import numpy as np
import pytest

from grpokern._answers import gold_answer
from grpokern.rewards import math_reward

CASES = [
    ("#### 58" + "x" * 400, 58, 1),
    ("#### 58 " + "e" * 400, 58, 1),
    ("#### 58\nThat took 3 steps.", 58, 1),
    ("####\n58", 58, 1),
    ("#### Answer\nIt is 3 + 4 = 7", 7, 1),
    ("#### 5, later #### 9", 9, 1),
    ("#### 5, later #### 9", 5, 0),
    ("$1,250.00.", 1250, 1),
    ("It costs **$1,250,000**!", "1,250,000", 1),
    (r"\boxed{\$1{,}250}", 1250, 1),
    (r"\boxed{1,\!250 \text{ dollars}}", 1250, 1),
    (r"\boxed{215} so \boxed{215}", 215, 1),
    (r"\boxed{214}, no: \boxed{215}", 214, 0),
    (r"\boxed{215} #### 3 and 4", 215, 1),
    (r"\boxed{x = 7}", 7, 1),
    (r"\boxed{45^\circ}", 45, 1),
    (r"\boxed{\frac{3}{4}}", 0.75, 1),
    (r"\boxed{-\dfrac12}", "-1/2", 1),
    (r"\boxed{3 or 4}", 4, 0),
    (r"\boxed{\sqrt{2}}", 2, 0),
    (r"\boxed{2\pi}", 2, 0),
    (r"7 \boxed{}", 7, 0),
    (r"\boxed{7", 7, 0),
    (r"\boxed{8^{8^{8^8}}}", 8, 0),
    ("#### 9^9^9", 9, 0),
    ("so 2^8", 8, 0),
    ("46 pens, all told, remain", 46, 1),
    ("46, I think...", 46, 1),
    ("They are 3,4,5", 5, 1),
    ("It falls to -10", -10, 1),
    ("It falls to \N{MINUS SIGN}10", 10, 0),
    ("a loss: -$10", -10, 1),
    ("16-3", 3, 1),
    ("about .5", "0.50", 1),
    ("so...5", 5, 1),
    ("25%", 25, 1),
    ("18.5", 18, 0),
    ("0.00001", 1e-5, 1),
    ("9007199254740993", 9007199254740992, 0),
    ("1/0", 1, 0),
    ("no number", 0, 0),
    ("", 0, 0),
    ("#### 1e9999", 1, 0),
    ("1e3", "1,000", 1),
    ("7", "007", 1),
    ("0,125", "0.125", 0),
    ("1\N{NARROW NO-BREAK SPACE}250 euros", 1250, 1),
    ("It falls to \N{EN DASH}10", -10, 1),
    ("pages 5\N{EN DASH}10", 10, 1),
    (r"\boxed{1\frac{1}{2}}", 1.5, 1),
    (r"\boxed{1\frac{1}{2}}", "11/2", 0),
    (r"\boxed{-2 \frac{1}{4}}", -2.25, 1),
    (r"\boxed{-\frac{-1}{2}}", 0.5, 1),
    (r"\boxed{3 - \frac{1}{2}}", 0.5, 0),
    (r"\boxed{\frac{1}{2}3}", "1/23", 0),
    (r"so \frac{1}{2}^2", 0.5, 0),
    ("2½ cups", 2.5, 1),
    ("so 2²", 2, 0),
    (r"\boxed{12 \text{ cm}^2}", 12, 1),
    ("an area of 12 m^2", 12, 1),
    (r"\boxed{12x^2}", 12, 0),
    (r"\boxed{5!}", 5, 0),
    (r"\boxed{x >= 7}", 7, 0),
    (r"\boxed{x = 1, x = 7}", 7, 0),
    (r"\boxed{x = 1 \text{ or } x = 7}", 7, 0),
    (r"\boxed{3 + 4 = 7}", 7, 1),
    ("0.3", 0.1 + 0.2, 1),
    ("1/3", 1 / 3, 1),
    ("0.333", 1 / 3, 0),
    ("0.1", float(np.float32(0.1)), 1),
    ("0.10001", float(np.float32(0.1)), 0),
    ("9007199254740993", float(9007199254740993), 1),
    ("4503599627370497", 4503599627370496.0, 0),
    ("18", "9 * 2 = <<9*2=18>>18\n#### 18", 1),
    ("18", r"So 9 * 2 = $\boxed{18}$.", 1),
]


@pytest.mark.parametrize(("completion", "gold", "reward"), CASES, ids=lambda value: str(value)[:24])
def test_rule(completion, gold, reward):
    assert math_reward([completion], [gold]) == [reward]


def test_takes_chats_and_other_columns():
    chats = [[{"role": "assistant", "content": text}] for text in ("4", "5")]
    assert math_reward(completions=chats, answer=["4", "4"], prompts=["a", "b"], trainer_state=None) == [1.0, 0.0]


@pytest.mark.timeout(60)  # quadratic time would take hours
@pytest.mark.parametrize(
    "piece",
    [
        "9",
        "1,000",
        ",000",
        "1.",
        "-",
        "#",
        " ",
        "{",
        r"\boxed{",
        r"\frac{1",
        "8^",
        "1e9",
        "1 or ",
        "1, ",
        r"1\frac12",
        " m",
    ],
)
def test_long_repeats_finish(piece):
    text = piece * (400_000 // len(piece))
    assert math_reward([text, rf"\boxed{{{text}}}", f"#### {text}"], [7] * 3) == [0.0] * 3
    assert gold_answer(text) != 7


@pytest.mark.parametrize(
    "gold",
    [
        "",
        "Paris",
        None,
        float("nan"),
        "3 or 4",
        r"2\sqrt{3}",
        "x^2",
        "5 apples\n####",
        "#DIV/0!",
        "2-Jan",
        "0,125",
        True,
    ],
)
def test_unreadable_gold_is_an_error(gold):
    with pytest.raises(ValueError, match=r"answer\[1\] is not a number"):
        math_reward(["1", "2"], [1, gold])


def test_bad_arguments():
    with pytest.raises(ValueError, match="completions has 2 items and answer has 1"):
        math_reward(["1", "2"], [1])
    with pytest.raises(TypeError, match="completions must be a list"):
        math_reward("12", ["1", "2"])
    with pytest.raises(TypeError, match=r"completions\[0\]"):
        math_reward([None], [1])


def test_reproduces_the_gsm8k_labels(gsm8k):
    with (gsm8k / "example_model_solutions.jsonl").open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    cases = [(value, row["ground_truth"]) for row in rows for value in row.values() if isinstance(value, dict)]
    rewards = math_reward([case["solution"] for case, _ in cases], [gold for _, gold in cases])
    assert len(rewards) == 5276
    assert [case for (case, _), reward in zip(cases, rewards, strict=True) if reward != case["is_correct"]] == []
