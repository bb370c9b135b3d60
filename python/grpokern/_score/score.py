"""`score`: differentiable log-probs of completions, with each distinct prompt computed once."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from _grpokern import UnsupportedError
from grpokern._base.checks import number
from grpokern._base.device import upload
from grpokern._libraries.kernels import make_differentiable
from grpokern._libraries.peft import adapter_state
from grpokern._libraries.torch import all_modules, compiled_module, is_linear_stock, output_hooks, was_never_written
from grpokern._models.altered import check_noiseless, ignores_values, own_class
from grpokern._models.decoder import check_device, check_positions, describe
from grpokern._models.description import Description
from grpokern._models.sharding import is_sharded
from grpokern._score.attention import packed_call
from grpokern._score.head import linear_head, wrapped_head
from grpokern._score.layer import lean_call
from grpokern._score.packing import pack, read_rows
from grpokern._score.result import Scores
from grpokern.ops._dualkv import Layout

_COLDEST_GRADIENT = 0.01  # below this, fp32 rounding of logits / temperature swamps the gradient
_head_lock = threading.Lock()
# Other threads' calls of the model find no targets here. And torch.compile would fix their size if it
# reached them through the module.
_this_thread = threading.local()


def check_temperature(temperature: float) -> None:
    if temperature < _COLDEST_GRADIENT:
        raise UnsupportedError(f"temperature must be at least {_COLDEST_GRADIENT} for a gradient, got {temperature}")


def check_model(model: Description, longest: int, *, training: bool = False) -> None:
    """Refuses a model whose own forward pass would compute something else on rows of `longest` tokens.

    With `training`, it is judged as it will be after `train()`.
    """
    check_positions(model, longest)
    attentions = (layer.attention for layer in model.layers)
    if any(attention.dropout and (training or attention.block.module.training) for attention in attentions):
        raise UnsupportedError("model: attention dropout is not supported. Call model.eval(), or set it to 0")
    check_noiseless(model.frame.embedding)
    for config in getattr(model.decoder, "peft_config", {}).values():
        if getattr(config, "alora_invocation_tokens", None):
            raise UnsupportedError("model: activated LoRA (alora_invocation_tokens) is not supported")
    for head in _heads(model):
        if not all(map(ignores_values, output_hooks(head))):
            name = model.name_of(head)
            raise UnsupportedError(f"model: {name} has a forward hook, and score() has no logits to give it")


def _heads(model: Description) -> list[Any]:
    """The head, and what it wraps if regional compilation has compiled it. The last one computes the logits."""
    head = model.frame.head.module
    return [head] if (inner := compiled_module(head)) is None else [head, inner]


@contextmanager
def _scoring_head(
    head: nn.Module,
    vocab: int,
    dtype: torch.dtype,
    targets: Tensor,
    temperature: float,
    entropy: bool,
    copies: list[tuple[Tensor, Tensor]],
) -> Iterator[None]:
    """Makes `head` return log-probs, and the entropy below them, in place of logits.

    That keeps the head inside the model's forward pass, where DDP and Accelerate's autocast expect it. What it returns,
    and a copy, go into `copies`.
    """
    with _head_lock:
        own_forward, forward = vars(head).get("forward"), head.forward
        plain = own_class(head, "Linear") is nn.Linear and own_forward is None and is_linear_stock()

        def scoring_forward(hidden: Tensor) -> Any:
            targets = getattr(_this_thread, "targets", None)
            if targets is None:
                return forward(hidden)
            if not torch.compiler.is_compiling():
                torch.clear_autocast_cache()  # the layers' 16-bit weights would sit under the head's peak
            if plain:
                assert isinstance(head, nn.Linear)
                results = linear_head(hidden.squeeze(0), head.weight, head.bias, targets, temperature)
            else:
                state = partial(adapter_state, head)
                results = wrapped_head(forward, state, vocab, hidden.squeeze(0).to(dtype), targets, temperature)
            stacked = torch.stack(results if entropy else results[:1])
            copies.append((stacked, stacked.detach().clone()))
            return stacked

        vars(scoring_forward)["grpokern_replaced"] = own_forward
        vars(head)["forward"], _this_thread.targets = scoring_forward, targets
        try:
            yield
        finally:
            del _this_thread.targets
            if own_forward is None:
                del vars(head)["forward"]
            else:
                vars(head)["forward"] = own_forward


def _is_unchanged(results: Tensor, returned: Tensor, copy: Tensor, *, tolerance: float, scale: float) -> bool:
    if results is returned and was_never_written(results):
        return True  # the usual case, with no wait for the device
    floor = 1e-7 / min(scale, 1)  # float16 loses values near 0, and more of them once they are scaled down
    return results.shape == copy.shape and torch.allclose(results.float(), copy, tolerance, floor, equal_nan=True)


def score(
    model: nn.Module,
    prompt_ids: Sequence[Sequence[int]],
    completion_ids: Sequence[Sequence[int]],
    *,
    temperature: float = 1.0,
    entropy: bool = False,
) -> Scores:
    """The log-prob of each completion token under softmax(logits / temperature), with gradients.

    `prompt_ids` and `completion_ids` hold one unpadded list of token ids per row, in any order. Equal
    prompts are computed once, and so are equal completions of one prompt. `model` is a Hugging Face
    model, which may be wrapped by PEFT, DDP or `torch.compile`. With `entropy`, the result also holds
    the entropy of the distribution that each token was drawn from.
    """
    temperature = number("temperature", temperature, 1e-30, 1e30)  # its inverse fits in fp32
    if torch.is_grad_enabled():
        check_temperature(temperature)
    described = describe(model)
    decoder, frame, vocab = described.decoder, described.frame, described.vocab
    if isinstance(model, nn.DataParallel):
        raise UnsupportedError("model: DataParallel cannot split a packed row. Use DistributedDataParallel")
    packed = pack(read_rows("prompt_ids", prompt_ids, vocab), read_rows("completion_ids", completion_ids, vocab))
    check_model(described, longest=int(packed.positions.max()) + 1)
    check_device(decoder.device, "it")

    mask = np.arange(packed.row_lengths.max()) < packed.row_lengths[:, None]
    arrays = packed.tokens, packed.positions, packed.predictors, packed.targets, packed.picks, np.flatnonzero(mask)
    joined = upload(torch.from_numpy(np.concatenate(arrays)), decoder.device)
    # Copies, since a compiled layer would guard on a view's place in its base.
    parts: Any = torch.split_with_sizes_copy(joined, [len(x) for x in arrays])  # type: ignore[func-returns-value]
    tokens, positions, predictors, targets, picks, places = parts
    sharded = is_sharded(model)
    keywords = packed_call(described, Layout(packed.lengths, packed.parents))
    lean = {} if sharded else lean_call(described, positions)  # FSDP2 casts each layer's inputs itself
    if torch.is_grad_enabled():
        make_differentiable(all_modules(frame.final_norm.module if lean else decoder))
    copies: list[tuple[Tensor, Tensor]] = []
    dtype = frame.final_norm.module.weight.dtype
    with _scoring_head(_heads(described)[-1], vocab, dtype, targets, temperature / frame.logit_scale, entropy, copies):
        results = model(
            input_ids=tokens[None],
            position_ids=positions[None],
            logits_to_keep=predictors,
            use_cache=False,
            return_dict=True,
            **keywords,
            **lean,
        ).logits
    if scaled := frame.logit_scale != 1:  # the head has applied that, and the model then scales what it returned
        results = results / frame.logit_scale
    tolerance = 2**-7 if sharded else 2**-21 if scaled else 0
    if len(copies) != 1 or not _is_unchanged(results, *copies[0], tolerance=tolerance, scale=frame.logit_scale):
        raise UnsupportedError("model: its forward skips its head or changes the logits after it, and score() has none")
    if tolerance:  # FSDP2 may round what a model returns to 16 bits, and its backward hooks hang on that tensor
        results = copies[0][1] + (results - results.detach())

    def by_row(values: Tensor) -> Tensor:
        return values.new_zeros(mask.size).index_copy(0, places, values[picks]).view(mask.shape)

    return Scores(
        logprobs=by_row(results[0]),
        entropy=by_row(results[1]) if entropy else None,
        mask=upload(torch.from_numpy(mask), results.device),
    )
