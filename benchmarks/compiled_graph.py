"""The strongest decode step that stock PyTorch gives: fused weights, compiled pointwise code, cuBLAS, and
cuDNN or FA2 attention over exactly the live tokens, with sampling, in one CUDA graph. It has no prefill,
scheduler or log-probs."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from shapes import config_of
from timing import graph_ms

BACKENDS = {"fa2": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
torch._dynamo.config.recompile_limit = 64  # past it, a workload would get uncompiled code


def rand(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(0, scale)


@torch.compile(dynamic=False)
def add_norm(x: Tensor, y: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    x = x + y
    return x, F.rms_norm(x.float(), gain.shape).to(x.dtype) * gain


@torch.compile(dynamic=False)
def rope_store(qkv: Tensor, cos: Tensor, sin: Tensor, k_row: Tensor, v_row: Tensor) -> Tensor:
    kv_heads = k_row.shape[1]
    a, b = qkv[:, :-kv_heads].chunk(2, -1)
    rotated = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    k_row.copy_(rotated[:, -kv_heads:])
    v_row.copy_(qkv[:, -kv_heads:])
    return rotated[:, :-kv_heads, None].contiguous()


@torch.compile(dynamic=False)
def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


@torch.compile(dynamic=False)
def sample(logits: Tensor) -> Tensor:
    z = logits.float()
    return (z - (-torch.rand_like(z).log()).log()).argmax(-1)


@torch.no_grad()
def step_ms(shape: str, batch: int, context: int, **changes: int) -> float:
    """With the faster of the two attention back ends."""
    c = config_of(shape, **changes)
    width, heads, kv_heads, size = c.hidden_size, c.num_attention_heads, c.num_key_value_heads, c.head_dim
    sizes = [((heads + 2 * kv_heads) * size, width), (width, heads * size)]
    sizes += [(2 * c.intermediate_size, width), (width, c.intermediate_size)]
    layers = [[rand(*matrix, scale=0.02) for matrix in sizes] for _ in range(c.num_hidden_layers)]
    caches = [(rand(batch, kv_heads, context, size), rand(batch, kv_heads, context, size)) for _ in layers]
    head, gain, start = rand(c.vocab_size, width, scale=0.02), rand(width), rand(batch, width, scale=0.02)
    cos, sin = rand(batch, 1, size // 2), rand(batch, 1, size // 2)
    tokens = torch.randint(1000, (batch,), device="cuda")

    def step() -> None:
        x, y = head[tokens], start
        for (qkv, out, gate_up, down), (k, v) in zip(layers, caches, strict=True):
            x, normed = add_norm(x, y, gain)
            q = rope_store((normed @ qkv.T).view(batch, -1, size), cos, sin, k[:, :, -1], v[:, :, -1])
            attended = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
            x, normed = add_norm(x, attended.reshape(batch, -1) @ out.T, gain)
            y = swiglu(normed @ gate_up.T) @ down.T
        tokens.copy_(sample(add_norm(x, y, gain)[1] @ head.T))

    times = []
    for backend in BACKENDS.values():
        with sdpa_kernel(backend):
            times.append(graph_ms(step, replays=15))
    return min(times)
