"""The fields of a `Config` or of a subclass: their types, and values checked against those."""

import dataclasses
import inspect
import json
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from enum import Enum
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, cast, get_args, get_origin, get_type_hints


class Setting(NamedTuple):
    name: str
    kind: Any  # without its `| None`
    optional: bool
    default: Any  # dataclasses.MISSING if it has none
    metadata: Mapping[str, Any]


def settings_of(config_class: Any) -> tuple[Setting, ...]:
    """A field that a subclass declares again, to change its default, keeps its help and its limits."""
    metadata: dict[str, dict[str, Any]] = {}
    for base in reversed(config_class.__mro__):
        own = vars(base).get("__dataclass_fields__")
        for name, field in (own or {}).items():
            metadata[name] = metadata.get(name, {}) | dict(field.metadata)
        names = [name for name, hint in inspect.get_annotations(base).items() if "ClassVar" not in str(hint)]
        if own is None and names and hasattr(base, "__dataclass_fields__"):
            warnings.warn(
                f"{base.__name__} lacks @dataclass(frozen=True), so what it declares is no setting: {', '.join(names)}",
                stacklevel=1,
            )
    hints, settings = get_type_hints(config_class), []
    for field in dataclasses.fields(config_class):
        if field.init:
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            kinds = _members(hints[field.name])
            others = [kind for kind in kinds if kind is not NoneType]
            kind = others[0] if len(others) == 1 else hints[field.name]
            optional = NoneType in kinds or default is None
            settings.append(Setting(field.name, kind, optional, default, metadata[field.name]))
    return tuple(settings)


def _members(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def choices_of(kind: Any) -> list[Any]:
    """The values of a Literal or an Enum, and none for any other type."""
    if isinstance(kind, type) and issubclass(kind, Enum):
        return [member.value for member in kind]
    return list(get_args(kind)) if get_origin(kind) is Literal else []


def items_of(kind: Any) -> tuple[Any, ...]:
    """`(X, ...)` for a sequence of any length, a type a place for a fixed tuple, and `()` for what is no sequence."""
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin is tuple and arguments:
        return arguments
    return (*(arguments or [Any]), ...) if origin in (tuple, list, Sequence) else ()


def checked(name: str, value: Any, kind: Any) -> Any:
    """`value` as a plain `kind`, so that it equals what a file gives back. Of other types, it is left as it is."""
    if choices := choices_of(kind):
        if (value.value if isinstance(value, Enum) else value) not in choices:
            raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
        return value if get_origin(kind) is Literal else kind(value)
    if items := items_of(kind):
        return _checked_sequence(name, value, kind, items)
    if (get_origin(kind) or kind) in (dict, Mapping):
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise TypeError(f"{name} must map names to values, not {value!r}")
        return as_json(name, dict(value))
    if kind not in (bool, int, float, str, Path):
        return value
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    accepted: type = {int: Integral, float: Real, Path: str}.get(kind, kind)
    if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
        raise TypeError(f"{name} must be of type {kind.__name__}, not {value!r}")
    if kind is float and math.isnan(cast(float, value)):
        raise ValueError(f"{name} must be a finite number, not nan")
    return kind(value)


def _checked_sequence(name: str, value: Any, kind: Any, items: tuple[Any, ...]) -> Any:
    value = [value] if isinstance(value, str) and items == (str, ...) else value
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise TypeError(f"{name} must be a list, not {value!r}")
    items = items[:1] * len(value) if items[-1] is ... else items
    if len(value) != len(items):
        raise ValueError(f"{name} must have {len(items)} items, not {value!r}")
    values = [checked(name, item, item_kind) for item, item_kind in zip(value, items, strict=True)]
    return values if (get_origin(kind) or kind) is list else tuple(values)


def as_json(name: str, value: Any) -> Any:
    """What a JSON file would give back."""

    def plain(item: Any) -> Any:
        return item.value if isinstance(item, Enum) else os.fspath(item)

    try:
        return json.loads(json.dumps(value, default=plain))
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a value that JSON can store, not {value!r}") from None


def json_settings(config: Any) -> dict[str, Any]:
    return {setting.name: as_json(setting.name, getattr(config, setting.name)) for setting in settings_of(type(config))}
