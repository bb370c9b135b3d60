"""Rollouts and scores on transformers' own `generate` and forward, for a run whose model the engine refuses."""
