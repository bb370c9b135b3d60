"""Sentences that follow from a profile's numbers. Each names the number that it rests on."""

from collections.abc import Iterator

from grpokern._profile_decode import Decode, Op

_PRODUCTS = ("qkv", "o", "gate_up", "down", "head")
_BOUND_BY = {"memory": "memory bandwidth", "arithmetic": "arithmetic", "latency": "launch latency"}
_NEAR_ROOFLINE = 1.5
_BUSY_ENOUGH = 0.95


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
    if (part := share([op for op in products if op["bound"] != "arithmetic"])) > 0.5:
        yield (
            f"At {rows} rows, {part:.0%} of a step is matrix products that wait for weights or launches, whose cost "
            "all rows share. More prompts or a larger group would raise the tokens a second."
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
    if (busy := decode["busy_share"]) is not None and busy < _BUSY_ENOUGH:
        yield (
            f"The GPU waits for the host during {1 - busy:.0%} of decode. "
            "Check that the process has a CPU core to itself."
        )
    if spilling := sorted({kernel["name"] for op in ops for kernel in op["kernels"] if kernel["local_bytes"]}):
        yield f"These kernels use local memory, which usually means spilled registers: {', '.join(spilling)}."
