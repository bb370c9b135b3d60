"""Finds the files of each split in a folder or a zip archive, by their names."""

import re
import warnings
from collections.abc import Iterator
from pathlib import PurePosixPath

from grpokern._data.files import SUFFIXES
from grpokern._data.packed import File, suffix_of, unpacked_name, why_unsupported
from grpokern._data.rows import SPLIT_WORDS

_READ_DEPTH, _SEEN_DEPTH = 2, 4  # of files that are read, and of those that a warning may name
_NAMED_FILES = 10  # in a message about many
_SHARD = re.compile(r"\d+-of-\d+[-\w]*|^\d+")
_SPLIT_LIKE = re.compile(  # but not "constraints", "latest", "contest", "invalid" or "retrieval"
    r"(?<!cons)train|(?<!la)(?<!con)test|(?<!in)valid|(?<!tri)eval|h[eo]ld[-_ ]?out"
    r"|(?<![a-z])(?:val|dev)(?:set)?(?![a-z])"
)
_BOOKKEEPING = re.compile(r"state\.json|dataset_(?:dict|infos?)\.json|cache-\w+\.arrow")  # what `datasets` writes
_NOT_DATA = re.compile(r"\.(?:pyc?|ipynb|sh|md|rst|log|lock|ya?ml|toml|cfg|png|jpe?g|svg|pdf)")

Inside = PurePosixPath  # a file's path from the folder


def files_in(folder: File, inside: Inside | None = None) -> Iterator[Inside]:
    """In order of name, without hidden ones and what macOS and Office leave beside a file."""
    inside = inside or Inside()
    paths: list[File] = [*folder.iterdir()]
    for path in sorted(paths, key=lambda path: path.name):
        if path.name.startswith((".", "~$", "__MACOSX")):
            continue
        if not path.is_dir():
            yield inside / path.name
        elif len(inside.parts) + 1 < _SEEN_DEPTH:
            try:
                yield from files_in(path, inside / path.name)
            except PermissionError:  # lost+found, for one
                yield inside / path.name


def is_data(file: Inside) -> bool:
    known = suffix_of(unpacked_name(file.name)) in SUFFIXES or suffix_of(file.name) == ".zip"
    return known and not _BOOKKEEPING.fullmatch(file.name)


def by_split(files: list[Inside]) -> dict[str, list[Inside]]:
    splits: dict[str, list[Inside]] = {}
    for file in files:
        if is_data(file) and len(file.parts) <= _READ_DEPTH and (split := _split_of(file)):
            splits.setdefault(split, []).append(file)
    return {split: _without_copies(found) for split, found in splits.items()}


def _split_of(file: Inside) -> str | None:
    return next((SPLIT_WORDS[word] for word in re.findall("[a-z]+", str(file).lower()) if word in SPLIT_WORDS), None)


def _without_copies(files: list[Inside]) -> list[Inside]:
    """A file that was unpacked or converted goes before the compressed or Arrow file beside it."""
    plain = [file for file in files if suffix_of(file.name) in SUFFIXES and suffix_of(file.name) != ".arrow"]
    kept = [file for file in files if file in plain or file.with_name(unpacked_name(file.name)) not in plain]
    return kept if are_shards(kept) or not plain else plain


def are_shards(files: list[Inside]) -> bool:
    """Files that are not shards are copies or versions, which must not be added up."""
    names = [file.with_name(unpacked_name(file.name)) for file in files]
    return len({(name.parent, _SHARD.sub("", name.name)) for name in names}) == 1 and len(set(names)) == len(names)


def unread_note(files: list[Inside]) -> str | None:
    """Names those of `files` that look like a split, each with why it was not read."""
    like = [
        file
        for file in files
        if _SPLIT_LIKE.search(str(file).lower())
        and not (_NOT_DATA.fullmatch(suffix_of(file.name)) or _BOOKKEEPING.fullmatch(file.name))
    ]
    like.sort(key=lambda file: (len(file.parts), not is_data(file)))
    named = "; ".join(f"{file} {_why_unread(file)}" for file in like[:_NAMED_FILES])
    return named + (f"; and {len(like) - _NAMED_FILES} more" if len(like) > _NAMED_FILES else "") or None


def _why_unread(file: Inside) -> str:
    if cause := why_unsupported(file.name):
        return cause
    if not is_data(file):
        return f"has none of the suffixes {' '.join(SUFFIXES)}"
    if len(file.parts) > _READ_DEPTH:
        return "is more than one folder down"
    return "is beside another version" if _split_of(file) else "lacks the word train, test or validation in its name"


def warn_of_unread(folder: str, files: list[Inside]) -> None:
    if note := unread_note(files):
        warnings.warn(f"data {folder} has files that look like splits but are not read: {note}", stacklevel=2)
