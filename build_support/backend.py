"""The PEP 517 back end: setuptools, plus NVIDIA's compiler wheels on a machine that needs them."""

from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

from build_support.toolkit import wheels_needed


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [*build_meta.get_requires_for_build_wheel(config_settings), *wheels_needed()]


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [*build_meta.get_requires_for_build_editable(config_settings), *wheels_needed()]
