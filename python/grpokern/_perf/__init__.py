"""`grpokern profile` and `grpokern tune`."""
