"""The gradient of a training step, on given completions."""

import copy
import weakref
from dataclasses import replace

import pytest
import torch

from grpokern import grpo
from grpokern._models.decoder import describe
from grpokern._models.trained import trained_layers
from models import hf_logprobs, random_prompts, tiny_model
from runs import given_batch, given_setup

REWARDS = [[1, 0, 0], [0.1, 0.1, 0.1], [0, 0, 0], [0.5, 1, -2], [1, 1, 0]]


def prepare(model, **settings):
    return given_setup(model, grpo.Config(**{"max_new_tokens": 10, "device": model.device.type} | settings))


def random_batch(model, rewards):
    rewards = torch.tensor(rewards, dtype=torch.float64)
    rows, n = rewards.numel(), rewards.shape[1]
    prompts = [prompt for prompt in random_prompts(*range(3, 3 + len(rewards))) for _ in range(n)]
    completions = random_prompts(*torch.randint(1, 9, (rows,)).tolist())
    return given_batch(model, prompts, completions, rewards)


def accumulate(state, batch):
    (part,) = grpo._mini_batches(state, batch)
    return grpo._accumulate_gradient(state, part, first=True)


def take_gradient(state):
    gradient = [parameter.grad for parameter in state.parameters]
    state.model.zero_grad()
    return gradient


