"""The head with no bias, which Hopper runs without logits, and with a frozen weight, whose slopes forward finds."""

from unittest import mock

import pytest
import torch

import _grpokern
from grpokern._score.heads import chunks, head
from test_head import inputs, reference, relative_error

SHAPES = [(1, 8, 8), (129, 200, 72), (257, 1160, 64), (700, 20008, 136)]


@pytest.fixture
def fused(target, monkeypatch):
    """Afterwards, checks that the fused kernels ran just where they exist."""
    monkeypatch.setattr(chunks, "LOGITS", {"cpu": 1 << 21, "cuda": 1 << 21})
    with mock.patch.object(_grpokern, "head_forward", wraps=_grpokern.head_forward) as forward:
        yield target
    on_hopper = target.device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    assert forward.called == (on_hopper and "portable" not in target.name)


@pytest.mark.parametrize(("rows", "vocab", "width"), SHAPES)
@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
@pytest.mark.parametrize("outputs", [(0,), (0, 1)], ids=["logprob", "both"])
def test_values_and_gradients_match_float64(fused, rows, vocab, width, frozen, outputs):
    if fused.device.type == "cpu":
        rows = min(rows, 130)
    hidden, weight, _, targets = inputs(fused, rows, vocab, width)
    targets[0] = vocab - 1
    exact = [x.detach().double().requires_grad_() for x in (hidden, weight)]
    actual = head.linear_head(hidden, weight.requires_grad_(not frozen), None, targets, 0.8)
    expected = reference(exact[0] @ exact[1].T, targets, 0.8)
    torch.testing.assert_close([x.double() for x in actual], expected, atol=1e-4, rtol=1e-5)

    weights = torch.randn(2, rows, device=fused.device)
    with mock.patch.object(head, "_backward", wraps=head._backward) as again:
        for results in actual, expected:
            sum((results[i] * weights[i]).sum() for i in outputs).backward()
    assert again.called != (frozen and outputs == (0,))
    for ours, theirs in list(zip((hidden, weight), exact, strict=True))[: 2 - frozen]:
        assert relative_error(ours.grad, theirs.grad) < 2e-5 + torch.finfo(fused.dtype).eps


@pytest.mark.parametrize("frozen", [False, True])
def test_bad_rows_give_nan_and_leave_the_others(fused, frozen):
    hidden, weight, _, targets = inputs(fused, 5, 400)
    targets[:2] = torch.tensor([-1, 400])
    hidden.data[2, 3], hidden.data[3, 0] = torch.nan, torch.inf
    logprob, _ = head.linear_head(hidden, weight.requires_grad_(not frozen), None, targets, 1.0)
    logprob.sum().backward()
    assert logprob.isnan().tolist() == hidden.grad.isnan().any(1).tolist() == [True] * 4 + [False]


@pytest.mark.parametrize("shift", [-300, -56, 40, 300])
def test_a_frozen_heads_logits_far_from_zero(fused, shift):
    """In some rows, and in those for some words."""
    hidden, weight, _, targets = inputs(fused, 12, 1000)
    hidden.data[:, 0], weight.data[:, 0] = torch.arange(12) % 3 / 2, shift
    hidden.data[:, 1], weight.data[:, 1] = torch.arange(12) // 6, (torch.arange(1000) > 500) * 20
    exact = hidden.detach().double().requires_grad_()
    head.linear_head(hidden, weight.requires_grad_(False), None, targets, 1.0)[0].sum().backward()
    reference(exact @ weight.double().T, targets, 1.0)[0].sum().backward()
    for ours, theirs in zip(hidden.grad[:, 2:], exact.grad[:, 2:], strict=True):
        assert relative_error(ours, theirs) < 1e-4 + torch.finfo(fused.dtype).eps


@torch.no_grad()
def test_a_tiny_temperature_makes_the_likeliest_token_certain(fused):
    hidden, weight, _, _ = inputs(fused, 9, 400)
    best = (hidden.double() @ weight.double().T).argmax(1)
    logprob, entropy = head.linear_head(hidden, weight, None, best, 1e-30)
    assert not logprob.any() and not entropy.any()
