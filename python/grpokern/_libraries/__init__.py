"""All that grpokern takes from other libraries beyond their public interfaces: look here when a release breaks it."""
