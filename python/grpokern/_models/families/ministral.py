"""Ministral: Mistral with a sliding window in some layers only, which their modules name."""

from grpokern._models.description import Family
from grpokern._models.families import llama

FAMILY = Family("Ministral", llama.frame, llama.layer)
