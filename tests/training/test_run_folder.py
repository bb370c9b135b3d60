"""Checkpoints, resuming and who may write to a run's folder."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
import warnings
import zipfile
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpokern import grpo
from grpokern.training._run import folder as _checkpoint
from runs import ROWS, assert_same_run, low_token, records, save_start, weights

LORA = {"lora_rank": 2, "gradient_checkpointing": True}


def long_config(config, **settings):
    return replace(
        config, **{"steps": 3, "save_every": 2, "eval_every": 2, "inner_epochs": 2, "kl_coef": 0.1} | settings
    )


@pytest.mark.parametrize("settings", [{}, LORA], ids=["whole", "lora"])
def test_a_crash_between_any_two_writes_resumes_to_the_same_run(config, tmp_path, monkeypatch, settings):
    config, crashes, fsync = long_config(config, **settings), {}, os.fsync

    def keep_what_a_crash_would_leave():
        files = [path for path in Path(config.out).rglob("*") if path.is_file()]
        # Folders that differ only in unfinished files, or in small ones that never change, are one case.
        state = frozenset(
            (path, path.read_bytes())
            for path in files
            if ".partial" not in str(path) and path.suffix in (".pt", ".safetensors", ".jsonl") and path.stat().st_size
        )
        if state not in crashes:
            crashes[state] = shutil.copytree(config.out, tmp_path / f"crash{len(crashes)}")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: keep_what_a_crash_would_leave() or fsync(descriptor))
        patch.setattr(_checkpoint.Run, "_plot", lambda _: keep_what_a_crash_would_leave())
        unbroken = grpo.train(config, low_token, ROWS)
    assert len(crashes) >= 8
    for folder in crashes.values():
        for saved in folder / "model", folder / "adapter":
            assert not saved.exists() or weights(saved)
        for log in folder.glob("*.jsonl"):
            with log.open("a") as file:
                file.write('{"step": 1, "rew')
        assert_same_run(grpo.train(replace(config, out=folder, resume=True), low_token, ROWS), unbroken)
        assert {path.name for path in folder.iterdir()} == {path.name for path in unbroken.iterdir()}


KILLED = """
import os, signal, sys, time, torch
from dataclasses import replace
from grpokern import grpo
from grpokern.training._run import folder as _checkpoint
from runs import ROWS, low_token, small_config
from test_run_folder import long_config

