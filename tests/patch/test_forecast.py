"""`patch` says only what will run, and knows at once what a first step would refuse."""

import warnings
from unittest import mock

import pytest
import torch
import transformers

import grpokern
from grpokern import UnsupportedError
from grpokern._models import reader
from grpokern._models.decoder import describe
from grpokern._models.trained import trained_layers
from hub import hub  # noqa: F401
from models import model_with_limit, tiny_model
from passes import layer_calls
from trainers import datasets, make_tokenizer, make_trainer, peft, recorded_rollouts, train, trl

IDS = torch.tensor([[3, 4, 5]])


def adapted(**options):
    return {"extra": {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], **options)}}


def checkpoint_with(**options):
    model = tiny_model("qwen2")
    model.generation_config.update(**options)
    return {"model": model}


def quantised(folder):
    pytest.importorskip("bitsandbytes")
    tiny_model("qwen3", hidden_size=64, intermediate_size=96).save_pretrained(folder / "whole")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "whole", quantization_config=config)
    return adapted() | {"model": model}


# The reason given: the trainer's settings, and whether the rollouts and the log-prob passes are swapped.
CASES = {
    "no multiple of 64": (quantised, False, True),
    "Dora": (lambda _: adapted(use_dora=True), False, True),
    "TrainableTokens": (
        lambda _: adapted(trainable_token_indices=[3, 4]) | {"model": tiny_model("llama")},
        False,
        True,
    ),
    "NEFTune": (lambda _: {"neftune_noise_alpha": 5.0}, False, False),
    "SuppressTokens": (lambda _: {"generation_kwargs": {"begin_suppress_tokens": [5]}}, False, True),
    "SequenceBias": (lambda _: {"generation_kwargs": {"sequence_bias": [[[4, 5], -2.0]]}, "kind": "RLOO"}, False, True),
    "NoRepeatNGram": (lambda _: checkpoint_with(no_repeat_ngram_size=2), False, True),
    "attention dropout": (lambda _: {"model": tiny_model("llama", attention_dropout=0.1)}, True, False),
    "temperature must be at least": (lambda _: {"temperature": 0.005}, True, False),
    "scales its queries": (lambda _: {"model": model_with_limit(2)}, False, False),
    "head size": (lambda _: {"model": tiny_model("llama", head_dim=514, num_hidden_layers=1)}, False, False),
}


def own(caught):
    return [str(warning.message) for warning in caught if "grpokern" in str(warning.message)]


@pytest.mark.parametrize("reason", CASES)
def test_patch_announces_what_a_step_then_does(tmp_path, capsys, reason):
    settings, rollouts_swapped, passes_swapped = CASES[reason]
    trainer = make_trainer(tmp_path, max_steps=1, gradient_accumulation_steps=1, **settings(tmp_path))
    owners = [trainer, *trainer.model.modules()]
    before, seeded = [dict(vars(owner)) for owner in owners], torch.get_rng_state()
    with pytest.raises(UnsupportedError, match=reason):
        grpokern.patch(trainer, strict=True)
    assert [vars(owner) for owner in owners] == before and torch.get_rng_state().equal(seeded)

    with warnings.catch_warnings(record=True) as caught, recorded_rollouts() as rollouts:
        warnings.simplefilter("always")
        grpokern.patch(trainer)
        said, warned = capsys.readouterr().err, own(caught)
        with pytest.raises(UnsupportedError, match=reason):
            grpokern.patch(trainer, strict=True)
        run = train(trainer)
    assert len(warned) == 1 and reason in warned[0] and own(caught) == warned
    assert ("rollouts run on the engine" in said) == bool(rollouts) == rollouts_swapped
    assert ("log-prob passes use" in said) == bool(run.passes) == passes_swapped


@pytest.mark.parametrize("reason", ["underflow_overflow", "DataParallel", "fp8"])
def test_what_train_will_do_to_the_model_is_known_at_patch(tmp_path, monkeypatch, reason):
    trainer = make_trainer(tmp_path, debug="underflow_overflow" if reason == "underflow_overflow" else "")
    if reason == "DataParallel":
        trainer.args._n_gpu = 2
    if reason == "fp8":
        monkeypatch.setitem(vars(trainer.accelerator.state), "_mixed_precision", "fp8")
    with pytest.raises(UnsupportedError, match=reason):
        grpokern.patch(trainer, strict=True)


@pytest.mark.parametrize(
    ("options", "words", "on_the_pass"),
    [
        ({}, "; layers run on the training pass", 2),
        ({"use_dora": True}, "; layers run on the model's own modules, since model.layers.0.self_attn.q_proj uses", 0),
        ({"use_dora": True, "layers_to_transform": [1]}, "; 1 of 2 layers run on the model's own modules", 1),
    ],
    ids=["lora", "dora", "dora on one layer"],
)
def test_patch_says_how_the_layers_run(tmp_path, capsys, options, words, on_the_pass):
    trainer = make_trainer(tmp_path, max_steps=1, gradient_accumulation_steps=1, **adapted(**options))
    with layer_calls() as calls:
        run = train(grpokern.patch(trainer))
    assert words in capsys.readouterr().err
    assert run.passes and calls["forward"] == on_the_pass * len(run.passes)


