"""Checkpoints as others write and publish them."""
