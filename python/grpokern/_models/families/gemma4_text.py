"""Gemma 4: Gemma 3 with plain gains, normed values, late layers that borrow keys, and an embedding for each layer."""

from typing import Any

from _grpokern import UnsupportedError
from grpokern._libraries.torch import member
from grpokern._libraries.torch import optional_member as part
from grpokern._models.description import (
    Attention,
    Family,
    Frame,
    Layer,
    LayerInputs,
    Linear,
    Norm,
    TokenGate,
    text_config,
)
from grpokern._models.families import gemma3_text, llama


def _norm(parent: Any, name: str) -> Norm:
    found = llama.norm(parent, name)
    return found if found.eps is not None else found._replace(eps=part(found.module, "eps"))  # its older name


def frame(decoder: Any) -> Frame:
    config, plain = text_config(decoder), llama.frame(decoder, _norm)
    body, inputs = getattr(decoder.model, "language_model", decoder.model), None
    if config.hidden_size_per_layer_input:
        if config.vocab_size_per_layer_input != config.vocab_size:
            raise UnsupportedError("model: a vocab_size_per_layer_input other than its vocab_size is not supported")
        inputs = LayerInputs(
            projection=Linear(body.per_layer_model_projection),
            projection_scale=body.per_layer_model_projection_scale,
            norm=_norm(body, "per_layer_projection_norm"),
            embedding=body.embed_tokens_per_layer,
            embedding_scale=gemma3_text.scale_of(body.embed_tokens_per_layer),
            scale=body.per_layer_input_scale,
        )
    scale = gemma3_text.scale_of(plain.embedding)
    return plain._replace(embedding_scale=scale, logit_cap=config.final_logit_softcapping, layer_inputs=inputs)


def _attention(plain: Attention) -> Attention:
    module, (q, k, v) = plain.block.module, plain.block.inputs
    if module.is_kv_shared_layer:
        return plain._replace(block=plain.block._replace(inputs=(q,)), k_norm=None)
    block = plain.block._replace(inputs=(q, k, k if v.module is None else v))
    return plain._replace(block=block, v_norm=_norm(module, "v_norm"))


def layer(module: Any) -> Layer:
    if module.enable_moe_block:
        raise UnsupportedError("model: this Gemma 4 has experts, which are not supported")
    plain, gate = gemma3_text.layer(module, _norm), None
    if module.hidden_size_per_layer_input:
        first, last = (Linear(part(module, f"per_layer_{name}")) for name in ("input_gate", "projection"))
        gate = TokenGate(first, part(module, "act_fn"), last, _norm(module, "post_per_layer_input_norm"))
    assert isinstance(plain.mixer, Attention)
    return plain._replace(mixer=_attention(plain.mixer), token_gate=gate, output_scale=member(module, "layer_scalar"))


_RENAMED = {"Embedding": "Gemma4TextScaledWordEmbedding"}
_RENAMED |= {end: f"Gemma4Text{end}" for end in ("Model", "DecoderLayer", "Attention", "MLP", "RotaryEmbedding")}
FAMILY = Family("Gemma4", frame, layer, _RENAMED, ("Gemma4ForConditionalGeneration",))
