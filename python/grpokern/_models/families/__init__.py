"""A file for each `model_type`, whose `FAMILY` describes it."""

from importlib import import_module
from pkgutil import walk_packages

from grpokern._models.description import Family

FAMILIES: dict[str, Family] = {
    found.name.rpartition(".")[2]: import_module(found.name).FAMILY
    for found in walk_packages(__path__, f"{__name__}.")
    if not found.ispkg
}
