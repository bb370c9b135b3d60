"""TRL's log-prob pass over padded batches, computed by `score`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from _grpokern import UnsupportedError
from grpokern._libraries import trl
from grpokern._models.decoder import describe
from grpokern._models.positions import for_lengths
from grpokern._models.sharding import agreed
from grpokern._patch.replay import Replay
from grpokern._score.score import score
from grpokern._score.tree import Ids

_AUX_LOSS = "compute_aux_loss"


class Scored(NamedTuple):
    """What the pass returns. Given in place of the model, it is returned as it is."""

    logprobs: Tensor
    entropy: Tensor | None
    aux_loss: Tensor | None = None


def _unpad(input_ids: Tensor, attention_mask: Tensor, width: int) -> tuple[list[Ids], list[Ids]]:
    """Goes by the mask alone: the pad token may be the EOS, or occur in the text."""
    ids, mask = torch.stack([input_ids, attention_mask.to(input_ids)]).cpu().numpy()
    split = ids.shape[1] - width
    starts = split - np.count_nonzero(mask[:, :split], axis=1)
    ends = split + np.count_nonzero(mask[:, split:], axis=1)
    columns = np.arange(ids.shape[1])
    if (starts == split).any() or (mask != ((starts[:, None] <= columns) & (columns < ends[:, None]))).any():
        raise UnsupportedError("attention_mask: a row is not a left-padded prompt and a right-padded completion")
    prompts = [row[start:split] for row, start in zip(ids, starts, strict=True)]
    return prompts, [row[split:end] for row, end in zip(ids, ends, strict=True)]


class Scorer:
    """Takes the place of one trainer's `_get_per_token_logps_and_entropies`."""

    def __init__(self, trainer: Any, fall_back: Callable[[UnsupportedError], None], replay: Replay | None) -> None:
        self.accelerator = trainer.accelerator
        self.temperature: float = trainer.temperature  # TRL's own head fixes it at construction too
        self.stock = getattr(trainer, trl.LOGPROBS)
        self.signature = inspect.signature(self.stock)
        self.fall_back, self.replay = fall_back, replay

    def __call__(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(model, Scored):
            model = self._run(model, *args, **kwargs)
        # TRL asks by the config alone, which for a dense model may be a mixture's.
        if kwargs.get(_AUX_LOSS) and isinstance(model, Scored) and model.aux_loss is None:
            return model._replace(aux_loss=model.logprobs.new_zeros(()))
        return model

    def _run(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        call = self.signature.bind(model, *args, **kwargs).arguments
        width = call["logits_to_keep"]
        try:
            with agreed(model):
                for name, value in call.items():
                    if name not in (*trl.LOGPROBS_ARGUMENTS, _AUX_LOSS) and value is not None and value is not False:
                        raise UnsupportedError(f"the log-prob pass was given {name}, which is not supported")
                prompts, completions = _unpad(call["input_ids"], call["attention_mask"], width)
                lengths = [len(p) + max(len(c) - 1, 0) for p, c in zip(prompts, completions, strict=True)]
                described = for_lengths(describe(model), max(lengths), min(lengths))
            step, entropy = call.get("batch_size") or len(prompts), bool(call.get("compute_entropy"))
            aux_loss = bool(call.get(_AUX_LOSS) and described.mixtures)
            parts = [
                self._score(model, prompts[at : at + step], completions[at : at + step], entropy, aux_loss)
                for at in range(0, len(prompts), step)
            ]
        except UnsupportedError as error:
            self.fall_back(error)
            parts = []
        # Not while the error lives: older torch keeps a checkpointed layer's hooks on until its traceback is freed.
        if not parts:
            return self.stock(model, *args, **kwargs)

        def joined(tensors: list[Tensor]) -> Tensor:
            return torch.cat([pad(tensor, (0, width - tensor.shape[1])) for tensor in tensors])

        entropies = [part.entropy for part in parts if part.entropy is not None]
        losses = [part.aux_loss for part in parts if part.aux_loss is not None]
        logprobs, mean_loss = joined([part.logprobs for part in parts]), torch.stack(losses).mean() if losses else None
        return Scored(logprobs, joined(entropies) if entropy else None, mean_loss)

    def _score(self, model: Any, prompts: Any, completions: Any, entropy: bool, aux_loss: bool) -> Scored:
        experts = self.replay.choices(model, prompts, completions) if self.replay else None
        with self.accelerator.autocast():
            scores = score(
                model,
                prompts,
                completions,
                temperature=self.temperature,
                entropy=entropy,
                experts=experts,
                aux_loss=aux_loss,
            )
        return Scored(scores.logprobs, scores.entropy, scores.aux_loss)
