"""A run's folder: settings, logs, the checkpoint and the trained model. Only rank 0 writes to it.

The checkpoint holds the logs up to its step, so it alone decides where a resumed run stands.
"""

import dataclasses
import gc
import hashlib
import itertools
import json
import pickle
import shutil
import warnings
import zipfile
from array import array
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.utils.serialization import config as serialization

from grpokern._base.atomic import LOCK, WriteError, locked, replacing
from grpokern.training._config import Config
from grpokern.training._policy import merged
from grpokern.training._ranks import Ranks
from grpokern.training._run.export import export
from grpokern.training._run.logs import KEPT, Logs, check_trackers
from grpokern.training._run.plot import draw
from grpokern.training._run.sigterm import STATUS, deferred_sigterm
from grpokern.training._run.stall import STEPS, why_stalled

# Format 1 had fewer settings, no digest of the problems and no LoRA. It reads as format 2 with their defaults.
FORMAT = 2
# These change how far or how fast a run goes or what it reports, and not what a step computes.
_MAY_CHANGE = {"out", "resume", "steps", "save_every", "micro_batch_tokens", "compile", "device"}
_MAY_CHANGE |= {"gradient_checkpointing", "eval_every", "log_samples", "report_to"}


class Run(ExitStack):
    """A `with` block that holds the folder. A new run writes nothing before `start`, so a bad one leaves no trace."""

    folder: Path
    began: datetime  # the first attempt's start, for chat templates that print the date
    _logs: Logs

    def __init__(self, config: Config, ranks: Ranks) -> None:
        super().__init__()
        self._config, self._ranks = config, ranks
        self._stored: dict[str, Any] | None = None  # the run.json of the run to continue
        self._warned = False
        ranks.agree({name: value for name, value in dataclasses.asdict(config).items() if name != "device"})
        try:
            ranks.on_first(self._check)
            self.began = ranks.on_first(lambda: self._stored["began"] if self._stored else datetime.now())
        except BaseException:
            self.close()
            raise

    def __exit__(self, kind: Any, error: Any, trace: Any) -> Any:
        if isinstance(error, WriteError):
            error.add_note("Saved steps are safe: continue with --resume")
        return super().__exit__(kind, error, trace)

    def _check(self) -> None:
        check_trackers(self._config)
        if self._config.out is None:
            if self._config.resume:
                raise ValueError("resume needs out, the folder of the run to continue")
            return
        self.folder = Path(self._config.out).expanduser()
        if self.folder.exists() and not self.folder.is_dir():
            raise NotADirectoryError(f"out {self.folder} is a file, not a folder")
        if not (self._config.resume and (self.folder / "run.json").exists()):
            return self._check_empty()
        self.enter_context(locked(self.folder))
        self._stored = _read_settings(self.folder / "run.json")
        changes = [
            f"{name} was {value!r} and is now {getattr(self._config, name)!r}"
            for name, value in self._stored["config"].items()
            if name not in _MAY_CHANGE and value != getattr(self._config, name)
        ]
        if changes:
            raise ValueError(f"resume needs the settings of the run in {self.folder}: {'; '.join(changes)}")
        trained = self._stored["config"]["steps"] and any((self.folder / n).exists() for n in ("model", "adapter"))
        if trained and not (self.folder / "checkpoint.pt").exists():
            raise FileExistsError(
                f"resume: {self.folder} has lost its checkpoint.pt, and starting again would overwrite its model. "
                "To train that further, name it as the model of a new run"
            )
        if (self.folder / "checkpoint.pt").exists():
            _check_bytes(self.folder / "checkpoint.pt")

    def _check_empty(self) -> None:
        if any(path.name not in (LOCK, "run.json.partial") for path in self.folder.glob("*")):
            advice = ", or add --resume to continue its run" if (self.folder / "run.json").exists() else ""
            raise FileExistsError(f"out {self.folder} is not empty: choose another folder{advice}")

    def start(self, model: Any, optimizer: torch.optim.Optimizer, prompts: Iterable[list[int]]) -> int:
        """Restores the checkpoint if there is one, and returns the number of steps already made."""
        digest = hashlib.sha256()
        for ids in prompts:
            digest.update(array("i", [len(ids)]) + array("i", ids))
        problems = digest.hexdigest()[:16]
        self._ranks.agree({"the digest of the training prompts": problems})
        self.folder, saved = self._ranks.on_first(self._claim)
        step, lines = 0, {name: list[str]() for name in KEPT}
        if saved:
            step, lines = self._ranks.gather(lambda: self._restore(model, optimizer))[0]
        self._ranks.on_first(lambda: self._open(step, lines, problems))
        self._got_sigterm = self.enter_context(deferred_sigterm())
        return step

    def is_stopping(self) -> bool:
        """Whether any rank has had a SIGTERM since `start`. Save, and then call `stop`."""
        return any(self._ranks.gather(self._got_sigterm))

    def stop(self, step: int) -> NoReturn:
        self._ranks.say(f"Stopped by SIGTERM at step {step}. Continue with --resume --out {self.folder}")
        raise SystemExit(STATUS)

    def _claim(self) -> tuple[Path, bool]:
        if self._stored is None:
            if self._config.out is None:
                self.folder = _numbered_folder()
            self._check_empty()  # before the lock's file is added to it
            self.folder.mkdir(parents=True, exist_ok=True)
            self.enter_context(locked(self.folder))
            self._check_empty()  # another run may have come and gone
        return self.folder, (self.folder / "checkpoint.pt").exists()

    def _read_checkpoint(self) -> dict[str, Any]:
        path = self.folder / "checkpoint.pt"
        with path.open("rb") as file:
            try:
                state: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
            except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
                raise ValueError(f"resume: {path} is damaged: {error}") from None
        _check_format(path, state)
        return state

    def _restore(self, model: Any, optimizer: torch.optim.Optimizer) -> tuple[int, dict[str, list[str]]]:
        path, state = self.folder / "checkpoint.pt", self._read_checkpoint()
        if state["step"] > self._config.steps:
            raise ValueError(f"steps is {self._config.steps}, but the run in {self.folder} is at step {state['step']}")
        if _shapes(state["model"]) != _shapes(_trained_weights(model)):
            raise ValueError(f"resume: the weights in {path} are not those of {self._config.model} as it is now")
        model.load_state_dict(state["model"], strict=False)
        optimizer.load_state_dict(state["optimizer"])
        return int(state["step"]), state["logs"]

    def _open(self, step: int, lines: dict[str, list[str]], problems: str) -> None:
        if self._stored is not None and self._stored.get("problems", problems) != problems:
            warnings.warn(f"the training prompts are not those that the run in {self.folder} began with", stacklevel=1)
        if self._stored is not None and not (self.folder / "checkpoint.pt").exists():
            shutil.rmtree(self.folder / "model", ignore_errors=True)  # untrained, from a format 1 run of 0 steps
        settings = {"format": FORMAT, "config": dataclasses.asdict(self._config), "problems": problems}
        settings["began"] = self.began.isoformat()
        with replacing(self.folder / "run.json") as file:
            file.write(json.dumps(settings, indent=2).encode())
        self._logs = Logs(self.folder, lines, step)
        self.callback(self._logs.close)
        self._logs.start_trackers(self._config, step, on_cpu=self._ranks.device.type == "cpu")

    def log(self, step: int, **records: list[dict[str, Any]]) -> None:
        """Each keyword names a log."""
        self._ranks.on_first(lambda: self._log(step, records))

    def _log(self, step: int, records: dict[str, list[dict[str, Any]]]) -> None:
        for name, new in records.items():
            if new:
                self._logs.write(name, step, new)
        why = "metrics" in records and why_stalled(self._logs.records("metrics", STEPS), self._config.max_new_tokens)
        if why and not self._warned:
            self._warned = True
            warnings.warn(why, stacklevel=1)

    def save(self, step: int, model: Any, optimizer: torch.optim.Optimizer, tokenizer: Any) -> None:
        self._ranks.on_first(lambda: self._save(step, model, optimizer, tokenizer))

    def _save(self, step: int, model: Any, optimizer: torch.optim.Optimizer, tokenizer: Any) -> None:
        # The checkpoint goes first, so a model folder is never ahead of it.
        state: dict[str, Any] = {
            "model": _trained_weights(model),
            "optimizer": optimizer.state_dict(),
            "logs": self._logs.lines,
        }
        checksums = serialization.patch("save.compute_crc32", True)  # type: ignore[attr-defined]
        with replacing(self.folder / "checkpoint.pt") as file, checksums:
            torch.save({"format": FORMAT, "step": step, **state}, file)
        if self._config.lora_rank:
            export(self.folder / "adapter", model, tokenizer)
            if step != self._config.steps:
                return
            model = merged(self._config, state["model"])
        export(self.folder / "model", model, tokenizer)

    def plot(self) -> None:
        self._ranks.on_first(self._plot)

    def _plot(self) -> None:
        if self._logs.lines["metrics"]:
            with replacing(self.folder / "metrics.png") as file:
                draw(file, self._logs.records("metrics"), self._logs.records("eval"))
            gc.collect()  # a figure is megabytes of cycles, which Python would let pile up


