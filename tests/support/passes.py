"""What the training pass did."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import _grpokern


def layers_on_the_pass(model):
    """Gemma 4's run on their own modules, as does a recurrent layer with experts."""
    config = model.config.get_text_config()
    if config.model_type == "qwen3_5_moe_text":
        return config.layer_types.count("full_attention")
    return 0 if config.model_type == "gemma4_text" else config.num_hidden_layers


@contextmanager
def layer_calls():
    """Counts its calls as "forward", "saving" (a forward that keeps its values), "backward" and "recomputing"."""
    calls, real = Counter(), _grpokern.run_layer

    def run_layer(out, residual, d_out, saved, *rest):
        kinds = ("forward", "saving") if d_out is None else ("recomputing", "backward")
        calls[kinds[saved is not None]] += 1
        return real(out, residual, d_out, saved, *rest)

    with mock.patch.object(_grpokern, "run_layer", run_layer):
        yield calls
