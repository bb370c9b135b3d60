"""Counts a problem once where rows repeat it, since copies would narrow an estimate's interval for nothing."""

import re
import warnings
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

from grpokern._base.texts import folded
from grpokern._data.problem import Problem
from grpokern.rewards._answers import gold_answer

# Fields that number the rows, and so differ between copies.
_ROW_ID = re.compile(r"(?:row_?|unique_)?(?:id|idx|index)|u?uid|__index_level_\d+__|unnamed: \d+")


def distinct(problems: list[Problem], by_answer: bool) -> list[Problem]:
    """The first of each set of rows that agree in their prompt and in what a reward may read.

    That is the gold answer if `by_answer`, and otherwise every column but the rows' ids.
    """
    rows = Counter(problem.key for problem in problems)
    golds: dict[str, str] = {}

    def graded_by(problem: Problem) -> Hashable:
        if not by_answer:
            return _frozen(problem.columns)
        if (spelt := repr(answer := problem.columns["answer"])) not in golds:
            golds[spelt] = repr(gold_answer(answer))
        return golds[spelt]

    firsts: dict[Hashable, Problem] = {}
    example = None
    for problem in problems:
        alike = (problem.is_question, graded_by(problem)) if rows[problem.key] > 1 else None
        first = firsts.setdefault((problem.key, alike), problem)
        if example is None and first is not problem:
            example = f"{problem.where} repeats {first.where}"
    kept = list(firsts.values())

    if example:
        same = "prompt and answer" if by_answer else "prompt and columns, ids aside,"
        warnings.warn(
            f"{len(problems)} rows for evaluation hold {len(kept)} problems: "
            f"those with the same {same} count once, as {example}",
            stacklevel=2,
        )
    versions: dict[bytes, list[Problem]] = {}
    for problem in kept:
        versions.setdefault(problem.key, []).append(problem)
    if shared := [group for group in versions.values() if len(group) > 1]:
        warnings.warn(
            f"{len(shared)} prompts for evaluation come with different {'answers' if by_answer else 'columns'}, and "
            f"each version counts as a problem, such as {shared[0][0].where} and {shared[0][1].where}",
            stacklevel=2,
        )
    return kept


def _frozen(value: Any) -> Hashable:
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return frozenset((key, _frozen(item)) for key, item in value.items() if not _ROW_ID.fullmatch(folded(key)))
    # An id inside a list belongs to its item, not to the row.
    return (repr(value.tolist() if hasattr(value, "tolist") else value),)
