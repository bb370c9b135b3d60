"""The last few saved models of a run, as `models/step-N`.

Each has a list of the files that the run wrote. A folder without it, or with any other file, is someone else's.
"""

import json
import re
import shutil
import warnings
from pathlib import Path
from typing import Any

from grpokern._base.atomic import writing
from grpokern.training._run.export import export

_LIST = ".kept.json"


def keep_model(models: Path, step: int, count: int, run: str, model: Any, tokenizer: Any) -> None:
    """Adds the model of `step`, and only then removes all but the last `count`. `run` tells runs apart."""

    def add_list(to: Path) -> None:
        (to / _LIST).write_text(json.dumps({"run": run, "name": folder.name, "files": _files(to)}))

    folder = models / f"step-{step}"
    if (folder.exists() or folder.is_symlink()) and not _is_ours(folder, run):
        warnings.warn(f"keep_models: {folder} is not as this run wrote it, and is left as it is", stacklevel=1)
        return
    with writing(models):
        models.mkdir(exist_ok=True)
    export(folder, model, tokenizer, add_list)

    ours = {}
    for path in list(models.iterdir()):
        if re.fullmatch(r"step-\d+\.partial", path.name):  # from a crash
            shutil.rmtree(path, ignore_errors=True)
        elif (found := re.fullmatch(r"step-(\d+)", path.name)) and int(found[1]) <= step and _is_ours(path, run):
            ours[int(found[1])] = path
    for old in sorted(ours)[:-count]:
        # Renamed first, so that a crash leaves no half of a model under its name.
        shutil.rmtree(ours[old].rename(ours[old].with_suffix(".partial")), ignore_errors=True)


def _files(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.name != _LIST)


def _is_ours(folder: Path, run: str) -> bool:
    try:
        listed = json.loads((folder / _LIST).read_bytes())
    except (OSError, ValueError):
        return False
    return not folder.is_symlink() and listed == {"run": run, "name": folder.name, "files": _files(folder)}
