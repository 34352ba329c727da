"""Runs a command and asks the kernel for its peak resident set, as /usr/bin/time does."""

import subprocess
import sys
import tempfile
from pathlib import Path

# A child inherits its parent's record, so a small process stands between us and the command.
LAUNCHER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[2:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=open(sys.argv[1], "w"), flush=True)
sys.exit(status)
"""
GLIMMER = [sys.executable, "-m", "cli"]


def measured(command, stdin="", env=None):
    """The finished process, and its peak in bytes."""
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder) / "peak"
        launch = [sys.executable, "-c", LAUNCHER, record, *map(str, command)]
        root = Path(__file__).parent.parent
        finished = subprocess.run(launch, input=stdin, env=env, cwd=root, capture_output=True, text=True)
        return finished, int(record.read_text()) * (1 if sys.platform == "darwin" else 1024)
