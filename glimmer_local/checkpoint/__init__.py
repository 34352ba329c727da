"""Finds, downloads and indexes checkpoints: names, shapes and offsets, but no arithmetic."""
