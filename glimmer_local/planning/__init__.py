"""Where every byte will go, worked out from a checkpoint's headers before any weight is read."""
