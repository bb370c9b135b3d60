"""The training pass: adapters, checkpoints, and what it leaves to the model's own modules."""

import copy
import gc
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
from transformers import AttentionInterface

import grpokern
from grpokern._score import parameters
from grpokern._score.heads import head
from grpokern._score.layer import observed
from models import FAMILIES, tiny_model
from passes import layer_calls, layers_on_the_pass
from test_score import (
    assert_matches_stock,
    assert_same_gradients,
    errors,
    gradients,
    loss_of,
    ours,
    ragged,
    rows_of,
    stock,
)

peft = pytest.importorskip("peft")

# Hopper's own products take these: several tiles each way, none of them whole, and more than one for each processor.
WIDE = {"hidden_size": 384, "intermediate_size": 448, "shared_intermediate_size": 448, "vocab_size": 1000}
WIDE["linear_num_value_heads"] = 32  # an error over only a few heads' decays is too noisy to compare with stock's


def with_lora(model, **options):
    """PEFT's own starting values would make most of the adapters' gradients 0."""
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def checkpointed(model, **options):
    model.train().gradient_checkpointing_enable(**options)
    return model


def in_float16(model):
    """fp32 adapters on float16 weights are on the pass only under autocast."""
    return torch.autocast(model.device.type, torch.float16, enabled=model.dtype == torch.float16)


def assert_each_as_near_as_stock(model, rows, autocast=None, more=()):
    """Parameter by parameter, so that a small one can't hide behind the matrices. Errors add up over `more` batches."""
    wrap = autocast or (in_float16(model) if isinstance(model, peft.PeftModel) else lambda method: method)
    precise = copy.deepcopy(model).float()
    ours_off, allowed = Counter(), Counter()
    for batch in rows, *more:
        exact = stock(precise, *batch)
        expected = gradients(precise, loss_of(exact))
        found, theirs = (gradients(model, loss_of(wrap(method)(model, *batch))) for method in (ours, stock))
        for name, gradient in expected.items():
            ours_off[name] += (found[name] - gradient).norm()
            allowed[name] += 1.5 * (theirs[name] - gradient).norm() + 1e-4 * (1 + gradient.norm())
        our_errors, stock_errors = (errors(model, batch, wrap(method), exact, expected) for method in (ours, stock))
        assert (our_errors <= 1.5 * stock_errors + 1e-4).all()
    for name in expected:
        assert ours_off[name] <= allowed[name], name


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("checkpointing", [False, True], ids=["saved", "checkpointed"])
def test_each_gradient_on_each_path(target, family, lora, checkpointing):
    on_gpu = target.device.type == "cuda"
    model = tiny_model(family, target, **(WIDE | {"initializer_range": 0.06} if on_gpu else {}))
    model = checkpointed(model) if checkpointing else model
    # Modules round as stock's do, and at a low rank two such errors may differ by half.
    model = with_lora(model, r=4 if layers_on_the_pass(model) else 32) if lora else model
    groups = ((70, [300, 1, 40]), (1, [3, 200])) if on_gpu else ((20, [30, 1]), (1, [3, 25]))
    # Off the pass, our error and stock's are alike. In the gain of a head of 16, one batch's often differ by half.
    rows, *more = (rows_of(*groups) for _ in range(1 if on_gpu or layers_on_the_pass(model) else 6))
    with layer_calls() as calls:
        if target.dtype == torch.float32:
            assert_matches_stock(model, rows)
        else:
            assert_each_as_near_as_stock(model, rows, more=more)
    expected = {"forward", "recomputing"} if checkpointing else {"saving", "backward"}
    assert set(calls) == (expected if layers_on_the_pass(model) else set())


@pytest.mark.parametrize("lora", [None, 8, 24, 72], ids=["fp32 weights", "rank 8", "rank 24", "ranks past a slab"])
@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_many_tiles_for_each_processor(gpu, family, lora):
    sizes = {"hidden_size": 1344, "intermediate_size": 1664, "vocab_size": 9000, "initializer_range": 0.03}
    model = tiny_model(family, gpu, **sizes)
    model = with_lora(model, r=lora, lora_alpha=lora) if lora else model.float()
    rows = rows_of((100, [700] * 8), (33, [555, 1, 900]))
    assert_each_as_near_as_stock(model, rows, torch.autocast("cuda", gpu.dtype))


