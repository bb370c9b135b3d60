"""Given the same completions, a patched trainer has the stock trainer's loss, metrics and gradients."""

import pytest
import torch
from transformers import TrainerCallback

import grpokern
from hub import hub  # noqa: F401
from models import FAMILIES, tiny_model
from trainers import (
    assert_same,
    assert_same_gradients,
    completions_of,
    fix_completions,
    flat,
    make_trainer,
    prompts_per_update,
    some_prompts,
    train,
    trl,
)

LOSSES = ["grpo", "dapo", "dr_grpo", "cispo", "sapo", "vespo", "luspo", "bnpo"]


def both(folder, kind="GRPO", truncated=0.25, **settings):
    """A patched run and a stock one."""
    patched = grpokern.patch(make_trainer(folder, kind, **settings), strict=True)
    ours = train(fix_completions(patched, truncated))
    theirs = train(fix_completions(make_trainer(folder, kind, **settings), truncated))
    assert ours.passes and not theirs.passes
    return ours, theirs


@pytest.mark.parametrize("beta", [0.0, 0.1])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("loss", [*LOSSES, "rloo"])
def test_every_loss(tmp_path, loss, lora, beta):
    """The second step reuses the rollout, so the ratios are not 1 and some are clipped."""
    settings = {"kind": "RLOO"} if loss == "rloo" else {"loss_type": loss}
    ours, theirs = both(tmp_path, lora=lora, beta=beta, num_iterations=2, gradient_accumulation_steps=2, **settings)
    assert_same(ours, theirs)
    assert all(flat(gradients).norm() > 0 for gradients in theirs.gradients)
    assert not beta or theirs.logs[0]["kl"] != 0
    assert len(ours.passes) == 4 + 2 + 2 * bool(beta)  # policy, old policy, reference
    assert (prompts_per_update(ours) == [1] * 4) == (loss != "bnpo")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(tmp_path, family):
    ours, theirs = both(tmp_path, model=tiny_model(family), max_steps=1, router_aux_loss_coef=0.0)
    assert_same(ours, theirs)
    assert prompts_per_update(ours) == [1] * 4


def test_a_routers_auxiliary_loss_keeps_trls_micro_batches(tmp_path):
    ours, theirs = both(tmp_path, model=tiny_model("qwen3_moe"), max_steps=1, router_aux_loss_coef=0.5)
    assert_same(ours, theirs)
    assert ours.logs[0]["aux_loss"] > 1 and prompts_per_update(ours) != [1] * 4


