"""HF's logits processors that amount to a `logit_bias`."""

import math
from typing import Any

from _grpokern import UnsupportedError
from grpokern._rollout.request import MOST_BIAS

_SUPPRESSING = "SuppressTokensLogitsProcessor"
BIASES = ("SequenceBiasLogitsProcessor", "NoBadWordsLogitsProcessor", _SUPPRESSING)


def bias_of(rules: list[Any], vocab: int, eos: list[int]) -> dict[int, float]:
    """Only the first kind comes before the repetition penalty, as the engine's bias does. The others give -inf."""
    bias: dict[int, float] = {}
    for rule in rules:
        name = type(rule).__name__
        if name == _SUPPRESSING:
            bias |= {int(token): -math.inf for token in rule.suppress_tokens.tolist() if 0 <= token < vocab}
        elif name in BIASES:
            for tokens, value in rule.sequence_bias.items():
                if len(tokens) > 1:
                    raise UnsupportedError(f"the engine has no {name} for sequences of several tokens")
                if tokens[0] >= vocab or not (abs(value) <= MOST_BIAS or value == -math.inf):
                    raise UnsupportedError(f"the engine can't add {value} to the logit of token {tokens[0]}")
                bias[int(tokens[0])] = value
    if len({token for token, value in bias.items() if value == -math.inf}.union(eos)) >= vocab:
        raise UnsupportedError("every token but the EOS is suppressed")
    return bias
