"""Copies of the loop: an unchanged one, and those of examples/."""

import ast
import difflib
import importlib.util
import runpy
import shutil
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

import grpokern
from grpokern import grpo
from runs import ROWS, assert_same_run, data_on_disk, flags_of, given_batch, given_setup, low_token, records

EXAMPLES = Path(__file__).parents[2] / "examples"
LOOP = Path(grpo.__file__)
GSPO = {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4}


def load(path, monkeypatch):
    spec = importlib.util.spec_from_file_location(f"copied_{path.stem}", path)
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("path", [LOOP, *sorted(EXAMPLES.glob("*.py"))], ids=lambda path: path.name)
def test_a_loop_is_short_and_uses_only_public_names(path):
    public = {"grpokern": grpokern.__all__, "grpokern.training": grpokern.training.__all__}
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.level or "grpokern" in node.module):
            assert {alias.name for alias in node.names} <= set(public[node.module])
        assert not (isinstance(node, ast.Import) and "grpokern" in ast.unparse(node))
        assert not (isinstance(node, ast.Attribute) and node.attr.startswith("_")), node.attr
    assert len(path.read_text().splitlines()) <= 300


def test_a_copy_trains_as_the_loop_does_from_python_and_as_a_script(config, tmp_path, monkeypatch):
    copy = Path(shutil.copy(LOOP, tmp_path / "mine.py"))
    config = replace(config, **data_on_disk(tmp_path), kl_coef=0.1)
    expected = grpo.train(config)
    assert_same_run(load(copy, monkeypatch).train(replace(config, out=tmp_path / "imported")), expected)

    monkeypatch.setattr(sys, "argv", [str(copy), *flags_of(replace(config, out=tmp_path / "script"))])
    runpy.run_path(str(copy), run_name="__main__")
    assert_same_run(tmp_path / "script", expected)


@pytest.mark.parametrize("name", ["dapo", "gspo"])
def test_an_example_differs_from_the_loop_in_a_few_lines(name):
    loop, example = (path.read_text().split('"""', 2)[2].splitlines() for path in (LOOP, EXAMPLES / f"{name}.py"))
    changes = [line for line in difflib.ndiff(loop, example) if line[0] in "+-" and line[1:].strip()]
    assert 0 < len(changes) <= 20, "\n".join(changes)


@pytest.mark.parametrize("name", ["dapo", "gspo"])
def test_an_example_trains_with_its_own_defaults(name, config, monkeypatch):
    example = load(EXAMPLES / f"{name}.py", monkeypatch)
    given = {key: value for key, value in asdict(config).items() if value != getattr(grpo.Config, key)}
    metrics = records(example.train(example.Config(**given | {"prompts_per_step": 4}), low_token, ROWS))
    assert all(row["grad_norm"] > 0 for row in metrics)
    assert all(row["sampling_rounds" if name == "dapo" else "clip_fraction"] > 0 for row in metrics)


@pytest.mark.parametrize(
    ("path", "theirs"),
    [
        (LOOP, {"loss_type": "dr_grpo", "scale_rewards": "none", "learning_rate": 0.01}),
        (EXAMPLES / "dapo.py", {"loss_type": "dapo", "epsilon_high": 0.28}),
        (EXAMPLES / "gspo.py", GSPO),
        (EXAMPLES / "gspo.py", GSPO | {"learning_rate": 1e-5}),  # so that ratios lie about the narrow clip's edges
    ],
    ids=["grpo", "dapo", "gspo", "gspo-near"],
)
def test_the_gradient_is_trls_on_and_off_policy(path, theirs, tmp_path, monkeypatch):
    """Stock TRL makes two updates on one batch. Ours start from the weights that each of those started from."""
    import trainers

    def reward(completion_ids, **_):  # the first group has no advantage, and still counts in the normaliser
        return [0.5] * 4 + trainers.reward(completion_ids)[4:]

    trainer = trainers.make_trainer(tmp_path, num_iterations=2, max_grad_norm=0, **theirs)
    trainers.fix_completions(trainer).reward_funcs = [reward]
    trainer.add_callback(starts := trainers.TrainerCallback())
    weights = []
    starts.on_step_begin = lambda *_, model, **__: weights.append({k: v.clone() for k, v in model.state_dict().items()})
    expected = trainers.train(trainer)

    loop, model = load(path, monkeypatch), trainer.model
    model.load_state_dict(weights[0])
    sizes = {"prompts_per_step": 4, "group_size": 4, "max_new_tokens": trainers.LONGEST, "micro_batch_tokens": 30}
    setup = given_setup(model, loop.Config(**sizes, mini_batches=1, temperature=0.8, device="cpu"))
    prompts = [prompt for prompt in trainers.some_prompts(16)[:4] for _ in range(4)]
    completions = trainers.completions_of(prompts)
    rewards = torch.tensor(reward(completions), dtype=torch.float64).view(4, 4)
    (part,) = loop._mini_batches(setup, given_batch(model, prompts, completions, rewards))

    gradients, clipped = [], []
    for update, start in enumerate(weights):
        model.load_state_dict(start)
        model.zero_grad()
        clipped.append(loop._accumulate_gradient(setup, part, first=update == 0)["clip_fraction"])
        gradients.append({name: parameter.grad for name, parameter in model.named_parameters()})
    trainers.assert_same_gradients(trainers.Run([], gradients, []), expected)
    assert clipped[0] == 0 and 0.05 < clipped[1] < 0.95
    assert expected.logs[1]["clip_ratio/low_mean"] > 0 and expected.logs[1]["clip_ratio/high_mean"] > 0


def test_the_documented_loop_learns_and_resumes(config, tmp_path, monkeypatch):
    page = (EXAMPLES.parent / "docs/toolkit.md").read_text()
    (script := tmp_path / "rejection.py").write_text(page.split("```python\n")[1].split("```")[0])
    config = replace(config, **data_on_disk(tmp_path), steps=4, prompts_per_step=16)
    for name, *flags in ["whole"], ["resumed", "--steps=2"], ["resumed", "--resume"]:
        flags = [*flags_of(replace(config, out=tmp_path / name)), "--threshold=0.5", *flags]
        monkeypatch.setattr(sys, "argv", [str(script), *flags])
        runpy.run_path(str(script), run_name="__main__")
    first, *_, last = records(tmp_path / "whole")
    assert last["reward"] > first["reward"] + 0.25
    assert records(tmp_path / "resumed") == records(tmp_path / "whole")
