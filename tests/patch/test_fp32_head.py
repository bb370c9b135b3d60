"""TRL's `cast_lm_head_to_fp32`."""

import copy
from unittest import mock

import pytest
import torch

import grpokern
from grpokern._models.decoder import describe
from grpokern._models.reader import read_weights
from grpokern._score.heads import scoring_head
from hub import hub  # noqa: F401
from models import tiny_model
from passes import layer_calls
from trainers import assert_same, complete_with, flat, make_trainer, peft, recorded_rollouts, replay, train

SETTINGS = {"cast_lm_head_to_fp32": True, "max_steps": 1, "gradient_accumulation_steps": 2, "beta": 0.1}


def trainer_of(folder, target, tied, dtype, **settings):
    model = tiny_model("qwen2", target._replace(dtype=torch.bfloat16), tie_word_embeddings=tied).to(dtype)
    return make_trainer(folder, target=target, model=model, **SETTINGS | settings)


def train_patched(trainer):
    """The run and its rollouts, having checked that the engine, the training pass and the fused head did the work."""
    with (
        recorded_rollouts() as rollouts,
        mock.patch.object(scoring_head, "linear_head", wraps=scoring_head.linear_head) as fused,
        layer_calls() as calls,
    ):
        run = train(grpokern.patch(trainer, strict=True))
    assert len(rollouts) == 1 and {with_gradients for _, with_gradients in run.passes} == {True, False}
    assert fused.call_count == len(run.passes) and calls["forward"] >= 2 * len(run.passes)
    return run, rollouts


def train_stock(trainer, rollouts):
    return train(complete_with(trainer, lambda _: [draws["token"].tolist() for draws in rollouts[0]]))


# TRL itself fails to build a trainer of a tied model with LoRA.
@pytest.mark.parametrize(
    ("tied", "lora", "autocast"),
    [(False, False, True), (False, True, True), (True, False, True), (True, False, False)],
    ids=["untied", "lora", "tied", "tied, no autocast"],
)
def test_bf16_layers_train_as_stock(tmp_path, backend, tied, lora, autocast):
    settings = {"lora": lora, "model_init_kwargs": {"dtype": "bfloat16"}}  # the reference's dtype
    ours, theirs = (trainer_of(tmp_path, backend, tied, torch.bfloat16, bf16=autocast, **settings) for _ in range(2))
    start = copy.deepcopy(ours.model.state_dict())
    run, rollouts = train_patched(ours)
    stock = train_stock(theirs, rollouts)
    assert [g.dtype for g in run.gradients[0].values()] == [g.dtype for g in stock.gradients[0].values()]
    if not lora:
        head = next(name for name, p in ours.model.named_parameters() if p is ours.model.lm_head.weight)
        gradient = run.gradients[0][head]
        assert gradient.dtype == torch.float32 and not gradient.equal(gradient.bfloat16().float())

    exact = trainer_of(tmp_path, backend, tied, torch.float32, lora=lora, bf16=False)
    exact.model.load_state_dict(start)
    expected = flat(train_stock(exact, rollouts).gradients[0])
    error, stock_error = ((flat(each.gradients[0]) - expected).norm() for each in (run, stock))
    assert error <= 1.5 * stock_error < 0.2 * expected.norm()


@pytest.mark.parametrize("case", ["tied", "saved head"])
def test_fp32_layers_give_the_stock_gradient(tmp_path, case):
    def trainer():
        saved = peft.LoraConfig(r=4, target_modules="all-linear", modules_to_save=["lm_head"], task_type="CAUSAL_LM")
        model = tiny_model("qwen2", tie_word_embeddings=case == "tied")
        return make_trainer(tmp_path, model=model, extra={} if case == "tied" else {"peft_config": saved}, **SETTINGS)

    run, rollouts = train_patched(trainer())
    assert_same(run, train(replay(trainer(), rollouts)))


@torch.no_grad()
def test_rollouts_and_scores_round_the_head_and_a_tied_embedding_alike(tmp_path, backend):
    model = trainer_of(tmp_path, backend, True, torch.bfloat16, bf16=False).model.eval()
    weight = model.lm_head.weight

    def both():
        out = grpokern.generate(model, [[3, 4, 5]], n=4, max_new_tokens=8, seed=0)
        return out.logprobs, grpokern.score(model, out.prompt_ids, out.completion_ids).logprobs

    sampled, scored = both()
    assert (sampled - scored).abs().mean() < 0.03
    assert not weight.equal(weight.bfloat16().float())
    weight.copy_(weight.bfloat16())
    torch.testing.assert_close(both(), (sampled, scored), atol=0, rtol=0)
    weights = read_weights(describe(model), None)
    assert weights.embedding is weights.head.matrices[0].weight  # one copy serves both


def test_other_code_in_the_same_places_is_still_refused(tmp_path):
    model = make_trainer(tmp_path, **SETTINGS | {"beta": 0.0}).model

    def refused(model, reason):
        with pytest.raises(grpokern.UnsupportedError, match=reason):
            grpokern.generate(model, [[1]], max_new_tokens=1)

    refused(copy.deepcopy(model), "was replaced")  # the copy's head would run the original's weight
    with model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.float()):
        refused(model, "has a forward hook")
    model.lm_head.forward = lambda hidden, cast=model.lm_head.forward: 2 * cast(hidden)
    refused(model, "the forward of lm_head was replaced")
