"""Gemma 3: norms after each block too, all with 1 + gain, and a RoPE table for each kind of layer."""

from typing import Any

from _grpokern import UnsupportedError
from grpokern._libraries.peft import active_module
from grpokern._libraries.torch import optional_member as part
from grpokern._models.description import Family, Frame, Layer, text_config
from grpokern._models.families import llama
from grpokern._models.families.llama import norm_from_one as norm


def frame(decoder: Any) -> Frame:
    config, plain = text_config(decoder), llama.frame(decoder, norm)
    if config.use_bidirectional_attention:
        raise UnsupportedError("model: attention that is not causal (use_bidirectional_attention) is not supported")
    if config.final_logit_softcapping is not None:
        raise UnsupportedError("model: a soft cap on the logits (final_logit_softcapping) is not supported")
    return plain._replace(embedding_scale=part(active_module(plain.embedding), "embed_scale"))


def layer(module: Any) -> Layer:
    attention, mlp = llama.attention(module, normed=True, norm=norm), llama.mlp(module, norm=norm)
    mixer = attention.block._replace(after=norm(module, "post_attention_layernorm"))
    block = mlp.block._replace(
        norm=norm(module, "pre_feedforward_layernorm"), after=norm(module, "post_feedforward_layernorm")
    )
    return Layer(module, attention._replace(block=mixer, rope_name=mixer.module.layer_type), mlp._replace(block=block))


_RENAMED = {"Model": "Gemma3TextModel", "Embedding": "Gemma3TextScaledWordEmbedding"}
FAMILY = Family("Gemma3", frame, layer, _RENAMED, ("Gemma3ForConditionalGeneration",))
