"""What users have stored must load, and what they store now must not depend on where a file lies.

The fixtures were pickled by commit f7cf29c, and are never made again. A whole HF model's pickle is tied to its
transformers, so `generate.pkl` holds only what `patch` put on a model, with a persistent id for that model.
"""

import dataclasses
import io
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch

import grpokern
from grpokern import grpo, ops
from grpokern._rollout import core
from models import tiny_model
from runs import ROWS, low_token, records

FOLDER = Path(__file__).parents[1] / "support" / "released_pickles"
SETTINGS = {"steps": 1, "prompts_per_step": 3, "group_size": 4, "max_new_tokens": 8, "learning_rate": 1e-3}


class Reader(pickle.Unpickler):
    """Notes the names that a pickle asks for."""

    def __init__(self, data, model=None):
        super().__init__(io.BytesIO(data))
        self.model, self.names = model, set()

    def persistent_load(self, _):
        return self.model

    def find_class(self, module, name):
        self.names.add(f"{module}.{name}")
        return super().find_class(module, name)


def released(name, model=None):
    return Reader((FOLDER / f"{name}.pkl").read_bytes(), model).load()


def test_a_config_has_the_defaults_of_later_settings_and_trains(start, tmp_path, monkeypatch):
    config, fresh = released("config"), grpo.Config(**SETTINGS, eval_problems=0, device="cpu")
    assert config == fresh and dataclasses.asdict(config) == dataclasses.asdict(fresh)
    monkeypatch.setattr("grpokern.training._run.folder.Run._plot", lambda _: None)
    folder = grpo.train(dataclasses.replace(config, model=start, out=tmp_path / "run"), low_token, ROWS)
    assert [row["step"] for row in records(folder)] == [1]


def test_a_rollout_and_its_scores_keep_their_values():
    out, scores = released("rollout"), released("scores")
    assert (type(out), type(out.stats), type(scores)) == (grpokern.Rollout, grpokern.Stats, grpokern.Scores)
    for stored in out, out.stats, scores:
        assert all(hasattr(stored, field.name) for field in dataclasses.fields(stored))
    assert out.completion_ids == [[82, 156, 121]] * 2 + [[84, 80, 31]] * 2
    assert "4 rows, 12 tokens" in repr(out) and "<caption>4 of 4 rows" in out._repr_html_()
    assert scores.mask.equal(out.mask) and (scores.entropy > 0).all()
    torch.testing.assert_close(scores.logprobs, out.logprobs, atol=1e-4, rtol=0)


def test_a_layout_attends():
    inputs = torch.randn(3, 10, 2, 8, requires_grad=True)
    actual, expected = (
        ops.dualkv_attention(*inputs, layout) for layout in (released("layout"), ops.Layout([5, 3, 2], [-1, 0, 0]))
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in (actual, expected)))


def test_a_patched_model_generates_on_the_engine():
    model, ids = tiny_model("llama"), torch.tensor([[1, 2, 3]])
    expected = model.generate(ids, max_new_tokens=4)
    model.generate = released("generate", model)
    with mock.patch.object(core, "run", wraps=core.run) as run:
        assert model.generate(ids, max_new_tokens=4).equal(expected)
    assert run.call_count == 1
    with pytest.raises(grpokern.UnsupportedError, match="beam search"):  # it was patched with `strict`
        model.generate(ids, max_new_tokens=4, num_beams=2)
    assert "generate" not in vars(grpokern.unpatch(model))


def test_new_pickles_name_only_public_paths():
    model = tiny_model("llama")
    out = grpokern.generate(model, [[1, 2, 3]], max_new_tokens=2)
    with torch.no_grad():
        scores = grpokern.score(model, out.prompt_ids, out.completion_ids)
    reader = Reader(pickle.dumps([grpo.Config(), out, scores, ops.Layout([2], [-1]), grpokern.patch(model)]))
    reader.load()
    assert {name for name in reader.names if "grpokern" in name} == {
        "grpokern.PatchedGenerate",
        "grpokern.Rollout",
        "grpokern.Scores",
        "grpokern.Stats",
        "grpokern.ops.Layout",
        "grpokern.training.Config",
    }
