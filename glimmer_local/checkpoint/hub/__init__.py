"""Checkpoints from the Hugging Face hub, kept in the cache that other programs share."""
