"""A flag for each field of a `Config` or of a subclass, and files of settings."""

import argparse
import dataclasses
import difflib
import json
import re
import tomllib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from grpokern.training._config import DATA_DEFAULTS, LORA_RATE_FACTOR, TASK_DEFAULTS, Config
from grpokern.training._fields import Setting, as_json, choices_of, items_of, settings_of

C = TypeVar("C", bound=Config)


def add_flags(parser: argparse.ArgumentParser, config_class: type[Config] = Config, skip: Collection[str] = ()) -> None:
    """A flag that is not given leaves no attribute, so that a file's value can stand. `skip` may name `config`."""
    if "config" not in skip:
        parser.add_argument("--config", metavar="FILE", help="settings in TOML, YAML or JSON; flags override them")
    for setting in settings_of(config_class):
        if setting.name not in skip:
            flag = "--" + setting.name.replace("_", "-")
            parser.add_argument(flag, default=argparse.SUPPRESS, help=_help(setting), **_options(setting.kind))


def config_from(args: argparse.Namespace, config_class: type[C], skip: Collection[str] = ()) -> C:
    settings = [setting for setting in settings_of(config_class) if setting.name not in skip]
    names, file = [setting.name for setting in settings], getattr(args, "config", None)
    values = {} if file is None else _read(Path(file).expanduser(), names)
    values |= {name: value for name, value in vars(args).items() if name in names}
    if missing := [s.name for s in settings if s.default is dataclasses.MISSING and s.name not in values]:
        raise ValueError(f"these settings have no default, and must be given: {', '.join(missing)}")
    try:
        return config_class(**values)
    except TypeError as error:  # the user's to mend, so it needs no traceback
        raise ValueError(str(error)) from None


def _help(setting: Setting) -> str:
    meaning: str = setting.metadata.get("help", "")
    built_in = [
        f"{values[setting.name]} for {task}" for task, values in TASK_DEFAULTS.items() if setting.name in values
    ]
    if built_in and setting.default is None:
        lora = f"; {LORA_RATE_FACTOR} times that with LoRA" if setting.name == "learning_rate" else ""
        meaning += f" (default: {DATA_DEFAULTS.get(setting.name, 'none')}; {', '.join(built_in)}{lora})"
    elif not any(setting.default is blank for blank in (None, False, dataclasses.MISSING)) and setting.default != ():
        meaning += f" (default: {as_json(setting.name, setting.default)})"
    return meaning.strip().replace("%", "%%")


def _options(kind: Any) -> dict[str, Any]:
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if not (items := items_of(kind)):
        return _one_value(kind)
    if items[-1] is ...:
        return {"action": "append", **_one_value(items[0])}
    return {"nargs": len(items), **_one_value(items[0] if len(set(items)) == 1 else Any)}


def _one_value(kind: Any) -> dict[str, Any]:
    if choices := {str(choice): choice for choice in choices_of(kind)}:
        return {"type": lambda text: choices.get(text, text), "choices": list(choices.values())}
    if kind in (int, float):
        return {"type": kind, "metavar": "N" if kind is int else "X"}
    return {} if kind in (str, Path) else {"type": _json_or_text, "metavar": "JSON"}


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        if text.lstrip().startswith(("{", "[")):
            raise argparse.ArgumentTypeError(f"{text} is not JSON: {error}") from None
        return text


def _yaml(text: str) -> Any:
    import yaml  # type: ignore[import-untyped]

    loader: Any = type("Loader", (yaml.SafeLoader,), {})  # our own, so that other readers of YAML are left alone
    # YAML 1.1, which PyYAML reads, takes 1e-6 for a string.
    exponent = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
    loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, list("-+.0123456789"))
    try:
        return yaml.load(text, loader)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None


_READERS: dict[str, Callable[[str], Any]] = {".toml": tomllib.loads, ".yaml": _yaml, ".yml": _yaml, ".json": json.loads}


def _read(path: Path, names: list[str]) -> dict[str, Any]:
    if (reader := _READERS.get(path.suffix.lower())) is None:
        raise ValueError(f"config {path} must end in one of {', '.join(_READERS)}")
    try:
        stored = reader(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"config {path} cannot be read: {error}") from None
    if not isinstance(stored, dict):
        raise ValueError(f"config {path} must map settings to their values, but holds {stored!r:.80}")
    values = {str(key).replace("-", "_"): value for key, value in stored.items()}
    if len(values) < len(stored):
        raise ValueError(f"config {path} has a setting twice, once with - and once with _")

    def with_guess(key: str) -> str:
        return key + "".join(f" (did you mean {name}?)" for name in difflib.get_close_matches(key, names, 1))

    if unknown := [with_guess(key) for key in values if key not in names]:
        raise ValueError(f"config {path} has unknown settings: {', '.join(unknown)}")
    return values
