"""A run's folder: settings, logs, the checkpoint and the trained model. Only rank 0 writes to it.

The checkpoint holds the logs up to its step, so it alone decides where a resumed run stands.
"""

import gc
import hashlib
import itertools
import pickle
import shutil
import warnings
import zipfile
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch.utils.serialization import config as serialization

from grpokern._base.atomic import LOCK, WriteError, locked, replacing
from grpokern._base.public import public
from grpokern.training._batch import Batch, check_rewarded, describe, sample_record, telling_rows, with_reward_metrics
from grpokern.training._config import Config, with_data_defaults
from grpokern.training._evaluation import Z, mean_reward
from grpokern.training._fields import json_settings
from grpokern.training._policy import merged, why_not_merged
from grpokern.training._ranks import find_ranks
from grpokern.training._run.export import export
from grpokern.training._run.kept import keep_model
from grpokern.training._run.logs import KEPT, Logs, check_trackers
from grpokern.training._run.plot import draw
from grpokern.training._run.settings import check_format, check_same_settings, read_settings, write_settings
from grpokern.training._run.sigterm import STATUS, deferred_sigterm
from grpokern.training._run.stall import STEPS, why_stalled
from grpokern.training._setup import Setup, prepare
from grpokern.training._task import Reward

_FORMAT = 2  # of the checkpoint. One of format 1 reads the same


