"""The models in the hub's cache: `glimmer pull`, `list` and `rm`. Only the first imports torch."""
