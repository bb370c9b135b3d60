"""Qwen2 and Qwen2.5: Llama with biases, which are read wherever they are found."""

from grpokern._models.description import Family
from grpokern._models.families import llama

FAMILY = Family("Qwen2", llama.frame, llama.layer)
