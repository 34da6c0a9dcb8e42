"""Reading users' text files, and saying what a file is when it is not what was expected."""

from pathlib import Path


def mistaken_download(start: bytes) -> str | None:
    """What was fetched in place of a file that begins with these bytes, if that can be told."""
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; `git lfs pull` fetches the real file"
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "it is an HTML page; download the file itself, not the page that shows it"
    return None


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte order mark. Every kind of line end becomes a newline."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 at byte {error.start}") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: it has zero bytes, as UTF-16 does")
    return text
