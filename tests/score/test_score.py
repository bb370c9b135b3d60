import copy
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import wraps

import pytest
import torch
from accelerate.utils import compile_regions
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import grpokern
from grpokern._score.heads import chunks
from models import FAMILIES, VOCAB, hf_logprobs, random_prompts, tiny_model
from passes import layer_calls, layers_on_the_pass


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


def rows_of(*groups):
    """Shuffled rows, from (prompt length, completion lengths) pairs."""
    rows = [(p, c) for length, lengths in groups for p in random_prompts(length) for c in random_prompts(*lengths)]
    rows = [rows[index] for index in torch.randperm(len(rows))]
    return [prompt for prompt, _ in rows], [completion for _, completion in rows]


def ragged():
    return rows_of((9, [5, 0, 1, 12]), (1, [3, 2]), (70, [66]), (4, [0]))


def stock(model, prompts, completions, temperature=1.0):
    """Log-probs and entropies from a right-padded batch with whole logits, shaped as score() shapes them."""
    rows = [torch.tensor(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(next(model.parameters()).device)
    # Over a real vocabulary, torch's fp32 softmax alone puts gradients 4e-4 from the exact ones.
    log_p = (model(input_ids=ids, use_cache=False).logits[:, :-1].double() / temperature).log_softmax(-1)
    both = torch.stack([log_p.gather(-1, ids[:, 1:, None])[..., 0], -(log_p.exp() * log_p).sum(-1)], -1).float()
    spans = [both[i, len(prompts[i]) - 1 : len(row) - 1] for i, row in enumerate(rows)]
    return torch.nn.utils.rnn.pad_sequence(spans, batch_first=True).unbind(-1)


def ours(model, prompts, completions, temperature=1.0):
    scores = grpokern.score(model, prompts, completions, temperature=temperature, entropy=True)
    return scores.logprobs, scores.entropy


def loss_of(results):
    """Every token gets its own weight, so that tokens which swap places show."""
    logprobs, entropy = results
    weights = torch.arange(logprobs.numel(), device=logprobs.device).view_as(logprobs)
    return (logprobs * weights.cos() + entropy * weights.sin()).sum()


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.float().clone() for name, p in model.named_parameters() if p.requires_grad}


def assert_same_gradients(actual, expected):
    assert list(actual) == list(expected)
    # A bias that softmax cancels has a gradient of pure rounding error, so it is judged by the others' size.
    floor = 1e-2 * max(gradient.abs().max() for gradient in expected.values())
    for name, gradient in expected.items():
        assert (actual[name] - gradient).abs().max() <= 1e-4 * max(gradient.abs().max(), floor), name


def assert_matches_stock(model, rows, temperature=1.0, stock_model=None):
    stock_model = stock_model or model
    expected = stock(stock_model, *rows, temperature)
    expected_gradients = gradients(stock_model, loss_of(expected))
    actual = ours(model, *rows, temperature)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    stock_model.zero_grad()
    actual_gradients = gradients(model, loss_of(actual))
    assert_same_gradients(dict(zip(expected_gradients, actual_gradients.values(), strict=True)), expected_gradients)


def assert_compiles_once(model, plain):
    torch.compiler.reset()
    assert_matches_stock(model, ragged(), stock_model=plain)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in rows_of((3, [4, 5])), rows_of((40, [2] * 9), (2, [30])):
            assert_matches_stock(model, rows, stock_model=plain)


def errors(model, rows, method, exact, exact_gradients):
    results = method(model, *rows)
    found = gradients(model, loss_of(results))
    pairs = [(results[0], exact[0]), (results[1], exact[1])]
    pairs.append(tuple(torch.cat([g.flatten() for g in each.values()]) for each in (found, exact_gradients)))
    return torch.stack([(actual - expected).abs().mean() for actual, expected in pairs])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_gradient_matches_the_stock_model(family):
    model = tiny_model(family)
    with layer_calls() as calls:
        assert_matches_stock(model, ragged(), temperature=0.8)
    assert calls == Counter(["saving", "backward"] * layers_on_the_pass(model))


@pytest.mark.parametrize(
    "groups",
    [[(1, [1])], [(6, [1, 1, 1])], [(1, [4, 0, 7])], [(5, [6])], [(17, [1 + i % 7 for i in range(64)])]],
    ids=["one token in all", "one-token responses", "one-token prompt", "group of 1", "group of 64"],
)
def test_edges(groups):
    assert_matches_stock(tiny_model("qwen2"), rows_of(*groups))


def test_repeated_rows_add_their_gradients():
    prompts, completions = ragged()
    assert_matches_stock(tiny_model("llama"), (prompts * 3, completions + completions + completions[::-1]))


@pytest.mark.parametrize(
    ("family", "groups"),
    [*((family, [(70, [66, 0, 1, 40]), (1, [3, 100])]) for family in FAMILIES), ("qwen2", [(5, [0, 1, 4, 7] * 16)])],
    ids=[*FAMILIES, "group of 64"],
)
def test_error_is_no_larger_than_the_stock_models(target, family, groups):
    model, rows = tiny_model(family, target), rows_of(*groups)
    precise = copy.deepcopy(model).float()
    exact = stock(precise, *rows)
    exact_gradients = gradients(precise, loss_of(exact))
    our_errors, stock_errors = (errors(model, rows, method, exact, exact_gradients) for method in (ours, stock))
    assert (our_errors <= 1.5 * stock_errors + 1e-4).all()


@pytest.mark.parametrize("checkpointing", [None, False, True], ids=["plain", "checkpointed", "reentrant"])
def test_fp32_weights_under_autocast(backend, checkpointing):
    model, rows = tiny_model("qwen2", backend).float().train(), rows_of((30, [66, 0, 1, 40]), (9, [50, 60]))
    exact = stock(model, *rows)
    exact_gradients = gradients(model, loss_of(exact))
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    autocast = torch.autocast(backend.device.type, torch.bfloat16)
    our_errors, stock_errors = (errors(model, rows, autocast(f), exact, exact_gradients) for f in (ours, stock))
    assert (our_errors <= 1.5 * stock_errors).all()


def test_fully_masked_batch_has_a_zero_gradient(target):
    model = tiny_model("qwen2", target)
    for rows, weight in (rows_of((5, [0, 0]), (1, [0])), 1), (ragged(), 0):
        scores = grpokern.score(model, *rows, entropy=True)
        loss = ((scores.logprobs + scores.entropy) * scores.mask * weight).sum()
        assert loss.item() == 0
        assert not any(gradient.any() for gradient in gradients(model, loss).values())


def test_result_has_the_shape_of_a_rollout(backend):
    model = tiny_model("qwen3", backend)
    rollout = grpokern.generate(model, random_prompts(7, 30), n=4, max_new_tokens=24, eos_token_id=range(12), seed=1)
    scores = grpokern.score(model, rollout.prompt_ids, rollout.completion_ids)
    assert scores.entropy is None
    assert torch.equal(scores.mask, rollout.mask) and not scores.mask.all()
    assert not scores.logprobs[~scores.mask].any()
    assert (scores.logprobs - rollout.logprobs).abs().mean() < 1e-4 + 8 * torch.finfo(backend.dtype).eps


def test_prompts_are_computed_once():
    model, seen = tiny_model("qwen2"), []
    model.model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:2]))
    grpokern.score(model, *rows_of((50, [10] * 8), (20, [5] * 4)))
    assert seen == [(1, 50 + 8 * 9 + 20 + 4 * 4)]


