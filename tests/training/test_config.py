"""`Config` and its subclasses: values, flags, files, and what a run stores of them."""

from __future__ import annotations

import dataclasses
import json
import pickle
import subprocess
import sys
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any, Literal

import pytest

from grpokern import grpo
from grpokern._cli import main
from grpokern.training import Config, run_script
from grpokern.training._run.settings import _MAY_CHANGE, _SINCE_3
from runs import ROWS, assert_same_run, data_on_disk, flags_of, low_token


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


@dataclass(frozen=True)
class Mine(Config):
    bonus: float = 0.1
    baseline: Literal["group", "batch"] = "group"
    betas: tuple[float, float] = (0.9, 0.95)
    layers: tuple[int, ...] = ()
    names: list[str] = field(default_factory=list, hash=False, metadata={"help": "100% yours"})
    cap: int | None = 5
    suffix: str = ""
    whiten: bool = True
    notes: Path | None = None
    colour: Colour = Colour.RED
    clip_high: float = 0.28


@dataclass(frozen=True)
class One(Config):
    bonus: float = 0.1


def parsed(*argv, kind=Config):
    configs = []
    run_script(configs.append, kind, list(map(str, argv)))
    return configs[0]


def refusal(capsys, *argv, kind=Config):
    with pytest.raises(SystemExit) as stopped:
        parsed(*argv, kind=kind)
    assert stopped.value.code in (1, 2)
    return capsys.readouterr().err


def test_the_settings_load_without_torch():
    code = "import sys; from grpokern.training import Config, run_script; Config(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_a_config_is_hashable_and_survives_pickle_and_json():
    keywords = {"enable_thinking": False, "tools": ({"name": "add"},)}
    config = Config(stop=["\n\n", "Q:"], chat_template_kwargs=keywords, top_p=1)
    keywords.clear()
    copies = pickle.loads(pickle.dumps(config)), Config(**json.loads(json.dumps(dataclasses.asdict(config))))
    assert {config, *copies} == {config} and config != replace(config, chat_template_kwargs={"enable_thinking": True})
    assert config.chat_template_kwargs == {"enable_thinking": False, "tools": [{"name": "add"}]}
    assert Config(stop="Q:", chat_template_kwargs={}) == Config(stop=("Q:",))


@pytest.mark.parametrize(
    "setting",
    [
        {"lr_schedule": "step"},
        {"warmup_steps": 0.1},
        {"weight_decay": -1},
        {"max_grad_norm": -1},
        {"clip_low": 1.2},
        {"clip_high": -0.1},
        {"mini_batches": 3},
        {"max_sampling_rounds": 0},
        {"top_p": 0},
        {"top_p": 1.5},
        {"stop": [""]},
        {"stop": [1]},
        {"stop": None},
        {"chat_template_kwargs": "{}"},
        {"chat_template_kwargs": {"tools": [print]}},
        {"eval_samples": 2, "eval_temperature": 0},
        {"keep_models": -1},
        {"bonus": "much"},
        {"bonus": float("nan")},
        {"baseline": "none"},
        {"betas": (0.9,)},
        {"layers": [1.5]},
        {"colour": "green"},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(setting))} "):
        Mine(**setting)


def test_a_subclass_gets_flags(capsys):
    assert parsed(kind=Mine) == Mine()
    flags = "--bonus 2 --baseline batch --betas 0.8 0.9 --layers 1 --layers 3 --names a --cap 7 --no-whiten --notes n"
    flags += ' --colour blue --stop x --stop y --chat-template-kwargs {"enable_thinking":false} --dynamic-sampling'
    ours = {"stop": ("x", "y"), "chat_template_kwargs": {"enable_thinking": False}, "dynamic_sampling": True}
    ours |= {"bonus": 2.0, "baseline": "batch", "betas": (0.8, 0.9), "layers": (1, 3), "names": ["a"], "cap": 7}
    expected = Mine(**ours, whiten=False, notes=Path("n"), colour=Colour.BLUE)
    assert parsed(*flags.split(), kind=Mine) == expected

    with pytest.raises(SystemExit):
        parsed("--help", kind=Mine)
    shown = " ".join(capsys.readouterr().out.split())
    assert "--bonus X (default: 0.1)" in shown and "1 + clip_high (default: 0.28)" in shown and "100% yours" in shown
    assert "is not JSON" in refusal(capsys, "--chat-template-kwargs", "{'a': False}")
    assert "chat_template_kwargs must map names" in refusal(capsys, "--chat-template-kwargs", "a=b")


def test_a_field_with_no_default_must_be_given(capsys):
    kind = dataclasses.make_dataclass("Needy", [("teacher", str)], bases=(Config,), frozen=True)
    assert parsed("--teacher", "big", kind=kind).teacher == "big"
    assert "must be given: teacher" in refusal(capsys, kind=kind)


def test_a_subclass_that_is_no_dataclass_is_told_so():
    class Forgot(Config):
        bonus: float = 0.1

    with pytest.warns(UserWarning, match="Forgot lacks @dataclass.*bonus"):
        Forgot()


