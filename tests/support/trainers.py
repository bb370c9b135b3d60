"""TRL trainers over tiny models, and what is needed to compare two runs."""

import random
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from transformers import PrinterCallback, TrainerCallback

from grpokern._patch import trl_score
from grpokern._perf.workload import word_tokenizer
from grpokern._rollout import core
from models import VOCAB, hf_logprobs, tiny_model

trl = pytest.importorskip("trl")
peft = pytest.importorskip("peft")
datasets = pytest.importorskip("datasets")

EOS = 1  # also the pad token
LONGEST = 9


def make_tokenizer():
    eos = f"<{EOS}>"
    names = ["input_ids", "attention_mask"]
    return word_tokenizer(VOCAB, eos_token=eos, pad_token=eos, model_input_names=names)


def some_prompts(count):
    """Of many lengths, with the EOS at the start, inside or at the end of three in four."""
    draw = random.Random(0)
    prompts = [draw.choices(range(2, VOCAB), k=draw.randint(3, 14)) for _ in range(count)]
    for index, prompt in enumerate(prompts):
        if index % 4 < 3:
            prompt[(0, 1, -1)[index % 4]] = EOS
    return prompts


def reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def make_trainer(
    folder,
    kind="GRPO",
    *,
    target=None,
    model=None,
    lora=False,
    prompts=None,
    subclass=None,
    extra=None,
    data=None,
    tokenizer=None,
    **settings,
):
    """Two optimizer steps, each of 4 prompts x 4 samples in 4 micro-batches. The policy differs from its reference."""
    on_gpu = target is not None and target.device.type == "cuda"
    model = model or tiny_model("qwen2", head_dim=64 if on_gpu else 8)
    model.save_pretrained(folder / "model")
    if torch.distributed.is_initialized():  # rank 0 alone saves
        torch.distributed.barrier()
    model = type(model).from_pretrained(folder / "model")
    torch.manual_seed(0)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    defaults = {
        "output_dir": folder / "run",
        "use_cpu": not on_gpu,
        "bf16": on_gpu,
        "max_steps": 2,
        "num_generations": 4,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 4,
        "max_completion_length": LONGEST,
        "pad_to_multiple_of": None,
        "temperature": 0.8,
        "beta": 0.0,
        "optim": "sgd",
        "learning_rate": 0.005,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 1.0,
        "shuffle_dataset": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    texts = [" ".join(f"<{token}>" for token in prompt) for prompt in prompts or some_prompts(16)]
    data = data or datasets.Dataset.from_dict({"prompt": texts})
    with mock.patch.object(constants, "HF_HUB_DISABLE_TELEMETRY", True):
        trainer = (subclass or getattr(trl, f"{kind}Trainer"))(
            model,
            reward_funcs=reward,
            args=getattr(trl, f"{kind}Config")(**defaults | settings),
            train_dataset=data,
            eval_dataset=data.select(range(min(2, len(data)))),
            processing_class=tokenizer or make_tokenizer(),
            **extra or {},
        )
    trainer.remove_callback(PrinterCallback)
    noise = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in trainer.model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn(parameter.shape, generator=noise).to(parameter) * (0.05 if lora else 0.005)
    return trainer


def completions_of(prompts, truncated=0.25):
    """The same for a prompt's n-th sample wherever it is drawn. Some are cut off, and some are a lone EOS."""
    completions = []
    for index, prompt in enumerate(prompts):
        draw = random.Random(f"{prompt} {prompts[:index].count(prompt)}")
        tokens = draw.choices(range(2, VOCAB), k=LONGEST)
        completions.append(tokens if draw.random() < truncated else [*tokens[: draw.randrange(LONGEST)], EOS])
    return completions


def complete_with(trainer, complete):
    def generate(input_ids, attention_mask, **_):
        rows = complete([ids[mask.bool()].tolist() for ids, mask in zip(input_ids, attention_mask, strict=True)])
        width = max(map(len, rows))
        return torch.cat([input_ids, input_ids.new_tensor([row + [EOS] * (width - len(row)) for row in rows])], 1)

    trainer.model.generate = generate
    return trainer


def fix_completions(trainer, truncated=0.25):
    return complete_with(trainer, lambda prompts: completions_of(prompts, truncated))


@contextmanager
def recorded_rollouts():
    """For each call of the engine, each row's tokens and log-probs."""
    calls, run = [], core.run

    def spy(*args, **kwargs):
        drawn = run(*args, **kwargs)
        rows = zip(drawn.tokens, drawn.logprobs, drawn.lengths, strict=True)
        calls.append([np.rec.fromarrays([ids[:end], values[:end]], names="token,logprob") for ids, values, end in rows])
        return drawn

    with mock.patch.object(core, "run", spy):
        yield calls


def replay(trainer, rollouts, tolerance=1e-3):
    """Gives a stock trainer these rollouts in turn, and checks that each was drawn from the weights it has by then."""
    waiting = list(rollouts)

    def complete(prompts):
        rows = waiting.pop(0)
        completions = [draws["token"].tolist() for draws in rows]
        sampled = torch.tensor([value for draws in rows for value in draws["logprob"]])
        stock = hf_logprobs(trainer.model, prompts, completions, trainer.temperature).cpu()
        assert (sampled - stock).abs().max() < tolerance
        return completions

    return complete_with(trainer, complete)


class Run(NamedTuple):
    logs: list  # a dict for each logging step
    gradients: list  # a dict for each optimizer step
    passes: list  # for each call of score(): its prompts, and whether it had gradients


def train(trainer, **arguments):
    gradients, passes, score = [], [], trl_score.score

    class Recorder(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
            whole = {name: g.full_tensor() if hasattr(g, "full_tensor") else g for name, g in found.items()}
            gradients.append({name: gradient.to("cpu", copy=True) for name, gradient in whole.items()})

    def spy(model, prompts, *args, **kwargs):
        scores = score(model, prompts, *args, **kwargs)
        passes.append(([tuple(prompt.tolist()) for prompt in prompts], torch.is_grad_enabled()))
        return scores

    trainer.add_callback(Recorder)
    # The collection that train() begins with takes longer than these runs.
    with mock.patch.object(trl_score, "score", spy), mock.patch("gc.collect"):
        trainer.train(**arguments)
    trainer.remove_callback(Recorder)
    timed = ("time", "second")
    logs = [{k: v for k, v in log.items() if not any(map(k.__contains__, timed))} for log in trainer.state.log_history]
    return Run(logs, gradients, passes)


def flat(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients.values()])


def assert_same_gradients(ours, theirs):
    assert len(ours.gradients) == len(theirs.gradients) > 0
    for got, expected in zip(ours.gradients, theirs.gradients, strict=True):
        assert got.keys() == expected.keys()
        floor = 1e-5 * flat(expected).abs().max()
        for name, gradient in expected.items():
            assert (got[name] - gradient).abs().max() <= 1e-3 * gradient.abs().max() + floor, name


def assert_same(ours, theirs):
    assert_same_gradients(ours, theirs)
    for got, expected in zip(ours.logs, theirs.logs, strict=True):
        assert got.keys() == expected.keys()
        for name, value in expected.items():
            assert got[name] == (None if value is None else pytest.approx(value, rel=3e-4, abs=2e-5)), name


def prompts_per_update(run):
    return [len(set(prompts)) for prompts, with_gradients in run.passes if with_gradients]
