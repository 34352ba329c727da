"""The program that runs PDFium, in a process of its own. It reads a PDF on stdin and answers on stdout.

A PDF is a program for its renderer, and a small one can take any time and memory. PDFium is also not thread-safe, and
aborts when it cannot allocate. This file is run by its path and imports nothing of glimmer's, to start quickly.
"""

import json
import os
import sys
import threading
import time
from enum import IntEnum
from typing import Any

import psutil

MAX_PAGES = 10_000
WATCH_SECONDS = 0.001


class Status(IntEnum):
    """The exit statuses. Any other means that PDFium crashed."""

    OK = 0
    CANNOT_START = 1  # Python's own, for an uncaught exception
    DAMAGED = 10
    ENCRYPTED = 11
    TOO_MANY_PAGES = 12
    TOO_MUCH_MEMORY = 13
    TOO_SLOW = 14


def main(max_bytes: int, max_seconds: int, *page: int) -> Status:
    """Draws a page, given as its index, height and width. With none, it lists the sizes of all."""
    threading.Thread(target=_watch, args=(max_bytes, max_seconds), daemon=True).start()
    import pypdfium2 as pdfium

    try:
        document = pdfium.PdfDocument(sys.stdin.buffer)
        if len(document) > MAX_PAGES:
            return Status.TOO_MANY_PAGES
        answer = _draw(document, *page) if page else _list_sizes(document)
    except pdfium.PdfiumError as error:
        is_encrypted = error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
        return Status.ENCRYPTED if is_encrypted else Status.DAMAGED
    sys.stdout.buffer.write(answer)
    sys.stdout.buffer.flush()
    return Status.OK


def _list_sizes(document: Any) -> bytes:
    """JSON with each page's width and height in points, as cropped and turned, or null for a page that is damaged."""
    import pypdfium2 as pdfium

    sizes = []
    for index in range(len(document)):
        try:
            sizes.append(document.get_page_size(index))
        except pdfium.PdfiumError:
            sizes.append(None)
    return json.dumps(sizes).encode()


def _draw(document: Any, index: int, height: int, width: int) -> memoryview:
    """uint8 [height, width, 3]. `PdfPage.render` takes a scale and rounds it, so it cannot be asked for a size."""
    import pypdfium2 as pdfium

    document.init_forms()
    page = document[index]
    bitmap = pdfium.PdfBitmap.new_native(width, height, pdfium.raw.FPDFBitmap_BGR, rev_byteorder=True)
    bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
    flags = pdfium.raw.FPDF_ANNOT | pdfium.raw.FPDF_REVERSE_BYTE_ORDER | pdfium.raw.FPDF_RENDER_LIMITEDIMAGECACHE
    arguments = (bitmap, page, 0, 0, width, height, 0, flags)
    pdfium.raw.FPDF_RenderPageBitmap(*arguments)
    if document.formenv:
        pdfium.raw.FPDF_FFLDraw(document.formenv, *arguments)
    return memoryview(bitmap.buffer)


def _watch(max_bytes: int, max_seconds: int) -> None:
    """Ends the process at a limit. Under an rlimit, PDFium would silently leave out an image that did not fit."""
    process = psutil.Process()
    deadline = time.monotonic() + max_seconds
    while time.monotonic() < deadline:
        if process.memory_info().rss > max_bytes:
            os._exit(Status.TOO_MUCH_MEMORY)
        time.sleep(WATCH_SECONDS)
    os._exit(Status.TOO_SLOW)


if __name__ == "__main__":
    os._exit(main(*map(int, sys.argv[1:])))  # Nothing needs tidying, and PDFium's teardown is slow.
