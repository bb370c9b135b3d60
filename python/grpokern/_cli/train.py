"""`grpokern train`: one flag for each field of `Config`."""

import argparse

from grpokern.training import Config
from grpokern.training._flags import add_flags, config_from

SUMMARY = "train a model with Dr. GRPO"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)


def run(args: argparse.Namespace) -> None:
    config = config_from(args, Config)
    from grpokern.grpo import train  # loads torch, which --help and a bad setting should not wait for

    train(config)
