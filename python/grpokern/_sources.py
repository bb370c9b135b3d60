"""Finds the rows that a name stands for: the built-in task, a file, a folder or a hub dataset."""

import re
from pathlib import Path

from grpokern import _arithmetic
from grpokern._files import SUFFIXES, read_file
from grpokern._rows import SPLIT_WORDS, Columns, Rows, Splits, splits_of

_HUB_ALIASES = {"gsm8k": "openai/gsm8k:main", "openai/gsm8k": "openai/gsm8k:main"}
_SHARD = re.compile(r"\d+-of-\d+[-\w]*|^\d+")


def open_source(source: str, columns: Columns) -> Splits:
    if source == "arithmetic":
        return splits_of(source, _arithmetic.problems())
    if source in _HUB_ALIASES:
        return _from_hub(source, _HUB_ALIASES[source])
    path = Path(source).expanduser()
    if path.is_dir():
        return _from_folder(path, columns)
    if path.exists():
        return read_file(path, columns)
    if path.suffix.lower() in SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+(:.+)?", source):
        raise FileNotFoundError(f"data {source} is not a file, gsm8k, arithmetic, or a hub dataset as OWNER/NAME")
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


def _from_folder(folder: Path, columns: Columns) -> Splits:
    if (folder / "dataset_dict.json").exists() or any(folder.glob("data-*-of-*.arrow")):
        import datasets

        return splits_of(str(folder), datasets.load_from_disk(str(folder)))

    files: dict[str, list[Path]] = {}
    for path in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        inside = path.relative_to(folder)
        if path.suffix.lower() in SUFFIXES and not any(part.startswith(".") for part in inside.parts):
            words = re.findall("[a-z]+", str(inside).lower())
            if split := next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None):
                files.setdefault(split, []).append(path)
    if not files:
        raise ValueError(f"data {folder} is a folder with no files named like train.jsonl or test.csv: name a file")

    def shards(split: str, paths: list[Path]) -> Rows:
        # Files that are not shards are copies or versions, which must not be added up.
        if len({(path.parent, _SHARD.sub("", path.name)) for path in paths}) > 1:
            raise ValueError(f"data {folder} has several versions of a split: name one of {', '.join(map(str, paths))}")
        for path in paths:
            inside = read_file(path, columns)
            yield from inside[split] if split in inside else next(iter(inside.values()))

    return {split: shards(split, paths) for split, paths in files.items()}