def test_tensors_and_arrays_are_read_as_ids():
    model, prompts, completions = tiny_model("qwen2"), torch.randint(VOCAB, (3, 5)), torch.randint(VOCAB, (3, 4))
    expected = hf_logprobs(model, prompts.tolist(), completions.tolist())
    for form in torch.Tensor.int, torch.Tensor.numpy, list:
        logprobs = grpokern.score(model, form(prompts), form(completions)).logprobs
        torch.testing.assert_close(logprobs.flatten(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ["one has no bias", "one is frozen", "one matrix twice"])
def test_q_k_and_v_that_differ(case):
    model = tiny_model("qwen2")
    attention = model.model.layers[1].self_attn
    if case == "one has no bias":
        attention.k_proj.bias = None
    elif case == "one is frozen":
        attention.k_proj.requires_grad_(False)
    else:
        attention.v_proj.weight = attention.k_proj.weight
    assert_matches_stock(model, ragged())


def test_a_checkpointed_pass_may_be_watched_in_forward_alone():
    model, rows = tiny_model("qwen2").train(), ragged()
    expected = gradients(model, loss_of(stock(model, *rows)))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with Watcher() as watcher:
        loss = loss_of(ours(model, *rows))
    assert torch.ops.grpokern.head_forward.default in watcher.ops
    assert_same_gradients(gradients(model, loss), expected)


def test_head_with_a_bias():
    model = tiny_model("llama")
    model.lm_head.bias = torch.nn.Parameter(torch.randn(VOCAB))
    assert_matches_stock(model, ragged())


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "lm_head", "embed_tokens"]},
        {"target_modules": ["v_proj", "lm_head"], "use_dora": True},
        {"target_modules": ["k_proj"], "modules_to_save": ["lm_head"]},
    ],
    ids=["body", "head", "dora", "trained head"],
)
def test_peft(options, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.setattr(chunks, "LOGITS", {"cpu": 100 * VOCAB})
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    model, rows = peft.get_peft_model(tiny_model("llama"), config), ragged()
    assert_matches_stock(model, rows)
    with model.disable_adapter():
        torch.testing.assert_close(ours(model, *rows), stock(tiny_model("llama"), *rows), atol=1e-4, rtol=0)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_several_forwards_before_one_backward(reentrant, implementation):
    model, batches = tiny_model("qwen2").train(), [ragged(), rows_of((3, [4, 5])), rows_of((8, [2, 9]))]
    model.set_attn_implementation(implementation)
    expected = gradients(model, sum(loss_of(stock(model, *rows)) for rows in batches))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss = sum(loss_of(method(model, *rows)) for method, rows in zip((ours, stock, ours), batches, strict=True))
    assert_same_gradients(gradients(model, loss), expected)


def hook_layers(model):
    """So that their own modules run."""
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.slow
def test_compiled_layers_on_their_own_modules_serve_every_length(checkpointing):
    model = hook_layers(tiny_model("qwen2", num_hidden_layers=1).train())
    if checkpointing:
        model.gradient_checkpointing_enable()
    for layer in model.model.layers:
        layer.compile(backend="aot_eager", dynamic=True, fullgraph=not checkpointing)  # nor can a stock call
    assert_compiles_once(model, tiny_model("qwen2", num_hidden_layers=1))


@pytest.mark.slow
def test_a_compiled_forward_runs_on_the_models_own_modules():
    model = tiny_model("qwen2", num_hidden_layers=1)
    model.forward = torch.compile(model.forward, backend="aot_eager", dynamic=True, fullgraph=True)
    assert_compiles_once(model, tiny_model("qwen2", num_hidden_layers=1))


@pytest.mark.parametrize("how", ["layers", "in place", "wrapped", "regions"])
def test_the_pass_takes_the_place_of_compiled_code(how):
    model, options = tiny_model("qwen2"), {"backend": lambda *_: pytest.fail("it compiled"), "fullgraph": True}
    for module in {"layers": model.model.layers, "in place": [model]}.get(how, []):
        module.compile(**options)
    if how in ("wrapped", "regions"):
        model = (torch.compile if how == "wrapped" else compile_regions)(model, **options)
    with layer_calls() as calls:
        assert_matches_stock(model, ragged(), stock_model=tiny_model("qwen2"))
    assert calls == {"saving": 2, "backward": 2}


@pytest.mark.parametrize("find_unused", [False, True])
def test_ddp_reduces_every_gradient(find_unused):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(tiny_model("llama"), find_unused_parameters=find_unused)
        reduced = []

        def count(_, bucket):
            reduced.extend(bucket.parameters())
            done = torch.futures.Future()
            done.set_result(bucket.buffer())
            return done

        model.register_comm_hook(None, count)
        for _ in range(2):
            assert_matches_stock(model, ragged(), stock_model=tiny_model("llama"))
        assert len(reduced) == 2 * len(list(model.parameters()))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_ordinary_calls_are_unchanged(implementation, tmp_path):
    model, (short, long) = tiny_model("mistral"), random_prompts(3, 8)
    model.set_attn_implementation(implementation)
    config, attributes = model.config.to_dict(), set(vars(model.lm_head))
    grpokern.score(model, *ragged())
    assert (model.config.to_dict(), set(vars(model.lm_head))) == (config, attributes)
    assert model.config._attn_implementation == implementation

    model.save_pretrained(tmp_path)
    ids, mask = torch.tensor([[0] * 5 + short, long]), torch.tensor([[0] * 5 + [1] * 3, [1] * 8])
    expected = grpokern.generate(model, [short, long], max_new_tokens=6, temperature=0).completion_ids
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), AutoModelForCausalLM.from_pretrained(tmp_path)
    for each in model, *copies:
        assert each.generate(ids, attention_mask=mask, max_new_tokens=6, pad_token_id=0)[:, 8:].tolist() == expected


