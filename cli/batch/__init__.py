"""The parts of `glimmer batch`: finding the files, asking about each, and an output that a later run can resume."""
