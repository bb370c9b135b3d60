"""`score`: differentiable log-probs of completions, with each distinct prefix computed once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from _grpokern import UnsupportedError
from grpokern._base.checks import integer, number
from grpokern._base.device import upload
from grpokern._libraries.torch import output_hooks
from grpokern._models.altered import check_noiseless, ignores_values
from grpokern._models.decoder import check_device, describe
from grpokern._models.description import Description
from grpokern._models.positions import for_lengths
from grpokern._models.sharding import is_sharded
from grpokern._score.delta import Levels
from grpokern._score.experts import Choices, Routing
from grpokern._score.heads.candidates import read_candidates
from grpokern._score.heads.head import Others
from grpokern._score.heads.scoring_head import heads, recovered, scoring_head
from grpokern._score.layer import Batch
from grpokern._score.packing import pack, read_rows
from grpokern._score.result import Scores
from grpokern._score.routing import route
from grpokern._score.shadows import shadows
from grpokern.ops._dualkv import Layout

_COLDEST_GRADIENT = 0.01  # below this, fp32 rounding of logits / temperature swamps the gradient


def check_temperature(temperature: float) -> None:
    if temperature < _COLDEST_GRADIENT:
        raise UnsupportedError(f"temperature must be at least {_COLDEST_GRADIENT} for a gradient, got {temperature}")


def check_model(model: Description, *, training: bool = False) -> None:
    """Refuses a model whose own forward pass would compute something else.

    With `training`, it is judged as it will be after `train()`.
    """
    if any(attention.dropout and (training or attention.block.module.training) for attention in model.attentions):
        raise UnsupportedError("model: attention dropout is not supported. Call model.eval(), or set it to 0")
    check_noiseless(model.frame.embedding)
    for config in getattr(model.decoder, "peft_config", {}).values():
        if getattr(config, "alora_invocation_tokens", None):
            raise UnsupportedError("model: activated LoRA (alora_invocation_tokens) is not supported")
    for head in heads(model):
        if not all(map(ignores_values, output_hooks(head))):
            name = model.name_of(head)
            raise UnsupportedError(f"model: {name} has a forward hook, and score() has no logits to give it")


def score(
    model: nn.Module,
    prompt_ids: Sequence[Sequence[int]],
    completion_ids: Sequence[Sequence[int]],
    *,
    temperature: float = 1.0,
    entropy: bool = False,
    top_k: int = 0,
    candidates: Tensor | NDArray[np.integer[Any]] | Sequence[Sequence[Sequence[int]]] | None = None,
    experts: Choices | None = None,
    aux_loss: bool = False,
) -> Scores:
    """The log-prob of each completion token under softmax(logits / temperature), with gradients.

    `prompt_ids` and `completion_ids` hold one unpadded list of token ids per row, in any order. Tokens
    with which several rows begin are computed once, in prompts and completions alike. `model` is a Hugging Face
    model, which may be wrapped by PEFT, DDP or `torch.compile`. With `entropy`, the result also holds
    the entropy of the distribution that each token was drawn from. From the same distribution, `top_k`
    gives the likeliest ids with their log-probs, and `candidates`, ids `[rows, longest completion, k]`,
    gives the log-probs of those ids.

    For a mixture of experts, `experts` takes a rollout's choices, which are then made again, and `aux_loss` gives the
    router's load-balancing loss over all tokens of these rows.
    """
    temperature = number("temperature", temperature, 1e-30, 1e30)  # its inverse fits in fp32
    if torch.is_grad_enabled():
        check_temperature(temperature)
    described = describe(model)
    decoder, frame, vocab = described.decoder, described.frame, described.vocab
    if isinstance(model, nn.DataParallel):
        raise UnsupportedError("model: DataParallel cannot split a packed row. Use DistributedDataParallel")
    top_k = integer("top_k", top_k, 0, vocab)
    rows = read_rows("prompt_ids", prompt_ids, vocab), read_rows("completion_ids", completion_ids, vocab)
    packed = pack(*rows, whole=aux_loss)
    described = for_lengths(described, int(packed.positions.max()) + 1, packed.shortest)
    check_model(described)
    check_device(decoder.device, "it")

    mask = np.arange(packed.row_lengths.max()) < packed.row_lengths[:, None]
    if candidates is not None:
        candidates = read_candidates(candidates, mask, vocab, decoder.device)
        packed = packed.with_own_targets()  # rows that share a token may differ in its candidates
    others = Others(top_k, candidates) if top_k or candidates is not None else None
    arrays = packed.tokens, packed.positions, packed.predictors, packed.targets, packed.picks, np.flatnonzero(mask)
    joined = upload(torch.from_numpy(np.concatenate(arrays)), decoder.device)
    # Copies, since a compiled layer would guard on a view's place in its base.
    parts: Any = torch.split_with_sizes_copy(joined, [len(x) for x in arrays])  # type: ignore[func-returns-value]
    tokens, positions, predictors, targets, picks, places = parts
    windows = {attention.window for attention in described.attentions}
    layouts = {window: Layout(packed.lengths, packed.parents, window=window) for window in windows}
    levels = Levels(packed.lengths, packed.parents, decoder.device) if described.deltas else None
    sharded, routing = is_sharded(model), Routing(described, packed, experts, decoder.device)
    with shadows() as shadow, scoring_head(described, targets, others, temperature, entropy, shadow) as answers:
        keywords = route(model, described, Batch(layouts, levels, positions, routing), shadow)
        results = model(
            input_ids=tokens[None],
            position_ids=positions[None],
            logits_to_keep=predictors,
            use_cache=False,
            return_dict=True,
            **keywords,
        ).logits
    results = recovered(results, answers, frame, sharded)

    def by_row(values: Tensor) -> Tensor:
        k = values.shape[1:]
        return values.new_zeros(mask.size, *k).index_copy(0, places, values[picks]).view(*mask.shape, *k)

    first, top_ids = 2 if entropy else 1, answers[0].top_ids
    return Scores(
        logprobs=by_row(results[0]),
        entropy=by_row(answers[0].watch(results[1])) if entropy else None,
        mask=upload(torch.from_numpy(mask), results.device),
        top_ids=by_row(top_ids) if top_k and top_ids is not None else None,
        top_logprobs=by_row(results[first : first + top_k].T) if top_k else None,
        candidate_logprobs=None if candidates is None else by_row(results[first + top_k :].T),
        tokens=len(packed.tokens),
        aux_loss=routing.finish(),
    )
