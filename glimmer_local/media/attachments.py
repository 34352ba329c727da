"""Files as parts of a message, checked now so that a bad one is found before any work is done."""

from pathlib import Path
from typing import Any, Literal

from glimmer_local.files import read_text_file

Kind = Literal["image", "video", "file"]


def attachment(kind: Kind, path: str) -> dict[str, Any]:
    """A part for a message's content. A text file's part is its name and then its text."""
    if kind == "file":
        text = read_text_file(path).rstrip("\n")
        return {"type": "text", "text": f"{Path(path).name}:\n{text}\n\n"}
    # These import NumPy and Pillow, which the command line must not wait for as it starts.
    from glimmer_local.media.picture import Picture
    from glimmer_local.media.video import Video

    if kind == "video":
        return {"type": "video", "video": Video.open(path)}
    picture = Picture.open(path)
    picture.check()
    return {"type": "image", "image": picture}
