"""The profiler's counts against other counters, its reading of traces, and the command from end to end."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from grpokern._cli import main
from grpokern._models.decoder import describe
from grpokern._models.reader import read_weights
from grpokern._perf import decode as _profile_decode
from grpokern._perf import profile
from grpokern._perf.advice import on_decode, on_step
from grpokern._perf.costs import Cost, step_costs
from grpokern._perf.table import as_text
from grpokern._perf.trace import Launch, Span, busy_seconds, charges, replays
from grpokern._perf.workload import word_tokenizer
from grpokern._rollout import core
from grpokern.training._config import Config
from models import VOCAB, tiny_model

PRODUCTS = ["qkv", "o", "gate_up", "down", "head"]


@pytest.mark.parametrize("lora", [False, True])
def test_products_count_every_weight_once_and_the_flops_that_torch_counts(lora):
    model = tiny_model("llama")
    if lora:
        peft = pytest.importorskip("peft")
        peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["o_proj", "down_proj"]))
    costs = step_costs(read_weights(describe(model), None), [5, 9], 3, own=1, norms=1)
    weights = sum(p[:6].nbytes if "embed_tokens" in name else p.nbytes for name, p in model.named_parameters())
    assert sum(cost.minimum for op, cost in costs.items() if op != "attention") == weights
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.zeros(6, 1, dtype=torch.long))
    counted = counter.get_flop_counts()["Global"]
    assert sum(costs[op].flops for op in PRODUCTS) == counted[torch.ops.aten.mm] + counted[torch.ops.aten.addmm]


def test_a_prompt_counts_once_in_the_minimum_and_for_each_reader_in_the_bytes_moved(monkeypatch):
    def attention(length, prompts=1):
        decode = _profile_decode.DecodeProfiler(
            tiny_model("llama"), [[1] * length] * prompts, 32 // prompts, 19
        ).finish()
        (op,) = [op for op in decode["ops"] if op["name"] == "attention"]
        return Cost(op["minimum_bytes"], op["moved_bytes"] - op["minimum_bytes"])

    ceilings = {"bytes_per_second": 1, "flops_per_second": 1, "launch_seconds": None}
    monkeypatch.setattr(_profile_decode, "measure_ceilings", lambda *_: ceilings)
    key = 2 * 2 * 2 * 16 * 4  # layers, K and V, KV heads, head size, bytes
    bare, short, long = map(attention, (1, 101, 1001))
    assert (bare.minimum, short.minimum, long.minimum) == (320 * key, 420 * key, 1320 * key)
    assert short.extra - bare.extra == 31 * 100 * key
    assert long.extra - bare.extra == 1000 * key  # 96 queries make two tiles
    assert attention(1001, prompts=4) == long


def test_busy_time_is_the_union_within_the_window():
    spans = [Span(0, 3, ""), Span(2, 6, ""), Span(3, 4, ""), Span(8, 12, ""), Span(20, 21, "")]
    assert busy_seconds(spans, 1, 10) == 7
    assert busy_seconds(spans, 13, 15) == 0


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
            core.observer.get()(op, None, 0, 0, 0)
            core.observer.get()(None, kernel, *((-1, -1) if registers is None else (registers, local_bytes)), 0)
        core.observer.get()("end", None, 0, 0, 0)
        return [span for number in range(steps) for span in replay(number)], []

    monkeypatch.setattr(_profile_decode, "trace", trace)
    monkeypatch.setattr(_profile_decode, "_trace_cpu", _profile_decode.trace_gpu)


def test_a_trace_becomes_a_table_of_kernels(profiler, monkeypatch):
    hear_of_a_graph(monkeypatch, 4)
    decode = profiler.finish()
    assert {op["name"]: op["seconds"] for op in decode["ops"]} == {"qkv": 3, "o": 4, "head": 4, "sample": 2}
    assert decode["busy_share"] == pytest.approx(4 * 13 / 313)
    advice = list(on_decode(decode))
    assert advice[-1].endswith("spilled registers: draw.")
    text = as_text({"model": "m", "device": "d", "data": None, "step": None, "decode": decode, "advice": advice})
    assert next(line for line in text.splitlines() if line.startswith("sample, draw")).split()[-2:] == ["40", "8"]


def test_a_trace_with_steps_missing_is_refused(profiler, monkeypatch):
    hear_of_a_graph(monkeypatch, 3)
    with pytest.raises(OSError, match="recorded 3 whole decode steps of 4"):
        profiler.finish()


def advice_on(seconds, update_busy, **settings):
    names = ["rollout", "reward", "update", "optimizer"]
    phases = [{"name": n, "seconds": s, "gpu_busy_seconds": s} for n, s in zip(names, seconds, strict=True)]
    phases[2]["gpu_busy_seconds"] *= update_busy
    step = {"seconds": sum(seconds), "phases": phases, "mean_length": 8, "zero_advantage_share": 0}
    return " ".join(on_step(step | {"peak_bytes": 9, "device_bytes": 10}, Config(max_new_tokens=8, **settings)))


def test_advice_on_a_step_follows_its_numbers():
    assert advice_on([8, 0, 1, 1], 0.2) == "The rollout is the longest phase, at 80% of a training step."
    assert "idle for the 40% of a step that the reward takes" in advice_on([5, 4, 1, 0], 1)
    assert "40% of the update, and otherwise waits" in advice_on([3, 0, 7, 0], 0.4)
    assert "--micro-batch-tokens" in advice_on([3, 0, 7, 0], 0.4, micro_batch_tokens=512)
    assert "--micro-batch-tokens" not in advice_on([3, 0, 7, 0], 0.95, micro_batch_tokens=512)
    assert "--compile" not in advice_on([3, 0, 7, 0], 0.4)


def test_advice_on_decode_follows_its_numbers(profiler):
    decode = profiler.finish()

    def advice(slow, bound):
        ops = [op | {"seconds": 91 if op["name"] == slow else 1, "roofline_seconds": 1} for op in decode["ops"]]
        ops = [op | {"bound": bound, "flops": 1e30 if bound == "arithmetic" else 0} for op in ops]
        return " ".join(on_decode(decode | {"ops": ops, "step_seconds": sum(op["seconds"] for op in ops)}))

    assert "The largest gap is in down" in advice("down", "latency")
    assert "would raise the tokens a second" in advice("down", "memory")
    assert "would add few tokens a second" in advice("down", "arithmetic")
    assert "Attention is" in advice("attention", "memory")
    assert "Attention is" not in advice("sample", "memory")
    assert "1.00 times its roofline, so faster kernels have little" in advice(None, "memory")


def run_profile(folder, *flags):
    sizes = ["--prompts-per-step", "2", "--group-size", "4", "--max-new-tokens", "24"]
    assert main(["profile", "--model", str(folder), *sizes, "--json", f"{folder}/p.json", *flags]) == 0
    return json.loads((folder / "p.json").read_text())


def test_the_command_reports_both_steps(backend, tmp_path, capsys):
    tiny_model("qwen2", backend, eos_token_id=list(range(100))).save_pretrained(tmp_path)
    report = run_profile(tmp_path, "--device", str(backend.device), "--plot", f"{tmp_path}/p.png")
    step, decode, gpu = report["step"], report["decode"], backend.device.type == "cuda"
    assert (step["mean_length"], step["zero_advantage_share"]) == (24, 0)
    assert [phase["name"] for phase in step["phases"]] == ["rollout", "reward", "update", "optimizer"]
    assert 0 < sum(phase["seconds"] for phase in step["phases"]) <= step["seconds"]
    assert [bool(step["phases"][index]["gpu_busy_seconds"]) for index in (0, 2, 3)] == [gpu] * 3

    assert (report["update"]["rows"], report["update"]["why_no_ops"]) == (8, None)

    ops = {op["name"]: op for op in decode["ops"]}
    assert ops.keys() >= {*PRODUCTS, "attention", "sample"}
    assert ops["attention"]["calls"] == 2
    assert 0 < sum(op["seconds"] for op in ops.values()) <= decode["traced_step_seconds"]
    assert all(op["moved_bytes"] >= op["minimum_bytes"] for op in ops.values())
    assert bool(ops["attention"]["kernels"]) == (decode["busy_share"] is not None) == gpu
    assert ("need a GPU" in capsys.readouterr().out) != gpu
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_it_times_the_users_reward_on_the_users_data(tmp_path, monkeypatch, profiler):
    monkeypatch.setattr(_profile_decode, "measure_ceilings", lambda *_: profiler._ceilings)
    tiny_model("llama").config.save_pretrained(tmp_path)
    word_tokenizer(VOCAB, eos_token="<0>").save_pretrained(tmp_path)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "<5> <6> <7>"}\n' * 2)
    source = "import time\ndef slow(completions, **_):\n    time.sleep(0.2)\n    return [1.0] * len(completions)\n"
    (tmp_path / "slow_reward.py").write_text(source)
    flags = f"--random-weights --device cpu --data {tmp_path}/rows.jsonl --reward {tmp_path}/slow_reward.py:slow"
    report = run_profile(tmp_path, *flags.split(), "--reward-truncated", "--top-p", "0.9", "--stop", "<9>")
    assert report["step"]["phases"][1]["seconds"] >= 0.2
    assert report["decode"]["prompt_tokens"] == 3
    assert any("100% of the groups had equal rewards" in sentence for sentence in report["advice"])


def test_a_prompt_past_the_context_is_refused(tmp_path, capsys):
    tiny_model("llama").config.save_pretrained(tmp_path)
    assert main(["profile", "--model", str(tmp_path), "--random-weights", "--prompt-length", "9000"]) == 1
    assert "the prompt length is 9000, but the model's context is 8192" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--reward a:b", "--reward needs --data"),
        ("--stop a", "--stop needs --data"),
        ("--prompt-length 0", "at least 1"),
        ("--max-new-tokens 1", "at least 2"),
        ("--group-size 0", "group_size"),
        ("--plot p.txt", ".png, .svg, .pdf"),
        ("--json no/such/folder/p.json", "a folder that exists"),
    ],
)
def test_bad_flags_are_refused_before_any_work(flags, message, capsys, monkeypatch):
    monkeypatch.setattr(profile, "profile", pytest.fail)
    assert main(["profile", *flags.split()]) == 1
    assert message in capsys.readouterr().err
