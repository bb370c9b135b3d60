"""The profiler's counts against other counters, its reading of traces, and the command from end to end."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from grpokern import _engine, _profile_decode
from grpokern._cli import main
from grpokern._profile_advice import on_decode
from grpokern._profile_costs import step_costs
from grpokern._profile_table import as_text
from grpokern._profile_trace import Launch, Span, busy_seconds, charges, replays
from grpokern._weights import read_weights
from models import tiny_model

PRODUCTS = ["qkv", "o", "gate_up", "down", "head"]


@pytest.mark.parametrize("lora", [False, True])
def test_products_count_every_weight_once_and_the_flops_that_torch_counts(lora):
    model = tiny_model("llama")
    if lora:
        peft = pytest.importorskip("peft")
        peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["o_proj", "down_proj"]))
    costs = step_costs(read_weights(model, None), [5, 9], 3, own=1, norms=5)
    weights = sum(p.nbytes for name, p in model.named_parameters() if "embed_tokens" not in name)
    assert sum(costs[op].minimum for op in [*PRODUCTS, "norm"]) == weights
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.zeros(6, 1, dtype=torch.long))
    counted = counter.get_flop_counts()["Global"]
    assert sum(costs[op].flops for op in PRODUCTS) == counted[torch.ops.aten.mm] + counted[torch.ops.aten.addmm]


def test_a_prompt_counts_once_in_the_minimum_and_for_each_reader_in_the_bytes_moved():
    weights = read_weights(tiny_model("llama"), None)
    key = 2 * 2 * 2 * 16 * 4  # layers, K and V, KV heads, head size, bytes
    bare, short, long = (step_costs(weights, [p], 32, own=10, norms=0)["attention"] for p in (1, 101, 1001))
    assert (bare.minimum, short.minimum, long.minimum) == (320 * key, 420 * key, 1320 * key)
    assert short.extra - bare.extra == 31 * 100 * key
    assert long.extra - bare.extra == 1000 * key  # 96 queries make two tiles


def test_busy_time_is_the_union_within_the_window():
    spans = [Span(0, 3, ""), Span(2, 6, ""), Span(3, 4, ""), Span(8, 12, ""), Span(20, 21, "")]
    assert busy_seconds(spans, 1, 10) == 7


LAUNCHES = [
    Launch("qkv", "small", 64, 0),
    Launch("o", "cublas"),
    Launch("head", "cublas"),
    Launch("sample", "draw", 40, 8),
]


def replay(number, names=("void gk::a<1>()", "nvjet", "splitKreduce_kernel", "Memset (Device)", "nvjet", "gk::b()")):
    """Each kernel starts one unit before the last one ends, and ends two after it."""
    return [Span(100 * number + 2 * i - 1, 100 * number + 2 * i + 2, name, number) for i, name in enumerate(names)]


def test_overlapping_kernels_are_matched_to_ops_and_charged_no_time_twice():
    (matched,) = replays([Span(0, 1, "gk::prefill()", 9), *replay(1), *replay(2)[1:]], LAUNCHES)
    assert [(launch.op, charge) for launch, charge in charges(matched)] == [
        *[("qkv", 3), ("o", 2), ("o", 2)],
        *[("head", 2), ("head", 2), ("sample", 2)],
    ]


@pytest.fixture(scope="module")
def profiler():
    return _profile_decode.DecodeProfiler(tiny_model("llama"), [[1, 2, 3]], 2, 4)


def hear_of_a_graph(monkeypatch, steps):
    def trace(work, device):
        for op, kernel, registers, local_bytes in LAUNCHES:
            _engine.observer.get()(op, None, 0, 0)
            _engine.observer.get()(None, kernel, *((-1, -1) if registers is None else (registers, local_bytes)))
        _engine.observer.get()("end", None, 0, 0)
        return [span for number in range(steps) for span in replay(number)], []

    monkeypatch.setattr(_profile_decode, "trace", trace)
    monkeypatch.setattr(_profile_decode.DecodeProfiler, "_on_cpu", _profile_decode.DecodeProfiler._on_gpu)


def test_a_trace_becomes_a_table_of_kernels(profiler, monkeypatch):
    hear_of_a_graph(monkeypatch, 4)
    decode = profiler.finish()
    assert {op["name"]: op["seconds"] for op in decode["ops"]} == {"qkv": 3, "o": 4, "head": 4, "sample": 2}
    assert decode["traced_busy_share"] == pytest.approx(4 * 13 / 313)
    advice = list(on_decode(decode))
    assert advice[-1].endswith("spilled registers: draw.")
    text = as_text({"model": "m", "device": "d", "step": None, "decode": decode, "advice": advice})
    assert next(line for line in text.splitlines() if line.startswith("sample, draw")).split()[-2:] == ["40", "8"]


def test_a_trace_with_steps_missing_is_refused(profiler, monkeypatch):
    hear_of_a_graph(monkeypatch, 3)
    with pytest.raises(OSError, match="recorded 3 whole decode steps of 4"):
        profiler.finish()


def test_the_command_reports_a_decode_step(backend, tmp_path, capsys):
    tiny_model("qwen2", backend).save_pretrained(tmp_path)
    flags = f"--model {tmp_path} --device {backend.device} --prompts-per-step 2 --max-new-tokens 24"
    assert main(["profile", *flags.split(), "--json", f"{tmp_path}/p.json", "--plot", f"{tmp_path}/p.png"]) == 0
    report, text = json.loads((tmp_path / "p.json").read_text()), capsys.readouterr().out
    decode, gpu = report["decode"], backend.device.type == "cuda"
    ops = {op["name"]: op for op in decode["ops"]}
    assert ops.keys() >= {*PRODUCTS, "attention", "sample"}
    assert ops["attention"]["calls"] == 2
    assert 0 < sum(op["seconds"] for op in ops.values()) <= decode["traced_step_seconds"]
    assert all(op["moved_bytes"] >= op["minimum_bytes"] for op in ops.values())
    assert bool(ops["attention"]["kernels"]) == (decode["busy_share"] is not None) == gpu
    assert ("need a GPU" in text) != gpu
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
