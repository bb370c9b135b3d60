"""The benchmark command, on a tiny model. No figure is judged here."""

import importlib
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import grpokern
import mock_vllm
from grpokern._perf.trace import Span

TINY_STEP = "--workload lora --shape tiny --prompts 2 --prompt-length 4 --new-tokens 4 --steps 2"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def run_tables(script, monkeypatch, folder, *arguments):
    files = ["--json", f"{folder}/b.json", "--plot", f"{folder}/b.svg"]
    monkeypatch.setattr(sys, "argv", ["run.py", *files, *arguments])
    return script("run").main(), json.loads((folder / "b.json").read_text())


@pytest.mark.slow
def test_a_table_is_written_and_drawn(script, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, results = run_tables(script, monkeypatch, tmp_path, "train_step --workload tiny --ways eager")
    assert status == 0
    assert [row["way"] for row in results["train_step"]["rows"]] == ["grpokern", "HF eager, stock update"]
    assert "A whole training step" in (tmp_path / "b.svg").read_text()


def test_a_table_that_fails_or_hangs_loses_nothing(script, monkeypatch, tmp_path):
    runner = script("run")
    monkeypatch.setattr(runner, "HERE", tmp_path)
    monkeypatch.setattr(runner, "DEVICE", "print('CPU')")
    start = f"import time; print({runner.READY!r}, flush=True); input(); print({runner.ROW!r} + '{{}}', flush=True); "
    for name, end in {"ragged": "1 / 0", "sampler": "time.sleep(600)", "scaling": "pass"}.items():
        (tmp_path / f"{name}.py").write_text(start + end)
    (tmp_path / "b.json").write_text('{"update": {"status": "earlier"}}')
    status, results = run_tables(script, monkeypatch, tmp_path, "--timeout", "3", "ragged", "sampler", "scaling")
    assert status == 1
    assert [table["status"] for table in results.values()] == [
        "earlier",
        "failed with status 1",
        "stopped after 3 s",
        "ok",
    ]
    assert results["ragged"]["rows"] == results["sampler"]["rows"] == results["scaling"]["rows"] == [{}]
    assert "ZeroDivisionError" in results["ragged"]["output"][-1]


def test_a_terminated_run_keeps_its_rows_and_leaves_no_process(script, monkeypatch, tmp_path):
    runner = script("run")
    monkeypatch.setattr(runner, "HERE", tmp_path)
    monkeypatch.setattr(runner, "DEVICE", "print('CPU')")
    (tmp_path / "ragged.py").write_text(
        f"import os, time; print({runner.READY!r}, flush=True); input()\n"
        f"print({runner.ROW!r} + '{{\"pid\": %d}}' % os.getpid(), flush=True); time.sleep(600)"
    )
    monkeypatch.setattr(runner, "describe", lambda row: signal.raise_signal(signal.SIGTERM))
    status, results = run_tables(script, monkeypatch, tmp_path, "ragged")
    assert (status, results["ragged"]["status"]) == (1, "interrupted")
    with pytest.raises(ProcessLookupError):
        os.kill(results["ragged"]["rows"][0]["pid"], 0)


def rows_of(module, monkeypatch, flags):
    if sys.modules["shapes"].GPU:
        pytest.skip("the CPU's run checks the script")
    rows = []
    monkeypatch.setattr(module, "record", lambda **row: rows.append(row))
    monkeypatch.setattr(sys, "argv", ["script", *flags.split()])
    module.main()
    return rows


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
def test_the_update_rates_count_useful_work(script, monkeypatch):
    pytest.importorskip("peft")
    (row,) = rows_of(script("update_rates"), monkeypatch, "--cases tiny")
    size = script("shapes").build("tiny").num_parameters()
    assert row["tflops"] * row["ms"] * 1e9 == pytest.approx(4 * size * 2 * (8 + 4 * 8))


def test_the_loop_takes_a_stock_sampler(script, monkeypatch):
    ours, stock = rows_of(script("train_step"), monkeypatch, "--workload tiny --ways eager")
    assert (ours["way"], stock["way"]) == ("grpokern", "HF eager, stock update") and stock["update_seconds"] > 0


@pytest.fixture
def trl_step(script, monkeypatch):
    pytest.importorskip("trl")
    pytest.importorskip("peft")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # which the script sets, and this undoes
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    module = script("trl_step")
    monkeypatch.setattr(module, "zero_batching_caches", lambda: None)
    return module


@pytest.mark.filterwarnings("error:grpokern")  # the clock must not turn off any part of the patch
def test_a_trl_step_is_split_into_its_parts(trl_step, monkeypatch):
    patched, stock, vllm, liger = rows_of(
        trl_step, monkeypatch, f"{TINY_STEP} --replay --modes liger vllm stock patched"
    )
    assert sum(patched[f"{part}_seconds"] for part in trl_step.PARTS) == pytest.approx(patched["seconds"])
    assert stock["update_over_patched"] == stock["update_seconds"] / patched["update_seconds"]
    assert not stock.keys() & {"seconds", "rollout_seconds", "over_patched"}
    assert liger.keys() == vllm.keys() == {"way", "skipped"}


def test_trl_with_vllm_samples_every_token_and_leaves_no_rank_behind(trl_step, monkeypatch):
    owner = importlib.import_module("trl.generation.vllm_generation")
    monkeypatch.setattr(owner, "is_vllm_available", lambda min_version=None: min_version is None)
    for name in "LLM", "SamplingParams":
        monkeypatch.setattr(owner, name, getattr(mock_vllm, name), raising=False)
    monkeypatch.setattr(trl_step.vllm_peer, "why_missing", lambda: None)
    (row,) = rows_of(trl_step, monkeypatch, f"{TINY_STEP} --modes vllm")  # the script counts the tokens
    assert 0 < row["rollout_seconds"] < row["seconds"]
    assert "LOCAL_RANK" not in os.environ


def test_the_shared_prefix_has_its_length_and_is_scored_once(script, monkeypatch):
    module, packed = script("shared_prefix"), []

    def score(*arguments, **options):
        packed.append((scores := grpokern.score(*arguments, **options)).tokens)
        return scores

    monkeypatch.setattr(module.grpo, "score", score)
    flags = "--shape tiny --system-tokens 200 --questions 3 --question-tokens 5 --samples 2 --new-tokens 4 --steps 1"
    (row,) = rows_of(module, monkeypatch, flags)
    assert 0 < row["rollout_seconds"] + row["update_seconds"] < row["step_seconds"]
    assert len(packed) == 2 and all(200 + 5 < tokens <= 200 + 3 * (5 + 2 * 3) for tokens in packed)


@pytest.mark.filterwarnings("error:grpokern")
def test_a_4bit_row_has_a_lower_floor_than_its_dense_twin_and_trains(script, monkeypatch):
    pytest.importorskip("bitsandbytes")
    pytest.importorskip("peft")
    module = script("families")
    monkeypatch.setattr(module, "measure_ceilings", lambda *_: {"bytes_per_second": 1e9})
    monkeypatch.setitem(module.ROWS, "dense", module.ROWS["tiny"]._replace(four_bits=False))
    dense, _, quantised, step = rows_of(module, monkeypatch, "--models dense tiny --train")
    assert quantised["floor"] < dense["floor"]
    assert 0 < step["rollout"] + step["update"] < step["step"]


def test_an_even_row_touches_more_experts(script, monkeypatch):
    module = script("families")
    sizes = {"vocab_size": 2048, "num_hidden_layers": 4, "hidden_size": 256, "initializer_range": 0.06}
    sizes |= {"num_attention_heads": 4, "num_experts": 64, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    monkeypatch.setattr(module, "build", lambda name: script("shapes").build(name, **sizes))
    monkeypatch.setattr(module, "measure_ceilings", lambda *_: {"bytes_per_second": 1e9})
    for name in "qwen3-30b-a3b", "qwen3-30b-a3b-even":
        row = module.ROWS[name]
        monkeypatch.setitem(module.ROWS, name, row._replace(rollouts=[module.Workload("qwen3-30b-a3b", 4, 16, 32, 16)]))
    usual, even = rows_of(module, monkeypatch, "--models qwen3-30b-a3b qwen3-30b-a3b-even")
    assert usual["experts_touched"] < 45 < even["experts_touched"]  # equal chances would touch 55.6


def test_engines_are_compared_on_the_same_work(script, monkeypatch, tmp_path):
    pytest.importorskip("peft")
    module, peer = script("engines"), script("vllm_peer")
    monkeypatch.setattr(module, "measure_ceilings", lambda *_: {"bytes_per_second": 1e9})
    assert rows_of(module, monkeypatch, "--cases tiny")[-1].keys() == {"way", "skipped"}

    monkeypatch.setitem(sys.modules, "vllm", mock_vllm)
    monkeypatch.setitem(sys.modules, "vllm.lora.request", SimpleNamespace(LoRARequest=lambda *given: given))
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # which the script sets, and this undoes
    monkeypatch.setattr(peer, "why_missing", lambda: None)
    monkeypatch.setattr(peer, "trace", lambda *_: ([Span(0, 2, "a"), Span(1, 3, "b"), Span(5, 6, "c")], []))
    monkeypatch.setattr(module, "ProcessPoolExecutor", lambda workers, _: ThreadPoolExecutor(workers))
    monkeypatch.setattr(module, "available_bytes", lambda _: 0)
    rows = rows_of(module, monkeypatch, "--cases tiny tiny-turns")
    seconds = {(row["case"], row["way"]): row["seconds"] for row in rows}
    assert seconds["tiny", "vLLM, GPU time"] == seconds["tiny-turns", "vLLM, GPU time"] == 4
    assert all(row["over_ours"] == row["seconds"] / seconds[row["case"], "grpokern"] for row in rows)
    script("plot").draw({"engines": {"device": "CPU", "rows": rows}}, tmp_path / "b.svg")
    drawn = (tmp_path / "b.svg").read_text()
    assert "A whole rollout on vLLM" in drawn and "tiny with LoRA, 2x4, 3 turns of 8 tokens" in drawn


def test_the_trl_plot_leaves_out_ways_with_no_whole_step(script, tmp_path):
    rows = [
        {"way": "patched", "seconds": 0.5, "rollout_seconds": 0.2, "update_seconds": 0.3},
        {"way": "vllm", "seconds": 2.75, "rollout_seconds": 1.75, "update_seconds": 1.0},
        {"way": "liger", "update_seconds": 0.9},
        {"way": "batching", "skipped": "a test"},
    ]
    script("plot").draw({"trl_step": {"device": "CPU", "rows": rows}}, tmp_path / "b.svg")
    drawn = (tmp_path / "b.svg").read_text()
    assert "with vLLM" in drawn and "2.75 s" in drawn and "batching" not in drawn


@pytest.mark.parametrize("failing", ["start", "measure"])
def test_a_peer_that_fails_loses_no_other(script, monkeypatch, failing):
    module, rows = script("engines"), []
    outcomes = {"start": [None, None], "measure": [{"vLLM": 2.0}] * 2}
    outcomes[failing][0] = RuntimeError("no memory")
    for name, outcome in outcomes.items():
        monkeypatch.setattr(module.vllm_peer, name, mock.Mock(side_effect=outcome))
    monkeypatch.setattr(module, "record", lambda **row: rows.append(row))
    with ThreadPoolExecutor(1) as in_order:
        monkeypatch.setattr(module, "ProcessPoolExecutor", lambda *_: nullcontext(in_order))
        module.run_peers([module.Peer([name], 0, 0) for name in ("tiny", "4b")], {"4b": 1.0})
    assert rows == [
        {"case": "tiny", "way": "vLLM", "skipped": "it failed: RuntimeError('no memory')"},
        {"case": "4b", "way": "vLLM", "seconds": 2.0, "over_ours": 2.0},
    ]


def test_peers_start_together_where_they_fit(script):
    module = script("engines")
    waves = module.waves([module.Peer([], 0, size) for size in (3, 12, 5, 6, 4, 1)], 10)
    assert [[peer.bytes for peer in wave] for wave in waves] == [[12], [6, 4], [5, 3, 1]]


def test_the_ragged_model_draws_its_lengths_and_counts_down(script):
    model = script("shapes").build("tiny", tie_word_embeddings=False)
    start = script("ragged").rig(model, cap=128)
    out = grpokern.generate(model, [[900, start]], n=256, max_new_tokens=128, eos_token_id=1, seed=0)
    assert all(ids == list(range(ids[0], 0, -1)) for ids in out.completion_ids)
    lengths = sorted(map(len, out.completion_ids))
    assert 20 <= lengths[128] <= 30  # 200 / 1024 of the cap
    assert lengths[0] < 8 < 80 < lengths[-1]


def test_the_gain_is_paired_by_problem(script):
    before, after = dict(enumerate([0, 0, 1, 1, 0] * 20)), dict(enumerate([1, 1, 1, 0, 0] * 20))
    result = script("gsm8k").paired(before, dict(reversed(after.items())))
    expected = {"problems": 100, "before": 0.4, "after": 0.6, "gain": 0.2, "low": 0.0526, "high": 0.3474}
    assert result == pytest.approx(expected, abs=1e-4)
