"""The work behind the commands that are more than one request: bench, eval, quantize, doctor and profile."""
