"""A run's JSONL logs, and the Accelerate trackers that mirror their numbers."""

import json
import os
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.tracking import TensorBoardTracker, WandBTracker, get_available_trackers

from grpokern._base.atomic import replacing, writing
from grpokern.training._config import Config, tracker_names
from grpokern.training._fields import json_settings

KEPT = ("metrics", "eval")  # in the checkpoint too


def json_line(record: dict[str, Any]) -> str:
    """Strict JSON: a number that is not finite becomes null, and an object of a reward's its text."""
    plain = json.loads(json.dumps(record, default=str, skipkeys=True), parse_constant=lambda _: None)
    return json.dumps(plain) + "\n"


def check_trackers(config: Config) -> None:
    for name in tracker_names(config):
        if name not in map(str, get_available_trackers()):
            raise ValueError(f"report_to names {name}, which is not installed: pip install {name}")


class Logs:
    def __init__(self, folder: Path, lines: dict[str, list[str]], step: int) -> None:
        """Puts the files back to where they stood at `step`, when they held `lines`."""
        self.lines = lines
        self._folder = folder
        self._trackers: list[Any] = []
        for name in KEPT:
            with replacing(folder / f"{name}.jsonl") as file:
                file.write("".join(lines[name]).encode())
        if (folder / "samples.jsonl").exists():
            _drop_after(step, folder / "samples.jsonl")

    def start_trackers(self, config: Config, step: int, on_cpu: bool) -> None:
        given = {name: value for name, value in json_settings(config).items() if value is not None}
        # TensorBoard takes only numbers and strings.
        settings = {name: json.dumps(v) if isinstance(v, list | dict) else v for name, v in given.items()}
        for name in tracker_names(config):
            PartialState(cpu=on_cpu)  # the trackers ask it which process they are in
            tracker: Any
            if name == "tensorboard":  # purge_step hides what an earlier attempt logged past the checkpoint
                tracker = TensorBoardTracker("tensorboard", self._folder, purge_step=step + 1)
            else:  # a W&B run can't go back to an earlier step, so each attempt is a run of one group
                project, group = os.environ.get("WANDB_PROJECT", "grpokern"), str(self._folder)
                tracker = WandBTracker(project, dir=self._folder, group=group, name=group)
            tracker.start()
            self._trackers.append(tracker)
            tracker.store_init_configuration(settings)

    def write(self, name: str, step: int, records: list[dict[str, Any]]) -> None:
        lines = [json_line({"step": step} | record | {"step": step}) for record in records]
        path = self._folder / f"{name}.jsonl"
        with writing(path), path.open("a") as file:
            file.writelines(lines)
        if name in KEPT:
            self.lines[name] += lines
            prefix = "eval/" if name == "eval" else "train/"
            for record in map(json.loads, lines):
                numbers = {prefix + key: value for key, value in record.items() if key != "step" and value is not None}
                for tracker in self._trackers:
                    tracker.log(numbers, step=step)

    def records(self, name: str, last: int = 0) -> list[dict[str, Any]]:
        """All, or only the `last` so many."""
        return [json.loads(line) for line in self.lines[name][-last:]]

    def close(self) -> None:
        while self._trackers:
            self._trackers.pop().finish()


def _drop_after(step: int, path: Path) -> None:
    """Also drops a line that a crash cut short."""
    with path.open("rb") as old, replacing(path) as new:
        for line in old:
            try:
                if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                    new.write(line)
            except (ValueError, LookupError, TypeError):
                continue
