"""Dense Granite 4.0: Granite with the gate and the up projection in one matrix, and perhaps no RoPE."""

from typing import Any

from _grpokern import UnsupportedError
from grpokern._libraries.torch import optional_member as part
from grpokern._models.description import MLP, Block, Family, Layer, Linear
from grpokern._models.families import granite, llama


def layer(module: Any) -> Layer:
    if module.mamba is not None or module.has_experts:
        found = "experts" if module.has_experts else "Mamba layers"
        raise UnsupportedError(f"model: this Granite has {found}, which are not supported")
    scale, config, mlp = module.residual_multiplier, module.self_attn.config, module.shared_mlp
    fused, width = part(mlp, "input_linear"), config.shared_intermediate_size
    inputs = Linear(fused, slice(0, width)), Linear(fused, slice(width, None))
    output = Linear(part(mlp, "output_linear"))
    block = Block(mlp, llama.norm(module, "post_attention_layernorm"), inputs, output, scale)
    attention = llama.attention(module, rope=config.position_embedding_type == "rope", residual_scale=scale)
    return Layer(module, attention, MLP(block, part(mlp, "activation")))


FAMILY = Family("GraniteMoeHybrid", granite.frame, layer)
