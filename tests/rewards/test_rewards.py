import json
import re
from pathlib import Path

import numpy as np
import pytest

from grpokern._data.load import load_eval_problems, load_problems
from grpokern.rewards import _verify, boxed_reward, math_reward
from grpokern.rewards._answers import gold_answer, why_unreadable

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
    (r"\boxed{8^8}", 8, 0),
    ("#### 9^9", 9, 0),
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
# An expression or a tuple is not a number.
TERMS = ["3x", "3 x", "3t", "3xy", "3ab", "3abc", "x-3", "x - 3", "x/3", "3/x", "3-x", "3*x", "x_3", "3_8", "f(3)"]
TERMS += ["3i", r"3\mathrm{i}", r"3\pi", "3pi", r"\sqrt{3}", "sqrt(3)", "√3", r"\frac{3}{x}", r"\frac{x}{3}", "(1, 3)"]
FORMS = [r"\boxed{%s}", "#### %s", "It is %s.", "It is $%s$."]
CASES += [(form % term, 3, 0) for term in TERMS for form in FORMS]
CASES += [(r"\boxed{3}", term, 0) for term in [*TERMS, "3m", "2x + y = 3", r"\boxed{3k}", "#### 3k"]]
CASES += [(form % term, term, 1) for term in TERMS for form in FORMS]
CASES += [(form % pair, 1100, 0) for pair in ("(1,100)", "[1,100]", r"\left(1,100\right)") for form in FORMS]
CASES += [(form % "- 4", gold, gold < 0) for gold in (-4, 4) for form in FORMS]
CASES += [
    (r"\boxed{x-1}", "1", 0),
    (r"\boxed{3}", r"3\text{i}", 0),
    (r"\boxed{3 4}", "7", 0),
    (r"\boxed{1 250}", "1250", 1),
    (r"\boxed{1 1/2}", "1.5", 1),
    (r"\boxed{2}", "2k", 0),
    (r"\boxed{2}", "x/2", 0),
    (r"\boxed{0}", "5x - 7y + 4 = 0", 0),
    (r"\boxed{1100}", "(1,100)", 0),
    (r"so $\sqrt{3} + 1$", 1, 0),
    (r"\boxed{x = - \frac{1}{2}}", -0.5, 1),
    ("-4", "- 4", 1),
    ("They are:\n- 4 pens", 4, 1),
    # Equal expressions, sets, intervals and equations.
    (r"\boxed{\frac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt2}", 1),
    (r"\boxed{\frac{\sqrt{2}}{3}}", r"\frac{1}{\sqrt2}", 0),
    (r"\boxed{2^3}", 8, 1),
    (r"\boxed{8}", "2^3", 1),
    ("It is 8.", "$2^{3}$", 1),
    (r"\boxed{(x+1)^2}", "x^2+2x+1", 1),
    (r"\boxed{c + b + a}", "a + b + c", 1),
    (r"\boxed{2 m}", "2m", 1),
    (r"\boxed{7, 3, 5}", "3, 5, 7", 1),
    (r"\boxed{3, 5}", "3, 5, 7", 0),
    (r"\boxed{\{2, 1\}}", "1,2", 1),
    (r"\boxed{1.2}", "1,2", 0),
    (r"\boxed{x = 1 \text{ or } x = -2}", "-2,1", 1),
    (r"\boxed{(2, 1)}", "(1,2)", 0),
    (r"\boxed{(0.5, 4]}", r"\left(\frac12,4\right]", 1),
    (r"\boxed{(3, 4)}", "(3,4]", 0),
    (r"\boxed{x > 2}", r"(2,\infty)", 1),
    (r"\boxed{2x - y + 3 = 0}", "y = 2x + 3", 1),
    (r"\boxed{y = 2x + 4}", "y = 2x + 3", 0),
    (r"\boxed{2√3 \text{ cm}^2}", r"\sqrt{12}", 1),
    (r"\boxed{12π}", r"12\pi \text{ square inches}", 1),
    (r"\boxed{Evelyn}", r"\text{Evelyn}", 1),
    (r"\boxed{\text{odd}}", r"\text{even}", 0),
    (r"\boxed{C}", r"\text{(C)}", 1),
    (r"\boxed{B}", "C", 0),
    (r"\boxed{52_9}", "52_8", 0),
    (r"\boxed{52_{8}}", "52_8", 1),
    (r"So the area is \(\pi \cdot 4\), as needed.", r"4\pi", 1),
    ("The answer is 2 + 2k.", "2k+2", 1),
    # Headings and worked lines.
    ("#### Step 2\nIt is 17.", "17", 1),
    ("#### Step 2: take x = 3\nIt is 17.", "17", 1),
    ("Hm.\n##### **2. Add them**\n\nIt is 17.", "17", 1),
    ("#### 17\n#### Check 1\nIt took 3 steps.", "17", 1),
    ("#### Answer: 17\nIt took 3 steps.", "17", 1),
    ("#### The total is 17 for 3 days", "17", 1),
    ("2", "#### Step 2\nIt is 17.", 0),
    ("#### 20+3 = 23", "23", 1),
    ("#### 20+3 = 23", "20", 0),
    ("#### 20+3", "20", 0),
    ("#### $20 x 2 + $3 = $43 for 2 days", "43", 1),
    ("#### 20 pens - 23 pens = - 3 pens", "-3", 1),
    ("#### 46/2 = 23", "23", 1),
    ("#### 23 (as 20 = 23 - 3)", "23", 1),
    ("#### 3 hours = 180 minutes", "3", 1),
    # Thinking.
    (r"<think>\boxed{4}?</think> It is 5.", "5", 1),
    (r"\boxed{4}? #### 4</think> It is 5.", "4", 0),
    (r"<think>\boxed{4}</think> Done.", "4", 0),
    (r"<think>It is \boxed{4}", "4", 0),
    ("5", r"<think>\boxed{4}</think> It is 5.", 1),
    # Boxes.
    *((f"{box} of 9", "7", 1) for box in (r"\fbox{7}", r"\fbox{$7$}", r"\framebox[1cm]{7}", r"$\boxed 7$")),
    *((f"{box} of 9", "7", 1) for box in (r"\boxed {7}", r"\boxed{{7}}", r"\bbox[red]{7}", r"\boxed{\boxed{7}}")),
    (r"\boxed{9} or rather \fbox{7}", "7", 1),
    # Gold answers as OlympiadBench and Minerva store them.
    ("9.6", ["9.6\n"], 1),
    ("9.6", "['9.6\\n']", 1),
    ("9.6", np.array(["9.6"]), 1),
    ("0.3", [0.1 + 0.2], 1),
    (r"\boxed{\frac{1}{2(n+1)}}", [r"$\frac{1}{2 n+2}$"], 1),
    (r"\boxed{(2,7,13), (1,8,19)}", ["$(1,8,19), (2,7,13)$"], 1),
    (r"\boxed{84, 69}", ["$69$,$84$"], 1),
    (r"\boxed{5, 12}", ["12,5"], 1),
    (r"\boxed{2, 1}", ["1", "2"], 1),
    (r"\boxed{2}", ["1", "2"], 0),
    (r"\boxed{f(x) = 2x}", ["$f(x)=2 x$"], 1),
    (r"\boxed{4.5 \times 10^{33}}", "4.5e33", 1),
    (r"\boxed{2 \times 10^{-9} \mathrm{~cm}}", "1e-9", 0),
    (r"\boxed{0.0}", r"\frac{\pi}{10^{9}}", 0),
    (r"\boxed{\arcsin\frac{10}{13}}", "np.arcsin(10/13)", 1),
    (r"\boxed{\frac{10}{13}}", "np.arcsin(10/13)", 0),
    (r"\boxed{-\frac13}", "-1./3", 1),
    (r"\boxed{\frac{e^{-bt} - e^{-at}}{a-b}}", r"\frac{1}{b-a}\left(e^{-a t}-e^{-b t}\right)", 1),
]


