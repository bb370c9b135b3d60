"""The settings of a training run. The command line reads them too, so this file imports no torch."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from grpokern._base.checks import MAX_NEW_TOKENS, MAX_ROWS, check_device_name
from grpokern._base.public import public
from grpokern._models import DEFAULT_MODEL
from grpokern.training._fields import checked, settings_of

# What a setting left at None becomes, and what it becomes on a built-in task.
DATA_DEFAULTS: dict[str, Any] = {"steps": 200, "max_new_tokens": 512, "learning_rate": 1e-6}
TASK_DEFAULTS: dict[str, dict[str, Any]] = {
    "arithmetic": {"steps": 10, "max_new_tokens": 16, "learning_rate": 2e-5},
    "running-total": {"steps": 10, "max_new_tokens": 96, "learning_rate": 2e-5, "max_turn_tokens": 16},
}
LORA_RATE_FACTOR = 10  # adapters want about this many times the learning rate of whole weights
_TRACKERS = ("tensorboard", "wandb")


def _setting(default: Any, meaning: str, *, least: float | None = None, most: float | None = None) -> Any:
    return field(default=default, metadata={"help": meaning, "least": least, "most": most})


@public("grpokern.training")
@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of `train`. Each is also a flag of `grpokern train`, with `-` for `_`.

    `steps`, `max_new_tokens` and `learning_rate` left at None follow `data`: small and quick for a
    built-in task, and otherwise suited to a real run. With LoRA, that learning rate is ten times as high.

    A subclass under `@dataclass(frozen=True)` may add fields. They are checked against their types, get flags from
    `run_script`, are saved with a run and must be the same when it resumes.
    """

    # Every default is a class attribute, which is where a pickle from before a field was added finds its value.
    model: str = _setting(DEFAULT_MODEL, "hub id or folder of the model to train")
    data: str = _setting(
        "gsm8k", "gsm8k, arithmetic, running-total, a JSONL, JSON, CSV or Parquet file, or a hub OWNER/NAME[:CONFIG]"
    )
    eval_data: str | None = _setting(None, "held-out problems, named like data (default: its test split or a tenth)")
    prompt_column: str | None = _setting(None, "column of the prompts (default: prompt, question or problem)")
    answer_column: str | None = _setting(None, "column of the gold answers (default: answer)")
    system_prompt: str | None = _setting(None, "system message to put before each question")
    chat_template_kwargs: dict[str, Any] | None = field(
        default=None, hash=False, metadata={"help": 'keywords for the chat template, as {"enable_thinking": false}'}
    )
    max_prompt_tokens: int | None = _setting(None, "leave out longer prompts, with a warning", least=1)
    reward: str | None = _setting(None, "reward function as MODULE:FUNCTION (default: grpokern.rewards:math_reward)")
    environment: str | None = _setting(None, "class that answers the model's turns, as MODULE:CLASS")
    tools: str | None = _setting(None, "functions that the model may call, as MODULE:FUNCTION with commas between")
    max_turns: int = _setting(8, "most turns of the model in an episode", least=1)
    max_turn_tokens: int | None = _setting(None, "longest turn in an episode; one that is cut off is answered", least=1)
    tool_timeout: float = _setting(60.0, "seconds for a call of a tool or of the environment", least=1e-3)
    parallel_episodes: int = _setting(1024, "most episodes that a rank plays at once", least=1)
    out: str | None = _setting(None, "folder for the run, new or empty (default: the next of runs/1, runs/2, ...)")
    resume: bool = _setting(False, "continue the run in the output folder from its checkpoint")
    seed: int = _setting(0, "fixes the order of the problems and the sampling", least=0)
    steps: int | None = _setting(None, "rollouts to make, each followed by an update", least=0)
    prompts_per_step: int = _setting(8, "problems in a rollout, over all ranks", least=1)
    group_size: int = _setting(8, "completions sampled for each problem", least=2)
    dynamic_sampling: bool = _setting(False, "sample more problems until prompts_per_step groups have an advantage")
    max_sampling_rounds: int = _setting(10, "most rollouts in a step, with dynamic_sampling", least=1)
    max_new_tokens: int | None = _setting(None, "longest completion; one that is cut off gets reward 0", least=1)
    reward_truncated: bool = _setting(False, "give a completion that is cut off its reward, in place of 0")
    temperature: float = _setting(1.0, "of sampling and of the log-probs that are trained", least=0.01)
    top_p: float = _setting(1.0, "sample from the likeliest tokens that have this probability", least=1e-6, most=1)
    stop: tuple[str, ...] = _setting((), "a string that ends a completion; may be repeated")
    learning_rate: float | None = _setting(None, "of AdamW", least=0)
    warmup_steps: int = _setting(0, "steps over which the learning rate rises", least=0)
    lr_schedule: Literal["constant", "linear", "cosine"] = _setting("constant", "the learning rate after the warm-up")
    weight_decay: float = _setting(0.0, "of AdamW, on all trained weights", least=0)
    max_grad_norm: float = _setting(1.0, "the gradient's norm is clipped to this; 0 for no clipping", least=0)
    inner_epochs: int = _setting(1, "times that each rollout is trained on", least=1)
    mini_batches: int = _setting(1, "equal parts of a rollout, each with its own optimizer step", least=1)
    clip_low: float = _setting(0.2, "the ratio is clipped below at 1 - clip_low", least=0, most=1)
    clip_high: float = _setting(0.2, "the ratio is clipped above at 1 + clip_high", least=0)
    kl_coef: float = _setting(0.0, "weight of a KL penalty towards the starting model", least=0)
    lora_rank: int = _setting(0, "train LoRA adapters of this rank; 0 trains the whole model", least=0)
    lora_alpha: float = _setting(32.0, "the adapters are scaled by lora_alpha / lora_rank", least=1e-6)
    load_in_4bit: bool = _setting(False, "keep the frozen weights in NF4, with bitsandbytes; needs lora_rank")
    gradient_checkpointing: bool = _setting(False, "compute each layer again in the backward pass, to save memory")
    offload_checkpoints: bool = _setting(False, "gradient_checkpointing, with the layers' inputs in host memory")
    micro_batch_tokens: int = _setting(0, "tokens in a forward pass; 0 fits them to the GPU's free memory", least=0)
    compile: bool = _setting(False, "compile any layers that the training pass can't run")
    eval_problems: int = _setting(256, "most held-out problems to evaluate; 0 for none", least=0)
    eval_every: int = _setting(0, "steps between evaluations; 0 for only before and after the run", least=0)
    eval_samples: int = _setting(1, "completions of each held-out problem: the k of avg@k", least=1)
    eval_temperature: float | None = _setting(None, "of evaluation; 0 is greedy (default: temperature)", least=0)
    save_every: int = _setting(50, "steps between checkpoints", least=1)
    keep_models: int = _setting(0, "also keep the models of this many last checkpoints, in models/", least=0)
    log_samples: int = _setting(2, "completions of each step to write to samples.jsonl", least=0)
    report_to: str | None = _setting(None, "also log to tensorboard, wandb or tensorboard,wandb")
    device: str | None = _setting(None, "cpu, cuda or cuda:N (default: the GPU if there is one)")

    def __post_init__(self) -> None:
        for name, kind, optional, _, metadata in settings_of(type(self)):
            if (value := getattr(self, name)) is None and optional:
                continue
            value, least, most = checked(name, value, kind), metadata.get("least"), metadata.get("most")
            if least is not None and not least <= value < math.inf:
                raise ValueError(f"{name} must be a finite number of at least {least}, not {value}")
            if most is not None and value > most:
                raise ValueError(f"{name} must be between {least} and {most}, not {value}")
            if value == "" and name in Config.__dataclass_fields__:
                raise ValueError(f"{name} is empty")
            object.__setattr__(self, name, value)
        object.__setattr__(self, "chat_template_kwargs", self.chat_template_kwargs or None)
        if "" in self.stop:
            raise ValueError("stop holds an empty string")
        if self.prompts_per_step % self.mini_batches:
            raise ValueError(
                f"mini_batches is {self.mini_batches}, which does not divide prompts_per_step = {self.prompts_per_step}"
            )
        if self.load_in_4bit and not self.lora_rank:
            raise ValueError("load_in_4bit needs a lora_rank, since quantised weights can't be trained")
        if self.eval_temperature == 0 and self.eval_samples > 1:
            raise ValueError("eval_samples must be 1 at eval_temperature 0, where all would be the same")
        if self.prompts_per_step * self.group_size > MAX_ROWS:
            raise ValueError(
                f"prompts_per_step x group_size is {self.prompts_per_step} x {self.group_size}, "
                f"past the limit of {MAX_ROWS} completions in a step"
            )
        if (self.max_new_tokens or 0) > MAX_NEW_TOKENS:
            raise ValueError(f"max_new_tokens is {self.max_new_tokens}, past the limit of {MAX_NEW_TOKENS}")
        check_device_name(self.device)
        if not set(tracker_names(self)) <= set(_TRACKERS):
            raise ValueError(f"report_to must be {', '.join(_TRACKERS)} or both with a comma, not {self.report_to!r}")


def tracker_names(config: Config) -> list[str]:
    return sorted({name.strip() for name in config.report_to.split(",")}) if config.report_to else []


def with_data_defaults(config: Config, dataset: object) -> Config:
    defaults = TASK_DEFAULTS.get(config.data, DATA_DEFAULTS) if dataset is None else DATA_DEFAULTS
    unset = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    if config.lora_rank and "learning_rate" in unset:
        unset["learning_rate"] *= LORA_RATE_FACTOR
    return dataclasses.replace(config, **unset)
