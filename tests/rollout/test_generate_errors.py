"""Bad input is named, and leaves the process and the model usable."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import _grpokern
import grpokern
from grpokern import UnsupportedError
from models import VOCAB, model_with_limit, random_prompts, tiny_model

NAN = float("nan")


def probe(model):
    return grpokern.generate(model, [[1, 2, 3]], n=2, max_new_tokens=6, seed=0).completion_ids


def test_bad_arguments(backend):
    model = tiny_model("llama", backend)
    before = probe(model)
    cases = [
        ({"prompts": []}, ValueError, "prompts is empty"),
        ({"prompts": [[1], []]}, ValueError, r"prompts\[1\] is empty"),
        ({"prompts": None}, TypeError, "prompts must be"),
        ({"prompts": [[1], 2]}, TypeError, r"prompts\[1\] must be"),
        ({"prompts": [[1.5]]}, TypeError, r"prompts\[0\] must hold integer token ids"),
        ({"prompts": [[1], [VOCAB]]}, ValueError, rf"prompts\[1\] has the token id {VOCAB}, outside the vocabulary"),
        ({"prompts": [[-1]]}, ValueError, "token id -1"),
        ({"prompts": [[2**40]]}, ValueError, "outside the vocabulary"),
        ({"prompts": [[1] * 8193]}, ValueError, "8193 tokens, past the model's context of 8192"),
        ({"prompts": "text"}, ValueError, "tokenizer: text prompts"),
        ({"stop": "\n"}, ValueError, "tokenizer: .* stop strings"),
        ({"stop": [""]}, ValueError, "stop holds an empty string"),
        ({"stop": 3}, TypeError, "stop must be"),
        ({"n": 0}, ValueError, "n must be"),
        ({"n": 2.0}, TypeError, "n must be an integer"),
        ({"n": 2**24, "prompts": [[1], [2]]}, ValueError, "past the limit"),
        ({"max_new_tokens": 0}, ValueError, "max_new_tokens"),
        ({"min_new_tokens": 257}, ValueError, "min_new_tokens"),
        ({"seed": 2**64}, ValueError, "seed"),
        ({"eos_token_id": [1, VOCAB]}, ValueError, "eos_token_id"),
        ({"eos_token_id": range(VOCAB), "min_new_tokens": 1}, FloatingPointError, "leave no token"),
        ({"dtype": torch.float64}, UnsupportedError, "dtype must be"),
        ({"kv_cache_bytes": 0}, ValueError, "kv_cache_bytes"),
        ({"kv_cache_bytes": 100}, MemoryError, "too few for one prompt .* raise kv_cache_bytes"),
        ({"kv_cache_bytes": 40_000, "max_new_tokens": 999}, MemoryError, "raise kv_cache_bytes"),
        ({"kv_cache_bytes": 2**60, "n": 200, "max_new_tokens": 2**24}, MemoryError, "out of memory: .* KV cache"),
        ({"model": 3}, TypeError, "model must be"),
    ]
    ranges = {"temperature": [-1, NAN, torch.inf], "top_k": [-1], "top_p": [0, 1.1, NAN], "min_p": [-0.1, 2, NAN]}
    ranges["repetition_penalty"] = [0, -1, NAN]
    cases += [({name: value}, ValueError, f"{name} must be between") for name in ranges for value in ranges[name]]
    for change, error, message in cases:
        with pytest.raises(error, match=message):
            grpokern.generate(**{"model": model, "prompts": [[1, 2]]} | change)
    assert probe(model) == before


@pytest.mark.parametrize(
    "name", ["layers.0.self_attn.k_proj", "layers.1.self_attn.v_proj", "layers.1.mlp.gate_proj", "norm"]
)
def test_nan_weights(target, name):
    model = tiny_model("qwen3", target)
    before, weight = probe(model), model.model.get_submodule(name).weight.data.view(-1)
    kept, weight[0] = weight[0].clone(), NAN
    with pytest.raises(FloatingPointError, match="weights hold NaN"):
        probe(model)
    weight[0] = kept
    assert probe(model) == before


class Quantised(torch.nn.Linear):
    pass


def changed(change):
    model = tiny_model("llama")
    change(model, model.model.layers[1])
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12, vocab_size=9)), "GPT2LMHeadModel is not supported"),
        (lambda: tiny_model("llama").model, "LlamaModel is not supported"),
        (lambda: model_with_limit(7), "past 7 tokens it scales its queries .* may have 8"),
        (lambda: tiny_model("qwen2", rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "RoPE type 'dynamic'"),
        (lambda: tiny_model("qwen2", hidden_act="gelu"), "activation of .*mlp is a GELUActivation"),
        (lambda: tiny_model("qwen2").to("meta"), "meta device"),
        (lambda: changed(lambda _, layer: layer.mlp.register_forward_hook(print)), "layers.1.mlp has a forward hook"),
        (lambda: changed(lambda model, _: model.register_forward_pre_hook(print)), "forward hook"),
        (lambda: changed(lambda model, _: setattr(model, "forward", abs)), "forward of the model was replaced"),
        (lambda: changed(lambda _, layer: setattr(layer.mlp, "forward", abs)), "forward of .*mlp was replaced"),
        (
            lambda: changed(lambda _, layer: setattr(layer.mlp.up_proj, "__class__", Quantised)),
            "up_proj is a .*Quantised",
        ),
        (lambda: changed(lambda _, layer: setattr(layer, "mlp", torch.nn.ModuleList())), "layers.1.mlp is a"),
        (lambda: changed(lambda _, layer: layer.mlp.to(torch.float8_e4m3fn)), "Quantised and sharded"),
    ],
)
def test_unsupported_models_are_refused_by_name(build, message):
    with pytest.raises(UnsupportedError, match=message):
        probe(build())


def test_weights_of_the_wrong_shape():
    model = changed(lambda _, layer: setattr(layer.self_attn, "o_proj", torch.nn.Linear(5, 96)))
    with pytest.raises(ValueError, match=r"layer 1's output matrix has shape \[96, 5\], expected \[96, 96\]"):
        probe(model)


def test_a_cuda_tensor_in_a_cpu_only_build():
    if "cuda" in _grpokern.backends():
        pytest.skip("this build has CUDA")

    class OnCuda:
        def __dlpack_device__(self):
            return 2, 0

    with pytest.raises(UnsupportedError, match="logits is on cuda:0, but grpokern was built without CUDA"):
        _grpokern.logprob_forward(None, None, None, OnCuda(), None, 1.0, (0, 1))


def test_ctrl_c_ends_a_rollout(backend):
    model = tiny_model("llama", backend)
    before = probe(model)
    timer = threading.Timer(0.5, signal.raise_signal, [signal.SIGINT])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            grpokern.generate(model, [[1]], max_new_tokens=500_000)  # would take minutes
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    assert probe(model) == before


def test_threads_get_what_they_would_get_alone(backend):
    model, prompts = tiny_model("qwen2", backend), random_prompts(4, 300)

    def run(seed):
        with torch.cuda.stream(torch.cuda.Stream() if model.device.type == "cuda" and seed % 2 else None):
            out = grpokern.generate(model, prompts, n=10, max_new_tokens=30, eos_token_id=range(9), seed=seed)
            return out.completion_ids, out.logprobs.tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(9))) == [run(seed) for seed in range(9)]


def test_importing_does_not_load_torch():
    code = "import sys, grpokern, grpokern._cli, grpokern.rewards; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