def _numbered_folder() -> Path:
    """Making it is what claims it, so runs that start together get different ones."""
    Path("runs").mkdir(exist_ok=True)
    numbers = itertools.count(1)
    while True:
        with suppress(FileExistsError):
            (folder := Path("runs", str(next(numbers)))).mkdir()
            return folder


def _check_format(path: Path, stored: Any) -> None:
    found = stored.get("format") if isinstance(stored, dict) else None
    if found not in range(1, FORMAT + 1):
        raise ValueError(f"resume: {path} has format {found}, and this version of grpokern reads 1 to {FORMAT}")


def _check_bytes(path: Path) -> None:
    """torch writes a checksum for each part of the archive, and does not read them."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # torch can be told to leave them all at zero.
                wrong = archive.testzip() if any(part.CRC for part in archive.infolist()) else None
            reason = wrong and f"its part {wrong} is not as it was saved"
        except Exception as error:  # a damaged index can make the reader raise anything
            reason = str(error) or type(error).__name__
    if reason:
        raise ValueError(
            f"resume: {path} is damaged: {reason}. Nothing was changed. Restore the file from a copy, "
            f"or start a new run from the model that is saved in {path.parent}"
        )


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        # Folders with no such entry had their prompts made when this file was last written.
        began = datetime.fromtimestamp(path.stat().st_mtime)
        began = datetime.fromisoformat(stored["began"]) if "began" in stored else began
    except (ValueError, TypeError) as error:
        raise ValueError(f"resume: {path} is damaged: {error}") from None
    _check_format(path, stored)
    if not isinstance(stored.get("config"), dict):
        raise ValueError(f"resume: {path} is damaged: it has no settings")
    settings = {
        setting.name: stored["config"].get(setting.name, setting.default) for setting in dataclasses.fields(Config)
    }
    return stored | {"config": settings, "began": began}


def _trained_weights(model: Any) -> dict[str, torch.Tensor]:
    frozen = {name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad}
    return {name: weight for name, weight in model.state_dict().items() if name not in frozen}


def _shapes(weights: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}
