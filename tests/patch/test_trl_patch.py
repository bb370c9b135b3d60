"""What patch(trainer) swaps, says and restores, and real rollouts inside a trainer."""

import gc
import inspect
import random
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainerCallback, TrainingArguments

import grpokern
from hub import hub, kernelized, on_a_gpu  # noqa: F401
from models import VOCAB, hf_logprobs, model_with_limit, tiny_model
from passes import layer_calls
from trainers import (
    EOS,
    assert_same,
    assert_same_gradients,
    complete_with,
    fix_completions,
    flat,
    make_trainer,
    prompts_per_update,
    recorded_rollouts,
    replay,
    some_prompts,
    train,
    trl,
)

LOGPROBS = "_get_per_token_logps_and_entropies"


@pytest.fixture
def rollouts():
    with recorded_rollouts() as calls:
        yield calls


def one_batch(trainer, rows=16):
    """Samples of the first prompt, as the trainer would train on them."""
    trainer.model.train()
    return trainer._generate_and_score_completions([dict(trainer.train_dataset[0]) for _ in range(rows)])


def trainer_logprobs(trainer, batch):
    ids, mask = (torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"]], 1) for part in ("ids", "mask"))
    return getattr(trainer, LOGPROBS)(trainer.model, ids, mask, batch["completion_ids"].shape[1])[0].detach()


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_each_rollout_follows_the_weights_of_its_step(tmp_path, rollouts, kind, lora):
    settings = {"kind": kind, "lora": lora, "beta": 0.1, "learning_rate": 0.1}
    ours = train(grpokern.patch(make_trainer(tmp_path, **settings), strict=True))
    assert len(rollouts) == 2
    assert_same_gradients(ours, train(replay(make_trainer(tmp_path, **settings), rollouts)))


@pytest.mark.usefixtures("on_a_gpu")
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_model_with_hub_kernels_trains_on_the_fast_path(tmp_path, backend, rollouts, lora):
    def trainer():
        model = tiny_model("qwen3", head_dim=64, initializer_range=0.05)
        made = make_trainer(tmp_path, target=backend, model=model, lora=lora, beta=0.1)
        if not kernelized(made.model):
            pytest.skip("this transformers uses no Hub kernels by default")
        return made

    patched = grpokern.patch(trainer(), strict=True)
    with layer_calls() as calls:
        ours = train(patched)
    assert {"RMSNorm", "rotary_pos_emb"} <= kernelized(patched.model)
    assert len(rollouts) == 2 and prompts_per_update(ours) == [1] * 8
    assert calls["forward"] >= 2 * len(ours.passes)
    if backend.device.type == "cpu":
        assert_same_gradients(ours, train(replay(trainer(), rollouts)))
    else:
        drawn = iter([[draws["token"].tolist() for draws in rows] for rows in rollouts])
        expected = flat(train(complete_with(trainer(), lambda _: next(drawn))).gradients[0])
        assert torch.dist(flat(ours.gradients[0]), expected) < 0.1 * expected.norm()


@pytest.mark.parametrize(
    "checkpoint", [{"temperature": 0.01}, {"top_k": 2}, {"top_p": 0.1}, {"repetition_penalty": 3.0}], ids=str
)
def test_samples_follow_the_trainer_and_not_the_checkpoint(tmp_path, rollouts, checkpoint):
    model = tiny_model("qwen2")
    model.generation_config.update(do_sample=True, **checkpoint)
    prompt = list(range(2, VOCAB, 2))
    trainer = make_trainer(tmp_path, model=model, prompts=[prompt], temperature=1.0, max_completion_length=1)
    assert trainer.model.generation_config.to_dict().items() >= checkpoint.items()
    tokens = one_batch(grpokern.patch(trainer, strict=True), 2000)["completion_ids"][:, 0]
    with torch.no_grad():
        expected = trainer.model(torch.tensor([prompt])).logits[0, -1].double().softmax(0) * len(tokens)
    seen, rare = tokens.bincount(minlength=VOCAB).double(), expected < 5
    pooled = (torch.cat([counts[~rare], counts[rare].sum()[None]]) for counts in (seen, expected))
    assert len(rollouts) == 1
    assert chisquare(*pooled).pvalue > 1e-4


@pytest.mark.parametrize("other_eos", [[], list(range(2, 30))], ids=["one-eos", "many-eos"])
def test_an_eos_in_the_prompt_is_attended_to_and_the_final_one_is_scored(tmp_path, rollouts, other_eos):
    model = tiny_model("qwen2")
    model.generation_config.eos_token_id = ends = [EOS, *other_eos]
    prompts = [[EOS, 5, EOS, EOS, 9, EOS], [7], [EOS], [*range(3, 67), EOS]]
    trainer = make_trainer(tmp_path, model=model, prompts=prompts, max_completion_length=40, temperature=2.0)
    grpokern.patch(trainer, strict=True).model.train()
    batch = trainer._generate_and_score_completions([dict(row) for row in trainer.train_dataset for _ in range(16)])
    mask = batch["completion_mask"].bool()
    completions = [ids[kept].tolist() for ids, kept in zip(batch["completion_ids"], mask, strict=True)]
    assert completions == [draws["token"].tolist() for draws in rollouts[0]]
    assert all(not set(ends) & set(row[:-1]) and (row[-1] in ends or len(row) == 40) for row in completions)
    assert any(row[-1] in (other_eos or ends) for row in completions)
    expected = hf_logprobs(trainer.model, [prompt for prompt in prompts for _ in range(16)], completions, 2.0)
    sampled = torch.tensor([value for draws in rollouts[0] for value in draws["logprob"]])
    assert (trainer_logprobs(trainer, batch)[mask] - expected).abs().max() < 1e-4
    assert (sampled - expected).abs().max() < 1e-4


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("cut", [{"top_p": 0.8}, {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.3}], ids=str)
def test_the_rollout_to_trainer_ratio_is_one(tmp_path, backend, rollouts, cut, lora):
    model = tiny_model("qwen2", head_dim=64, initializer_range=0.05)
    trainer = make_trainer(tmp_path, target=backend, model=model, lora=lora, temperature=0.6, **cut)
    batch = one_batch(grpokern.patch(trainer, strict=True), 64)
    sampled = torch.tensor([value for draws in rollouts[0] for value in draws["logprob"]])
    gaps = trainer_logprobs(trainer, batch)[batch["completion_mask"].bool()].cpu() - sampled
    assert gaps.abs().max() < (1e-4 if backend.device.type == "cpu" else 0.2)
    assert gaps.exp().mean() == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_memory_is_flat_over_100_steps_of_varying_shapes(tmp_path, backend, rollouts):
    draw, used = random.Random(0), []

    def tensor_bytes():
        rollouts[:] = [None] * len(rollouts)
        collect()
        if backend.device.type == "cuda":
            return torch.cuda.memory_allocated()
        return sum(item.nbytes for item in gc.get_objects() if type(item) is torch.Tensor and not item.is_meta)

    class Vary(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step in (20, 100):
                used.append(tensor_bytes())
            measured_next = state.global_step in (19, 99)
            trainer.generation_config.max_new_tokens = 1 if measured_next else draw.randint(1, 30)

    collect = gc.collect
    prompts = [draw.choices(range(2, VOCAB), k=draw.randint(1, 60)) for _ in range(20)]
    model = tiny_model("qwen3", head_dim=64, num_hidden_layers=1)
    batches = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2, "num_generations": 2}
    trainer = make_trainer(tmp_path, target=backend, model=model, prompts=prompts, max_steps=100, **batches)
    trainer.add_callback(Vary)
    grpokern.patch(trainer, strict=True).train()
    assert len(rollouts) == 100
    assert used[1] <= used[0]


def test_patch_speaks_once_and_unpatch_restores_everything(tmp_path, rollouts, capsys):
    trainer = make_trainer(tmp_path, beta=0.1)

    def attributes():
        return [dict(vars(owner)) for owner in (trainer, trainer.model, trainer.ref_model)]

    before = attributes()
    capsys.readouterr()
    for strict in (False, False, True):
        assert grpokern.patch(trainer, strict=strict) is trainer
    said = capsys.readouterr().err
    assert said.count("grpokern:") == 1
    assert all(part in said for part in ("GRPOTrainer", "rollouts", "DualKV", "together"))
    for _ in range(2):
        assert grpokern.unpatch(trainer) is trainer
    assert attributes() == before
    assert not train(trainer).passes and not rollouts


def test_patch_says_why_rows_are_not_regrouped(tmp_path, capsys):
    grpokern.patch(make_trainer(tmp_path, loss_type="bnpo"), strict=True)
    assert "stay as TRL cuts them, since loss_type='bnpo'" in capsys.readouterr().err


def test_unpatch_does_not_drop_a_later_wrapper(tmp_path):
    trainer = grpokern.patch(make_trainer(tmp_path))
    trainer._compute_loss = mock.Mock(wraps=trainer._compute_loss)
    with pytest.raises(RuntimeError, match="_compute_loss was replaced"):
        grpokern.unpatch(trainer)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_checkpoints_are_saved_and_resumed(tmp_path, lora):
    def patched():
        settings = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2}
        return grpokern.patch(make_trainer(tmp_path, lora=lora, **settings), strict=True)

    whole = train(patched())
    resumed = train(patched(), resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-1"))
    torch.testing.assert_close(resumed.gradients, whole.gradients[1:])
    assert prompts_per_update(resumed) == [1] * 4


def own_method(name):
    def change(trainer, _):
        def method(self, *args, **kwargs):
            return getattr(trl.GRPOTrainer, name)(self, *args, **kwargs)

        trainer.__class__ = type("Mine", (trl.GRPOTrainer,), {name: method})

    return change


def setting(path, value):
    def change(trainer, monkeypatch):
        *owners, name = path.split(".")
        for owner in owners:
            trainer = getattr(trainer, owner)
        monkeypatch.setattr(trainer, name, value, raising=False)

    return change


def sharded_by(**state):
    return setting("accelerator", SimpleNamespace(state=SimpleNamespace(**state)))


def trl_version(version):
    return lambda _, monkeypatch: monkeypatch.setattr(sys.modules["trl"], "__version__", version)


# The reason given: how to bring it about, and whether the log-prob passes are still swapped.
MISSING_SEAMS = {
    "use_vllm": (setting("use_vllm", True), True),
    "continuous_batching": (setting("use_transformers_continuous_batching", True), True),
    "own _generate_single_turn": (own_method("_generate_single_turn"), True),
    f"own {LOGPROBS}": (own_method(LOGPROBS), False),
    f"has no {LOGPROBS}": (lambda _, monkeypatch: monkeypatch.delattr(trl.GRPOTrainer, LOGPROBS), False),
    "TRL 1.6.0 is outside": (trl_version("1.6.0"), False),
    "TRL 2.0.0.dev0 is outside": (trl_version("2.0.0.dev0"), False),
    "use_liger_kernel": (setting("args.use_liger_kernel", True), False),
    "DeepSpeed's wrapper": (setting("is_deepspeed_enabled", True), False),
    "ZeRO-3": (sharded_by(deepspeed_plugin=SimpleNamespace(zero_stage=3)), False),
    "FSDP1": (sharded_by(fsdp_plugin=SimpleNamespace(fsdp_version=1)), False),
    "tensor parallelism": (sharded_by(parallelism_config=SimpleNamespace(tp_enabled=True)), False),
    "context parallelism": (sharded_by(parallelism_config=SimpleNamespace(cp_enabled=True)), False),
}


@pytest.mark.parametrize("reason", MISSING_SEAMS)
def test_a_missing_seam_is_named(tmp_path, monkeypatch, reason):
    change, swapped = MISSING_SEAMS[reason]
    trainer = make_trainer(tmp_path)
    change(trainer, monkeypatch)
    before = dict(vars(trainer)), dict(vars(trainer.model))
    with pytest.raises(grpokern.UnsupportedError, match=reason):
        grpokern.patch(trainer, strict=True)
    assert (vars(trainer), vars(trainer.model)) == before
    with pytest.warns(UserWarning, match=reason) as caught:
        grpokern.patch(grpokern.patch(trainer))
        with pytest.raises(grpokern.UnsupportedError, match=reason):
            grpokern.patch(trainer, strict=True)
    assert len(caught) == 1
    assert (LOGPROBS in vars(trainer)) == swapped


@pytest.mark.parametrize(
    ("reason", "make"),
    [
        ("scales its queries", lambda: model_with_limit(6)),
        (
            "GPT2LMHeadModel",
            lambda: AutoModelForCausalLM.from_config(GPT2Config(vocab_size=VOCAB, n_embd=16, n_layer=1, n_head=2)),
        ),
    ],
)
def test_an_unsupported_model_trains_as_stock_with_one_warning(tmp_path, reason, make):
    settings = {"model": make(), "disable_dropout": True}
    with pytest.warns(UserWarning, match=reason) as caught:
        ours = train(fix_completions(grpokern.patch(make_trainer(tmp_path, **settings))))
    assert sum("grpokern" in str(warning.message) for warning in caught) == 1
    assert_same(ours, train(fix_completions(make_trainer(tmp_path, **settings))))
    with pytest.raises(grpokern.UnsupportedError, match=reason):
        train(fix_completions(grpokern.patch(make_trainer(tmp_path, **settings), strict=True)))


@pytest.mark.parametrize(
    ("reason", "mask", "arguments"),
    [
        ("attention_mask", [1, 0, 1, 1, 1], {}),
        ("attention_mask", [1, 1, 1, 0, 1], {}),
        ("attention_mask", [0, 0, 0, 1, 1], {}),
        ("token_type_ids", [1, 1, 1, 1, 1], {"token_type_ids": torch.zeros(1, 5, dtype=torch.long)}),
        ("images", [1, 1, 1, 1, 1], {"images": [[]]}),
    ],
)
def test_inputs_that_packing_cannot_express_go_to_stock(tmp_path, reason, mask, arguments):
    trainer = make_trainer(tmp_path)
    if arguments.keys() - inspect.signature(getattr(trainer, LOGPROBS)).parameters.keys():
        pytest.skip(f"this TRL's log-prob pass takes no {reason}")
    call = trainer.model, torch.tensor([[3, 4, 5, 6, 7]]), torch.tensor([mask]), 2
    expected = getattr(trainer, LOGPROBS)(*call, **arguments)[0]
    with pytest.warns(UserWarning, match=reason):
        assert getattr(grpokern.patch(trainer), LOGPROBS)(*call, **arguments)[0].equal(expected)
    with pytest.raises(grpokern.UnsupportedError, match=reason):
        getattr(grpokern.patch(trainer, strict=True), LOGPROBS)(*call, **arguments)


@pytest.mark.parametrize("given", ["model", "model_init"])
def test_any_other_trainer_gets_its_model_patched(tmp_path, rollouts, given):
    rows = [{"input_ids": ids[:3], "labels": ids[:3]} for ids in some_prompts(4)]
    args = TrainingArguments(tmp_path, use_cpu=True, max_steps=1, save_strategy="no", report_to="none")
    model = {"model": tiny_model("llama"), "model_init": lambda: tiny_model("llama")}[given]
    trainer = Trainer(args=args, train_dataset=rows, **{given: model})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "grpokern")
        grpokern.patch(trainer).train()
        ours = trainer.model.generate(torch.tensor([[3, 4]]), max_new_tokens=5)
    assert ours.equal(grpokern.unpatch(trainer).model.eval().generate(torch.tensor([[3, 4]]), max_new_tokens=5))
    assert len(rollouts) == 1
