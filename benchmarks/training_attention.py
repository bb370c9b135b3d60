"""DualKV attention beside every route that stock PyTorch offers, forward and forward + backward.

    python benchmarks/training_attention.py [--calling-thread] [workload ...]

Useful TFLOP/s counts each prompt once. The replicated peers do more than that, given as done_tflops.
"""

import argparse
import os
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from triton.testing import do_bench

from grpokern.ops import Layout, dualkv_attention
from harness import record, wait_for_turn

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass
class Workload:
    q_heads: int
    kv_heads: int
    head_dim: int
    groups: list[tuple[int, list[int]]]  # a prompt's length, and its responses'

    @property
    def replicas(self) -> list[int]:
        return [prompt + response for prompt, responses in self.groups for response in responses]

    @property
    def tokens(self) -> int:
        return sum(prompt + sum(responses) for prompt, responses in self.groups)

    def flops(self, replicated: bool) -> float:
        pairs = sum(length**2 / 2 for length in self.replicas)
        if not replicated:
            pairs -= sum((len(responses) - 1) * prompt**2 / 2 for prompt, responses in self.groups)
        return 4 * self.q_heads * self.head_dim * pairs

    def tensors(self, *shape: int) -> list[Tensor]:
        return [
            torch.randn(*shape, heads, self.head_dim, device="cuda", dtype=torch.bfloat16)
            for heads in (self.q_heads, self.kv_heads, self.kv_heads)
        ]


def ragged_groups() -> list[tuple[int, list[int]]]:
    rng = random.Random(0)
    return [(rng.randint(256, 2048), [rng.randint(16, 1024) for _ in range(8)]) for _ in range(16)]


WORKLOADS = {
    "1k": Workload(14, 2, 64, [(1024, [512] * 16)]),
    "4k": Workload(32, 8, 128, [(4096, [1024] * 16)]),
    "8k": Workload(32, 8, 128, [(8192, [2048] * 16)]),
    "32k": Workload(32, 8, 128, [(32768, [2048] * 16)]),
    "ragged": Workload(32, 8, 128, ragged_groups()),
}


def measure(attention: Attention, tensors: list[Tensor]) -> tuple[float, float]:
    """Milliseconds for the forward pass, and for both."""
    q, k, v = (x.requires_grad_() for x in tensors)
    d_out = torch.randn_like(q)
    median = partial(do_bench, warmup=100, rep=500, return_mode="median")
    return median(lambda: attention(q, k, v)), median(lambda: torch.autograd.grad(attention(q, k, v), tensors, d_out))


def dualkv(work: Workload, portable: bool = False, deterministic: bool = False) -> tuple[float, float]:
    lengths: list[int] = []
    parents: list[int] = []
    for prompt, responses in work.groups:
        parents += [-1] + [len(lengths)] * len(responses)
        lengths += [prompt, *responses]
    attention = partial(dualkv_attention, layout=Layout(lengths, parents), deterministic=deterministic)
    with patch.dict(os.environ, GRPOKERN_PORTABLE=str(int(portable))):
        return measure(attention, work.tensors(work.tokens))


def replicated(work: Workload, backend: SDPBackend) -> tuple[float, float]:
    """A batch with a copy of the prompt in each row, padded to the longest."""
    tensors = [x.transpose(1, 2) for x in work.tensors(len(work.replicas), max(work.replicas))]
    with sdpa_kernel(backend):
        return measure(partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True), tensors)


def replicated_unpadded(work: Workload) -> tuple[float, float]:
    starts = torch.tensor([0, *work.replicas], device="cuda").cumsum(0).int()
    longest = max(work.replicas)

    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = varlen_attn(q, k, v, starts, starts, longest, longest, window_size=(-1, 0))
        assert isinstance(out, Tensor)
        return out

    return measure(attention, work.tensors(sum(work.replicas)))


def block_mask(end_of: Tensor, sees: Callable[..., Tensor], block: int = 128) -> BlockMask:
    """What `create_block_mask` gives, without its tokens x tokens array."""
    least, most = torch.nn.functional.pad(end_of, (0, -len(end_of) % block)).view(-1, block).aminmax(dim=1)
    first = torch.arange(len(least), device=end_of.device)[:, None] * block
    full = (least >= first + block).tril(-1)
    part = (most > first).tril() & ~full

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        blocks = blocks[None, None].int()
        return blocks.sum(-1).int(), blocks.argsort(dim=-1, descending=True, stable=True).int()

    mask: BlockMask = BlockMask.from_kv_blocks(*listed(part), *listed(full), block, sees, (len(end_of), len(end_of)))
    return mask


def flex(work: Workload) -> tuple[float, float]:
    ends: list[int] = []
    for prompt, responses in work.groups:
        ends += [len(ends) + prompt + sum(responses)] * prompt
        for response in responses:
            ends += [len(ends) + response] * response
    end_of = torch.tensor(ends, device="cuda", dtype=torch.int32)
    p, (r, *_) = work.groups[0]

    def any_layout(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (i < end_of[j])

    def one_even_group(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:  # reads no memory
        return (j <= i) & ((j < p) | ((i - p) // r == (j - p) // r))

    mask = block_mask(end_of, one_even_group if len(work.groups) == 1 else any_layout)
    attention: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    tensors = [x.transpose(1, 2) for x in work.tensors(1, work.tokens)]
    return measure(partial(attention, block_mask=mask, enable_gqa=True), tensors)


def routes(work: Workload) -> Iterator[tuple[str, tuple[float, float]]]:
    yield "DualKV", dualkv(work)
    yield "DualKV deterministic", dualkv(work, deterministic=True)
    yield "DualKV portable", dualkv(work, portable=True)
    yield "DualKV portable deterministic", dualkv(work, portable=True, deterministic=True)
    even = len(set(work.replicas)) == 1
    yield "FA2 replicated", replicated(work, SDPBackend.FLASH_ATTENTION) if even else replicated_unpadded(work)
    yield "cuDNN replicated", replicated(work, SDPBackend.CUDNN_ATTENTION)
    yield "FlexAttention packed", flex(work)


def report(name: str, work: Workload) -> None:
    ours = None
    for way, (forward, both) in routes(work):
        ours = ours or both
        useful, done = work.flops(False) / 1e9, work.flops("replicated" in way) / 1e9
        rates = {"forward_tflops": useful / forward, "tflops": 3.5 * useful / both, "done_tflops": 3.5 * done / both}
        record(workload=name, way=way, forward_ms=forward, ms=both, **rates, over_ours=both / ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument(
        "--calling-thread",
        action="store_true",
        help="run backward on the calling thread: waking autograd's own can take longer than a short workload",
    )
    arguments = parser.parse_args()
    names = arguments.workloads or list(WORKLOADS)
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    wait_for_turn()
    with torch.autograd.set_multithreading_enabled(not arguments.calling_thread):
        for name in names:
            report(name, WORKLOADS[name])


if __name__ == "__main__":
    main()
