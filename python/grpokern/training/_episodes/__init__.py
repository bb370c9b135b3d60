"""Episodes: the turns of a model with an environment or tools, as one row of tokens."""