ADAPTERS = {
    "mixed ranks": {"rank_pattern": {"k_proj": 1, "v_proj": 17, "down_proj": 8}, "alpha_pattern": {"up_proj": 3}},
    "some layers": {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
    "rsLoRA": {"use_rslora": True},
    "saved modules": {
        "target_modules": ["q_proj"],
        "modules_to_save": ["down_proj", "input_layernorm", "k_proj", "lm_head"],
    },
    "trained biases": {"bias": "all"},
    "biased adapters": {"lora_bias": True},
    "dropout in evaluation": {"lora_dropout": 0.5},
}


@pytest.mark.parametrize("case", ADAPTERS)
def test_kinds_of_lora(backend, case):
    model = with_lora(tiny_model("llama", backend), **ADAPTERS[case]).eval()
    with layer_calls() as calls:
        (assert_each_as_near_as_stock if backend.device.type == "cuda" else assert_matches_stock)(model, ragged())
    assert calls["backward"] and calls["forward"] == (calls["backward"] if case == "some layers" else 0)


def test_a_wide_model_makes_the_gates_output_again(target, monkeypatch):
    monkeypatch.setattr(parameters, "_NARROW", 0)
    assert_each_as_near_as_stock(with_lora(tiny_model("qwen2", target, **WIDE, initializer_range=0.06)), ragged())


def test_two_adapters_at_once_and_a_switch_before_backward():
    model, rows = with_lora(checkpointed(tiny_model("qwen3"))), ragged()
    model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["k_proj", "down_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])
    assert_matches_stock(model, rows)
    expected, loss = gradients(model, loss_of(stock(model, *rows))), loss_of(ours(model, *rows))
    for module in model.modules():
        if hasattr(module, "scaling") and isinstance(module.scaling, dict):
            module.scaling = dict.fromkeys(module.scaling, 0.0)
    assert_same_gradients(gradients(model, loss), expected)


@pytest.mark.parametrize("frozen", ["lora_A", "lora_B"])
def test_half_of_each_adapter_is_frozen(frozen):
    model = with_lora(tiny_model("qwen2"))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and frozen not in name)
    assert_matches_stock(model, ragged())


def ops_of(model, rows):
    ops = []
    with observed(lambda op, *_: op and ops.append(op)):
        ours(model, *rows)[0].sum().backward()
    return ops


def test_frozen_weights_get_no_work_and_adapters_share_a_pass(backend):
    ops = ops_of(with_lora(tiny_model("qwen2", backend)), ragged())
    assert not [op for op in ops if op.split()[1:] in (["d_weight"], ["d_bias"])]
    assert [ops.count(f"qkv {part}") for part in ("lora_A", "lora_A d_weight", "lora_B backward")] == [2, 2, 2]


def test_a_checkpoint_skips_the_last_product():
    ops = ops_of(checkpointed(tiny_model("qwen2")), ragged())
    assert [ops.count(op) for op in ("qkv", "o", "gate_up", "down")] == [4, 4, 4, 2]


@pytest.mark.parametrize("weight", [None, 0.5])
def test_a_frozen_head_runs_again_only_for_the_entropys_gradient(weight):
    model, rows = with_lora(tiny_model("granite")), ragged()

    def loss(results):
        return results[0].sum() + (weight * results[1].sum() if weight else 0)

    with mock.patch.object(head, "_backward", wraps=head._backward) as again:
        assert_same_gradients(*(gradients(model, loss(method(model, *rows))) for method in (ours, stock)))
    assert again.called == bool(weight)


def seeded_gradients(model, rows, seed=1):
    torch.manual_seed(seed)
    return gradients(model, loss_of(in_float16(model)(ours)(model, *rows)))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_dropouts_gradient_is_that_of_its_own_loss(checkpointing):
    """No stock pass draws the same masks, so each parameter moves along its gradient instead."""
    model = tiny_model("qwen2", num_hidden_layers=1, initializer_range=0.05)
    model, rows = with_lora(checkpointed(model) if checkpointing else model, lora_dropout=0.4).train(), ragged()
    for name, gradient in seeded_gradients(model, rows).items():
        parameter, losses = model.get_parameter(name).data, []
        for step in (0.005, -0.01, 0.005):
            parameter += step * gradient / gradient.norm()
            torch.manual_seed(1)
            with torch.no_grad():
                losses.append(loss_of([x.double() for x in ours(model, *rows)]))
        assert (losses[0] - losses[1]) / 0.01 == pytest.approx(gradient.norm().item(), rel=0.005), name


def test_dropout_drops_its_share_anew_for_each_call_and_adapter(target):
    """A lone token's gradient of A is 0 in just the columns that were dropped."""
    model = tiny_model("llama", target, hidden_size=1032, num_hidden_layers=1, initializer_range=0.03)
    model = with_lora(model, lora_dropout=0.25, target_modules=["gate_proj", "up_proj"]).train()
    runs = [seeded_gradients(model, ([[1]], [[2]]), seed) for seed in (1, 2, 1)]
    dropped = torch.stack([(found == 0).all(0) for run in runs for name, found in run.items() if "lora_A" in name])
    assert ((dropped.float().mean(1) - 0.25).abs() < 0.06).all()
    assert torch.equal(dropped[:2], dropped[4:])
    for first, second in (0, 1), (0, 2), (1, 3):
        assert abs((dropped[first] & dropped[second]).float().mean() - 0.25**2) < 0.04


def test_dropout_keeps_the_mean():
    model = with_lora(tiny_model("llama", num_hidden_layers=1), lora_dropout=0.5, lora_alpha=0.04)
    rows = rows_of((5, [40]))
    with torch.no_grad():
        with model.disable_adapter():
            base = ours(model, *rows)[0]
        effect = ours(model.eval(), *rows)[0] - base
        mean = torch.stack([ours(model.train(), *rows)[0] - base for _ in range(100)]).mean(0)
    assert (mean - effect).norm() < 0.2 * effect.norm()


def test_a_gpu_drops_what_the_cpu_drops(gpu, monkeypatch):
    model, rows = (
        with_lora(tiny_model("qwen3", gpu, **WIDE, initializer_range=0.04), lora_dropout=0.3).train(),
        ragged(),
    )
    monkeypatch.setattr(torch, "randint", lambda _, size, device: torch.full(size, 7 << 40, device=device))
    found, expected = (seeded_gradients(each, rows) for each in (model, copy.deepcopy(model).cpu().float()))
    for name, gradient in expected.items():
        assert (found[name].cpu() - gradient).norm() < 8 * torch.finfo(gpu.dtype).eps * gradient.norm(), name


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("lora", [False, True])
def test_equal_bits_in_every_run_and_with_any_checkpointing(target, lora):
    on_gpu = target.device.type == "cuda"
    model = tiny_model("qwen3", target, **(WIDE if on_gpu else {}), num_hidden_layers=3).train()
    model = with_lora(model, lora_dropout=0.1) if lora else model
    rows = rows_of((200, [600] * 8)) if on_gpu else ragged()
    expected = seeded_gradients(model, rows)
    for options in None, {}, {"offload": True}, {"every_n_layers": 2}:
        found = seeded_gradients(model if options is None else checkpointed(model, **options), rows)
        assert all(torch.equal(found[name], gradient) for name, gradient in expected.items()), options


def test_checkpointing_follows_the_models_switch():
    model = checkpointed(tiny_model("qwen2", num_hidden_layers=3), every_n_layers=2)
    for training, expected in (True, {"forward": 2, "recomputing": 2, "saving": 1, "backward": 1}), (False, None):
        with layer_calls() as calls:
            ours(model.train(training), *ragged())[0].sum().backward()
        assert calls == (expected or {"saving": 3, "backward": 3})


@pytest.mark.parametrize("offload", [False, True])
def test_saved_tensor_hooks_get_no_weight_and_no_parked_input(backend, offload):
    model, rows = checkpointed(tiny_model("qwen3", backend), offload=offload), rows_of((8, [1024] * 2))
    weights, packed = {weight.data_ptr() for weight in model.model.layers.parameters()}, []
    expected = gradients(model, loss_of(ours(model, *rows)))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x) or x.clone(), lambda x: x):
        loss = loss_of(ours(model, *rows))
    assert not any(x.data_ptr() in weights or x.is_pinned() for x in packed)
    for name, gradient in gradients(model, loss).items():
        assert (gradient - expected[name]).norm() <= 0.02 * expected[name].norm(), name
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize(("family", "checkpoints"), [("qwen3", 11), ("granitemoe", 22)])
def test_offloading_parks_the_layers_inputs(gpu, family, checkpoints):
    model, rows, held = tiny_model(family, gpu, hidden_size=512, num_hidden_layers=12), rows_of((8, [1024] * 4)), []
    for offload in False, False, True:
        before = torch.cuda.memory_allocated()
        loss = loss_of(ours(checkpointed(model, offload=offload), *rows))
        held.append(torch.cuda.memory_allocated() - before)
        loss.backward()
    assert held[1] - held[2] >= checkpoints * 4096 * 512 * 4


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_second_backward_gives_the_same(backend, checkpointing):
    model = tiny_model("qwen3", backend)
    loss = loss_of(ours(checkpointed(model, offload=True) if checkpointing else model, *ragged()))
    first, second = (torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0.02, atol=0.02 if backend.device.type == "cuda" else 0)