@public("grpokern.training")
class Run:
    """A `with` block that holds a run's folder. In it, call `prepare`, and `log` each of `steps`.

    `dataset` takes the place of `config.data`. Entering joins the other ranks and checks the folder. A new run writes
    nothing before `steps`, so a bad one leaves no trace.
    """

    folder: Path  # known once `steps` has begun
    _began: datetime  # the first attempt's start, for chat templates that print the date
    _setup: Setup
    _logs: Logs
    _bar: Any

    def __init__(self, config: Config, dataset: Any = None) -> None:
        if not isinstance(config, Config):
            raise TypeError(f"config must be a grpokern.grpo.Config, not {type(config).__name__}")
        self._config, self._dataset, self._held = with_data_defaults(config, dataset), dataset, ExitStack()
        self._stored: dict[str, Any] | None = None  # the run.json of the run to continue
        self._warned = False

    def __enter__(self) -> Self:
        self._ranks = ranks = find_ranks(self._config.device)
        ranks.agree({name: value for name, value in json_settings(self._config).items() if name != "device"})
        try:
            ranks.on_first(self._check)
            self._began = ranks.on_first(lambda: self._stored["began"] if self._stored else datetime.now())
        except BaseException:
            self._held.close()
            raise
        return self

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        if isinstance(error, WriteError):
            error.add_note("Saved steps are safe: continue with --resume")
        self._held.__exit__(kind, error, trace)

    def prepare(
        self, reward: Reward | None = None, *, environment: Any = None, tools: Sequence[Any] | None = None
    ) -> Setup:
        """Loads the problems, the tokenizer and the model. Each argument takes the place of the setting of its name."""
        if not hasattr(self, "_ranks"):
            raise RuntimeError("a Run works only in a `with` block")
        given: dict[str, Any] = {"environment": environment, "tools": tools, "ranks": self._ranks, "now": self._began}
        load = partial(prepare, self._config, reward, self._dataset, any_model=True, **given)
        self._setup = self._ranks.together(load)
        return self._setup

    def steps(self, optimizer: torch.optim.Optimizer, evaluate: Callable[[int], Batch] | None = None) -> Iterator[int]:
        """Restores the weights and `optimizer` if the run resumes, and yields the number of each step still to make.

        After a step it saves, logs `evaluate(step)` and plots, each when due. After a SIGTERM it saves and exits.
        """
        config, ranks, setup = self._config, self._ranks, self._setup
        assert config.steps is not None
        done = self._start(optimizer)
        got_sigterm = self._held.enter_context(deferred_sigterm())
        where = ranks.device if ranks.count == 1 else f"{ranks.count} ranks"
        ranks.say(f"Training on {where} with {len(setup.problems)} problems, from step {done}, in {self.folder}")
        self._bar = self._held.enter_context(ranks.bar(total=config.steps, initial=done, desc="train", unit="step"))
        if 0 < done < config.steps:  # a crash may have come between the checkpoint and its kept model
            ranks.on_first(partial(self._keep, done))

        for step in range(done, config.steps + 1):
            if step > done:
                yield step
                self._bar.update()
            # A checkpoint comes before its step's evaluation, which a resumed run therefore makes again.
            stopping = any(ranks.gather(got_sigterm))
            if saving := step == config.steps or (step > done and (stopping or step % config.save_every == 0)):
                saved = ranks.on_first(partial(self._save, step, optimizer))
            if stopping:
                ranks.say(f"Stopped by SIGTERM at step {step}. Continue with --resume --out {self.folder}")
                raise SystemExit(STATUS)
            due = step in (0, config.steps) or (config.eval_every and step % config.eval_every == 0)
            if due and evaluate and setup.held_out:
                self._log_evaluation(step, evaluate(step))
            if saving or due:
                ranks.on_first(self._plot)
        self._bar.close()
        ranks.say(f"Saved the {saved} in {self.folder / saved}")

    def log(self, step: int, metrics: Mapping[str, float], batch: Batch) -> None:
        """Writes a step's line: `metrics`, and the batch's mean reward, length and reward metrics. Also its samples.

        Three steps in a row whose `zero_advantage_share` is 1 get a warning.
        """
        if step == 1:
            check_rewarded(batch)
        numbers = {name: value.item() if hasattr(value, "item") else value for name, value in metrics.items()}
        record = with_reward_metrics(batch, describe(batch) | numbers)
        samples = [sample_record(batch, row) for row in telling_rows(batch)[: self._config.log_samples]]
        self._ranks.on_first(lambda: self._log_step(step, record, samples))
        self._bar.set_postfix(reward=f"{record['reward']:.3f}", length=f"{record['length']:.0f}", refresh=False)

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
        self._held.enter_context(locked(self.folder))
        self._stored = read_settings(self.folder / "run.json")
        check_same_settings(self.folder, self._stored["config"], self._config)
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

    def _start(self, optimizer: torch.optim.Optimizer) -> int:
        """Restores the checkpoint if there is one, and returns the number of steps already made."""
        digest = hashlib.sha256()
        for ids in map(self._setup._task.prompt_ids, self._setup.problems):
            digest.update(array("i", [len(ids)]) + array("i", ids))
        problems = digest.hexdigest()[:16]
        self._ranks.agree({"the digest of the training prompts": problems})
        self.folder, saved = self._ranks.on_first(self._claim)
        step, lines = 0, {name: list[str]() for name in KEPT}
        if saved:
            step, lines = self._ranks.gather(lambda: self._restore(self._setup.model, optimizer))[0]
        self._ranks.on_first(lambda: self._open(step, lines, problems))
        return step

    def _claim(self) -> tuple[Path, bool]:
        if self._stored is None:
            if self._config.out is None:
                self.folder = _numbered_folder()
            self._check_empty()  # before the lock's file is added to it
            self.folder.mkdir(parents=True, exist_ok=True)
            self._held.enter_context(locked(self.folder))
            self._check_empty()  # another run may have come and gone
        return self.folder, (self.folder / "checkpoint.pt").exists()

    def _read_checkpoint(self) -> dict[str, Any]:
        path = self.folder / "checkpoint.pt"
        with path.open("rb") as file:
            try:
                state: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
            except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
                raise ValueError(f"resume: {path} is damaged: {error}") from None
        check_format(path, state, _FORMAT)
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
        write_settings(self.folder / "run.json", self._config, problems, self._began)
        self._logs = Logs(self.folder, lines, step)
        self._held.callback(self._logs.close)
        self._logs.start_trackers(self._config, step, on_cpu=self._ranks.device.type == "cpu")

    def _log_step(self, step: int, record: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        self._logs.write("metrics", step, [record])
        if samples:
            self._logs.write("samples", step, samples)
        why = why_stalled(self._logs.records("metrics", STEPS), self._config.max_new_tokens)
        if why and not self._warned:
            self._warned = True
            warnings.warn(why, stacklevel=1)

    def _log_evaluation(self, step: int, batch: Batch) -> None:
        if step == 0:
            check_rewarded(batch)
        result = mean_reward(batch)
        samples = f" x {result['samples']} samples" if result["samples"] > 1 else ""
        margin = f"± {Z * result['reward_stderr']:.3f} (95%, {result['problems']} problems{samples})"
        self._ranks.say(f"Held-out reward at step {step}: {result['reward']:.3f} {margin}")
        self._ranks.on_first(lambda: self._logs.write("eval", step, [with_reward_metrics(batch, result)]))

    def _save(self, step: int, optimizer: torch.optim.Optimizer) -> str:
        """Returns the name of the last folder that it wrote."""
        model, tokenizer = self._setup.model, self._setup.tokenizer
        # The checkpoint goes first, so a model folder is never ahead of it.
        state: dict[str, Any] = {
            "model": _trained_weights(model),
            "optimizer": optimizer.state_dict(),
            "logs": self._logs.lines,
        }
        checksums = serialization.patch("save.compute_crc32", True)  # type: ignore[attr-defined]
        with replacing(self.folder / "checkpoint.pt") as file, checksums:
            torch.save({"format": _FORMAT, "step": step, **state}, file)
        self._keep(step)
        if self._config.lora_rank:
            export(self.folder / "adapter", model, tokenizer)
            # Rounding to 4 bits again would lose most of what the adapters add.
            if step != self._config.steps or getattr(model, "is_quantized", False):
                return "adapter"
            if why := why_not_merged(model):
                advice = "Any that is there is from an earlier save. Use the adapter, or --resume where there is room"
                warnings.warn(f"{self.folder / 'model'} is not written: {why}. {advice}", stacklevel=1)
                return "adapter"
            model = merged(self._config, state["model"])
        export(self.folder / "model", model, tokenizer)
        return "model"

    def _keep(self, step: int) -> None:
        if count := self._config.keep_models:
            setup = self._setup
            keep_model(self.folder / "models", step, count, self._began.isoformat(), setup.model, setup.tokenizer)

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


def _trained_weights(model: Any) -> dict[str, torch.Tensor]:
    frozen = {name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad}
    return {name: weight for name, weight in model.state_dict().items() if name not in frozen}


def _shapes(weights: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}
