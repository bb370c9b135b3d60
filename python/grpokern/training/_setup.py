"""All that a step works with, and the parts of a step that are divided among ranks."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from grpokern._base.checks import MAX_NEW_TOKENS, MAX_ROWS, integer, listed
from grpokern._base.public import public
from grpokern._data.load import Problem, load_problems
from grpokern._data.problem import check_no_images
from grpokern._data.sources import ENVIRONMENTS
from grpokern._models.description import is_multimodal
from grpokern._models.loading import load_tokenizer
from grpokern._rollout.prompts import check_template_kwargs
from grpokern._rollout.result import Rollout
from grpokern.rewards._environment import Environment
from grpokern.rewards._functions import functions_of, load_named, needs_answers
from grpokern.training._batch import Batch, rewarded
from grpokern.training._clock import Clock
from grpokern.training._config import Config, with_data_defaults
from grpokern.training._episodes.play import Player
from grpokern.training._episodes.rewarding import rewarded_episodes
from grpokern.training._fallback.choice import engine_for, fall_back_if_refused
from grpokern.training._fallback.model import context_of
from grpokern.training._passes import Pass, Passes
from grpokern.training._policy import Reference, load_policy, make_trainable
from grpokern.training._ranks import Ranks, find_ranks
from grpokern.training._task import Reward, Task


@public("grpokern.training")
class Setup:
    """The model and the problems of a run, from `Run.prepare`. Every rank must make the same calls of it."""

    config: Config  # with `steps`, `max_new_tokens` and `learning_rate` filled in
    device: torch.device
    model: Any
    tokenizer: Any
    problems: list[Problem]
    held_out: list[Problem]

    def __init__(
        self,
        config: Config,
        ranks: Ranks,
        model: Any,
        task: Task,
        problems: list[Problem],
        held_out: list[Problem],
        reference: Reference | None = None,
    ) -> None:
        self.config, self.device, self.model, self.tokenizer = config, ranks.device, model, task.tokenizer
        self.problems, self.held_out = task.fitting(problems), task.fitting(held_out)
        self._ranks, self._task, self._reference = ranks, task, reference
        self._player = None
        if task.environment:
            sources = (model.config, model.config.get_text_config(), model.generation_config, self.tokenizer)
            eos_ids = {token for source in sources for token in listed(getattr(source, "eos_token_id", None))}
            self._player = Player(config, task, task.environment, eos_ids)

    @property
    def has_environment(self) -> bool:
        """Whether the run has an environment or tools, so that `play` takes the place of `sample`."""
        return self._player is not None

    @property
    def parameters(self) -> list[nn.Parameter]:
        """Those that are trained."""
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def reference(self) -> AbstractContextManager[Any]:
        """Gives the starting model, for the length of a `with`. There is one only if `kl_coef` is not 0."""
        if self._reference is None:
            raise ValueError("the starting model is kept only if kl_coef is not 0")
        return self._reference()

    def choose(self, step: int, refill: int = 0) -> list[Problem]:
        """The `prompts_per_step` problems of a step, from 1. Each `refill` goes through the data in its own order."""
        by_prompt: dict[tuple[int, ...], list[Problem]] = {}
        for index in choose(len(self.problems), step, self.config, refill):
            by_prompt.setdefault(tuple(self._task.prompt_ids(self.problems[index])), []).append(self.problems[index])
        # The engine numbers equal prompts together for their noise, and ranks' shares are cut from that order.
        return [problem for equals in by_prompt.values() for problem in equals]

    def seed(self, step: int, refill: int = 0) -> int:
        """A seed for `generate` that depends only on these numbers and on `config.seed`."""
        sequence = np.random.SeedSequence(self.config.seed, spawn_key=[step, refill] if refill else [step])
        return int(sequence.generate_state(1, np.uint64)[0]) >> 1

    def sample(
        self,
        problems: Sequence[Problem],
        n: int,
        generate: Callable[..., Rollout],
        *,
        done: int = 0,
        clock: Clock | None = None,
    ) -> Batch:
        """Samples and rewards `n` completions of each problem. Each rank does a share, and all get the whole batch.

        `generate(prompt_ids, n=, tokenizer=)` is called as `grpokern.generate` is, without the model. Rewards see
        `done` as `trainer_state.global_step`. `clock` gets the phases `rollout` and `reward`.
        """
        # A loop that knows nothing of episodes would train on the environment's tokens, so it gets none.
        if self.has_environment:
            raise ValueError(
                "the run has an environment or tools, but this loop samples single turns. It must call setup.play, "
                "and train only the tokens of batch.mask, as grpokern/grpo.py does"
            )
        ranks, task, timer = self._ranks, self._task, clock or Clock(self.device)

        def sample_share(share: Sequence[Problem]) -> Batch:
            with timer.phase("rollout"), ranks.drawing_share(len(problems), n):
                quiet = {"progress": False} if ranks.index else {}
                rollout = generate(list(map(task.prompt_ids, share)), n=n, tokenizer=self.tokenizer, **quiet)
            with timer.phase("reward"):
                rows, texts = [problem for problem in share for _ in range(n)], rollout.texts or []
                if len(texts) != len(rows):
                    raise ValueError(f"generate gave {len(texts)} texts for {len(share)} prompts x {n} samples")
                grades = task.grade(rows, texts, rollout.completion_ids, step=done, steps=self.config.steps or 0)
                return rewarded(rollout, grades, n, self.config.reward_truncated)

        return self._in_shares(problems, sample_share)

    def play(
        self,
        problems: Sequence[Problem],
        n: int,
        *,
        seed: int,
        max_new_tokens: int,
        done: int = 0,
        clock: Clock | None = None,
        progress: bool | None = None,
        **sampling: Any,
    ) -> Batch:
        """As `sample`, for episodes with the run's environment and tools. Train only the tokens of the batch's `mask`.

        `max_new_tokens` counts the environment's tokens too. `sampling` goes to `Engine.agenerate`. The engine is
        closed before the rewards are called.
        """
        if (player := self._player) is None:
            raise ValueError("the run has no environment and no tools: call setup.sample")
        n, seed = integer("n", n, 1, MAX_ROWS), integer("seed", seed, -(1 << 63), (1 << 64) - 1) % (1 << 64)
        limit = integer("max_new_tokens", max_new_tokens, 1, MAX_NEW_TOKENS)
        config, timer = self.config, clock or Clock(self.device)
        hidden = True if self._ranks.index or progress is False else False if progress else None

        def play_share(share: Sequence[Problem]) -> Batch:
            rows = [problem for problem in share for _ in range(n)]
            numbered = list(enumerate(rows, self._ranks.share(len(problems)).start * n))
            with (
                timer.phase("rollout"),
                tqdm(desc="play", total=len(rows), unit="episode", leave=False, disable=hidden, delay=2) as bar,
                engine_for(self.model, self.tokenizer) as engine,
            ):
                generate = partial(engine.agenerate, progress=False, **sampling)
                episodes = player.play(numbered, generate, seed, limit, bar.update)
            with timer.phase("reward"):
                return rewarded_episodes(self._task, rows, episodes, n, config, done)

        return self._in_shares(problems, play_share)

    def _in_shares(self, problems: Sequence[Problem], work: Callable[[Sequence[Problem]], Batch]) -> Batch:
        if not problems:
            raise ValueError("problems is empty")
        share = problems[self._ranks.share(len(problems))]
        # Every rank has the problems, whose columns may be large or impossible to pickle.
        batches = [batch for batch in self._ranks.gather(lambda: work(share) if share else None) if batch is not None]
        return replace(Batch.join(batches), problems=list(problems))

    def run_passes(
        self, batch: Batch, groups: Sequence[int], one_pass: Callable[[Pass], Mapping[str, Tensor] | None]
    ) -> dict[str, float]:
        """Calls `one_pass` on the rows of these groups, cut among the ranks and into passes that fit in memory.

        Returns the sums, over all passes and ranks, of the scalars that it returns. Unless gradients are turned off,
        those of its `backward` calls are summed over the ranks too. The same `groups` give a rank the same rows.
        If memory runs out, the gradient is dropped and all passes are made again, smaller.
        """
        parameters, n = self.parameters, batch.rewards.shape[1]
        if any(parameter.grad is not None for parameter in parameters):
            raise RuntimeError("the model already has a gradient: call optimizer.zero_grad() before run_passes")
        own = [range(group * n, (group + 1) * n) for group in groups[self._ranks.share(len(groups))]]

        def run_share() -> list[dict[str, float]]:
            results = self._passes.run(own, batch, one_pass)
            # Read at the end, so that the host never waits between passes.
            return [dict(zip(names, values.tolist(), strict=True)) for names, values in results]

        sums: dict[str, float] = {}
        for share in self._ranks.gather(run_share):
            for result in share:
                sums |= {name: sums.get(name, 0.0) + value for name, value in result.items()}
        if torch.is_grad_enabled():
            self._ranks.sum_gradients(parameters)
        return sums

    @cached_property
    def _passes(self) -> Passes:
        return Passes(self.model, self.config)


def choose(count: int, step: int, config: Config, refill: int = 0) -> list[int]:
    """Each epoch visits all `count` problems, in a new order."""
    places = range((step - 1) * config.prompts_per_step, step * config.prompts_per_step)
    epochs, stream = {place // count for place in places}, [refill] if refill else []
    orders = {epoch: np.random.default_rng([config.seed, epoch, *stream]).permutation(count) for epoch in epochs}
    return [int(orders[place // count][place % count]) for place in places]


def prepare(
    config: Config,
    reward: Reward | None = None,
    dataset: Any = None,
    *,
    environment: Any = None,
    tools: Sequence[Any] | None = None,
    model: Any = None,
    tokenizer: Any = None,
    ranks: Ranks | None = None,
    now: datetime | None = None,
    any_model: bool = False,
) -> Setup:
    """Loads all that a step needs, what is quick to check first. Writes nothing.

    With `any_model`, one that the engine refuses runs on transformers' own code.
    """
    config, ranks = with_data_defaults(config, dataset), ranks or find_ranks(config.device)
    check_template_kwargs(config.chat_template_kwargs)
    reward, environment = load_code(config, dataset, reward, environment, tools)
    problems, held_out = load_problems(
        config.data,
        dataset,
        config.eval_problems,
        need_answers=needs_answers(reward),
        prompt_column=config.prompt_column,
        answer_column=config.answer_column,
        eval_data=config.eval_data,
    )
    if len(held_out) * config.eval_samples > MAX_ROWS:
        raise ValueError(f"eval_samples: {len(held_out)} x {config.eval_samples} is past the limit of {MAX_ROWS}")

    tokenizer = load_tokenizer(config.model) if tokenizer is None else tokenizer
    model = load_policy(config, ranks.device) if model is None else model
    task = task_for(config, model, tokenizer, reward, problems + held_out, now, environment)
    if any_model:
        fall_back_if_refused(model, config, task, trained=True, quiet=ranks.index > 0)
    model, reference = make_trainable(model, config)
    return Setup(config, ranks, model, task, problems, held_out, reference)


def load_code(
    config: Config, dataset: Any = None, reward: Reward | None = None, factory: Any = None, tools: Any = None
) -> tuple[Reward | None, Environment | None]:
    """The user's code: what is given, or else what the settings name. An environment's own reward joins the others."""
    given = {"reward": reward, "environment": factory, "tools": tools}
    named = load_named({name: spec for name in given if given[name] is None and (spec := getattr(config, name))})
    reward, tools = named.get("reward", reward), named.get("tools", tools)
    (factory,) = named.get("environment", [factory])
    if factory is None and dataset is None:
        factory = ENVIRONMENTS.get(config.data)
    if factory is None and not tools:
        for name in "max_turns", "max_turn_tokens":
            if getattr(config, name) != getattr(Config, name):
                warnings.warn(f"{name} has no effect: there is no environment and no tool", stacklevel=2)
        return reward, None
    environment = Environment(factory, tools or [], config.tool_timeout)
    if environment.has_reward:
        reward = [*([] if reward is None else functions_of(reward)), environment.reward()]
    return reward, environment


def task_for(
    config: Config,
    model: Any,
    tokenizer: Any,
    reward: Reward | None,
    problems: list[Problem],
    now: datetime | None,
    environment: Environment | None,
) -> Task:
    if is_multimodal(model):
        check_no_images(problems)
    return Task(
        tokenizer,
        reward,
        problems,
        context_of(model),
        max_prompt_tokens=config.max_prompt_tokens,
        system_prompt=config.system_prompt,
        template_kwargs=config.chat_template_kwargs,
        now=now,
        environment=environment,
    )
