"""`score` on the model's own forward.

Rows are padded on the right, where a causal model can't see it, so each has the positions that it would have alone.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from _grpokern import UnsupportedError
from grpokern._base.checks import number
from grpokern._models.decoder import inner_model
from grpokern._score.packing import read_rows
from grpokern._score.result import Scores
from grpokern._score.score import check_temperature
from grpokern._score.tree import Ids
from grpokern.training._fallback.model import check_fits, rope_switch, takes, vocab_of


def stock_score(
    model: Any,
    prompt_ids: Sequence[Sequence[int]],
    completion_ids: Sequence[Sequence[int]],
    *,
    temperature: float = 1.0,
    entropy: bool = False,
    **others: Any,
) -> Scores:
    for name in (name for name, value in others.items() if name != "experts" or value is not None):
        raise UnsupportedError(f"{name} is not an option of score for a model that the engine refuses")
    temperature = number("temperature", temperature, 1e-30, 1e30)
    if torch.is_grad_enabled():
        check_temperature(temperature)
    model = inner_model(model)
    rows = _read(model, prompt_ids, completion_ids)

    tokens = 0
    results: list[list[Tensor]] = [[] for _ in rows]
    for side in _sides(rows, rope_switch(model)):
        inputs = [np.append(prompt, completion[:-1]) for prompt, completion in side.values()]
        tokens += len(inputs) * max(map(len, inputs))
        first = min(prompt.size for prompt, _ in side.values()) - 1
        for (index, (prompt, completion)), logits in zip(side.items(), _logits(model, inputs, first), strict=True):
            own, targets = logits[prompt.size - 1 - first :][: completion.size], torch.tensor(completion)
            # Computed again in the backward pass, so that only the logits are kept.
            arguments = own, targets.to(own.device), temperature, entropy
            results[index].append(checkpoint(_head, *arguments, use_reentrant=False, preserve_rng_state=False))

    values = pad_sequence(list(map(torch.cat, results)), batch_first=True)
    mask = np.arange(values.shape[1]) < np.array([[completion.size] for _, completion in rows])
    return Scores(
        logprobs=values[..., 0],
        entropy=values[..., 1] if entropy else None,
        mask=torch.from_numpy(mask).to(values.device),
        tokens=tokens,
    )


def _read(model: Any, prompt_ids: Any, completion_ids: Any) -> list[tuple[Ids, Ids]]:
    prompts = read_rows("prompt_ids", prompt_ids, vocab_of(model))
    completions = read_rows("completion_ids", completion_ids, vocab_of(model))
    if not prompts or len(prompts) != len(completions):
        raise ValueError(f"prompt_ids has {len(prompts)} rows and completion_ids has {len(completions)}")
    rows = list(zip(prompts, completions, strict=True))
    for index, (prompt, completion) in enumerate(rows):
        if not prompt.size:
            raise ValueError(f"prompt_ids[{index}] is empty: nothing would predict the completion's first token")
        check_fits(model, f"row {index}", prompt.size, completion.size)
    return rows


def _sides(rows: list[tuple[Ids, Ids]], switch: int) -> list[dict[int, tuple[Ids, Ids]]]:
    """By row: its tokens that follow at most `switch` others, and then its later ones. Each with all before it."""
    short, long = {}, {}
    for index, (prompt, completion) in enumerate(rows):
        if count := max(0, switch + 1 - prompt.size):
            short[index] = prompt, completion[:count]
        if not count or count < completion.size:
            long[index] = np.append(prompt, completion[:count]), completion[count:]
    return [side for side in (short, long) if side]


def _logits(model: Any, rows: list[Ids], first: int) -> Sequence[Tensor]:
    """Each row's, from the position `first` to the padded end."""
    longest = max(map(len, rows))
    # No mask hides the padding: that would rule out the fastest attention, and leave some queries with no key.
    ids = torch.from_numpy(np.stack([np.pad(row, (0, longest - row.size), "edge") for row in rows])).to(model.device)
    kept = longest - first
    known = {"attention_mask": torch.ones_like(ids), "logits_to_keep": kept}
    given = {name: value for name, value in known.items() if takes(model, name)}
    logits: Tensor = model(input_ids=ids, use_cache=False, return_dict=True, **given).logits
    return (logits if logits.shape[1] == kept else logits[:, first:]).unbind()


def _head(logits: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
    """[tokens, 1 or 2]: the log-prob, and the entropy."""
    logprobs = (logits.float() / temperature).log_softmax(1)
    columns = [logprobs.gather(1, targets[:, None])[:, 0]]
    if entropy:
        probs = logprobs.exp()
        columns.append(-(probs * logprobs.where(probs > 0, 0)).sum(1))  # a model may ban a token with -inf
    return torch.stack(columns, 1)
