"""A file for each `model_type`, whose `FAMILY` describes it."""

from importlib import import_module
from pkgutil import iter_modules

from grpokern._models.description import Family

FAMILIES: dict[str, Family] = {
    found.name: import_module(f"{__name__}.{found.name}").FAMILY for found in iter_modules(__path__)
}
