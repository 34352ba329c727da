"""Prints the resident set after a text, and after each of several images of different shapes."""

import json
import sys

import psutil
from PIL import Image

from glimmer_local import load
from tests.support.commands import ask

if __name__ == "__main__":
    photo, sizes = Image.open(sys.argv[2]), []
    with load(sys.argv[1], device="cpu", context=512) as model:
        for images in [[], *([photo.resize((100 + 56 * step, 140))] for step in range(4))]:
            model.chat(ask("A question that is long enough to take the path for many rows.", *images), max_tokens=2)
            sizes.append(psutil.Process().memory_info().rss)
    print(json.dumps(sizes))
