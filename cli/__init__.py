"""The `glimmer` command: one file for each subcommand, and rendering. It has no logic that the Python API lacks."""
