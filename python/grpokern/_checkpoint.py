"""A run's folder: settings, logs, the checkpoint and the trained model.

The checkpoint holds the logs up to its step, so it alone decides where a resumed run stands.
"""

import dataclasses
import itertools
import json
import os
import pickle
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch

from grpokern._config import Config

FORMAT = 1
_LOGS = ("metrics", "eval")
# These change how far or how fast a run goes, and not what a step computes.
_MAY_CHANGE = {"out", "resume", "steps", "save_every", "micro_batch_tokens", "compile", "device"}


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Writes a file so that a crash or a full disk leaves the old one whole."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _check_format(path: Path, stored: Any) -> None:
    found = stored.get("format") if isinstance(stored, dict) else None
    if found != FORMAT:
        raise ValueError(f"resume: {path} has format {found}, and this version of grpokern reads format {FORMAT}")


class Run:
    """Checks the folder at once, but writes nothing before `start`, so a failed start leaves no trace."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._logs: dict[str, list[str]] = {name: [] for name in _LOGS}
        if config.out is None and config.resume:
            raise ValueError("resume needs out, the folder of the run to continue")
        numbered = (Path("runs", str(number)) for number in itertools.count(1))
        self.folder = Path(config.out).expanduser() if config.out else next(p for p in numbered if not p.exists())
        if self.folder.exists() and not self.folder.is_dir():
            raise NotADirectoryError(f"out {self.folder} is a file, not a folder")
        self._is_new = not (config.resume and (self.folder / "run.json").exists())
        if self._is_new:
            self._check_empty()
        else:
            self._check_settings(self.folder / "run.json")

    def _check_empty(self) -> None:
        if any(path.name != "run.json.partial" for path in self.folder.glob("*")):
            advice = ", or add --resume to continue its run" if (self.folder / "run.json").exists() else ""
            raise FileExistsError(f"out {self.folder} is not empty: choose another folder{advice}")

    def _check_settings(self, path: Path) -> None:
        try:
            stored = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"resume: {path} is damaged: {error}") from None
        _check_format(path, stored)
        changes = [
            f"{name} was {value!r} and is now {getattr(self._config, name)!r}"
            for name, value in stored["config"].items()
            if name not in _MAY_CHANGE and value != getattr(self._config, name)
        ]
        if changes:
            raise ValueError(f"resume needs the settings of the run in {self.folder}: {'; '.join(changes)}")

    def start(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
        """Restores the checkpoint if there is one, and returns the number of steps already made."""
        step = 0
        if self._is_new:
            self._check_empty()  # another run may have taken the folder while the model loaded
            self.folder.mkdir(parents=True, exist_ok=True)
        elif (self.folder / "checkpoint.pt").exists():
            step = self._restore(self.folder / "checkpoint.pt", model, optimizer)
        with _replacing(self.folder / "run.json") as file:
            file.write(json.dumps({"format": FORMAT, "config": dataclasses.asdict(self._config)}, indent=2).encode())
        for name, lines in self._logs.items():
            (self.folder / f"{name}.jsonl").write_text("".join(lines))
        return step

    def _restore(self, path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
            raise ValueError(f"resume: {path} is damaged: {error}") from None
        _check_format(path, state)
        if state["step"] > self._config.steps:
            raise ValueError(f"steps is {self._config.steps}, but the run in {self.folder} is at step {state['step']}")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        self._logs = state["logs"]
        return int(state["step"])

    def log(self, name: str, record: dict[str, Any]) -> None:
        line = json.dumps(record, allow_nan=False) + "\n"
        self._logs[name].append(line)
        with (self.folder / f"{name}.jsonl").open("a") as file:
            file.write(line)

    def save_checkpoint(self, step: int, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "logs": self._logs}
        with _replacing(self.folder / "checkpoint.pt") as file:
            torch.save({"format": FORMAT, "step": step, **state}, file)

    def save_model(self, model: Any, tokenizer: Any) -> Path:
        final, partial, old = (self.folder / name for name in ("model", "model.partial", "model.old"))
        for leftover in partial, old:
            shutil.rmtree(leftover, ignore_errors=True)
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        if final.exists():  # from before the run was extended
            final.rename(old)
        partial.rename(final)
        shutil.rmtree(old, ignore_errors=True)
        return final