def test_gradients_accumulate_and_meet_their_hooks():
    model, rows = tiny_model("qwen2"), ragged()
    expected = gradients(model, loss_of(stock(model, *rows)))
    model.zero_grad()
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient / 2)
    for _ in range(2):
        loss_of(ours(model, *rows)).backward()
    assert_same_gradients({name: parameter.grad for name, parameter in model.named_parameters()}, expected)


def test_a_weight_that_changes_before_backward_is_an_error():
    model = tiny_model("qwen2")
    loss = loss_of(ours(model, *ragged()))
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_weights_of_any_layout(backend):
    model = tiny_model("qwen2", backend)
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight.data = mlp.up_proj.weight.data.T.contiguous().T
    weight = mlp.down_proj.weight.data
    mlp.down_proj.weight.data = torch.cat([weight.new_zeros(1), weight.flatten()])[1:].view_as(weight)
    with torch.no_grad():
        assert torch.equal(*(ours(each, [[1, 2]], [[3, 4]])[0] for each in (model, tiny_model("qwen2", backend))))


def test_the_ordinary_path_leaves_nothing_behind(monkeypatch):
    model = checkpointed(tiny_model("mistral"))
    source = sys.modules[type(model).__module__]
    monkeypatch.setattr(source, "ALL_ATTENTION_FUNCTIONS", AttentionInterface())  # as before any other test

    def state():
        return [dict(vars(thing)) for module in model.modules() for thing in (module, type(module))], dict(vars(source))

    before = state()
    ours(model, *ragged())[0].sum().backward()
    assert state() == before


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.slow
def test_memory_is_flat_over_200_steps(backend, lora):
    on_gpu = backend.device.type == "cuda"
    model = checkpointed(tiny_model("qwen3", backend, num_hidden_layers=2 if on_gpu else 1), offload=lora)
    model = with_lora(model, lora_dropout=0.1) if lora else model
    weight = next(parameter for parameter in reversed(list(model.parameters())) if parameter.requires_grad)

    def steps(count):
        for step in range(count):
            grpokern.score(model, [[1, 2]], [[3] * (1 + step % 10)]).logprobs.sum().backward()
        held = torch.cuda.memory_allocated() if on_gpu else 0, sys.getrefcount(weight)
        gc.collect()  # torch's custom ops leave cycles, which hold no tensor
        return *held, len(gc.get_objects())

    gc.collect()
    gc.disable()  # so that a cycle shows
    try:
        (memory, references, objects), after = steps(20), steps(200)
    finally:
        gc.enable()
    assert after[:2] == (memory, references) and after[2] - objects < 200


@pytest.mark.parametrize("checkpointing", [False, True])
def test_running_out_of_memory_is_torchs_error_and_harms_nothing(gpu, checkpointing):
    model, rows = tiny_model("qwen2", gpu, intermediate_size=16384, initializer_range=0.03).train(), ragged()
    model = checkpointed(model, offload=True) if checkpointing else model
    expected, large = ours(model, *rows)[0].detach(), rows_of((8, [2000] * 8))
    loss = loss_of(ours(model, *large))
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (400 << 20)) / total)
    try:
        for work in loss.backward, lambda: ours(model, *large):
            with pytest.raises(torch.OutOfMemoryError):
                work()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.equal(ours(model, *rows)[0], expected)
    assert_each_as_near_as_stock(model, rows)
