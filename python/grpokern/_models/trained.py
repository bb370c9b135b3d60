"""A layer as the training pass takes it: which modules hold its parameters, or why the pass can't stand for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import nn

import _grpokern
from grpokern._libraries import peft
from grpokern._libraries.bitsandbytes import compute_dtype, is_linear_4bit
from grpokern._libraries.kernels import FUNCTIONS
from grpokern._libraries.torch import (
    all_modules,
    checkpointed_module,
    children,
    has_global_hooks,
    member,
    not_bare,
    unwrap,
)
from grpokern._libraries.transformers import ROTATE, offloads_checkpoints, source_of
from grpokern._models.altered import (
    check_convolution,
    is_gelu,
    is_library_code,
    is_silu,
    is_stock,
    own_class,
    why_it_may_interfere,
    why_it_must_run,
)
from grpokern._models.description import MLP, Attention, Block, Delta, Description, Experts, Layer, Norm
from grpokern._models.quantised import why_unreadable

_TENSORS = (nn.Parameter, torch.Tensor)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Unfit(Exception):
    """`text` has {} for the name of `module`, which is slow to find and seldom wanted."""

    def __init__(self, module: Any, text: str) -> None:
        self.module, self.text = module, text

    def reason(self, model: Description) -> str:
        is_inside = any(module is self.module for module in model.decoder.modules())
        return self.text.replace("{}", model.name_of(self.module) if is_inside else "the model")


# Plain tuples, since each call makes hundreds.
Adapter = tuple[Any, Any, float, float]  # two Linears, the scale and the rate of dropout
Matrix = tuple[Any, tuple[Adapter, ...]]  # a Linear and its adapters


class TrainedBlock(NamedTuple):
    norm: Norm
    inputs: Sequence[Matrix]
    output: Matrix
    residual_scale: float
    after: Norm | None


class TrainedLayer(NamedTuple):
    """It names modules and not tensors, since FSDP2 puts those in place only as the layer is called."""

    described: Layer
    attention: TrainedBlock | None  # or the gated delta rule runs between the layer's own projections
    mlp: TrainedBlock | None  # or it has experts, or else, in such a layer, its own modules run
    head_norms: Sequence[Norm]  # of q and k, or none
    gelu: bool  # or else SiLU
    checkpoints: bool
    offloads: bool  # its checkpoint


def trained_layers(
    wrapped: nn.Module, model: Description, device: torch.device, autocast: bool
) -> Iterator[TrainedLayer | Unfit]:
    """Each is looked at only when it is asked for, so that a GPU can work on the ones before it meanwhile.

    But a recurrent layer's own code would carry one row's state into the next. If one is unfit, this raises at once.
    """
    layers = _look_at_each(wrapped, model, device, autocast)
    if not model.deltas:
        return layers
    for delta in model.deltas:
        check_convolution(model, delta)
    found = list(layers)
    for layer, unfit in zip(model.layers, found, strict=True):
        if isinstance(layer.mixer, Delta) and isinstance(unfit, Unfit):
            raise _grpokern.UnsupportedError(
                f"model: {unfit.reason(model)}, so its recurrent layers can't take packed rows"
            )
    return iter(found)


def _look_at_each(
    wrapped: nn.Module, model: Description, device: torch.device, autocast: bool
) -> Iterator[TrainedLayer | Unfit]:
    unfit = _why_not_around(wrapped, model) or _why_not_within(model)
    for outer, layer in zip(model.frame.layers, model.layers, strict=False):
        try:
            found = unfit or _Reader(model, outer, layer, autocast).layer(device)
        except Unfit as error:
            found = Unfit(error.module, error.text)  # without the traceback, which would hold the model
        yield found


def _path_to(goal: nn.Module, module: nn.Module) -> list[nn.Module]:
    """The modules that hold `goal`, outermost first."""
    parts = [part for part in children(module).values() if part is not None]
    if goal in parts:
        return [module]
    return next(([module, *path] for part in parts if (path := _path_to(goal, part))), [])


def _why_not_around(wrapped: nn.Module, model: Description) -> Unfit | None:
    """The pass reads a layer just before its turn, and is there for one call. Other code might upset either."""
    path = _path_to(model.frame.layers, wrapped)
    for module, names in (model.decoder, model.family.decoders), (path[-1], [model.family.name("Model")]):
        if not any(is_stock(module, name) for name in names):
            return Unfit(module, "{} has a forward of its own")
    return next((Unfit(module, text) for module in path if (text := why_it_may_interfere(module))), None)


def _why_not_within(model: Description) -> Unfit | None:
    if has_global_hooks():
        return Unfit(model.decoder, "there is a hook on all modules")
    for kind in nn.Linear, nn.Dropout, nn.Identity:
        if not is_library_code(kind.forward):
            return Unfit(model.decoder, f"the forward of nn.{kind.__name__} was replaced")
    if model.frame.rope is None:
        return None
    rope = unwrap(model.frame.rope)
    learns = any(table.requires_grad for table in (*rope.parameters(), *rope.buffers()))
    if not is_stock(rope, model.family.name("RotaryEmbedding")) or learns:
        return Unfit(rope, "{} is not transformers' own fixed RoPE")
    if not is_library_code(source_of(type(rope)).get(ROTATE)):
        return Unfit(rope, f"transformers' {ROTATE} was replaced")
    return next((Unfit(part, text) for part in (model.frame.rope, rope) if (text := why_it_must_run(part))), None)


def _require(is_plain: bool, module: Any) -> None:
    if not is_plain:
        raise Unfit(module, f"{{}} is a {type(module).__module__}.{type(module).__name__}")


class _Reader:
    def __init__(self, model: Description, outer: Any, layer: Layer, autocast: bool) -> None:
        self._layer, self._name, self._autocast = layer, model.family.name, autocast
        self._width = model.width
        self._skipped: list[Any] = []  # the modules that a stock layer would call, and the pass won't
        self._wrappers = [] if outer is layer.module else _path_to(layer.module, outer)
        self._in_checkpoint = _has_checkpoint(self._wrappers)
        self._stock_lora: type | None = None
        self._sizes = 0  # the matrices', all in one by bitwise or

    def layer(self, device: torch.device) -> TrainedLayer:
        layer, name = self._layer, self._name
        module, mixer = layer.module, layer.mixer
        if (
            layer.token_gate
            or layer.output_scale is not None
            or (isinstance(mixer, Attention) and (mixer.v_norm or mixer.borrows))
        ):
            raise Unfit(module, "the training pass lacks some of the arithmetic of {}")
        if own_class(module, name("DecoderLayer")).__name__ != name("DecoderLayer") or "forward" in vars(module):
            raise Unfit(module, "{} has code of its own")
        for part in *self._wrappers, module:
            if checkpointed_module(part) is None and (text := why_it_may_interfere(part)):
                raise Unfit(part, text)
        _require(is_stock(module, name("DecoderLayer")), module)  # its other hooks will run
        switched_on = module.gradient_checkpointing and module.training
        offloads = switched_on and offloads_checkpoints(module)
        attention, mlp, head_norms = None, None, []
        if isinstance(mixer, Delta):
            self._check_delta(mixer)
            with suppress(Unfit) if isinstance(layer.mlp, MLP) else nullcontext():
                mlp = self._mlp(device)
        else:
            self._skip(module)
            self._skip(self._container(mixer.block.module, "Attention"))
            attention = self._block(mixer.block)
            head_norms = [self._norm(norm) for norm in (mixer.q_norm, mixer.k_norm) if norm is not None]
            mlp = self._mlp(device)
            if len(head_norms) == 1 or len({norm.eps for norm in head_norms}) > 1:
                raise Unfit(mixer.block.module, "the norms of q and k in {} differ")
        gelu = not is_silu(layer.mlp.activation)
        return TrainedLayer(layer, attention, mlp, head_norms, gelu, switched_on or self._in_checkpoint, offloads)

    def _check_delta(self, delta: Delta) -> None:
        """Its projections and its norm are called, so only the rest must be plain."""
        self._skipped += self._container(delta.block.module, "GatedDeltaNet"), delta.convolution
        self._check_skipped()
        self._skipped += self._layer.mlp.block.module, self._layer.mlp.block.norm.module

    def _mlp(self, device: torch.device) -> TrainedBlock | None:
        """It comes last, and makes the checks of all that has been read."""
        mlp = self._layer.mlp
        block = self._dense(mlp) if isinstance(mlp, MLP) else None
        if isinstance(mlp, Experts):  # its parts are called, but of the router's results only the logits are used
            self._container(mlp.block.module, "SparseMoeBlock")
            self._skipped += mlp.router, self._container(peft.beneath_adapters(mlp.router), "TopKRouter")
        self._check_skipped()
        if device.type == "cuda" and self._sizes % _grpokern.WIDTH_STEP:
            raise Unfit(self._layer.module, f"{{}} has a width that is no multiple of {_grpokern.WIDTH_STEP}")
        if device.type == "cuda" and self._width > _grpokern.MAX_WIDTH:
            raise Unfit(self._layer.module, f"the hidden size is over {_grpokern.MAX_WIDTH}")
        return block

    def _dense(self, mlp: MLP) -> TrainedBlock:
        self._skip(self._container(mlp.block.module, "MLP"))
        if not is_silu(mlp.activation) and not is_gelu(mlp.activation):
            raise Unfit(mlp.block.module, "the activation of {} is neither SiLU nor GELU by tanh")
        if isinstance(mlp.activation, nn.Module):
            self._inside(mlp.activation, unwrap)
        return self._block(mlp.block)

    def _container(self, module: Any, kind: str) -> Any:
        inner = self._inside(module, unwrap)
        _require(is_stock(inner, self._name(kind)), module)
        return inner

    def _skip(self, parent: nn.Module) -> None:
        self._skipped += [part for part in children(parent).values() if part is not None]

    def _check_skipped(self) -> None:
        for part in not_bare(self._skipped, FUNCTIONS):
            if text := why_it_must_run(part):
                raise Unfit(part, text)

    def _inside(self, module: Any, look: Callable[[Any], Any]) -> Any:
        _require(isinstance(module, nn.Module), module)
        if (inner := look(module)) is not module:
            modules = all_modules(module)
            self._skipped += modules
            self._in_checkpoint |= _has_checkpoint(modules)
        return inner

    def _norm(self, norm: Norm) -> Norm:
        module = self._inside(norm.module, peft.active_module)
        _require(is_stock(module, self._name("RMSNorm")), module)
        _weight_of(module, 1)
        return Norm(module, norm.eps, norm.from_one)

    def _block(self, block: Block) -> TrainedBlock:
        linears = block.inputs if block.inputs[0].rows is None else block.inputs[:1]  # the rows of one matrix
        inputs, output = [self._matrix(part.module) for part in linears], self._matrix(block.output.module)
        if max(sum([len(adapters) for _, adapters in inputs]), len(output[1])) > _grpokern.MOST_ADAPTERS:
            raise Unfit(block.module, f"over {_grpokern.MOST_ADAPTERS} adapters share an input in {{}}")
        if any(is_linear_4bit(linear) for linear, _ in inputs):
            dense = {computes_in(linear) for linear, _ in inputs if not is_linear_4bit(linear)}
            if torch.float32 in dense and (self._autocast or computes_in(output[0]) != torch.float32):
                raise Unfit(block.module, "{} has both quantised and fp32 matrices")
        after = self._norm(block.after) if block.after else None
        return TrainedBlock(self._norm(block.norm), inputs, output, block.residual_scale, after)

    def _matrix(self, module: Any) -> Matrix:
        if type(module) is nn.Linear:
            rows, columns = _weight_of(module, 2).shape
            self._sizes |= rows | columns
            return module, ()
        if is_linear_4bit(module):
            if text := why_unreadable(module):
                raise Unfit(module, text)
            self._sizes |= module.out_features
            return module, ()
        if type(module) is not self._stock_lora:
            if not peft.is_lora_linear(module):
                inner = self._inside(module, peft.active_module)
                _require(inner is not module, module)
                return self._matrix(inner)
            if not peft.is_lora_stock(module):
                raise Unfit(module, "the forward of PEFT's LoRA layer was replaced")
            self._stock_lora = type(module)
        if peft.will_unmerge(module):
            raise Unfit(module, "{} has an adapter that is merged and disabled")
        base, terms = peft.lora_terms(module)
        self._skipped.append(base)
        linear, adapters = self._matrix(base)
        for a, b, scale, variant, dropout in terms:
            if variant is not None:
                raise Unfit(module, f"{{}} uses {type(variant).__name__}")
            drops = type(dropout) is nn.Dropout
            is_usual = type(a) is type(b) is nn.Linear and (drops or type(dropout) is nn.Identity)
            if not is_usual or member(a, "bias") is not None or isinstance(scale, torch.Tensor):
                raise Unfit(module, "an adapter of {} is not made of PEFT's usual parts")
            dtypes = _weight_of(a, 2).dtype, _weight_of(b, 2).dtype
            # Its gradients would underflow between the two matrices, where PEFT's own code has fp32.
            if not self._autocast and torch.float32 in dtypes and computes_in(linear) == torch.float16:
                raise Unfit(module, "{} has an fp32 adapter on float16 weights, without autocast")
            self._skipped += a, b, dropout
            adapters += ((a, b, scale, dropout.p if drops and dropout.training else 0.0),)
        return linear, adapters


def computes_in(linear: Any) -> torch.dtype:
    """Without autocast."""
    dtype: torch.dtype = compute_dtype(linear) if is_linear_4bit(linear) else member(linear, "weight").dtype
    return dtype


def _has_checkpoint(modules: list[nn.Module]) -> bool:
    return any(checkpointed_module(module) is not None for module in modules)


def _weight_of(module: Any, axes: int) -> Any:
    weight = member(module, "weight")
    is_plain = type(weight) in _TENSORS or hasattr(weight, "placements")  # FSDP2 will gather it
    if not is_plain or weight.dtype not in _FLOATS or weight.layout is not torch.strided or weight.ndim != axes:
        raise Unfit(module, "the weight of {} is not a dense tensor of 16 or 32 bits")
    return weight
