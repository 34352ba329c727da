"""Records the README's pictures from the real command in a terminal of 80 columns.

python docs/pictures.py [MODEL]    # the model to plan for; its headers are enough
"""

import os
import sys
from pathlib import Path
from xml.sax.saxutils import escape

import pexpect
import pyte

DOCS = Path(__file__).parent
CELL, LINE, MARGIN = 8.4, 19, 16
COLOURS = dict(
    default="#dcdfe4",
    blue="#61afef",
    cyan="#56b6c2",
    green="#98c379",
    magenta="#c678dd",
    brown="#e5c07b",
    red="#e06c75",
)
DIM = "#8b929e"


def record(arguments, typed=()):
    child = pexpect.spawn(
        sys.executable,
        ["-m", "cli", *arguments],
        cwd=DOCS.parent,
        env=os.environ | {"TERM": "xterm"},
        encoding="utf-8",
        timeout=600,
    )
    output = ""
    for line in typed:
        child.expect_exact("\x1b[?2004h")
        output += child.before
        child.send(line + "\r")
    return output + child.read()


def draw(path, command, output):
    screen = pyte.Screen(80, 60)
    pyte.Stream(screen).feed(
        f"$ {command}\r\n" + output.replace("\x1b[2m", "\x1b[3m")
    )  # pyte knows italics, but not dim
    count = max(number for number, line in enumerate(screen.display) if line.strip() not in ("", ">")) + 1
    texts = []
    for row in range(count):
        looks = {}
        for column, cell in screen.buffer[row].items():
            if cell.data.strip():
                colour = DIM if cell.italics else COLOURS.get(cell.fg, DIM)
                looks.setdefault((colour, "bold" if cell.bold else "normal"), []).append((column, cell.data))
        for (colour, weight), cells in looks.items():
            places = " ".join(f"{MARGIN + CELL * column:.0f}" for column, _ in sorted(cells))
            shown = escape("".join(character for _, character in sorted(cells)))
            style = f'fill="{colour}" font-weight="{weight}"'
            texts.append(f'<text x="{places}" y="{MARGIN + LINE * row + 14}" {style}>{shown}</text>')
    size = f'width="{80 * CELL + 2 * MARGIN:.0f}" height="{count * LINE + 2 * MARGIN}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="Menlo, Consolas, monospace" font-size="14">'
    path.write_text("\n".join([start, f'<rect {size} rx="8" fill="#21252b"/>', *texts, "</svg>\n"]), "utf-8")


if __name__ == "__main__":
    chat = ["chat", "-m", "smol", "--vram-budget", "2GB", "--image-max-tokens", "320"]
    turns = ["examples/cat.jpg Describe this photo in one sentence.", "What colour are its eyes?", "/exit"]
    draw(DOCS / "chat.svg", " ".join(["glimmer", *chat]), record(chat, turns))
    plan = ["plan", "--device", "cuda", "--vram-budget", "15GiB", "--draft", "none"]
    draw(
        DOCS / "plan.svg",
        " ".join(["glimmer", *plan]),
        record([*plan, "-m", sys.argv[1] if sys.argv[1:] else "glimmer"]),
    )
