"""Says why a run has stopped learning from its rewards."""

from statistics import fmean
from typing import Any

STEPS = 3  # in a row


def why_stalled(metrics: list[dict[str, Any]], max_new_tokens: int | None) -> str | None:
    """From the last steps' metrics: a warning if none had an advantage, with the settings to change."""
    last = metrics[-STEPS:]
    if len(last) < STEPS or any(step.get("zero_advantage_share") != 1 for step in last):
        return None
    fact = f"the rewards of steps {last[0]['step']} to {last[-1]['step']} gave no gradient"
    if (cut := fmean(step["truncated_share"] for step in last)) > 0.5:
        return (
            f"{fact}: {cut:.0%} of the completions were cut off at max_new_tokens = {max_new_tokens}. Raise that, "
            "or set reward_truncated if your reward can judge an unfinished completion"
        )
    rewards = [step["reward"] for step in last if step["reward"] is not None]
    if not rewards:
        return f"{fact}: the reward was None for every completion. Check that it applies to this data"
    return (
        f"{fact}: no completion had an advantage, as when all in a group have the same reward, {fmean(rewards):.3g} on "
        "average. Check the reward against samples.jsonl. If the problems are too hard or too easy, change data, or "
        "raise group_size, prompts_per_step or temperature"
    )
