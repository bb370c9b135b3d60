"""Sends one call of a model through the training pass, for each layer that it can stand for.

The model is still called, so the hooks of DDP, FSDP2 and autocast run around it and around each layer. The pass travels
with the call as a keyword, and calls without that keyword run the stock layers.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from _grpokern import UnsupportedError
from grpokern._libraries.bitsandbytes import MAY_REPACK, is_linear_4bit
from grpokern._libraries.kernels import make_differentiable
from grpokern._libraries.torch import (
    COMPILED_CALL,
    all_modules,
    checkpointed_module,
    children,
    compiled_module,
)
from grpokern._libraries.transformers import CHECKPOINT_FUNCTION
from grpokern._models.description import Description, Experts
from grpokern._models.trained import TrainedLayer, Unfit, trained_layers
from grpokern._score.attention import route_attention
from grpokern._score.layer import Batch, Pass
from grpokern._score.shadows import Shadow

_KEYWORD = "grpokern_pass"


def route(model: nn.Module, described: Description, batch: Batch, shadow: Shadow) -> dict[str, Any]:
    """The keywords for the call."""
    device = batch.positions.device
    # A 4D mask is passed on as it is, so no [T, T] mask is built. This one fits no attention scores: a layer that
    # missed the layout fails, where it would otherwise let completions see each other.
    mask = torch.empty(1, 1, 0, 0, dtype=torch.bool, device=device)
    keywords: dict[str, Any] = {"attention_mask": mask, "grpokern_layouts": batch.layouts}
    if described.mixtures:  # its config may ask for the auxiliary loss, which would read that mask
        keywords["output_router_logits"] = False
    if device.type == "cpu":
        for linear in filter(is_linear_4bit, all_modules(model)):
            shadow(linear, MAY_REPACK, False)
    _ready_modules([described.frame.final_norm.module])
    choices = trained_layers(model, described, device, torch.is_autocast_enabled(device.type))
    if batch.routing.is_used:
        choices = iter(with_experts_on_the_pass(described, list(choices)))
    layers = _Layers(described, choices, shadow)
    if not layers.take_next():
        return keywords
    for module in _around_layers(model, described):
        _run_eagerly(module, shadow)
    return keywords | {_KEYWORD: Pass(described, batch)}


def with_experts_on_the_pass(model: Description, choices: list[TrainedLayer | Unfit]) -> list[TrainedLayer | Unfit]:
    for layer, choice in zip(model.layers, choices, strict=False):
        if isinstance(choice, Unfit) and isinstance(layer.mlp, Experts):
            raise UnsupportedError(
                "model: a layer with experts runs its own code, so their choices can be neither replayed nor counted: "
                + choice.reason(model)
            )
    return choices


def _ready_modules(modules: list[nn.Module]) -> None:
    if torch.is_grad_enabled():
        make_differentiable(part for module in modules for part in all_modules(module))


def _around_layers(model: nn.Module, described: Description) -> list[nn.Module]:
    modules = [model]
    for module in modules:
        modules += [part for part in children(module).values() if part not in (None, described.frame.layers)]
    return modules


class _Layers:
    """Readies the layers in order, each while the GPU works on the one before it."""

    def __init__(self, model: Description, choices: Iterator[TrainedLayer | Unfit], shadow: Shadow) -> None:
        self._model, self._shadow = model, shadow
        self._left = enumerate(zip(model.frame.layers, choices, strict=False))
        self._on_modules: set[int] = set()
        self._dtype: torch.dtype | None = None  # of the residual, as the model's own modules have it

    def take_next(self) -> bool:
        """Up to the next that the pass runs, if there is one."""
        for index, (outer, layer) in self._left:
            if isinstance(layer, TrainedLayer):
                if layer.attention is None or layer.mlp is None:
                    _ready_modules([outer])
                _take_over(outer, layer.described.module, partial(self._run, layer, index), self._shadow)
                return True
            if not self._on_modules:
                route_attention(self._model)
            self._on_modules.add(index)
            _ready_modules([outer])
        return False

    def _run(self, layer: TrainedLayer, index: int, hidden_states: Tensor, *_: Any, **kwargs: Any) -> Tensor:
        self._dtype = self._dtype or hidden_states.dtype
        out: Tensor = kwargs[_KEYWORD].run(layer, index, hidden_states, self._dtype)
        self.take_next()
        return out.to(self._dtype) if index + 1 in self._on_modules else out


def _run_eagerly(module: nn.Module, shadow: Shadow) -> None:
    """A compiler has nothing to gain on the pass, and can't trace it."""
    if vars(module).get(COMPILED_CALL) is not None:
        shadow(module, COMPILED_CALL, None)
    if (inner := compiled_module(module)) is not None:
        shadow(module, "forward", lambda *args, **kwargs: inner(*args, **kwargs))


def _take_over(outer: nn.Module, module: nn.Module, run: Callable[..., Tensor], shadow: Shadow) -> None:
    while True:  # the pass does its own checkpointing, and nothing may replay the layer once this call is over
        _run_eagerly(outer, shadow)
        if (inner := checkpointed_module(outer)) is not None:
            shadow(outer, "forward", _either(inner, outer.forward))
        if outer is module:
            break
        (outer,) = children(outer).values()
    shadow(module, "forward", _either(run, module.forward))
    if (stock := vars(module).get(CHECKPOINT_FUNCTION)) is not None:

        def checkpoint(function: Any, *args: Any, **kwargs: Any) -> Any:
            return (
                function(*args) if _KEYWORD in getattr(function, "keywords", ()) else stock(function, *args, **kwargs)
            )

        shadow(module, CHECKPOINT_FUNCTION, checkpoint)


def _either(ours: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (ours if _KEYWORD in kwargs else stock)(*args, **kwargs)