def save(state, file, save=torch.save):
    save(state, file)
    if state["step"] == 3:
        file.truncate(file.tell() // 2)
        if os.fork() == 0:  # a reward's worker, which lives until its input is closed
            sys.stdin.read()
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save, _checkpoint.Run._plot = save, lambda *_: None
grpo.train(long_config(small_config(*sys.argv[1:])), low_token, ROWS)
"""


@pytest.mark.slow
def test_sigkill_during_a_save(config, tmp_path):
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": str(torch.get_num_threads())}
    command = [sys.executable, "-c", KILLED, config.model, config.out]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE) as process:
        assert process.wait() == -signal.SIGKILL
        assert (tmp_path / "run" / "checkpoint.pt.partial").exists()
        resumed = grpo.train(long_config(config, resume=True), low_token, ROWS)
    assert_same_run(resumed, grpo.train(long_config(config, out=tmp_path / "unbroken"), low_token, ROWS))


@pytest.mark.parametrize("failing", ["samples.jsonl", "checkpoint.pt", "model"])
def test_a_full_disk_is_named_and_loses_no_checkpoint(config, tmp_path, monkeypatch, failing):
    config, limits = long_config(config), resource.getrlimit(resource.RLIMIT_FSIZE)
    unbroken = grpo.train(replace(config, out=tmp_path / "unbroken"), low_token, ROWS)
    folder = grpo.train(replace(config, steps=2), low_token, ROWS)
    before = weights(folder / "model")

    def filling_the_disk(function):
        def call(*args, **keywords):
            size = (folder / "samples.jsonl").stat().st_size + 10 if failing == "samples.jsonl" else 100_000
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))  # the kernel then refuses writes part way
            try:
                return function(*args, **keywords)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)

        return call

    write = _checkpoint.Logs.write
    with monkeypatch.context() as patch, pytest.raises(OSError, match=rf"could not write \S+{failing}: .*too large"):
        if failing == "samples.jsonl":
            full = filling_the_disk(write)
            patch.setattr(_checkpoint.Logs, "write", lambda *a: (full if a[1] == "samples" else write)(*a))
        else:
            owner, name = (torch, "save") if failing == "checkpoint.pt" else (_checkpoint, "export")
            patch.setattr(owner, name, filling_the_disk(getattr(owner, name)))
        grpo.train(replace(config, resume=True), low_token, ROWS)
    assert not list(folder.glob("*.partial"))
    torch.testing.assert_close(weights(folder / "model"), before, atol=0, rtol=0)
    assert_same_run(grpo.train(replace(config, resume=True), low_token, ROWS), unbroken)


def test_a_format_1_run_resumes(config, tmp_path, monkeypatch):
    """The fixture is two steps by the release that wrote format 1, from this start on these rows."""
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(Path(__file__).parents[1] / "support/format1_run", tmp_path / "old")
    save_start("start", hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    old, logs = torch.load(folder / "checkpoint.pt"), {name: records(folder, name) for name in ("metrics", "eval")}
    config = grpo.Config(**json.loads((folder / "run.json").read_text())["config"] | {"out": folder, "resume": True})
    with pytest.raises(ValueError, match="inner_epochs was 1 and is now 2"):
        grpo.train(replace(config, inner_epochs=2), low_token, ROWS)

    grpo.train(config, low_token, ROWS)
    new = torch.load(folder / "checkpoint.pt")
    assert (old["format"], new["format"], new["logs"]) == (1, 2, old["logs"])
    torch.testing.assert_close(weights(folder / "model"), old["model"], atol=0, rtol=0)
    torch.testing.assert_close(new["optimizer"]["state"], old["optimizer"]["state"], atol=0, rtol=0)

    monkeypatch.undo()  # the plot must take lines that lack the newer keys
    monkeypatch.chdir(tmp_path)
    grpo.train(replace(config, steps=3, micro_batch_tokens=0), low_token, ROWS)
    assert records(folder)[:2] == logs["metrics"] and records(folder)[2]["step"] == 3
    assert records(folder, "eval")[0] == logs["eval"][0]
    assert torch.load(folder / "checkpoint.pt")["optimizer"]["state"][0]["step"] == 3
    assert (folder / "metrics.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["whole", "lora"])
def test_a_format_2_run_resumes(config, tmp_path, monkeypatch, name):
    """The fixtures are two steps by the release that wrote format 2, and its weights after a third."""
    monkeypatch.chdir(tmp_path)
    fixtures = Path(__file__).parents[1] / "support/format2_runs"
    folder = shutil.copytree(fixtures / name, tmp_path / "old")
    save_start("start", hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    shutil.copy(fixtures / "start.safetensors", "start/model.safetensors")
    logs = {log: records(folder, log) for log in ("metrics", "samples")}
    settings = json.loads((folder / "run.json").read_text())["config"] | {"out": folder, "resume": True, "steps": 3}
    with pytest.raises(ValueError, match=r"clip_high was 0\.2 and is now 0\.28"):
        grpo.train(grpo.Config(**settings, clip_high=0.28), low_token, ROWS)

    with warnings.catch_warnings(action="error", category=UserWarning):
        grpo.train(grpo.Config(**settings), low_token, ROWS)
    assert all(records(folder, log)[: len(lines)] == lines for log, lines in logs.items())
    trained = torch.load(folder / "checkpoint.pt")["model"]
    torch.testing.assert_close(trained, torch.load(fixtures / f"{name}_step3.pt"), atol=2e-5, rtol=0)  # 2% of a step
    assert weights(folder / "model") and json.loads((folder / "run.json").read_text())["format"] == 2


def test_lora_saves_an_adapter_and_a_merged_model(config, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(config.model).parent)
    folder = grpo.train(replace(config, model=Path(config.model).name, **LORA), low_token, ROWS)
    monkeypatch.chdir(tmp_path)
    assert all("lora_" in name for name in torch.load(folder / "checkpoint.pt")["model"])
    ids = torch.tensor([AutoTokenizer.from_pretrained(folder / "adapter").encode("Say 1:")])
    merged, adapted, start = (
        AutoModelForCausalLM.from_pretrained(path) for path in (folder / "model", folder / "adapter", config.model)
    )
    assert merged.state_dict().keys() == start.state_dict().keys()
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)
    assert (merged(ids).logits - start(ids).logits).abs().max() > 0.1
    with pytest.raises(ValueError, match="is an adapter"):
        grpo.train(replace(config, model=folder / "adapter", out=tmp_path / "next"), low_token, ROWS)


def test_an_old_run_is_never_overwritten(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (grpo.train(replace(config, out=None, seed=seed), low_token, ROWS) for seed in (0, 1))
    assert (str(first), str(second)) == ("runs/1", "runs/2")
    before = records(first)
    assert before != records(second)
    for changes, error, message in [
        ({}, FileExistsError, "--resume"),
        ({"out": "runs", "resume": True}, FileExistsError, "is not empty"),
        ({"out": None, "resume": True}, ValueError, "resume needs out"),
        ({"resume": True, "seed": 5}, ValueError, "seed was 0 and is now 5"),
        ({"resume": True, "steps": 1}, ValueError, "is at step 2"),
    ]:
        with pytest.raises(error, match=message):
            grpo.train(replace(config, **{"out": first, **changes}), low_token, ROWS)
    assert records(first) == before


def test_an_unreadable_checkpoint_is_named(config):
    path = grpo.train(config, low_token, ROWS) / "checkpoint.pt"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"checkpoint\.pt is damaged"):
        grpo.train(replace(config, resume=True), low_token, ROWS)
    torch.save({"format": 3}, path)
    with pytest.raises(ValueError, match="has format 3"):
        grpo.train(replace(config, resume=True), low_token, ROWS)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_changed_byte_in_a_checkpoint_is_refused_or_harmless(config, monkeypatch):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):  # a user's setting
        folder = grpo.train(config, low_token, ROWS)
    path, before = folder / "checkpoint.pt", contents(folder)
    whole, saved, draw = before[path], torch.load(path), random.Random(0)
    with zipfile.ZipFile(path) as archive:
        index, headers = archive.start_dir, [part.header_offset for part in archive.infolist()]
    places = [*draw.sample(range(index), 20), *draw.sample(range(index, len(whole)), 80), *range(-60, 0)]
    places += [draw.choice(headers) + offset for offset in range(30)]

    class Restored(Exception):
        pass

    def restore(run, *_):
        torch.testing.assert_close((state := run._read_checkpoint())["model"], saved["model"], atol=0, rtol=0)
        torch.testing.assert_close(state["optimizer"]["state"], saved["optimizer"]["state"], atol=0, rtol=0)
        assert state["logs"] == saved["logs"]
        raise Restored

    refused = 0
    for place in places:
        damaged = bytearray(whole)
        damaged[place] ^= 1 << draw.randrange(8)
        path.write_bytes(damaged)
        with (
            pytest.raises((ValueError, Restored)) as caught,
            _checkpoint.Run(resuming(config)) as run,
        ):
            restore(run)
        refused += caught.type is ValueError and caught.match(r"checkpoint\.pt is damaged")
    assert refused > len(places) // 3

    path.write_bytes(damaged := whole[: index // 2] + bytes(64) + whole[index // 2 + 64 :])
    monkeypatch.setattr(_checkpoint, "prepare", lambda *_, **__: pytest.fail("the model was loaded first"))
    with pytest.raises(ValueError, match=r"checkpoint\.pt is damaged: its part"):
        grpo.train(resuming(config), low_token, ROWS)
    assert contents(folder) == before | {path: damaged}


def resuming(config, **settings):
    return replace(config, resume=True, **settings)


@pytest.mark.parametrize("settings", [{}, LORA], ids=["whole", "lora"])
def test_generation_settings_that_transformers_will_not_save_are_kept(config, tmp_path, settings):
    start = shutil.copytree(config.model, tmp_path / "start")
    odd = json.loads((start / "generation_config.json").read_text()) | {"temperature": 0.6, "length_penalty": 2.0}
    (start / "generation_config.json").write_text(json.dumps(odd))
    folder = grpo.train(replace(config, model=start, **settings), low_token, ROWS)
    assert json.loads((folder / "model/generation_config.json").read_text()) == odd


@pytest.mark.parametrize("stored", [True, False], ids=["stored", "from-the-file's-time"])
def test_a_template_keeps_the_first_day_s_date(config, tmp_path, monkeypatch, stored):
    start, rows = shutil.copytree(config.model, tmp_path / "start"), [{"question": row["prompt"]} for row in ROWS]
    (start / "chat_template.jinja").write_text("{{ strftime_now('%d %b') }} {{ messages[0].content }}")
    config, then = replace(config, model=start, steps=3), datetime.now() - timedelta(days=40)
    with monkeypatch.context() as patch:
        patch.setattr(_checkpoint, "datetime", type("Then", (datetime,), {"now": lambda: then}))
        unbroken = grpo.train(replace(config, out=tmp_path / "unbroken"), low_token, rows)
        folder = grpo.train(replace(config, steps=2), low_token, rows)
    if not stored:
        settings = json.loads((folder / "run.json").read_text())
        del settings["began"]
        (folder / "run.json").write_text(json.dumps(settings))
        os.utime(folder / "run.json", (then.timestamp(), then.timestamp()))
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_same_run(grpo.train(resuming(config), low_token, rows), unbroken)
    assert records(grpo.train(replace(config, out=tmp_path / "today"), low_token, rows)) != records(unbroken)


def test_sigterm_saves_the_step_and_exits(config, tmp_path):
    config = long_config(config, save_every=50)

    def signalling(trainer_state, **columns):
        if trainer_state.global_step == 1:
            with multiprocessing.get_context("fork").Pool(1) as pool:  # leaving it sends the worker SIGTERM
                pool.apply_async(time.sleep, [600])
                time.sleep(0.05)
            for _ in range(2):
                os.kill(os.getpid(), signal.SIGTERM)
        return low_token(**columns)

    with pytest.raises(SystemExit) as stopped:
        grpo.train(config, signalling, ROWS)
    assert stopped.value.code == 143 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert torch.load(tmp_path / "run/checkpoint.pt")["step"] == 2 and weights(tmp_path / "run/model")
    resumed = grpo.train(resuming(config), low_token, ROWS)
    assert_same_run(resumed, grpo.train(replace(config, out=tmp_path / "unbroken"), low_token, ROWS))


def test_a_program_s_own_sigterm_handler_stays(config):
    calls = []
    signal.signal(signal.SIGTERM, lambda *_: calls.append(1))
    try:
        folder = grpo.train(config, lambda **columns: signal.raise_signal(signal.SIGTERM) or low_token(**columns), ROWS)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert len(records(folder)) == 2 and len(calls) == 4


def test_a_running_run_keeps_its_folder(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    others = []

    def starting_others(**columns):
        if not others:
            with pytest.raises(FileExistsError, match="not empty"):
                grpo.train(replace(config, out="runs/1"), low_token, ROWS)
            with pytest.raises(FileExistsError, match="still going"):
                grpo.train(replace(config, out="runs/1", resume=True), low_token, ROWS)
            others.append(grpo.train(replace(config, out=None), low_token, ROWS))
        return low_token(**columns)

    first = grpo.train(replace(config, out=None), starting_others, ROWS)
    assert (str(first), str(others[0])) == ("runs/1", "runs/2")
    assert_same_run(first, others[0])


@pytest.mark.parametrize("out", [None, "chosen"])
def test_a_folder_taken_while_the_model_loads_is_left_alone(config, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    config, prepare, others = replace(config, out=out), _checkpoint.prepare, []

    def overtaken(*args, **keywords):
        monkeypatch.setattr(_checkpoint, "prepare", prepare)
        others.append(grpo.train(replace(config, seed=1), low_token, ROWS))
        return prepare(*args, **keywords)

    monkeypatch.setattr(_checkpoint, "prepare", overtaken)
    if out:
        with pytest.raises(FileExistsError, match="not empty"):
            grpo.train(config, low_token, ROWS)
    else:
        assert str(grpo.train(config, low_token, ROWS)) == "runs/2"
    assert json.loads((others[0] / "run.json").read_text())["config"]["seed"] == 1


def test_a_model_whose_checkpoint_was_deleted_is_not_trained_over(config):
    folder = grpo.train(config, low_token, ROWS)
    (folder / "checkpoint.pt").unlink()
    with pytest.raises(FileExistsError, match="lost its checkpoint"):
        grpo.train(replace(config, resume=True), low_token, ROWS)
    assert len(records(folder)) == 2 and weights(folder / "model")


def test_resuming_on_other_data_warns(config):
    grpo.train(config, low_token, ROWS)
    with pytest.warns(UserWarning, match="prompts are not those"):
        grpo.train(replace(config, resume=True), low_token, ROWS[::-1])