def plain_backward(model, old, reference, batch, kl_coef, temperature=1.0):
    """The loss as the paper writes it, row by row through HF's forward. Returns the share of clipped tokens."""
    clipped = []
    for row, (prompt, completion) in enumerate(zip(batch.prompt_ids, batch.completion_ids, strict=True)):
        logits = model(torch.tensor([prompt + completion]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        logprobs = (logits / temperature).log_softmax(-1)[range(len(completion)), completion]
        ratio = (logprobs - hf_logprobs(old, [prompt], [completion], temperature)).exp()
        inverse = (hf_logprobs(reference, [prompt], [completion], temperature) - logprobs).exp()
        advantage = (batch.rewards.flatten()[row] - batch.rewards[row // 3].nanmean()).nan_to_num(0).item()
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        ((kl_coef * (inverse - 1 - inverse.log()) - gain).sum() / (batch.rewards.numel() * 10)).backward()
        clipped += ((ratio > 1.2) & (advantage > 1e-9) | (ratio < 0.8) & (advantage < -1e-9)).tolist()
    return sum(clipped) / len(clipped)


@torch.no_grad()
def nudge(state):
    for parameter in state.parameters:
        parameter += 0.01 * torch.randn_like(parameter)


@pytest.mark.parametrize(
    "settings",
    [
        *({"micro_batch_tokens": budget, "kl_coef": kl_coef} for budget in (1, 17, 60, 0) for kl_coef in (0, 0.3)),
        {"gradient_checkpointing": True, "kl_coef": 0.3, "micro_batch_tokens": 60},
        {"lora_rank": 2},
        {"offload_checkpoints": True},
        {"lora_rank": 2, "gradient_checkpointing": True, "kl_coef": 0.3, "micro_batch_tokens": 60},
    ],
    ids=str,
)
def test_gradient_is_dr_grpos_however_it_is_computed(settings):
    state = prepare(tiny_model("qwen2"), temperature=0.7, **settings)
    nudge(state)
    batch = random_batch(state.model, REWARDS)
    plain_backward(state.model, state.model, tiny_model("qwen2"), batch, state.config.kl_coef, 0.7)
    expected = take_gradient(state)

    metrics = accumulate(state, batch)
    torch.testing.assert_close(take_gradient(state), expected, atol=2e-5, rtol=1e-4)
    assert metrics["clip_fraction"] == 0 and ("kl" in metrics) == bool(state.config.kl_coef)


def test_a_later_epoch_is_clipped_against_the_first():
    state = prepare(tiny_model("qwen2"), kl_coef=0.3, micro_batch_tokens=40)
    nudge(state)
    batch, old = random_batch(state.model, REWARDS), copy.deepcopy(state.model)
    (part,) = grpo._mini_batches(state, batch)
    grpo._accumulate_gradient(state, part, first=True)
    take_gradient(state)
    nudge(state)
    clipped = plain_backward(state.model, old, tiny_model("qwen2"), batch, 0.3)
    expected = take_gradient(state)

    metrics = grpo._accumulate_gradient(state, part, first=False)
    torch.testing.assert_close(take_gradient(state), expected, atol=2e-5, rtol=1e-4)
    assert 0.05 < metrics["clip_fraction"] == pytest.approx(clipped)
    assert metrics["logprob_gap"] < 1e-4


def test_a_row_with_no_reward_has_no_advantage():
    state, nan = prepare(tiny_model("qwen2")), float("nan")
    batch = random_batch(state.model, [[1, nan, 0], [nan, nan, nan], [nan, 1, 1], [0, 0, 3]])
    plain_backward(state.model, state.model, state.model, batch, 0)
    expected = take_gradient(state)
    accumulate(state, batch)
    torch.testing.assert_close(take_gradient(state), expected, atol=2e-5, rtol=1e-4)
    assert grpo._mini_batches(state, batch)[0].groups == [0, 3]


def test_checkpointing_runs_layers_twice_and_leaves_dropout_off():
    state, calls = prepare(tiny_model("qwen2", attention_dropout=0.5), gradient_checkpointing=True), []
    batch = random_batch(state.model, REWARDS)
    state.model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: calls.append(1))
    assert accumulate(state, batch)["logprob_gap"] < 1e-4
    assert len(calls) == 2


@pytest.mark.parametrize("offload", [False, True])
def test_offloading_reaches_the_training_pass(offload):
    model = prepare(tiny_model("qwen2"), gradient_checkpointing=not offload, offload_checkpoints=offload).model
    layers = trained_layers(model, describe(model), model.device, False)
    assert [(layer.checkpoints, layer.offloads) for layer in layers] == [(True, offload)] * 2


def test_equal_reward_groups_are_left_out(monkeypatch):
    model, scored, score = tiny_model("qwen2"), [], grpo.score
    monkeypatch.setattr(grpo, "score", lambda m, prompts, *a, **k: scored.extend(prompts) or score(m, prompts, *a, **k))
    batch = random_batch(model, [[1, 1], [0, 1], [0, 0]])
    accumulate(prepare(model), batch)
    assert scored == batch.prompt_ids[2:4]


def test_a_step_without_advantages_still_measures_the_gap():
    model = tiny_model("qwen2")
    batch = random_batch(model, [[0.1, 0.1, 0.1], [0, 0, 0]])
    batch.logprobs[batch.logprobs != 0] += 0.25
    assert accumulate(prepare(model), batch)["logprob_gap"] == pytest.approx(0.25, abs=1e-4)
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_clip_stops_the_gradient_only_in_the_favoured_direction():
    logprobs = torch.tensor([0.7, 1.0, 1.3] * 2).log().requires_grad_()
    losses, clipped = grpo._clipped_loss(logprobs, torch.tensor([1.0] * 3 + [-1.0] * 3), 0.2, 0.2)
    losses.sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-0.7, -1, 0, 0, 1, 1.3])
    assert torch.equal(clipped, logprobs.grad == 0)


def run_out_of_memory(monkeypatch, state, fails):
    """Half way through a backward pass, when the later layers' gradients have been added to."""
    score, scored, outputs = grpo.score, [], []

    def recording(model, prompts, completions, **options):
        assert not any(output() for output in outputs), "a failed pass still holds its tensors"
        scored.append(completions)
        scores = score(model, prompts, completions, **options)
        outputs.append(weakref.ref(scores))
        return scores

    def hook(_):
        if fails(scored):
            raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(grpo, "score", recording)
    state.model.model.layers[0].mlp.up_proj.weight.register_hook(hook)


def test_running_out_of_memory_cuts_smaller_and_keeps_the_gradient(monkeypatch):
    state = prepare(tiny_model("qwen2"), micro_batch_tokens=40)
    batch = random_batch(state.model, REWARDS)
    metrics, expected = accumulate(state, batch), take_gradient(state)

    run_out_of_memory(monkeypatch, state, lambda scored: len(scored) == 2)
    with pytest.warns(UserWarning, match="ran out of memory") as caught:
        for _ in range(2):
            assert accumulate(state, batch) == pytest.approx(metrics, abs=1e-5)
            torch.testing.assert_close(take_gradient(state), expected, atol=2e-5, rtol=1e-4)
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:a pass of")
def test_a_row_that_cannot_fit_is_reported(monkeypatch):
    state = prepare(tiny_model("qwen2"))
    batch = random_batch(state.model, REWARDS)
    run_out_of_memory(monkeypatch, state, lambda _: True)
    with pytest.raises(MemoryError, match="gradient_checkpointing"):
        accumulate(state, batch)


@pytest.mark.parametrize("settings", [{}, {"gradient_checkpointing": True}, {"lora_rank": 8}], ids=str)
def test_passes_fit_a_memory_cap(backend, settings, recwarn):
    if backend.device.type == "cpu":
        pytest.skip("on the CPU, passes have a fixed size")
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 8}
    state = prepare(tiny_model("qwen2", backend, **sizes).float(), **settings)
    batch = random_batch(state.model, [[0, 1] * 4] * 8)
    batch = replace(batch, completion_ids=random_prompts(*[500] * 64), logprobs=torch.zeros(64, 500))
    metrics, expected = accumulate(state, batch), take_gradient(state)

    torch.cuda.empty_cache()
    cap = torch.cuda.memory_reserved() + (2 << 30)
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        assert accumulate(state, batch) == pytest.approx(metrics, rel=0.01, abs=1e-3)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert not [warning for warning in recwarn if "out of memory" in str(warning.message)]
    ours, theirs = (torch.cat([part.flatten() for part in parts]) for parts in (take_gradient(state), expected))
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_passes_refuse_a_gradient_that_a_retry_would_drop():
    state = prepare(tiny_model("qwen2"))
    accumulate(state, batch := random_batch(state.model, REWARDS))
    with pytest.raises(RuntimeError, match="already has a gradient"):
        accumulate(state, batch)
