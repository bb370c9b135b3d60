import pytest
import torch

import _grpokern
from grpokern._base.device import queue_on
from grpokern._score.heads import chunks
from grpokern._score.heads import head as _head


def reference(logits, targets, temperature):
    log_p = (logits / temperature).log_softmax(-1)
    return log_p.gather(1, targets[:, None])[:, 0], -(log_p.exp() * log_p.clamp(min=-1e4)).sum(-1)


def inputs(target, rows, vocab, width=64):
    tensors = torch.randn(rows, width), torch.randn(vocab, width) * 0.3, torch.randn(vocab)
    hidden, weight, bias = (x.to(target.device, target.dtype).requires_grad_() for x in tensors)
    return hidden, weight, bias, torch.randint(vocab, (rows,), device=target.device)


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "LOGITS", {"cpu": 7 * 211, "cuda": 7 * 211})


def run_kernels(logits, targets, d_logprob, d_entropy, temperature, dtype):
    logprob, entropy, lse = torch.full((3, len(logits)), torch.nan, device=logits.device)
    logprob, entropy, lse = logprob.clone(), entropy.clone(), lse.clone()
    d_logits = torch.full_like(logits, torch.nan, dtype=dtype)
    with queue_on(logits.device) as queue:
        _grpokern.logprob_forward(logprob, entropy, lse, logits, targets, 1 / temperature, queue)
        _grpokern.logprob_backward(
            d_logits, d_logprob, d_entropy, entropy, lse, logits, targets, 1 / temperature, queue
        )
    return logprob, entropy, d_logits


