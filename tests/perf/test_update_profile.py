"""The update's table: kernels matched to ops in made-up traces, and real passes against their counts."""

import pytest

from grpokern import grpo
from grpokern._perf import update as _update
from grpokern._perf.advice import on_update
from grpokern._perf.attribution import MARK, OUTSIDE, REST, WHOLE, Mismatch, device_charges, host_charges, timeline
from grpokern._perf.table import _update as as_text
from grpokern._perf.trace import Launch, Span
from grpokern._perf.workload import made_up_setup
from grpokern.training import Clock, Config
from models import tiny_model

CEILINGS = {"bytes_per_second": 1e12, "flops_per_second": 1e15, "launch_seconds": None}
NORM, PRODUCT = Launch("norm", "rms", 32, 0), Launch("qkv", "cublas")
HEARD = [Launch("norm", ""), NORM, Launch("qkv", ""), PRODUCT, OUTSIDE]  # at the times 10, 20, ...
KERNELS = [  # when the host launched it, its start, its end and its name
    (5, 100, 101, "void at::native::embed<float>()"),
    (21, 103, 106, "void gk::rms<1>()"),
    (41, 105, 107, "Memset (Device)"),
    (42, 107, 112, "nvjet"),
    (43, 112, 113, "splitKreduce"),
    (55, 108, 115, "Memcpy DtoH (Device -> Pinned)"),
    (61, 120, 124, "gk::head()"),
    (69, 124, 126, "nvjet"),
    (75, 126, 127, "add"),
]


def made_up(kernels=KERNELS):
    host = [Span(10 * n + 10, 10 * n + 10.5, f"{MARK}{n}") for n in range(len(HEARD))]
    host += [Span(60, 70, "grpokern::head_forward"), Span(60.5, 68, "grpokern::head_forward"), Span(0, 80, WHOLE)]
    host += [Span(at, at + 0.5, "cudaLaunchKernel", at) for at, *_ in kernels if at]
    host += [Span(76, 77, "aten::cumsum", 21)]
    return sorted(Span(start, end, name, at) for at, start, end, name in kernels), host


def test_a_kernel_goes_to_the_op_that_launched_it_and_no_time_counts_twice():
    spans, host = made_up()
    assert device_charges(timeline(host, HEARD), host, spans) == [
        (Launch(REST, "embed<float>()"), 1),
        (NORM, 3),
        (Launch("qkv", "Memset (Device)"), 1),
        *[(PRODUCT, 5), (PRODUCT, 1)],
        *[(Launch("head", "head()"), 4), (Launch("head", "nvjet"), 2)],
        *[(Launch(REST, "add"), 1), (Launch(REST, "copies between host and GPU"), 2)],
    ]


def test_on_a_cpu_an_op_lasts_until_the_next():
    charges = host_charges(timeline(made_up()[1], HEARD), Span(2, 85, WHOLE))
    assert [(launch.op, seconds) for launch, seconds in charges if launch.op in (REST, "head")] == [
        *[(REST, 8), (REST, 10), ("head", 10), (REST, 15)]
    ]


@pytest.mark.parametrize(
    ("kernels", "message"),
    [
        ([], "no kernels"),
        (KERNELS[2:], "norm announced rms, and the trace has none"),
        (KERNELS[:3], "qkv announced cublas, and the trace has none"),
        ([*KERNELS, (22, 130, 131, "gk::extra()")], "norm announced rms, and the trace has rms<1>.., extra"),
        ([*KERNELS, (44, 130, 131, "gk::extra()")], "qkv announced cublas"),
        ([*KERNELS, (31, 130, 131, "nvjet")], "qkv announced no kernel"),
        ([*KERNELS, (0, 130, 131, "nvjet")], "lacks the call that launched nvjet"),
    ],
)
def test_a_trace_that_differs_from_what_was_heard_is_refused(kernels, message):
    spans, host = made_up(kernels)
    with pytest.raises(Mismatch, match=message):
        device_charges(timeline(host, HEARD), host, spans)