def test_threads_share_a_model():
    model, batches = tiny_model("qwen2"), [rows_of((5, [7, 3])) for _ in range(12)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda i: (stock if i % 3 == 0 else ours)(model, *batches[i]), range(12)))
    for result, rows in zip(results, batches, strict=True):
        torch.testing.assert_close(result, stock(model, *rows), atol=1e-4, rtol=0)


def test_a_failed_call_leaves_the_model_usable():
    model = tiny_model("qwen2")
    hook = model.model.norm.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        grpokern.score(model, *ragged())
    hook.remove()
    assert_matches_stock(model, ragged())


@pytest.mark.parametrize(
    ("prompts", "completions", "error", "message"),
    [
        ([[1], [2]], [[3]], ValueError, "prompt_ids has 2 rows and completion_ids has 1"),
        ([], [], ValueError, "prompt_ids has no rows"),
        ([[1], []], [[3], [4]], ValueError, r"prompt_ids\[1\] is empty"),
        ([[1, VOCAB]], [[3]], ValueError, rf"prompt_ids\[0\] holds token id {VOCAB}"),
        ([[1], [1]], [[3], [4, -100]], ValueError, r"completion_ids\[1\] holds token id -100"),
        ([[1.5]], [[3]], TypeError, r"prompt_ids\[0\] must be a list of token ids"),
        ([1, 2], [3, 4], TypeError, r"prompt_ids\[0\] must be a list of token ids"),
        ([[1]], ["text"], TypeError, r"completion_ids\[0\] must be a list of token ids"),
        (None, [[3]], TypeError, "prompt_ids must be a list"),
    ],
)
def test_bad_rows_are_refused_before_the_model_runs(prompts, completions, error, message):
    model = tiny_model("qwen2")
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(error, match=message):
        grpokern.score(model, prompts, completions)


