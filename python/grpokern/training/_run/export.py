"""Writes a model and its tokenizer as a folder that `from_pretrained` opens."""

import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME, logging
from transformers.utils.hub import cached_file

from grpokern._base.atomic import replace_files
from grpokern._models.description import is_multimodal

_PROCESSOR = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def export(folder: Path, model: Any, tokenizer: Any, finish: Callable[[Path], None] | None = None) -> None:
    """Of a PEFT model, only the adapters. `finish` may add to the files before they are put in place."""

    def write(to: Path) -> None:
        _save(to, model, tokenizer)
        if finish:
            finish(to)

    # Or each checkpoint would leave a progress bar in the terminal.
    hook = logging.set_tqdm_hook(lambda bar, args, keywords: bar(*args, **keywords | {"disable": True}))
    try:
        replace_files(folder, write)
    finally:
        logging.set_tqdm_hook(hook)


def _save(folder: Path, model: Any, tokenizer: Any) -> None:
    tokenizer.save_pretrained(folder)
    if is_multimodal(model) and model.name_or_path:
        _copy_processor(model.name_or_path, folder)
    if hasattr(model, "peft_config"):
        model.save_pretrained(folder, save_embedding_layers=False)
        return
    # transformers loads generation settings that it refuses to save, such as a temperature without do_sample.
    settings, model.generation_config = model.generation_config, GenerationConfig()
    try:
        # With all weights in one file, replacing that takes the folder from one whole model to the next.
        model.save_pretrained(folder, max_shard_size=1 << 60)
    finally:
        model.generation_config = settings
    settings.to_json_file(folder / GENERATION_CONFIG_NAME, keys_to_pop=["compile_config"])


def _copy_processor(source: str, folder: Path) -> None:
    """So that the model still takes images. Loading a processor to save it would need torchvision."""
    for name in _PROCESSOR:
        try:
            found = cached_file(source, name)
        except OSError:  # the source has no such file, or is out of reach
            continue
        shutil.copyfile(str(found), folder / name)
    if not any((folder / name).exists() for name in _PROCESSOR):
        message = f"the saved model lacks the settings of a processor, which images need: {source} gave none"
        warnings.warn(message, stacklevel=1)
