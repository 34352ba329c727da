"""Checkpoints from the Hugging Face hub, through its usual cache."""
