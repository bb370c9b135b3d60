"""A run's folder: its logs, checkpoint and model."""
