"""Sentences that follow from a profile's numbers. Each names the number that it rests on."""

from collections.abc import Iterator

from grpokern._perf.decode import Decode, Op
from grpokern._perf.step import Step
from grpokern._perf.update import Update
from grpokern.training._config import Config

_PRODUCTS = ("qkv", "o", "gate_up", "down", "head")
_BOUND_BY = {"memory": "memory bandwidth", "arithmetic": "arithmetic", "latency": "launch latency"}
_NEAR_ROOFLINE = 1.5
_BUSY_ENOUGH = 0.95
_HOST_BOUND = 0.8


def on_step(step: Step, config: Config) -> Iterator[str]:
    assert config.max_new_tokens is not None
    phases = {phase["name"]: phase for phase in step["phases"]}
    shares = {name: phase["seconds"] / step["seconds"] for name, phase in phases.items()}
    longest = max(shares, key=shares.__getitem__)
    yield f"The {longest} is the longest phase, at {shares[longest]:.0%} of a training step."

    if shares["reward"] > 0.15:
        yield (
            f"The model is idle for the {shares['reward']:.0%} of a step that the reward takes. "
            "It gets all completions in one call, so it can grade them in parallel."
        )
    if (busy := phases["update"]["gpu_busy_seconds"]) is not None and shares["update"] > 0.25:
        busy /= phases["update"]["seconds"]
        cures = []
        if busy < _HOST_BOUND:
            larger = "a larger --micro-batch-tokens, or 0," if config.micro_batch_tokens else "a larger batch"
            cures.append(f"{larger} gives each launch more work")
        if config.gradient_checkpointing and (step["peak_bytes"] or 0) < (step["device_bytes"] or 0) / 2:
            cures.append("over half of the memory is free, so --gradient-checkpointing may be needless")
        if cures:
            waiting = ", and otherwise waits for the host" if busy < _HOST_BOUND else ""
            yield f"The GPU is busy for {busy:.0%} of the update{waiting}: {'; '.join(cures)}."
    if shares["optimizer"] > 0.15:
        yield (
            f"The optimizer takes {shares['optimizer']:.0%} of a step whatever the batch, "
            "so a larger batch would spread it over more samples."
        )
    if (equal := step["zero_advantage_share"]) >= 0.5 and not (config.kl_coef or config.dynamic_sampling):
        yield (
            f"{equal:.0%} of the groups had equal rewards, teach nothing and skip the update. "
            "Expect a longer update once their rewards differ."
        )
    if (filled := step["mean_length"] / config.max_new_tokens) < 0.5:
        yield (
            f"Responses fill {filled:.0%} of --max-new-tokens on average, and a rollout lasts as long as its longest. "
            "A lower limit ends the stragglers sooner, but cuts them off."
        )


def on_update(update: Update, config: Config) -> Iterator[str]:
    if count := update["layers_on_modules"]:
        cure = "" if config.compile else " If that must stay, --compile gives those layers fewer kernels."
        yield (
            f"The training pass can't run {count} of {update['layers']} layers, since {update['why_on_modules']}.{cure}"
        )
    elif counted := [op for op in update["ops"] if op["roofline_seconds"]]:
        ratio = sum(op["seconds"] for op in counted) / sum(op["roofline_seconds"] for op in counted)
        worst = max(counted, key=lambda op: op["seconds"] - op["roofline_seconds"])
        gap = (worst["seconds"] - worst["roofline_seconds"]) / update["seconds"]
        ending = f". The largest gap is in {worst['name']}, {gap:.0%} of the update."
        if ratio <= _NEAR_ROOFLINE:
            ending = ", so faster kernels have little left to give."
        yield f"The update's layers and head take {ratio:.2f} times their roofline{ending}"


def on_decode(decode: Decode) -> Iterator[str]:
    ops, gpu = decode["ops"], decode["busy_share"] is not None
    total = sum(op["seconds"] for op in ops)

    def share(chosen: list[Op]) -> float:
        return sum(op["seconds"] for op in chosen) / total

    ratio = decode["step_seconds"] / sum(op["roofline_seconds"] for op in ops)
    worst = max(ops, key=lambda op: op["seconds"] - op["roofline_seconds"])
    if ratio <= _NEAR_ROOFLINE:
        yield f"A decode step takes {ratio:.2f} times its roofline, so faster kernels have little left to give."
    else:
        tune = " `grpokern tune` searches for better tiles." if gpu and worst["name"] in _PRODUCTS else ""
        yield (
            f"A decode step takes {ratio:.2f} times its roofline. The largest gap is in {worst['name']}, "
            f"{(worst['seconds'] - worst['roofline_seconds']) / total:.0%} of the step, "
            f"whose tightest limit is {_BOUND_BY[worst['bound']]}.{tune}"
        )

    rows = decode["prompts"] * decode["group_size"]
    products = [op for op in ops if op["name"] in _PRODUCTS]
    ridge = decode["ceilings"]["flops_per_second"] / decode["ceilings"]["bytes_per_second"]
    if (part := share([op for op in products if 2 * op["flops"] < ridge * op["minimum_bytes"]])) > 0.5:
        yield (
            f"At {rows} rows, {part:.0%} of a step is matrix products that could do twice the arithmetic while they "
            "read their weights. More prompts or a larger group would raise the tokens a second."
        )
    elif (part := share([op for op in products if op["bound"] == "arithmetic"])) > 0.5:
        yield (
            f"At {rows} rows, {part:.0%} of a step is matrix products bound by arithmetic, "
            "so more rows would add few tokens a second."
        )
    if (part := share([op for op in ops if op["name"] == "attention"])) > 1 / 3:
        prompt, own = decode["prompt_tokens"], decode["group_size"] * decode["new_tokens"] / 2
        cure = "Fewer prompts with larger groups" if prompt > own else "Shorter responses"
        yield (
            f"Attention is {part:.0%} of a step, and {prompt / (prompt + own):.0%} of the cached tokens are the "
            f"prompts'. {cure} would shorten it most."
        )
    if (part := share([op for op in ops if op["name"] == "sample"])) > 0.15:
        yield f"Sampling is {part:.0%} of a step. It costs least with no top-k, top-p, min-p or repetition penalty."
    if (part := decode["setup_seconds"] / decode["rollout_seconds"]) > 0.25:
        yield (
            f"Prefill and set-up are {part:.0%} of the rollout. "
            "They are paid once for a group, so larger groups spread them over more samples."
        )
    # Against the step without the profiler, whose own delays are no fault of the host's.
    if decode["busy_seconds"] and (busy := decode["busy_seconds"] / decode["step_seconds"]) < _BUSY_ENOUGH:
        yield (
            f"The GPU waits for the host during {1 - busy:.0%} of decode. "
            "Check that the process has a CPU core to itself."
        )
    if spilling := sorted({kernel["name"] for op in ops for kernel in op["kernels"] if kernel["local_bytes"]}):
        yield f"These kernels use local memory, which usually means spilled registers: {', '.join(spilling)}."
