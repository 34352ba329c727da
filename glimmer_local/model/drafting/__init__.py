"""The drafters, DFlash and DFlash 2."""
