"""Episodes of several turns, with a tool that sleeps for a log-normal time after each turn but the last.

Three ways play the same episodes with the same sleeps, and each sleeps for all its rows at once: `generate` for each
turn, an Engine's `generate` for each turn, and `agenerate` for each turn of each episode.
"""

import argparse
import asyncio
import math
import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import grpokern
from harness import record, wait_for_turn
from shapes import SHAPES, build

Ids = list[int]


class Episode(NamedTuple):
    prompt: Ids
    replies: list[Ids]  # after each turn but the last
    sleeps: list[float]


def episodes_of(args: argparse.Namespace, vocab: int, seed: int) -> list[Episode]:
    draw = random.Random(seed)

    def episode(prompt: Ids) -> Episode:
        replies = [draw.choices(range(vocab), k=args.reply_tokens) for _ in range(args.turns - 1)]
        return Episode(prompt, replies, [args.median_ms / 1e3 * math.exp(draw.gauss(0, args.sigma)) for _ in replies])

    prompts = [draw.choices(range(vocab), k=args.prompt_tokens) for _ in range(args.prompts)]
    return [episode(prompt) for prompt in prompts for _ in range(args.samples)]


def in_batches(generate: Callable[..., grpokern.Rollout], episodes: list[Episode]) -> list[grpokern.Stats]:
    out = generate([episode.prompt for episode in episodes])
    stats = [out.stats]
    for turn in range(len(episodes[0].replies)):
        time.sleep(max(episode.sleeps[turn] for episode in episodes))
        rows = zip(out.prompt_ids, out.completion_ids, episodes, strict=True)
        out = generate([prompt + said + episode.replies[turn] for prompt, said, episode in rows])
        stats.append(out.stats)
    return stats


async def each_at_its_pace(agenerate: Callable[..., Any], episodes: list[Episode]) -> list[grpokern.Stats]:
    stats = []

    async def play(episode: Episode) -> None:
        out = await agenerate([episode.prompt])
        stats.append(out.stats)
        for reply, sleep in zip(episode.replies, episode.sleeps, strict=True):
            await asyncio.sleep(sleep)
            out = await agenerate([out.prompt_ids[0] + out.completion_ids[0] + reply])
            stats.append(out.stats)

    await asyncio.gather(*map(play, episodes))
    return stats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-1.5b")
    sizes = {"prompts": 8, "samples": 8, "turns": 8, "prompt-tokens": 1024, "new-tokens": 128, "reply-tokens": 256}
    for name, default in (sizes | {"median-ms": 50.0, "sigma": 1.0, "repeats": 3}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="default: %(default)s")
    args = parser.parse_args()
    model = build(args.shape)
    options: dict[str, Any] = {"max_new_tokens": args.new_tokens, "eos_token_id": [], "progress": False}
    ways: dict[str, Callable[[grpokern.Engine, list[Episode]], list[grpokern.Stats]]] = {
        "generate": lambda _, episodes: in_batches(partial(grpokern.generate, model, **options), episodes),
        "Engine.generate": lambda engine, episodes: in_batches(partial(engine.generate, **options), episodes),
        "Engine.agenerate": lambda engine, episodes: asyncio.run(
            each_at_its_pace(partial(engine.agenerate, **options), episodes)
        ),
    }
    grpokern.generate(model, [[1, 2]], **options)
    wait_for_turn()
    for way, play in ways.items():
        times = []
        for seed in range(args.repeats):
            episodes, started = episodes_of(args, model.config.vocab_size, seed), time.perf_counter()
            with grpokern.Engine(model) as engine:
                stats = play(engine, episodes)
            times.append(time.perf_counter() - started)
        record(way=way, seconds=sum(times) / len(times), prefill_tokens=sum(each.prefill_tokens for each in stats))


if __name__ == "__main__":
    main()
