"""From hidden states to log-probs, with no whole logits."""
