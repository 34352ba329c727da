"""A model that a running `glimmer serve` holds, for use from another process. Nothing here imports torch."""
