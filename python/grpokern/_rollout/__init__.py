"""`generate`, and the calls of the C engine."""
