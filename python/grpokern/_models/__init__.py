"""From a live model to its description and its weights."""

DEFAULT_MODEL = "Qwen/Qwen2.5-0.5B-Instruct"  # that a run trains
