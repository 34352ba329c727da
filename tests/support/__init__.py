"""What the tests share: checkpoints, the oracle, and stand-ins for hardware."""
