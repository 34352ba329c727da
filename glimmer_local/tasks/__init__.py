"""The commands that are more than one request: bench, eval, quantize, doctor and reading a profile."""