FILES = {
    "a.toml": 'learning_rate = 1e-6\nsteps = 3\nresume = true\nstop = ["a"]\n[chat_template_kwargs]\nthink = false',
    "a.yaml": "learning-rate: 1e-6\nsteps: 3\nresume: true\nstop: [a]\nchat_template_kwargs:\n  think: false",
    "a.json": '{"learning_rate":1e-6,"steps":3,"resume":true,"stop":"a","chat_template_kwargs":{"think":false}}',
}


@pytest.mark.parametrize("name", FILES)
def test_flags_override_a_file(tmp_path, name):
    (path := tmp_path / name).write_text(FILES[name])
    config = Config(learning_rate=1e-6, steps=3, resume=True, stop="a", chat_template_kwargs={"think": False})
    assert parsed("--config", path) == config
    overridden = parsed("--steps", 200, "--config", path, "--no-resume", "--stop", "b")
    assert overridden == replace(config, steps=200, resume=False, stop="b")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.toml", "learning_rat = 1\nfoo = 2", "unknown settings: learning_rat (did you mean learning_rate?), foo\n"),
        ("a.toml", "steps = ", "a.toml cannot be read"),
        ("a.yml", "steps: [", "a.yml cannot be read"),
        ("a.yml", "steps: !!python/name:os.getcwd", "a.yml cannot be read"),
        ("a.yml", "steps: many", "steps must be of type int, not 'many'"),
        ("a.yml", "top_p: 1\ntop-p: 1", "has a setting twice"),
        ("a.json", "[1]", "must map settings to their values"),
        ("a.ini", "", "must end in one of .toml"),
        ("absent.toml", None, "absent.toml"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, capsys, name, text, words):
    if text is not None:
        (tmp_path / name).write_text(text)
    assert main(["train", "--config", str(tmp_path / name)]) == 1
    assert words in capsys.readouterr().err


def test_a_run_s_stored_settings_repeat_it(config, tmp_path):
    config = replace(config, **data_on_disk(tmp_path))
    assert main(["train", *flags_of(config), "--stop", "e", "--lr-schedule", "linear"]) == 0
    (tmp_path / "again.json").write_text(json.dumps(stored(config)["config"]))
    assert main(["train", "--config", str(tmp_path / "again.json"), "--out", str(tmp_path / "again")]) == 0
    assert_same_run(tmp_path / "again", tmp_path / "run")


def stored(config):
    return json.loads(Path(config.out, "run.json").read_text())


def test_a_subclass_s_fields_are_saved_and_checked_on_resume(config):
    mine = Mine(**vars(config) | {"betas": (0.5, 0.6), "notes": "n", "cap": None, "steps": 1})
    grpo.train(mine, low_token, ROWS)
    assert Mine(**stored(config)["config"]) == mine and stored(config)["config"]["colour"] == "red"
    grpo.train(replace(mine, resume=True, steps=2), low_token, ROWS)
    with pytest.raises(ValueError, match=r"betas was \[0.5, 0.6\] and is now \[0.5, 0.7\]; cap was None and is now 1$"):
        grpo.train(replace(mine, resume=True, steps=2, betas=(0.5, 0.7), cap=1), low_token, ROWS)


def test_a_field_that_comes_or_goes_between_attempts_is_never_passed_over(config):
    grpo.train(config, low_token, ROWS)
    settings = vars(config) | {"resume": True}
    with pytest.raises(ValueError, match=r"bonus was not a setting and is now 0\.5"):
        grpo.train(One(**settings, bonus=0.5), low_token, ROWS)
    with pytest.warns(UserWarning, match=r"began without these settings: bonus = 0\.1"):
        grpo.train(One(**settings), low_token, ROWS)
    with pytest.raises(ValueError, match=r"bonus was 0\.1 and is no longer a setting"):
        grpo.train(Config(**settings), low_token, ROWS)


def test_a_field_that_cannot_be_saved_is_refused_before_the_model_loads(tmp_path):
    kind = dataclasses.make_dataclass("Odd", [("shaping", Any, print)], bases=(Config,), frozen=True)
    with pytest.raises(TypeError, match="shaping must be a value that JSON can store"):
        grpo.train(kind(model="absent", out=tmp_path / "run", device="cpu"), low_token, ROWS)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [(Config, {"keep_models": 1, "eval_samples": 2}, 2), (Config, {"warmup_steps": 1}, 3), (One, {}, 3)],
)
def test_only_a_run_that_older_versions_would_misread_has_format_3(config, kind, settings, expected):
    grpo.train(kind(**vars(config) | settings | {"steps": 0}), low_token, ROWS)
    assert stored(config)["format"] == expected


def test_every_setting_is_of_format_2_or_raises_the_format_or_may_change():
    released = json.loads((Path(__file__).parents[1] / "support/format2_runs/whole/run.json").read_text())["config"]
    assert vars(Config()).keys() == released.keys() | _SINCE_3 | _MAY_CHANGE
