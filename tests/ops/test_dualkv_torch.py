"""DualKV attention among torch's machinery, and what it refuses."""

import copy
import gc
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from grpokern import UnsupportedError
from grpokern.ops import Layout, _dualkv, dualkv_attention

LENGTHS, PARENTS = [40, 20, 0, 10], [-1, 0, 0, 0]


def leaves(target, tokens=70):
    return [
        torch.randn(tokens, heads, 64, device=target.device, dtype=target.dtype, requires_grad=True)
        for heads in (4, 2, 2)
    ]


def layer(q, k, v, *, layout):
    return dualkv_attention(q * 2, k, v, layout, deterministic=True) * 2


def step(function, tensors, layout):
    out = function(*tensors, layout=layout)
    return out.detach(), *torch.autograd.grad(out, tensors, tensors[0].detach())


def same(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def test_opcheck(backend):
    table = Layout(LENGTHS, PARENTS)._table
    q, k, v = leaves(backend)
    reports = [torch.library.opcheck(torch.ops.grpokern.dualkv_forward, (q, k, v, table, None, True))]
    q, k, v = q.detach(), k.detach(), v.detach()
    out, lse = torch.ops.grpokern.dualkv_forward(q, k, v, table, 0.1, True)
    reports.append(torch.library.opcheck(torch.ops.grpokern.dualkv_backward, (q, k, v, out, lse, q, table, 0.1, True)))
    assert {outcome for report in reports for outcome in report.values()} == {"SUCCESS"}


def test_one_graph_serves_every_layout(backend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if backend.device.type == "cuda" else "aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for lengths, parents in (
        (LENGTHS, PARENTS),
        ([30, 40], [-1, -1]),
        ([9], [-1]),
        ([5, 1, 2, 3, 200], [-1, 0, 1, 0, -1]),
    ):
        tensors, layout = leaves(backend, sum(lengths)), Layout(lengths, parents)
        assert same(step(compiled, tensors, layout), step(layer, tensors, layout))
    assert counter.frame_count == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(backend, reentrant):
    tensors, layout = leaves(backend), Layout(LENGTHS, PARENTS)
    out = checkpoint(lambda *tensors: layer(*tensors, layout=layout), *tensors, use_reentrant=reentrant)
    out.backward(tensors[0].detach())
    assert same([out, *(x.grad for x in tensors)], step(layer, tensors, layout))


def test_several_forwards_before_one_backward(backend):
    tensors, shapes = leaves(backend), [(LENGTHS, PARENTS), ([30, 40], [-1, -1])]
    total = sum(layer(*tensors, layout=Layout(*shape)) for shape in shapes)
    gc.collect()  # the layouts are gone before the backward pass
    first, second = (step(layer, tensors, Layout(*shape))[1:] for shape in shapes)
    assert same(torch.autograd.grad(total, tensors, tensors[0].detach()), map(torch.add, first, second))


def test_copies_of_a_layout(backend):
    tensors, layout = leaves(backend), Layout(LENGTHS, PARENTS)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        copied = step(layer, tensors, copy.deepcopy(layout))
    assert same(copied, step(layer, tensors, layout))
    assert repr(layout) == f"Layout(lengths={LENGTHS}, parents={PARENTS})"


def test_plans_are_built_once_and_freed_with_the_layout(backend):
    tensors, layout = leaves(backend), Layout(LENGTHS, PARENTS)
    step(layer, tensors, layout)
    plans = [weakref.ref(plan) for plan in _dualkv._plans[layout._table.untyped_storage()].by_use.values()]
    step(layer, tensors, layout)
    assert len(_dualkv._plans[layout._table.untyped_storage()].by_use) == 2
    assert all(plan() is not None for plan in plans)
    del layout
    assert all(plan() is None for plan in plans)


def test_a_layout_first_used_in_inference_mode_can_train(backend):
    tensors = leaves(backend)
    with torch.inference_mode():
        layout = Layout(LENGTHS, PARENTS)
        out = layer(*tensors, layout=layout)
    assert torch.equal(step(layer, tensors, layout)[0], out)


def test_autocast(backend):
    q, k, v = (x.detach().float() for x in leaves(backend))
    layout = Layout(LENGTHS, PARENTS)
    with torch.autocast(backend.device.type, torch.bfloat16):
        out = dualkv_attention(q, k, v.bfloat16(), layout)
    assert torch.equal(out, dualkv_attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), layout))


