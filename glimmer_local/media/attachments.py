"""Files as parts of a message, checked now so that a bad one is found before any work is done."""

from pathlib import Path
from typing import Any, Literal

from glimmer_local.files import read_text_file

Kind = Literal["image", "video", "file"]


def attachment(kind: Kind, path: str) -> dict[str, Any]:
    if kind == "file":
        return {"type": "text", "text": f"{Path(path).name}:\n{read_text_file(path).rstrip(chr(10))}\n\n"}
    if kind == "video":
        from glimmer_local.media.video import Video

        return {"type": "video", "video": Video.open(path)}
    from glimmer_local.media.picture import Picture

    picture = Picture.open(path)
    picture.check()
    return {"type": "image", "image": picture}