@pytest.mark.parametrize("temperature", [0, -1.0, float("nan"), float("inf")])
def test_bad_temperature(temperature):
    with pytest.raises(ValueError, match="temperature"):
        grpokern.score(tiny_model("qwen2"), [[1]], [[2]], temperature=temperature)


@pytest.mark.parametrize(
    ("family", "config"),
    [("mistral", {}), ("qwen2", {"use_sliding_window": True, "max_window_layers": 1})],
)
def test_a_window_is_counted_along_each_row(family, config):
    model = tiny_model(family, sliding_window=16, **config)
    assert_matches_stock(model, rows_of((10, [7, 7, 3])))
    assert_matches_stock(model, rows_of((10, [8, 40, 3]), (30, [2, 17])))


def test_other_maths_is_refused_by_name():
    hooked = tiny_model("qwen2")
    hooked.lm_head.register_forward_hook(lambda module, args, logits: logits / 2)
    dynamic = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    for model, cause in [
        (tiny_model("qwen2", attention_dropout=0.1).train(), "attention dropout"),
        (tiny_model("llama", rope_parameters=dynamic), "RoPE"),
        (hooked, "forward hook"),
    ]:
        with pytest.raises(grpokern.UnsupportedError, match=cause):
            grpokern.score(model, [[1]], [[2]])
    assert_matches_stock(tiny_model("qwen2", attention_dropout=0.1), ragged())


