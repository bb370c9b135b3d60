"""What a decoder computes: its live modules, and each layer's own values.

A family's file fills this in. The engine, `score`, the profiler, the tuner and the memory estimates know a model only
through it. A module is given as it is found, wrappers and adapters included. A part that someone has taken out is None:
the engine then refuses the model, and `score` runs the model's own layer code.
"""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from grpokern._libraries.peft import beneath_adapters


def text_config(model: Any) -> Any:
    """A multimodal model keeps its language model's apart."""
    config = getattr(model, "config", None)
    return getattr(config, "text_config", None) or config


def is_multimodal(model: Any) -> bool:
    return bool({"vision_config", "audio_config"} & set(model.config.sub_configs))


def shape_of(linear: Any) -> Sequence[int]:
    """A quantised layer's weight has another."""
    weight = linear.weight
    return (linear.out_features, linear.in_features) if hasattr(weight, "quant_state") else weight.shape


class Linear(NamedTuple):
    module: Any
    rows: slice | None = None  # of a matrix that holds several

    @property
    def outputs(self) -> int:
        return len(range(shape_of(self.module)[0])[self.rows or slice(None)])


class Norm(NamedTuple):
    """An RMS norm, whose gain is the module's `weight`, or 1 + that."""

    module: Any
    eps: float
    from_one: bool = False


class Block(NamedTuple):
    """residual += residual_scale * after(output(f(inputs(norm(residual))))), where f mixes tokens or gates."""

    module: Any  # that holds the projections
    norm: Norm
    inputs: tuple[Linear, ...]
    output: Linear
    residual_scale: float
    after: Norm | None = None


class Attention(NamedTuple):
    """Causal and grouped-query. Its block's inputs are q, k and v.

    With q alone, it borrows the keys and values of the last layer before it that has some, and the same window.
    """

    block: Block
    head_dim: int
    scale: float
    q_norm: Norm | None  # of each head, before RoPE
    k_norm: Norm | None
    rope: bool
    window: int | None  # keys that a query sees, its own included
    dropout: float  # in training mode
    rope_name: str | None = None  # of its table, if the model has several
    gated: bool = False  # each head of q is followed by a gate, whose sigmoid multiplies the head's output
    v_norm: Norm | None = None  # of each head. It has no gain

    @property
    def borrows(self) -> bool:
        return len(self.block.inputs) == 1


class Delta(NamedTuple):
    """The gated delta rule of kernels/delta.h. Its block's inputs are q, k and v in one matrix, then z, b and a."""

    block: Block
    key_heads: int
    value_heads: int
    head_dim: int
    convolution: Any  # a depthwise Conv1d with no bias
    log_rate: str  # these two name parameters of the block's module
    step_bias: str
    norm: Norm  # of each head's output. Its module takes z too


class MLP(NamedTuple):
    """activation(gate) * up. Its block's inputs are those two."""

    block: Block
    activation: Any


class Experts(NamedTuple):
    """Each token takes the `top_k` MLPs of its highest logits, weighted by their softmax. Its block has no matrices."""

    block: Block
    activation: Any
    router: Any  # whose `weight` gives the logits
    stacked: Any  # the module that holds all the experts, and runs them on (inputs, choices, weights)
    matrices: tuple[str, str]  # its parameters [experts, 2 (gate, up) x inner, width] and [experts, width, inner]
    top_k: int
    normalises: bool  # the softmax is over the chosen ones alone
    shared: MLP | None = None  # one more for every token
    shared_gate: Linear | None = None  # whose sigmoid is its weight

    @property
    def shape(self) -> Sequence[int]:
        """[experts, width, inner]"""
        shape: Sequence[int] = getattr(beneath_adapters(self.stacked), self.matrices[1]).shape
        return shape


class TokenGate(NamedTuple):
    """residual += after(output(activation(gate(residual)) * the token's input to this layer)). See LayerInputs."""

    gate: Linear
    activation: Any  # of the same kind as the MLP's
    output: Linear
    after: Norm


class Layer(NamedTuple):
    module: Any
    mixer: Attention | Delta
    mlp: MLP | Experts
    token_gate: TokenGate | None = None
    output_scale: Any = None  # a tensor of one number, which multiplies the residual at the end

    @property
    def norms(self) -> list[Norm]:
        mixer, mlp, gate = self.mixer, self.mlp.block, self.token_gate
        of_heads = (mixer.q_norm, mixer.k_norm, mixer.v_norm) if isinstance(mixer, Attention) else ()
        found = mixer.block.norm, *of_heads, mixer.block.after, mlp.norm, mlp.after, gate.after if gate else None
        return [norm for norm in found if norm is not None]

    @property
    def containers(self) -> dict[str, Any]:
        """The modules whose code this stands for, by the ends of their classes' names."""
        kind = "Attention" if isinstance(self.mixer, Attention) else "GatedDeltaNet"
        found, mlp = {"DecoderLayer": self.module, kind: self.mixer.block.module}, self.mlp
        if isinstance(mlp, MLP):
            return found | {"MLP": mlp.block.module}
        found |= {"TopKRouter": beneath_adapters(mlp.router), "Experts": beneath_adapters(mlp.stacked)}
        return found | {"SparseMoeBlock": mlp.block.module} | ({"MLP": mlp.shared.block.module} if mlp.shared else {})


class LayerInputs(NamedTuple):
    """A token's input to each layer: scale * (norm(projection_scale * projection(embedding)) + its own embedding).

    The layers' lie side by side, and each is normed by itself.
    """

    projection: Linear
    projection_scale: float
    norm: Norm
    embedding: Any
    embedding_scale: Any  # as the frame's
    scale: float


class Frame(NamedTuple):
    """All but the layers' insides."""

    embedding: Any
    embedding_scale: Any  # a number, or a tensor that is first rounded to the embedding's dtype
    layers: Any  # the list of their modules
    rope: Any  # the module that makes RoPE's angles, or None
    final_norm: Norm
    head: Linear
    logit_scale: float
    plain_positions: int | None = None  # past which the family does more than is described here
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap). Not with a scale
    layer_inputs: LayerInputs | None = None


class Family(NamedTuple):
    """Either function raises UnsupportedError for what the description can't express."""

    prefix: str  # of the names of its classes in transformers
    frame: Callable[[Any], Frame]  # from one of `decoders`
    layer: Callable[[Any], Layer]
    renamed: Mapping[str, str] = MappingProxyType({})  # classes whose names are not the usual ones, by the usual ending
    multimodal: tuple[str, ...] = ()  # the classes that hold it as their language model

    def name(self, ending: str) -> str:
        return self.renamed.get(ending) or ("Embedding" if ending == "Embedding" else self.prefix + ending)

    @property
    def decoders(self) -> tuple[str, ...]:
        return self.name("ForCausalLM"), *self.multimodal


class Description(NamedTuple):
    decoder: Any
    family: Family
    frame: Frame
    layers: tuple[Layer, ...]
    long: bool = False  # LongRoPE's second table holds: see positions.py

    @property
    def config(self) -> Any:
        return text_config(self.decoder)

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def deltas(self) -> list[Delta]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Delta)]

    @property
    def mixtures(self) -> list[Experts]:
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, Experts)]

    @property
    def vocab(self) -> int:
        return int(self.config.vocab_size)

    @property
    def width(self) -> int:
        return int(self.config.hidden_size)

    def name_of(self, module: Any) -> str:
        """For a message."""
        return next(name for name, other in self.decoder.named_modules() if other is module) or "the model"
