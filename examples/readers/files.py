"""What all readers share: a file's text, and the error that names it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


class FileError(ValueError):
    """The file cannot be read without guessing. The message is one line, meant for the user."""


@contextlib.contextmanager
def reading(path: str | Path) -> Iterator[str]:
    """Give a file's text, and put its path before any `FileError` about it."""
    try:
        # Molecules, graphs and numbers are ASCII, so a legacy code page can only spoil a name or a comment.
        text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
        if "\0" in text:
            raise FileError("this is not UTF-8 text; unpack it, or save it as UTF-8 (in a spreadsheet, 'CSV UTF-8')")
        yield text
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from None
    except FileError as error:
        raise FileError(f"{path}: {error}") from None
