"""Writes that a crash or a full disk can't leave half done, and a lock that a crash can't leave held."""

import fcntl
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

LOCK = ".lock"
_held: set[IO[bytes]] = set()


class WriteError(OSError):
    pass


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file in a failure. torch, safetensors and tokenizers each report a full disk in their own type."""
    try:
        yield
    except Exception as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise WriteError(f"could not write {path}: {cause}") from error


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """The file is whole at every moment: the old one, then the new."""
    partial = path.with_name(path.name + ".partial")
    try:
        with writing(path):
            with partial.open("wb") as file:
                yield file
            _move(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def replace_files(folder: Path, write: Callable[[Path], object]) -> None:
    """Makes `folder` whole or not at all. If it exists, each of its files is replaced whole."""
    partial = folder.with_name(folder.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with writing(folder):
            write(partial)
            files = sorted(path for path in partial.rglob("*") if path.is_file())
            if folder.exists():
                for path in files:
                    target = folder / path.relative_to(partial)
                    target.parent.mkdir(exist_ok=True)
                    _move(path, target)
            else:
                for path in files:
                    _sync(path)
                _move(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _move(source: Path, target: Path) -> None:
    _sync(source)
    source.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with (folder / LOCK).open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"out {folder} is in use by a run that is still going") from None
        except OSError as error:  # some cluster file systems have no locks
            warnings.warn(f"out {folder} can't be locked against a second run: {error}", stacklevel=1)
        _held.add(file)
        try:
            yield
        finally:
            _held.discard(file)


def _drop_locks() -> None:
    """A reward's forked workers can outlive a killed run, and must not keep its lock."""
    while _held:
        _held.pop().close()


os.register_at_fork(after_in_child=_drop_locks)