def test_no_second_derivative(backend):
    tensors = leaves(backend)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(layer(*tensors, layout=Layout(LENGTHS, PARENTS)).sum(), tensors, create_graph=True)


def test_cuda_graph(gpu):
    tensors, layout = leaves(gpu), Layout(LENGTHS, PARENTS)
    step(layer, tensors, layout)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step(layer, tensors, layout)
        with pytest.raises(RuntimeError, match="once before capturing"):
            layer(*tensors, layout=Layout(LENGTHS, PARENTS))
    for _ in range(2):
        for x in tensors:
            x.detach().normal_()
        graph.replay()
        assert same(replayed, step(layer, tensors, layout))


def test_another_stream(gpu):
    tensors, layout = leaves(gpu), Layout(LENGTHS, PARENTS)
    expected = step(layer, tensors, layout)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert same(step(layer, tensors, layout), expected)


@pytest.mark.parametrize(
    "lengths, parents, error, message",
    [
        ([3, 2], [-1], ValueError, "lengths has 2 entries and parents has 1"),
        ([3, -2], [-1, 0], ValueError, r"lengths\[1\] is -2"),
        ([3, 2], [-1, 1], ValueError, r"parents\[1\] is 1"),
        ([3, 2], [1, -1], ValueError, r"parents\[0\] is 1"),
        ([3, 2], [-1, -2], ValueError, r"parents\[1\] is -2"),
        ([3, 2, 1], [-1, -1, 0], ValueError, "depth-first"),
        ([2**31 - 1, 2**31 - 1], [-1, -1], ValueError, "limit"),
        ([2**70], [-1], ValueError, "out of range"),
        ([3.0], [-1], TypeError, "lengths must be a sequence of integers"),
        ([3], None, TypeError, "parents must be a sequence of integers"),
    ],
)
def test_malformed_layouts(lengths, parents, error, message):
    with pytest.raises(error, match=message):
        Layout(lengths, parents)


@pytest.mark.parametrize(
    "name, spoil, error, message",
    [
        ("q", lambda q: q[1:], ValueError, "q has 69 tokens"),
        ("q", lambda q: q[None], ValueError, "q must have 3 dimensions"),
        ("q", lambda q: q[:, :3], ValueError, "heads"),
        ("q", lambda q: q.double(), TypeError, "q has dtype float64"),
        ("q", lambda q: q.tolist(), TypeError, "q must be a torch.Tensor"),
        ("k", lambda k: k[1:], ValueError, "k has shape"),
        ("k", lambda k: k[..., :32], ValueError, "k has shape"),
        ("k", lambda k: k.to("meta"), ValueError, "k is on device meta"),
        ("v", lambda v: v[:, :1], ValueError, "v has shape"),
        ("v", lambda v: v.half(), TypeError, "v has dtype float16"),
        ("v", lambda v: v.repeat(1, 1, 2)[..., ::2], ValueError, "v has strides"),
        ("layout", lambda _: (LENGTHS, PARENTS), TypeError, "layout must be"),
        ("scale", lambda _: 0.0, ValueError, "scale must be positive"),
        ("scale", lambda _: torch.nan, ValueError, "scale must be positive"),
        ("scale", lambda _: torch.inf, ValueError, "scale must be finite"),
    ],
)
def test_bad_arguments(backend, name, spoil, error, message):
    good = dict(zip("qkv", leaves(backend), strict=True), layout=Layout(LENGTHS, PARENTS), scale=None)
    expected = dualkv_attention(**good)
    with pytest.raises(error, match=message):
        dualkv_attention(**good | {name: spoil(good[name])})
    assert torch.equal(dualkv_attention(**good), expected)


def test_what_a_gpu_refuses(gpu):
    (q, k, v), layout = leaves(gpu), Layout(LENGTHS, PARENTS)
    with pytest.raises(ValueError, match="v is not aligned"):
        dualkv_attention(q, k, v.repeat(1, 1, 2)[..., 1:65], layout)
    with pytest.raises(UnsupportedError, match="24"):
        dualkv_attention(q[..., :24], k[..., :24], v[..., :24], layout)
    with pytest.raises(UnsupportedError, match="32"):
        dualkv_attention(q.float(), k.float(), v.float(), layout)
