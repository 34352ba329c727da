"""Prints each dependency of the product pinned to its declared floor, so that one that cannot be installed fails."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in (*project["dependencies"], *extras["media"], *extras["server"]):
    print(requirement.replace(">=", "==", 1))