def test_fp32_on_a_gpu_needs_autocast(gpu):
    with pytest.raises(grpokern.UnsupportedError, match="autocast"):
        grpokern.score(tiny_model("qwen2", gpu).float(), [[1]], [[2]])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("part", ["input_layernorm", "self_attn.o_proj"])
def test_code_inside_a_layer_still_runs(family, part):
    model = tiny_model(family)
    model.model.layers[1].get_submodule(part).register_forward_hook(lambda _, __, out: 2 * out)
    assert_matches_stock(model, ragged())


@pytest.mark.parametrize("kind", ["backward pre-hook", "global hook", "Linear.forward"])
@pytest.mark.parametrize("name", ["self_attn.q_proj", "mlp.down_proj"])
def test_code_around_a_projection_still_runs(name, kind, monkeypatch, request):
    model, forward = tiny_model("qwen2"), torch.nn.Linear.forward
    part = model.model.layers[1].get_submodule(name)
    if kind == "backward pre-hook":
        part.register_full_backward_pre_hook(lambda _, gradients: (2 * gradients[0],))
    elif kind == "global hook":
        hook = torch.nn.modules.module.register_module_forward_hook(lambda m, _, out: 2 * out if m is part else None)
        request.addfinalizer(hook.remove)
    else:
        monkeypatch.setattr(torch.nn.Linear, "forward", wraps(forward)(lambda m, x: 1.1 * forward(m, x)))
    assert_matches_stock(model, ragged())


@pytest.mark.parametrize("change", [torch.Tensor.half, torch.Tensor.to_sparse_csr])
@torch.no_grad()
def test_a_projection_that_cannot_be_joined(change):
    model, rows = tiny_model("llama"), ragged()
    part = model.model.layers[0].self_attn.k_proj
    part.weight.copy_(part.weight.bfloat16().half())
    with torch.autocast("cpu", torch.bfloat16, enabled=change is torch.Tensor.half):
        expected = ours(model, *rows)
        part.weight = torch.nn.Parameter(change(part.weight))
        torch.testing.assert_close(ours(model, *rows), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("change", [lambda logits: 5 * logits.tanh(), lambda logits: logits.mul_(2)])
def test_changes_to_the_logits_are_refused(change):
    model = tiny_model("llama")
    model.register_forward_hook(lambda _, __, out: type(out)(logits=change(out.logits)))
    with pytest.raises(grpokern.UnsupportedError, match="changes the logits"):
        grpokern.score(model, *ragged())


def test_a_gradient_needs_a_temperature_that_fp32_can_follow():
    model = tiny_model("llama")
    with pytest.raises(grpokern.UnsupportedError, match="temperature must be at least"):
        grpokern.score(model, [[1]], [[2]], temperature=1e-3)
    with torch.no_grad():
        assert grpokern.score(model, [[1]], [[2]], temperature=1e-3).logprobs.isfinite().all()


def test_switching_the_heads_adapter_before_backward_is_an_error():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(target_modules=["lm_head"]))
    model.add_adapter("other", peft.LoraConfig(target_modules=["lm_head"]))
    scores = grpokern.score(model, *ragged())
    model.set_adapter("other")
    with pytest.raises(RuntimeError, match="adapters were switched"):
        scores.logprobs.sum().backward()


def test_generate_works_while_another_thread_scores():
    model, seen = tiny_model("llama"), []

    def rollout():
        return grpokern.generate(model, [[1]], max_new_tokens=4, seed=0).completion_ids

    def make_inputs_require_grads(*_):  # the name of a hook that the engine accepts
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(rollout).result())

    model.model.embed_tokens.register_forward_hook(make_inputs_require_grads)
    grpokern.score(model, [[1]], [[2]])
    assert seen == [rollout()]


@pytest.mark.parametrize("family", FAMILIES)
def test_checkpointed_layers_run_twice_in_score_and_in_later_calls(family):
    model = tiny_model(family).train()
    model.gradient_checkpointing_enable()
    with layer_calls() as made:
        grpokern.score(model, [[1, 2]], [[3, 4]]).logprobs.sum().backward()
    assert made == Counter(["forward", "recomputing"] * layers_on_the_pass(model))

    calls = []
    model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    model(torch.tensor([[1, 2, 3]]), use_cache=False).logits.sum().backward()
    assert len(calls) == 2
