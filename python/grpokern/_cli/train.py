"""`grpokern train`: one flag for each field of `Config`."""

import argparse
import dataclasses
from collections.abc import Collection

from grpokern.training._config import DATA_DEFAULTS, LORA_RATE_FACTOR, Config, setting_type

SUMMARY = "train a model with Dr. GRPO"


def add_arguments(parser: argparse.ArgumentParser, skip: Collection[str] = ()) -> None:
    for setting in dataclasses.fields(Config):
        if setting.name in skip:
            continue
        flag, meaning, kind = "--" + setting.name.replace("_", "-"), setting.metadata["help"], setting_type(setting)
        if kind is bool:
            parser.add_argument(flag, action="store_true", help=meaning)
            continue
        if setting.name in DATA_DEFAULTS:
            built_in, usual = DATA_DEFAULTS[setting.name]
            lora = f"; {LORA_RATE_FACTOR} times that with LoRA" if setting.name == "learning_rate" else ""
            meaning += f" (default: {usual}; {built_in} for arithmetic{lora})"
        elif setting.default is not None:
            meaning += f" (default: {setting.default})"
        metavar = {int: "N", float: "X"}.get(kind)
        parser.add_argument(flag, type=kind, default=setting.default, metavar=metavar, help=meaning)


def config_from(args: argparse.Namespace, skip: Collection[str] = ()) -> Config:
    return Config(**{s.name: getattr(args, s.name) for s in dataclasses.fields(Config) if s.name not in skip})


def run(args: argparse.Namespace) -> None:
    config = config_from(args)
    from grpokern.grpo import train  # loads torch, which --help and a bad setting should not wait for

    train(config)
