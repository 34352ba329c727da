"""From a model's tokens to its reasoning, its answer and its tool calls."""