@pytest.mark.parametrize(
    "settings",
    [
        {"importance_sampling_level": "sequence", "num_iterations": 2, "epsilon": 0.01},
        {"off_policy_mask_threshold": 0.01, "num_iterations": 2, "delta": 1.3},
        {"mask_truncated_completions": True, "beta": 0.1},
        {"mask_truncated_completions": True, "kind": "RLOO"},
        {"pad_to_multiple_of": 4, "beta": 0.1},
        {"gradient_checkpointing": False},
        {"gradient_checkpointing_kwargs": {"use_reentrant": True}, "lora": True},
        {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 8, "beta": 0.1},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_options_that_allow_regrouping(tmp_path, settings):
    ours, theirs = both(tmp_path, **settings)
    assert_same(ours, theirs)
    assert prompts_per_update(ours) == [1] * 8


@pytest.mark.parametrize(
    "settings",
    [
        {"top_entropy_quantile": 0.4},
        {"entropy_coef": 0.1},
        {"entropy_coef": 0.1, "use_adaptive_entropy": True, "entropy_target": 9.0},
        {"gradient_accumulation_steps": 1, "steps_per_generation": 4},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_options_that_forbid_regrouping(tmp_path, settings):
    ours, theirs = both(tmp_path, **settings)
    assert_same(ours, theirs)
    assert max(prompts_per_update(ours)) > 1


@pytest.mark.parametrize(
    ("accumulation", "per_generation", "iterations"), [(2, 4, 1), (4, 2, 1), (3, 2, 2), (2, 3, 2), (3, 4, 1)]
)
def test_rows_stay_in_their_optimizer_step(tmp_path, accumulation, per_generation, iterations):
    schedule = {"gradient_accumulation_steps": accumulation, "steps_per_generation": per_generation}
    assert_same(*both(tmp_path, num_iterations=iterations, max_steps=3, **schedule))


def test_an_epoch_that_ends_inside_an_optimizer_step(tmp_path):
    schedule = {"gradient_accumulation_steps": 4, "steps_per_generation": 3, "max_steps": -1, "num_train_epochs": 2}
    assert_same(*both(tmp_path, prompts=some_prompts(6), **schedule))


@pytest.mark.parametrize("truncated", [0.8, 1.0])
def test_micro_batches_with_every_row_masked(tmp_path, truncated):
    assert_same(*both(tmp_path, truncated=truncated, mask_truncated_completions=True, beta=0.1))


def test_tokens_from_an_environment_are_attended_to_and_not_trained_on(tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")

    def rollout(texts, trainer):
        prompts = trainer.processing_class(texts)["input_ids"]
        rows = completions_of(prompts)
        return {
            "prompt_ids": prompts,
            "completion_ids": rows,
            "logprobs": [[-5.0] * len(row) for row in rows],
            "env_mask": [[int(token % 3 > 0) for token in row] for row in rows],
        }

    settings = {"extra": {"rollout_func": rollout}, "beta": 0.1, "off_policy_mask_threshold": 1.0}
    with pytest.warns(UserWarning, match="rollout_func"):
        ours = train(grpokern.patch(make_trainer(tmp_path, **settings)))
    assert_same(ours, train(make_trainer(tmp_path, **settings)))
    assert prompts_per_update(ours) == [1] * 8


def test_a_subclass_with_its_own_loss_keeps_its_micro_batches(tmp_path):
    class Weighted(trl.GRPOTrainer):
        def _compute_loss(self, model, inputs):
            return super()._compute_loss(model, inputs) * inputs["completion_mask"].sum()

    assert_same(*both(tmp_path, subclass=Weighted))


def replace_the_loss(trainer):
    def loss(model, inputs):
        return trl.GRPOTrainer._compute_loss(trainer, model, inputs) * inputs["completion_mask"].sum()

    trainer._compute_loss = loss


def add_a_field(trainer):
    stock = trainer._generate_and_score_completions
    trainer._generate_and_score_completions = lambda rows: stock(rows) | {"mine": torch.arange(len(rows))}


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("replaced after patch", replace_the_loss),
        ("field 'mine'", add_a_field),
        ("bnpo", lambda trainer: setattr(trainer, "loss_type", "bnpo")),
    ],
)
def test_a_trainer_that_is_changed_after_patching(tmp_path, reason, change):
    patched = grpokern.patch(make_trainer(tmp_path))
    change(patched)
    with pytest.warns(UserWarning, match=reason):
        ours = train(fix_completions(patched))
    stock = make_trainer(tmp_path)
    change(stock)
    assert_same(ours, train(fix_completions(stock)))


@pytest.mark.parametrize("change", ["patch", "unpatch"])
def test_a_change_inside_an_optimizer_step_counts_each_row_once(tmp_path, change):
    settings = {"gradient_accumulation_steps": 3, "steps_per_generation": 6}
    trainer = make_trainer(tmp_path, **settings)

    class Change(TrainerCallback):
        def on_substep_end(self, *_, **__):
            getattr(grpokern, change)(trainer)

    trainer.add_callback(Change)
    ours = train(fix_completions(grpokern.patch(trainer) if change == "unpatch" else trainer))
    assert len(prompts_per_update(ours)) == (5 if change == "patch" else 1)
    assert_same_gradients(ours, train(fix_completions(make_trainer(tmp_path, **settings))))


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_trls_default_precision(tmp_path, backend, lora):
    """Under autocast, no more than 1.5 times as far from the fp32 gradient as the stock trainer."""
    settings = {"target": backend, "lora": lora, "beta": 0.1, "max_steps": 1, "pad_to_multiple_of": 16}
    runs = both(tmp_path, bf16=True, **settings)
    exact = flat(train(fix_completions(make_trainer(tmp_path, bf16=False, **settings))).gradients[0])
    ours, theirs = (torch.dist(flat(run.gradients[0]), exact) for run in runs)
    assert 0 < ours <= 1.5 * theirs
    assert runs[0].logs[0]["entropy"] == pytest.approx(runs[1].logs[0]["entropy"], rel=0.02)


def test_a_dense_model_with_a_mixture_s_config_trains_at_trl_s_defaults(tmp_path):
    def run(**settings):
        trainer = make_trainer(tmp_path, model=tiny_model("granitemoehybrid"), max_steps=1, **settings)
        assert trainer.aux_loss_enabled == (not settings)
        return train(fix_completions(grpokern.patch(trainer, strict=True)))

    default, without = run(), run(router_aux_loss_coef=0.0)
    assert default.logs[0]["aux_loss"] == 0 and default.passes == without.passes
    assert_same_gradients(default, without)
