"""Packing and the answer parser, on generated cases that are the same in every run."""

import re
from fractions import Fraction

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from grpokern._score.packing import pack, read_rows
from grpokern.ops import Layout
from grpokern.rewards import math_reward
from grpokern.rewards._answers import final_answer, gold_answer, why_unreadable
from trees import tree_tokens

SEEDED = settings(max_examples=200, derandomize=True, deadline=None, database=None)

# So few ids that prompts and completions often repeat, or begin alike.
IDS = st.integers(0, 2)
ROWS = st.lists(st.tuples(st.lists(IDS, min_size=1, max_size=3), st.lists(IDS, max_size=4)), min_size=1, max_size=24)


def packed_from(rows):
    return pack(*(read_rows("ids", column, 3) for column in zip(*rows, strict=True)))


def contexts(packed):
    """The tokens that each packed token attends to, itself included."""
    whole, seen = [], []
    for tokens, parent in zip(np.split(packed.tokens, np.cumsum(packed.lengths)[:-1]), packed.parents, strict=True):
        above = [] if parent < 0 else whole[parent]
        whole.append(above + tokens.tolist())
        seen += [whole[-1][: len(above) + own + 1] for own in range(len(tokens))]
    return seen


@SEEDED
@given(ROWS)
def test_unpacking_gives_each_token_with_exactly_what_precedes_it(rows):
    packed = packed_from(rows)
    seen = contexts(packed)
    unpacked = np.split(packed.picks, np.cumsum(packed.row_lengths)[:-1])
    for (prompt, completion), picks in zip(rows, unpacked, strict=True):
        assert packed.targets[picks].tolist() == completion
        assert [seen[at] for at in packed.predictors[picks]] == [
            prompt + completion[:i] for i in range(len(completion))
        ]
    assert packed.positions.tolist() == [len(context) - 1 for context in seen]


@SEEDED
@given(ROWS)
def test_nothing_is_packed_twice(rows):
    packed, tokens = packed_from(rows), tree_tokens(prompt + completion[:-1] for prompt, completion in rows)
    targets = {(*prompt, *completion[: at + 1]) for prompt, completion in rows for at in range(len(completion))}
    assert len(packed.tokens) == Layout(packed.lengths, packed.parents)._table[1] == tokens
    assert sorted(set(packed.picks)) == list(range(len(targets))) == list(range(len(packed.targets)))


@st.composite
def numbers(draw):
    """A value, and one of the ways to write it."""
    sign, size = draw(st.sampled_from([1, -1])), draw(st.integers(0, 10**4) | st.integers(0, 10**30))
    if draw(st.booleans()):
        divisor = draw(st.integers(1, 999))
        value, text = Fraction(size, divisor), draw(st.sampled_from(["%d/%d", r"\frac{%d}{%d}"])) % (size, divisor)
    else:
        places, mark = draw(st.integers(0, 4)), draw(st.sampled_from(["", ",", "{,}", ",\\!", "\\,", "\u202f"]))
        whole, part = divmod(size, 10**places)
        value, text = (
            Fraction(size, 10**places),
            draw(st.sampled_from(["", "$", "\\$", "€"])) + f"{whole:,}".replace(",", mark),
        )
        text += f".{part:0{places}}" + "0" * draw(st.integers(0, 2)) if places else draw(st.sampled_from(["", ".00"]))
    return sign * value, ("" if sign > 0 else draw(st.sampled_from("-\N{MINUS SIGN}"))) + text


WORDS = st.text("abcdeEfxyz é答,.:*!?()\n", max_size=30)
PIECES = ["####", "\\boxed{", "\\frac", "\\text{", *"{}^-+=/,.eE$% \n0129½²٣\\", "000", "9" * 999]
NOISE = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=20).map("".join)


def apart(words):
    """A letter that touches a number, or a factor after it, makes it a term."""
    return f"; {words}" if re.match(r" *[a-zA-Z*(]", words) else words


@SEEDED
@given(numbers(), WORDS, WORDS, numbers())
def test_the_last_number_counts(number, before, after, earlier):
    value, text = number
    assert final_answer(f"{earlier[1]} then {before} {text}{apart(after)}") == value


@SEEDED
@given(numbers(), NOISE, WORDS, numbers())
def test_the_last_mark_goes_before_any_number(number, noise, after, later):
    value, text = number
    assert final_answer(f"{noise.replace('boxed', '')} #### {text}{apart(after)} then {later[1]}") == value


@SEEDED
@given(numbers(), NOISE, NOISE)
def test_the_last_box_goes_before_all_else(number, before, after):
    value, text = number
    assert final_answer(f"{before} \\boxed{{{text}}}{after.replace('boxed', '')}") == value


@SEEDED
@given(numbers(), numbers(), st.sampled_from(["%s", "#### %s", "So 1 + 1 = 2.\n#### %s", r"It is $\boxed{%s}$."]))
def test_values_are_compared_and_not_spellings(number, other, form):
    (value, text), (other_value, other_text) = number, other
    assert gold_answer(form % text) == value
    assert math_reward([text, text, other_text], [value, value + 1, form % text]) == [1, 0, other_value == value]


@SEEDED
@given(
    numbers(), st.lists(st.integers(2, 99), min_size=1, max_size=6), st.sampled_from(["%s", "#### %s", r"\boxed{%s}"])
)
def test_a_power_is_never_evaluated_or_read_as_its_part(base, powers, form):
    tower = base[1] + "".join(f"^{{{power}" for power in powers) + "}" * len(powers)
    assert final_answer(form % tower) is None


@settings(SEEDED, max_examples=500)
@given(NOISE)
def test_any_text_gets_a_verdict(text):
    assert math_reward([text], [7]) == [float(final_answer(text) == 7)]
    assert isinstance(gold_answer(text), Fraction) or why_unreadable(text)