def test_a_trainers_offload_setting_outlasts_a_rollout(tmp_path, backend):
    settings = {"max_steps": 1, "gradient_checkpointing_kwargs": {"offload": True}}
    trainer = grpokern.patch(make_trainer(tmp_path, target=backend, **settings), strict=True)
    assert train(trainer).passes
    layers = trained_layers(trainer.model, describe(trainer.model), backend.device, True)
    assert [layer.offloads for layer in layers] == [True, True]


def test_a_head_size_that_the_gpu_lacks_is_known_at_patch(tmp_path, backend):
    trainer = make_trainer(tmp_path, target=backend, model=tiny_model("llama", head_dim=24))
    if backend.device.type == "cuda":
        with pytest.raises(UnsupportedError, match="head size"):
            grpokern.patch(trainer, strict=True)
    else:
        assert train(grpokern.patch(trainer, strict=True)).passes


def test_patch_copies_no_weight_and_does_not_mind_where_they_wait(tmp_path):
    trainer = make_trainer(tmp_path, lora=True, cache_implementation="static")
    trainer.model.to("meta")  # as FSDP's cpu_ram_efficient_loading leaves all ranks but one
    attributes = set(vars(trainer.model.get_base_model()))
    with mock.patch.object(reader, "stack_adapters") as stack, mock.patch("torch._foreach_copy_") as stage:
        grpokern.patch(trainer, strict=True)
    assert not stack.called and not stage.called
    assert set(vars(trainer.model.get_base_model())) == attributes | {"generate"}


def test_a_trainer_that_is_put_right_after_patch_gets_the_fast_path(tmp_path):
    model, options = tiny_model("llama", attention_dropout=0.1), {"begin_suppress_tokens": [5]}
    with pytest.warns(UserWarning, match="stay stock"):
        trainer = grpokern.patch(make_trainer(tmp_path, model=model, max_steps=1, generation_kwargs=options))
    trainer.generation_config.begin_suppress_tokens = None
    for layer in trainer.model.model.layers:
        layer.self_attn.attention_dropout = 0.0
    with recorded_rollouts() as rollouts:
        assert train(grpokern.patch(trainer, strict=True)).passes and rollouts


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("reason", ["Dora", "meta device", "SuppressTokensAtBegin"])
def test_patching_a_model_warns_at_once_and_binds_no_later_call(reason, strict):
    model, options = tiny_model("llama"), {"max_new_tokens": 4}
    expected = model.generate(IDS, **options)
    if reason == "Dora":
        model = peft.get_peft_model(model, adapted(use_dora=True)["extra"]["peft_config"])
    elif reason == "meta device":
        model.to("meta")
    else:
        model.generation_config.begin_suppress_tokens, options["begin_suppress_tokens"] = [5], None
    with pytest.warns(UserWarning, match=reason) as caught:
        grpokern.patch(grpokern.patch(model, strict=strict), strict=strict)
    assert len(own(caught)) == 1
    if reason == "Dora":
        model = model.merge_and_unload()
    elif reason == "meta device":
        whole = tiny_model("llama")
        model.model, model.lm_head = whole.model, whole.lm_head
    with recorded_rollouts() as rollouts:
        assert model.generate(IDS, **options).equal(expected) and rollouts


ROWS = {
    "DPO": {"prompt": "<3> <4>", "chosen": " <5>", "rejected": " <6>"},
    "KTO": {"prompt": "<3> <4>", "completion": " <5>", "label": True},
    "SFT": {"text": "<3> <4> <5>"},
}


@pytest.mark.parametrize("kind", ROWS)
def test_a_trainer_that_never_generates_is_told_so(tmp_path, capsys, kind):
    args = getattr(trl, f"{kind}Config")(tmp_path, use_cpu=True, bf16=False, report_to="none")
    data, dora = datasets.Dataset.from_list([ROWS[kind]] * 8), adapted(use_dora=True)["extra"]
    with mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True):
        trainer = getattr(trl, f"{kind}Trainer")(
            tiny_model("llama"), args=args, train_dataset=data, processing_class=make_tokenizer(), **dora
        )
    grpokern.patch(trainer, strict=True)
    said = capsys.readouterr().err
    assert f"{kind}Trainer: training gains nothing" in said and "runs on the engine" not in said
    with recorded_rollouts() as rollouts:
        trainer.model.merge_and_unload().generate(IDS, max_new_tokens=2)
    assert rollouts


def sample(model):
    return model.generate(IDS)


class Sampling(transformers.Trainer):
    def evaluate(self):
        return sample(self.model)


@pytest.mark.parametrize("kind", [transformers.Trainer, transformers.Seq2SeqTrainer, Sampling])
def test_other_trainers_are_promised_the_engine_only_if_they_call_it_and_it_will_run(tmp_path, capsys, kind):
    args = transformers.Seq2SeqTrainingArguments(tmp_path, use_cpu=True, report_to="none")
    grpokern.patch(kind(tiny_model("llama"), args), strict=True)
    generates = kind is not transformers.Trainer
    assert ("runs on the engine" if generates else "gains nothing") in capsys.readouterr().err
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        grpokern.patch(kind(tiny_model("llama", hidden_act="gelu"), args), strict=True)
    assert "runs on the engine" not in capsys.readouterr().err and len(own(caught)) == generates
