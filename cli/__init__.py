"""The `glimmer` command: its subcommands and their rendering. It uses only what the Python API offers."""