def profiler_of(model, **settings):
    config = Config(prompts_per_step=2, group_size=2, max_new_tokens=12, device=str(model.device), **settings)
    setup = made_up_setup(config, model.float(), 9)
    return _update.UpdateProfiler(setup, grpo._collect(setup, 1, Clock(setup.device))[0])


@pytest.mark.parametrize("lean", [False, True])
def test_the_ops_of_a_real_update_add_up(backend, lean):
    if lean:
        pytest.importorskip("peft")
    model = tiny_model("qwen2", backend)
    settings = {"lora_rank": 8, "gradient_checkpointing": True, "mini_batches": 2} if lean else {}
    update, gpu = profiler_of(model, **settings).finish(CEILINGS), backend.device.type == "cuda"
    assert (update["why_no_ops"], update["why_on_modules"]) == (None, None)
    assert (update["rows"], update["tokens"], update["passes"]) == (4, 2 * (9 + 2 * 11), 1 + lean)
    assert all(parameter.grad is None for parameter in model.parameters())

    ops, config = {op["name"]: op for op in update["ops"]}, model.config
    assert sum(op["seconds"] for op in ops.values()) == pytest.approx(update["busy_seconds" if gpu else "seconds"])
    for name in "norm", "qkv", "attention", "down d_input", "head", REST:
        assert ops[name]["seconds"] > 0 and bool(ops[name]["kernels"]) == gpu
    assert ops["attention backward"]["calls"] == update["passes"] * config.num_hidden_layers
    seen = 2 * (sum(range(1, 10)) + 2 * sum(range(10, 21)))
    q_width = model.model.layers[0].self_attn.q_proj.out_features
    assert ops["attention"]["flops"] == (1 + lean) * config.num_hidden_layers * 4 * q_width * seen
    assert ops["head"]["flops"] == (1 + lean) * 2 * 48 * model.lm_head.weight.numel()
    assert ("head backward" not in ops) == ("qkv lora_A" in ops) == lean
    assert "--compile" not in " ".join(on_update(update, Config()))
    text = "\n".join(as_text(update))
    print(text)  # for pytest -rP
    assert ("GPU idle" in text) == gpu


def test_layers_on_their_own_modules_are_named():
    model = tiny_model("llama")
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: 2 * output)
    setup = made_up_setup(Config(prompts_per_step=1, group_size=2, max_new_tokens=2, device="cpu"), model, 3)
    batch = profiler_of(tiny_model("llama"))._batch
    update = _update.UpdateProfiler(setup, batch).finish(CEILINGS)
    assert "1 of 2 layers run on the model's own modules" in " ".join(next(as_text(update)).split())
    assert "--compile" in next(on_update(update, Config()))
    assert "--compile" not in next(on_update(update, Config(compile=True)))


@pytest.mark.parametrize("whole", [True, False])
def test_a_gpus_trace_becomes_a_table_or_a_message(monkeypatch, whole):
    def trace_all(work, device):
        for op, kernel, registers, local_bytes in HEARD:
            event = (None, kernel) if kernel else ("end" if op == REST else op, None)
            profiler._hear(*event, registers or -1, local_bytes or 0, 1e9, 1e9)
        profiler._begun = [begun._replace(pass_number=0) for begun in profiler._begun]
        spans, host = made_up()
        return spans, host if whole else host[1:]

    profiler = profiler_of(tiny_model("llama"))
    profiler._run()
    profiler._gpu, profiler._seconds = True, 25
    monkeypatch.setattr(_update, "trace_all", trace_all)
    update = profiler.finish(CEILINGS)
    text = "\n".join(as_text(update))
    if whole:
        assert {op["name"]: op["seconds"] for op in update["ops"]} == {"norm": 3, "qkv": 7, "head": 6, REST: 4}
        assert "busy for 80.0%" in " ".join(text.split())
        assert next(line for line in text.splitlines() if line.startswith("norm, rms")).split()[-2:] == ["32", "0"]
    else:
        assert (update["ops"], update["busy_share"]) == ([], None)
        assert "4 marks for the 5 events" in " ".join(text.split())
