"""`run.json`: the settings that a run was made with, and whether others may continue it."""

import dataclasses
import json
import warnings
from datetime import datetime
from pathlib import Path
from typing import Any

from grpokern._base.atomic import replacing
from grpokern.training._config import Config
from grpokern.training._fields import as_json, json_settings, settings_of

# Format 1 had fewer settings, no digest of the problems and no LoRA. It reads as format 2 with their defaults.
# A reader of format 2 passes over settings that it doesn't know, so a run that depends on one has format 3.
_FORMAT = 3
_SINCE_3 = {"warmup_steps", "lr_schedule", "weight_decay", "max_grad_norm", "clip_low", "clip_high", "mini_batches"}
_SINCE_3 |= {"dynamic_sampling", "max_sampling_rounds", "top_p", "stop", "chat_template_kwargs"}
_SINCE_3 |= {"environment", "tools", "max_turns", "max_turn_tokens", "load_in_4bit"}
# These change how far or how fast a run goes or what it reports, and not what a step computes.
_MAY_CHANGE = {"out", "resume", "steps", "save_every", "micro_batch_tokens", "compile", "device", "keep_models"}
_MAY_CHANGE |= {"gradient_checkpointing", "eval_every", "eval_samples", "eval_temperature", "log_samples", "report_to"}
_MAY_CHANGE |= {"offload_checkpoints", "tool_timeout", "parallel_episodes"}


def write_settings(path: Path, config: Config, problems: str, began: datetime) -> None:
    settings, usual = json_settings(config), json_settings(Config())
    newer = settings.keys() != usual.keys() or any(settings[name] != usual[name] for name in _SINCE_3)
    stored = {"format": _FORMAT if newer else 2, "config": settings, "problems": problems, "began": began.isoformat()}
    with replacing(path) as file:
        file.write(json.dumps(stored, indent=2).encode())


def read_settings(path: Path) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        # Folders with no such entry had their prompts made when this file was last written.
        began = datetime.fromtimestamp(path.stat().st_mtime)
        began = datetime.fromisoformat(stored["began"]) if "began" in stored else began
    except (ValueError, TypeError) as error:
        raise ValueError(f"resume: {path} is damaged: {error}") from None
    check_format(path, stored, _FORMAT)
    if not isinstance(stored.get("config"), dict):
        raise ValueError(f"resume: {path} is damaged: it has no settings")
    return stored | {"config": json_settings(Config()) | stored["config"], "began": began}


def check_format(path: Path, stored: Any, newest: int) -> None:
    found = stored.get("format") if isinstance(stored, dict) else None
    if found not in range(1, newest + 1):
        raise ValueError(f"resume: {path} has format {found}, and this version of grpokern reads 1 to {newest}")


def check_same_settings(folder: Path, stored: dict[str, Any], config: Config) -> None:
    """A subclass's new field may join a run at its default. Only its author knows what that changes, so it warns."""
    now, changes, added = json_settings(config), [], []
    for setting in settings_of(type(config)):
        name, value = setting.name, now[setting.name]
        if name in stored:
            if name not in _MAY_CHANGE and not _same(stored[name], value):
                changes.append(f"{name} was {stored[name]!r} and is now {value!r}")
        elif setting.default is not dataclasses.MISSING and _same(as_json(name, setting.default), value):
            added.append(f"{name} = {value!r}")
        else:
            changes.append(f"{name} was not a setting and is now {value!r}, which is not its default")
    changes += [f"{name} was {value!r} and is no longer a setting" for name, value in stored.items() if name not in now]
    if stored["lr_schedule"] != "constant" and stored["steps"] != config.steps:
        changes.append(f"steps was {stored['steps']} and is now {config.steps}, but lr_schedule decays over it")
    if changes:
        raise ValueError(f"resume needs the settings of the run in {folder}: {'; '.join(changes)}")
    if added:
        warnings.warn(f"the run in {folder} began without these settings: {', '.join(added)}", stacklevel=1)


def _same(first: Any, second: Any) -> bool:
    """By their text, since 0 == False and a chat template can tell them apart."""
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)