@pytest.fixture
def no_math_verify(monkeypatch):
    monkeypatch.setattr("grpokern.rewards.equal", lambda *pair: pytest.fail(f"{pair} reached Math-Verify"))


@pytest.mark.parametrize(
    "answer",
    [
        *("3 km", "3km", "3 m", "3m", r"3\text{ m}", r"3\,\mathrm{m/s}^2", "3 km/h", "3 dollars", "3 lbs", "3rd"),
        *("$3", r"\$3.00", "$3/hour", "$3 a day", "3 p.m.", "3 T-shirts", "3 cm²", "3°C", "3%", "3个", "**3**", "(3)"),
        *("x = 3", "x_1=3", r"\text{Total} = 3", "1 + 2 = 3", r"\frac{6}{2}", r"0.3 \times 10^{1}", r"x \approx 3"),
    ],
)
def test_a_plain_number_takes_the_quick_path(answer, no_math_verify):
    texts = [form % answer for form in (r"\boxed{%s}", "#### %s", "She had $5, so it is %s.", r"So \[ %s \]")]
    assert math_reward(texts * 2, [3] * 4 + [4] * 4) == [1] * 4 + [0] * 4


def test_prose_never_reaches_math_verify_for_a_number(no_math_verify):
    assert math_reward([r"so \(5 \times 3\)", "3x as many", r"\boxed{answer}", "no idea"], [3] * 4) == [0] * 4


