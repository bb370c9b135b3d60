"""`grpokern train`: one flag for each field of `Config`."""

import argparse
import dataclasses

from grpokern._config import DATA_DEFAULTS, Config, setting_type

SUMMARY = "train a model with Dr. GRPO"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for setting in dataclasses.fields(Config):
        flag, meaning, kind = "--" + setting.name.replace("_", "-"), setting.metadata["help"], setting_type(setting)
        if kind is bool:
            parser.add_argument(flag, action="store_true", help=meaning)
            continue
        if setting.name in DATA_DEFAULTS:
            built_in, usual = DATA_DEFAULTS[setting.name]
            meaning += f" (default: {usual}; {built_in} for arithmetic)"
        elif setting.default is not None:
            meaning += f" (default: {setting.default})"
        metavar = {int: "N", float: "X"}.get(kind)
        parser.add_argument(flag, type=kind, default=setting.default, metavar=metavar, help=meaning)


def run(args: argparse.Namespace) -> None:
    config = Config(**{setting.name: getattr(args, setting.name) for setting in dataclasses.fields(Config)})
    from grpokern.grpo import train  # loads torch, which --help and a bad setting should not wait for

    train(config)
