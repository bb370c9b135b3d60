"""What the commands say when something goes wrong, and what they let reach a terminal."""

import json
import resource
from dataclasses import replace

import pytest
import torch
from transformers import PreTrainedTokenizerBase

from grpokern import grpo
from grpokern._cli import main
from grpokern._cli import train as _cli_train
from runs import ROWS, low_token


def allocate_too_much():
    torch.empty(1 << 60)


@pytest.mark.parametrize(
    ("fail", "words"),
    [
        (lambda: bytearray(1 << 60), "grpokern train: out of memory\nFewer or shorter"),
        (allocate_too_much, "grpokern train: out of memory: "),
        (lambda: (_ for _ in ()).throw(torch.OutOfMemoryError("CUDA out of memory.")), "out of memory: CUDA"),
        (lambda: (_ for _ in ()).throw(TimeoutError()), "grpokern train: TimeoutError\n"),
        (lambda: (_ for _ in ()).throw(ValueError("no \x1b[2J")), "grpokern train: no \\x1b[2J\n"),
    ],
)
def test_an_error_has_a_message(monkeypatch, capsys, fail, words):
    monkeypatch.setattr(_cli_train, "run", lambda _: fail())
    assert main(["train"]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--group-size", "--prompts-per-step", "--max-new-tokens"])
def test_an_absurd_size_is_refused_before_anything_loads(flag, capsys):
    assert main(["train", "--model", "absent", "--data", "absent", flag, "1000000000"]) == 1
    assert "past the limit of 16777216" in capsys.readouterr().err


def test_control_characters_in_a_completion_are_spelt_out(start, monkeypatch, capsys):
    text = "a\x1b]52;c;x\x07\tb\r\nc\rd\x9b2J\u202eé"
    monkeypatch.setattr(PreTrainedTokenizerBase, "batch_decode", lambda *_, **__: [text])
    command = ["generate", "hi", "--model", start, "--max-new-tokens", "1", "--device", "cpu"]
    main(command)
    assert capsys.readouterr().out == "a\\x1b]52;c;x\\x07\tb\r\nc\\rd\\x9b2J\\u202eé\n"
    main([*command, "--json"])
    out = capsys.readouterr().out
    assert json.loads(out)["text"] == text and out[:-1].isprintable()


def test_eval_writes_its_file_whole_or_not_at_all(start, tmp_path, capsys):
    command = ["eval", "--model", start, "--data", "arithmetic", "--device", "cpu", "--out", str(tmp_path / "out")]
    command += ["--problems", "50"]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        assert main(command) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    error = capsys.readouterr().err
    assert "could not write" in error and "resume" not in error and not list(tmp_path.iterdir())
    assert main(command) == 0 and len((tmp_path / "out").read_text().splitlines()) == 50


@pytest.mark.parametrize(
    ("settings", "reward", "words"),
    [
        ({"max_new_tokens": 1}, lambda completion_ids, **_: [0] * len(completion_ids), "cut off at max_new_tokens = 1"),
        ({"reward_truncated": True}, lambda completion_ids, **_: [1] * len(completion_ids), "same reward, 1 on"),
    ],
)
def test_steps_with_no_gradient_warn_once(config, recwarn, settings, reward, words):
    grpo.train(replace(config, steps=5, **settings), reward, ROWS)
    (warning,) = [str(found.message) for found in recwarn if "no gradient" in str(found.message)]
    assert "steps 1 to 3" in warning and words in warning


def test_a_run_that_learns_does_not_warn(config, recwarn):
    grpo.train(replace(config, steps=4), low_token, ROWS)
    assert not [found for found in recwarn if "no gradient" in str(found.message)]
