"""The table of TRL's trainers in docs/trl.md, where test_trl_patch.py and test_forecast.py don't cover it."""

from unittest import mock

import pytest
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

import grpokern
from grpokern._patch.forecast import calls_generate
from models import tiny_model
from trainers import datasets, make_tokenizer, recorded_rollouts

GENERATES = {
    "trl:Reward": False,
    "trl:AsyncGRPO": False,
    "trl:Distillation": True,
    "trl.experimental.online_dpo:OnlineDPO": True,
    "trl.experimental.gkd:GKD": True,
    "trl.experimental.sdft:SDFT": True,
    "trl.experimental.sdpo:SDPO": True,
    "trl.experimental.async_distillation:AsyncDistillation": False,
}

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")


def find(name, suffix):
    module, kind = name.split(":")
    found = getattr(pytest.importorskip(module), kind + suffix, None)
    return found or pytest.skip(f"this TRL has no {kind}{suffix} in {module}")


@pytest.mark.parametrize("name", GENERATES)
def test_the_trainers_that_generate_are_told_from_the_rest(name):
    assert calls_generate(object.__new__(find(name, "Trainer"))) == GENERATES[name]


def test_distillation_samples_on_the_engine(tmp_path, capsys):
    settings = {"max_steps": 1, "max_completion_length": 4, "per_device_train_batch_size": 2, "save_strategy": "no"}
    args = find("trl:Distillation", "Config")(tmp_path, use_cpu=True, bf16=False, report_to="none", **settings)
    with mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True):
        trainer = find("trl:Distillation", "Trainer")(
            tiny_model("llama"),
            teacher_model=tiny_model("qwen3"),
            args=args,
            train_dataset=datasets.Dataset.from_dict({"prompt": ["<3> <4>", "<5>"]}),
            processing_class=make_tokenizer(),
        )
    grpokern.patch(trainer, strict=True)
    assert "DistillationTrainer: model.generate runs on the engine" in capsys.readouterr().err
    with recorded_rollouts() as rollouts:
        trainer.train()
    assert len(rollouts) == 1

    trainer.args.use_vllm = True
    grpokern.patch(grpokern.unpatch(trainer))
    assert "training gains nothing, since vLLM samples" in capsys.readouterr().err


def test_a_trainer_that_generates_only_to_evaluate_says_so(tmp_path, capsys):
    args = Seq2SeqTrainingArguments(tmp_path, use_cpu=True, report_to="none")
    grpokern.patch(Seq2SeqTrainer(tiny_model("llama"), args))
    assert "training gains nothing, since only evaluation calls it" in capsys.readouterr().err
