"""Gemma 3: norms after each block too, all with 1 + gain, and a RoPE table for each kind of layer."""

from typing import Any

from _grpokern import UnsupportedError
from grpokern._libraries.peft import active_module
from grpokern._libraries.torch import optional_member as part
from grpokern._models.description import Family, Frame, Layer, is_multimodal, text_config
from grpokern._models.families import llama
from grpokern._models.families.llama import norm_from_one as norm


def frame(decoder: Any) -> Frame:
    config, plain = text_config(decoder), llama.frame(decoder, norm)
    if config.use_bidirectional_attention:
        raise UnsupportedError("model: attention that is not causal (use_bidirectional_attention) is not supported")
    # The class that takes images leaves the cap out.
    cap = None if is_multimodal(decoder) else config.final_logit_softcapping
    return plain._replace(embedding_scale=scale_of(plain.embedding), logit_cap=cap)


def scale_of(embedding: Any) -> Any:
    return part(active_module(embedding), "embed_scale")


def layer(module: Any, norm: llama.NormReader = norm) -> Layer:
    attention, mlp = llama.attention(module, normed=True, norm=norm), llama.mlp(module, norm=norm)
    mixer = attention.block._replace(after=norm(module, "post_attention_layernorm"))
    block = mlp.block._replace(
        norm=norm(module, "pre_feedforward_layernorm"), after=norm(module, "post_feedforward_layernorm")
    )
    return Layer(module, attention._replace(block=mixer, rope_name=mixer.module.layer_type), mlp._replace(block=block))


_RENAMED = {"Model": "Gemma3TextModel", "Embedding": "Gemma3TextScaledWordEmbedding"}
FAMILY = Family("Gemma3", frame, layer, _RENAMED, ("Gemma3ForConditionalGeneration",))