def test_boxed_reward_takes_only_a_box():
    texts = [r"\boxed{4} of 5", r"\fbox{2^2}", "#### 4", "It is $4$.", r"<think>\boxed{4}</think> 4", r"\boxed{5}"]
    assert boxed_reward(texts, ["4"] * 6) == boxed_reward(texts, [r"\sqrt{16}"] * 6) == [1, 1, 0, 0, 0, 0]


def test_a_repeated_pair_is_compared_once(monkeypatch):
    pairs = []
    monkeypatch.setattr("grpokern.rewards.equal", lambda *pair: pairs.append(pair) or _verify.equal(*pair))
    assert math_reward([r"\boxed{1+x}", r"So \boxed{1+x}.", r"\boxed{x}"], ["x+1"] * 3) == [1, 1, 0]
    assert pairs == [("x+1", "1+x"), ("x+1", "x")]


@pytest.mark.parametrize(
    ("gold", "cause"), [([], "is empty"), (["1", " "], "is empty"), ("12,5", "with a point"), (["2-Jan"], "is a date")]
)
def test_a_refusal_gives_its_cause(gold, cause):
    assert gold_answer(gold) is None and cause in why_unreadable(gold)


@pytest.fixture
def math500():
    path = Path(__file__).parents[3] / "shared" / "data" / "math" / "math500.jsonl"
    if not path.is_file():
        pytest.skip("MATH-500 is not in ../shared/data/math")
    return path


def test_math500_loads_and_its_golds_match_themselves(math500, no_math_verify):
    assert sum(map(len, load_problems(str(math500), None, 50, need_answers=True))) == 500
    golds = [problem.columns["answer"] for problem in load_eval_problems(str(math500), None, None, need_answers=True)]
    for reward in math_reward, boxed_reward:
        assert reward([rf"So it is $\boxed{{{gold}}}$." for gold in golds], golds) == [1] * 500


@pytest.mark.slow
def test_math500_golds_match_when_respelt_and_not_when_changed(math500):
    golds = [json.loads(line)["answer"] for line in math500.read_text(encoding="utf-8").splitlines()]
    assert [gold for gold in golds if not math_reward([rf"\boxed{{\displaystyle {gold}}}"], [gold])[0]] == []
    changed = {gold: re.sub(r"\d", lambda digit: str(int(digit[0]) % 9 + 1), gold, count=1) for gold in golds}
    wrong = [(rf"\boxed{{{other}}}", gold) for gold, other in changed.items() if other != gold]
    assert len(wrong) > 250 and [pair for pair in wrong if math_reward([pair[0]], [pair[1]])[0]] == []


@pytest.mark.parametrize(("completion", "gold", "reward"), CASES, ids=lambda value: str(value)[:24])
def test_rule(completion, gold, reward):
    assert math_reward([completion], [gold]) == [reward]


def test_takes_chats_and_other_columns():
    chats = [[{"role": "assistant", "content": text}] for text in ("4", "5")]
    assert math_reward(completions=chats, answer=["4", "4"], prompts=["a", "b"], trainer_state=None) == [1.0, 0.0]


@pytest.mark.timeout(15)  # quadratic time would take many minutes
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
        " m^2",
        "an m^2 ",
        "#### Step 1\n",
        "####",
        "\n",
        "$",
        r"\(",
        r"\boxed ",
        r"\fbox[",
        r"\text{",
        "=",
        "= ",
        "1 x",
        "<think>",
        "is ",
    ],
)
def test_long_repeats_finish(piece):
    text = piece * (200_000 // len(piece))
    assert math_reward([text, rf"\boxed{{{text}}}", f"#### {text}"], [7] * 3) == [0.0] * 3
    assert math_reward([text, f"#### 1{text}= 2"], ["y"] * 2) == [0.0] * 2
    assert gold_answer(text) != 7


@pytest.mark.parametrize(
    "gold",
    [
        "",
        "Paris",
        None,
        float("nan"),
        "NA",
        "5 ft 3 in",
        "?",
        "He has 3 pens and then 4",
        r"\boxed{}",
        [],
        [None],
        ["1", ""],
        float("inf"),
        "12,5",
        "1,05",
        "1.250,5",
        "1/2/2024",
        "x+" * 2000 + "1",
        "5 apples\n####",
        "#DIV/0!",
        "2-Jan",
        "0,125",
        True,
    ],
    ids=lambda value: str(value)[:24],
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


def test_reproduces_the_gsm8k_labels(gsm8k, no_math_verify):
    with (gsm8k / "example_model_solutions.jsonl").open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    cases = [(value, row["ground_truth"]) for row in rows for value in row.values() if isinstance(value, dict)]
    rewards = math_reward([case["solution"] for case, _ in cases], [gold for _, gold in cases])
    assert len(rewards) == 5276
    assert [case for (case, _), reward in zip(cases, rewards, strict=True) if reward != case["is_correct"]] == []