@pytest.mark.parametrize("vocab", [1, 3, 4, 211, 2047, 2049, 8188, 8192, 8196, 151936])
def test_kernels_match_float64(target, vocab):
    logits = 4 * torch.randn(6, vocab, device=target.device)
    targets = torch.tensor([0, vocab - 1, vocab // 2, vocab - 1, 0, vocab // 3], device=target.device)
    logits[1] += 80  # exp overflows without the running maximum
    logits[2, 1::2] = -torch.inf
    logits[3, :-1] = -torch.inf
    logits[4] = logits[4].sort().values  # the maximum rises at every step
    logits[2, vocab // 2] = 1.0
    d_logprob, d_entropy = torch.randn(6, device=target.device), torch.randn(6, device=target.device)
    logprob, entropy, d_logits = run_kernels(logits, targets, d_logprob, d_entropy, 0.7, target.dtype)

    exact = logits.double().requires_grad_()
    expected = reference(exact, targets, 0.7)
    (gradient,) = torch.autograd.grad(expected, exact, (d_logprob.double(), d_entropy.double()))
    torch.testing.assert_close(logprob.double(), expected[0], atol=5e-5, rtol=1e-5)
    torch.testing.assert_close(entropy.double(), expected[1], atol=5e-5, rtol=1e-5)
    torch.testing.assert_close(d_logits.double(), gradient, atol=1e-4, rtol=1e-4 + torch.finfo(target.dtype).eps)


def test_bad_rows_give_nan_and_leave_the_others(backend):
    logits = torch.randn(5, 300, device=backend.device)
    logits[2, 17], logits[3, 299] = torch.nan, torch.inf
    targets = torch.tensor([-1, 300, 0, 0, 0], device=backend.device)
    logprob, _, d_logits = run_kernels(logits, targets, torch.ones_like(logits[:, 0]), None, 1.0, backend.dtype)
    assert logprob.isnan().tolist() == [True] * 4 + [False]
    assert d_logits.isnan().any(1).tolist() == [True] * 4 + [False]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("rows", "vocab"), [(1, 211), (7, 211), (8, 211), (45, 208)])
@pytest.mark.parametrize("outputs", [(0,), (1,), (0, 1)], ids=["logprob", "entropy", "both"])
def test_values_and_gradients_match_float64(target, rows, vocab, outputs):
    *leaves, targets = inputs(target, rows, vocab)
    exact = hidden, weight, bias = [x.detach().double().requires_grad_() for x in leaves]
    actual, expected = _head.linear_head(*leaves, targets, 0.8), reference(hidden @ weight.T + bias, targets, 0.8)
    for ours, theirs in zip(actual, expected, strict=True):  # tight in every dtype: logits are never rounded
        torch.testing.assert_close(ours.double(), theirs, atol=1e-4, rtol=1e-5)

    weights = torch.randn(2, rows, device=target.device)
    for results in actual, expected:
        sum((results[i] * weights[i]).sum() for i in outputs).backward()
    for ours, theirs in zip(leaves, exact, strict=True):
        assert relative_error(ours.grad, theirs.grad) < 2e-5 + torch.finfo(target.dtype).eps


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("top_k", "k"), [(3, 0), (0, 4), (211, 4)])
def test_other_tokens_match_float64(target, top_k, k):
    *leaves, targets = inputs(target, 15, 211)
    exact = hidden, weight, bias = [x.detach().double().requires_grad_() for x in leaves]
    # The target, a repeat, and both sides of the edge between two tiles.
    candidates = torch.stack([targets, *(torch.full_like(targets, token) for token in (119, 120, 119))], 1)[:, :k]
    *actual, top_ids = _head.linear_head(*leaves, targets, 0.8, _head.Others(top_k, candidates if k else None))
    logits = hidden @ weight.T + bias
    log_p = (logits / 0.8).log_softmax(-1)
    expected = *reference(logits, targets, 0.8), log_p.gather(1, torch.cat([top_ids, candidates], 1))
    torch.testing.assert_close([x.double() for x in actual], expected, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(actual[2][:, :top_k].double(), log_p.topk(top_k).values, atol=1e-4, rtol=1e-5)

    weights = [torch.randn_like(x) for x in actual]
    for results in actual, expected:
        sum((x * w).sum() for x, w in zip(results, weights, strict=True)).backward()
    for ours, theirs in zip(leaves, exact, strict=True):
        assert relative_error(ours.grad, theirs.grad) < 2e-5 + torch.finfo(target.dtype).eps


def test_the_likeliest_token_is_certain_at_a_tiny_temperature(backend):
    *leaves, targets = inputs(backend, 9, 211)
    logprobs = _head.linear_head(*leaves, targets, 1e-9, _head.Others(2, None))[2]
    assert not logprobs[:, 0].any() and (logprobs[:, 1] < -100).all()


def test_weight_gradient_is_summed_in_fp32(backend, monkeypatch):
    """600 equal terms: a bf16 sum stops growing at 256."""
    monkeypatch.setattr(chunks, "LOGITS", {"cpu": 1, "cuda": 1})
    hidden = torch.ones(600, 8, device=backend.device, dtype=torch.bfloat16)
    weight = torch.zeros(8, 8, device=backend.device, dtype=torch.bfloat16, requires_grad=True)
    targets = torch.zeros(600, dtype=torch.int64, device=backend.device)
    _head.linear_head(hidden, weight, None, targets, 1.0)[0].sum().backward()
    assert (weight.grad[1:] == -600 / 8).all()


def test_fp32_weights_under_autocast(backend):
    *leaves, targets = inputs(backend._replace(dtype=torch.bfloat16), 300, 211)
    masters = [x.detach().float().requires_grad_() for x in leaves]
    exact = hidden, weight, bias = [x.detach().double().requires_grad_() for x in leaves]
    with torch.autocast(backend.device.type, torch.bfloat16):
        logprob, _ = _head.linear_head(*masters, targets, 1.0)
        logprob.sum().backward()
    expected, _ = reference(hidden @ weight.T + bias, targets, 1.0)
    expected.sum().backward()
    torch.testing.assert_close(logprob.double(), expected, atol=1e-4, rtol=1e-5)
    for ours, theirs in zip(masters, exact, strict=True):
        assert relative_error(ours.grad, theirs.grad) < 4e-3


@pytest.mark.parametrize("trained", range(3), ids=["hidden", "weight", "bias"])
def test_one_input_alone_gets_its_gradient(backend, trained):
    *leaves, targets = inputs(backend, 9, 211)
    expected = torch.autograd.grad(_head.linear_head(*leaves, targets, 1.0)[0].sum(), leaves)[trained]
    for index, leaf in enumerate(leaves):
        leaf.requires_grad_(index == trained)
    _head.linear_head(*leaves, targets, 1.0)[0].sum().backward()
    torch.testing.assert_close(leaves[trained].grad, expected)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("top_k", [0, 2])
def test_logits_never_exist_whole(backend, wrapped, top_k, monkeypatch):
    hidden, weight, bias, targets = inputs(backend, 100, 211, width=8)
    sizes, kept, others = [], [], _head.Others(top_k, targets[:, None]) if top_k else None

    def product(a, b, add_to=None, real=_head._product):
        sizes.append(len(a) * b.shape[1])
        return real(a, b, add_to)

    monkeypatch.setattr(_head, "_product", product)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        if wrapped:
            head = lambda x: sizes.append(len(x) * 211) or x @ weight.T  # noqa: E731
            results = _head.wrapped_head(head, list, 211, hidden, targets, 1.0, others)
        else:
            results = _head.linear_head(hidden, weight, bias, targets, 1.0, others)
    sum(result.sum() for result in results[:3]).backward()
    assert max(sizes) <= weight.numel()
    assert sum(kept) < 100 * 211 / 4


def test_no_rows_give_a_zero_gradient(backend):
    hidden, weight, bias, targets = inputs(backend, 0, 211)
    _head.linear_head(hidden, weight, bias, targets, 1.0)[0].sum().backward()
    assert not weight.grad.any() and not bias.grad.any()


@pytest.mark.parametrize("plain", [True, False], ids=["plain", "with a bias and others"])
def test_opcheck(backend, plain):
    hidden, weight, bias, targets = inputs(backend, 5, 211)
    others = (0, None) if plain else (2, targets.repeat(3, 1).T)
    arguments = (
        hidden,
        weight,
        None if plain else bias,
        targets,
        *others,
        plain,
        1.25,
        0.0 if plain else 3.0,
        backend.dtype,
    )
    assert set(torch.library.opcheck(_head._forward, arguments).values()) == {"SUCCESS"}
    with torch.no_grad():
        _, entropy, lse, *more = _head._forward(*arguments)
    tensors = [None if x is None else x.detach() for x in arguments[:3]]
    per_row = targets, entropy, lse, lse.clone(), None, *((None, None) if plain else more[::-1])
    arguments = *tensors, [True, True, not plain], *per_row, 1.25, 0.0 if plain else 3.0, backend.dtype
    assert set(torch.library.opcheck(_head._backward, arguments).values()) == {"SUCCESS"}


def test_compiles_without_a_graph_break(backend):
    *leaves, targets = inputs(backend, 9, 211)

    def loss(*tensors):
        logprob, entropy = _head.linear_head(*tensors, targets, 0.9)
        return (logprob + 0.5 * entropy).sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(f(*leaves), leaves) for f in (compiled, loss)))
