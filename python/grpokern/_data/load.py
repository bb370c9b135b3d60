"""Loads problems, and splits them into training and held-out ones."""

import warnings
from typing import Any

from grpokern._data.problem import Problem, fingerprint, problems_of
from grpokern._data.repeats import distinct
from grpokern._data.rows import HELD_OUT_SPLITS, Columns, Rows, Splits, splits_of
from grpokern._data.sources import open_source

__all__ = ["Problem", "load_eval_problems", "load_problems"]

_HELD_OUT_SHARE = 10  # data with no held-out split gives up at most one prompt in this many


def load_problems(
    data: str,
    dataset: Any,
    held_out: int,
    *,
    need_answers: bool,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    eval_data: str | None = None,
) -> tuple[list[Problem], list[Problem]]:
    """The training problems and up to `held_out` others, from `dataset` if given, else from `data`."""
    columns = Columns(prompt_column, answer_column, need_answers)
    name, splits = _open(data, dataset, columns)
    if "train" not in splits:
        raise ValueError(f"{name} has no 'train' split, only {list(splits)}")
    train = problems_of(splits["train"], columns)
    if not train:
        raise ValueError(f"{name} has no rows")
    by_prompt = {problem.key: problem for problem in train}
    if eval_data is not None:
        test = _for_evaluation(eval_data, None, columns)[:held_out]
        trained = {fingerprint(problem.prompt) for problem in by_prompt.values()}
        if seen := [problem.where for problem in test if fingerprint(problem.prompt) in trained]:
            warnings.warn(f"{len(seen)} prompts of eval_data are also trained on, such as {seen[0]}", stacklevel=2)
        return train, test
    if (rows := _held_out_split(splits)) is not None:
        return train, _each_once(problems_of(rows, columns), columns)[:held_out]

    # By the prompt's hash, so that a repeated prompt is on one side only and row order does not matter.
    chosen = sorted(by_prompt)[: min(held_out, len(by_prompt) // _HELD_OUT_SHARE)]
    excluded = set(chosen)
    kept = [problem for problem in train if problem.key not in excluded]
    if (taken := len(train) - len(kept)) > len(chosen):
        warnings.warn(
            f"{name} repeats its prompts: the {len(chosen)} that are held out have {taken} rows, and each counts once",
            stacklevel=2,
        )
    return kept, [by_prompt[key] for key in chosen]


def load_eval_problems(
    data: str,
    dataset: Any,
    limit: int | None,
    *,
    need_answers: bool,
    prompt_column: str | None = None,
    answer_column: str | None = None,
) -> list[Problem]:
    """Up to `limit` problems of the held-out split, or of the only one."""
    columns = Columns(prompt_column, answer_column, need_answers)
    return _for_evaluation(data, dataset, columns)[:limit]


def _open(data: str, dataset: Any, columns: Columns, evaluating: bool = False) -> tuple[str, Splits]:
    if dataset is None:
        return data, open_source(data, columns, evaluating)
    return "dataset", splits_of("dataset", dataset)


def _held_out_split(splits: Splits) -> Rows | None:
    return next((splits[name] for name in HELD_OUT_SPLITS if name in splits), None)


def _for_evaluation(data: str, dataset: Any, columns: Columns) -> list[Problem]:
    name, splits = _open(data, dataset, columns, evaluating=True)
    rows = next(iter(splits.values())) if len(splits) == 1 else _held_out_split(splits)
    if rows is None:
        raise ValueError(f"{name} has no 'test' or 'validation' split, only {list(splits)}")
    if not (problems := problems_of(rows, columns)):
        raise ValueError(f"{name} has no rows")
    return _each_once(problems, columns)


def _each_once(problems: list[Problem], columns: Columns) -> list[Problem]:
    """In the order of their hashes, so that the first few are a fair sample."""
    return sorted(distinct(problems, by_answer=columns.need_answers), key=lambda problem: problem.key)
