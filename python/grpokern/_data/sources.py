"""Finds the rows that a name stands for: a built-in task, a file, a folder or a hub dataset."""

import re
import warnings
from collections.abc import Callable
from pathlib import Path

from grpokern._data import arithmetic, running_total
from grpokern._data.files import read_file
from grpokern._data.folders import Inside, are_shards, by_split, files_in, is_data, unread_note, warn_of_unread
from grpokern._data.packed import File, open_zip, read_bytes, suffix_of, why_unsupported
from grpokern._data.rows import Columns, Rows, Splits, splits_of

ENVIRONMENTS = {"running-total": running_total.RunningTotal}  # of the built-in tasks that have one
_BUILT_IN: dict[str, Callable[[], object]] = {
    "arithmetic": arithmetic.problems,
    "running-total": running_total.problems,
}
_HUB_ALIASES = {"gsm8k": "openai/gsm8k:main", "openai/gsm8k": "openai/gsm8k:main"}


def open_source(source: str, columns: Columns, evaluating: bool = False) -> Splits:
    if source in _BUILT_IN:
        return splits_of(source, _BUILT_IN[source]())
    if source in _HUB_ALIASES:
        return _from_hub(source, _HUB_ALIASES[source])
    path = Path(source).expanduser()
    if path.is_dir():
        if (path / "dataset_dict.json").exists() or any(path.glob("data-*-of-*.arrow")):
            return _from_saved(path)
        return _from_folder(path, columns, evaluating)
    if path.exists():
        return _from_file(path, columns, evaluating)
    names_a_file = is_data(Inside(path.name)) or why_unsupported(path.name)
    if names_a_file or not re.fullmatch(r"\w[\w.-]*/[\w.-]+(:.+)?", source):
        names = ", ".join(["gsm8k", *_BUILT_IN])
        raise FileNotFoundError(f"data {source} is not a file, {names}, or a hub dataset as OWNER/NAME")
    return _from_hub(source, source)


def _from_hub(source: str, address: str) -> Splits:
    import datasets  # slow to import

    name, _, subset = address.partition(":")
    try:
        return splits_of(source, datasets.load_dataset(name, subset or None))
    except OSError as error:
        raise OSError(f"data {source} is not a local file and could not be loaded from the hub: {error}") from error
    except (ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise ValueError(f"data {source} could not be loaded as OWNER/NAME[:CONFIG]: {error}") from error


def _from_saved(folder: Path) -> Splits:
    import datasets

    splits = splits_of(str(folder), datasets.load_from_disk(str(folder)))
    warn_of_unread(str(folder), [file for file in files_in(folder) if file.parts[0] not in splits])
    return splits


def _from_file(path: File, columns: Columns, evaluating: bool = False) -> Splits:
    data = read_bytes(path)
    if suffix_of(path.name) != ".zip" and not data.startswith(b"PK\x03\x04"):
        return read_file(path, data, columns)
    folder = open_zip(path, data)
    if len(top := {file.parts[0] for file in files_in(folder)}) == 1 and (folder / min(top)).is_dir():
        folder /= min(top)  # zipping a folder puts it at the top
    files = list(files_in(folder))
    tables = [file for file in files if is_data(file)] or files
    if not are_shards(tables):
        return _from_folder(folder, columns, evaluating)
    warn_of_unread(str(path), [file for file in files if file not in tables])
    if len(tables) == 1:
        return _from_file(folder / str(tables[0]), columns)
    return {"train": _from_shards(folder, tables, "train", columns)}


def _from_folder(folder: File, columns: Columns, evaluating: bool) -> Splits:
    name, files = str(folder).rstrip("/"), list(files_in(folder))
    splits = by_split(files)
    read = {file for found in splits.values() for file in found}
    unread = [file for file in files if file not in read]
    if not splits:
        cause = unread_note(unread) or next(
            (f"{file} {why}" for file in files if (why := why_unsupported(file.name))), "name a file"
        )
        raise ValueError(f"data {name} is a folder with no files named like train.jsonl or test.csv: {cause}")
    warn_of_unread(name, unread)
    if evaluating and list(splits) == ["train"]:
        warnings.warn(f"data {name} has no test or validation file, so its training rows are scored", stacklevel=2)
    return {split: _from_shards(folder, found, split, columns) for split, found in splits.items()}


def _from_shards(folder: File, files: list[Inside], split: str, columns: Columns) -> Rows:
    paths = [folder / str(file) for file in files]
    if not are_shards(files):
        raise ValueError(f"data {folder} has several versions of a split: name one of {', '.join(map(str, paths))}")
    for path in paths:
        inside = _from_file(path, columns)
        if split not in inside and len(inside) > 1:
            raise ValueError(f"{path} is named as the {split} split, but holds the splits {list(inside)}")
        yield from inside[split] if split in inside else next(iter(inside.values()))
