"""From a live model to its description and its weights."""
