"""From a file on disk to its text."""

import codecs
import gzip
import logging
import zlib
from pathlib import Path

from bs4 import UnicodeDammit

from conf.errors import BadInputError
from task.readers.locations import MAX_FILE_BYTES

WINDOWS = "windows-1252"
_BY_MARK = ("utf-8", "utf-16le", "utf-16be", "utf-32le", "utf-32be")

logging.getLogger("bs4.dammit").disabled = True  # it warns of what becomes an error below


def read_utf8(path: Path, encoding: str | None = None) -> tuple[bytes, list[str]]:
    """Return a file's text as UTF-8, and a note if its encoding is a guess.

    A byte-order mark decides. Otherwise it is UTF-8 if it can be, and else `encoding`.
    """
    other = encoding or WINDOWS
    # Text in these passes for UTF-8.
    is_first = codecs.lookup(other).name.startswith(("utf", "iso2022"))
    order = [other, "utf-8"] if is_first else ["utf-8", other]
    decoded = UnicodeDammit(_content(path), user_encodings=order)
    text, used = decoded.unicode_markup, decoded.original_encoding
    if not text:
        return b"", []
    expected = (*_BY_MARK, decoded.find_codec(other))
    if used not in expected or decoded.contains_replacement_characters or "\0" in text[:16]:
        raise BadInputError(
            f"{path} is not text in UTF-8, UTF-16 or {other}; "
            "save it as UTF-8, or name its encoding in task.encoding"
        )
    note = "The text is not UTF-8, so it is read as Windows-1252; task.encoding can name another"
    return text.encode(), [note] if not encoding and used not in _BY_MARK else []


def _content(path: Path) -> bytes:
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    parts: list[bytes] = []
    try:
        with gzip.open(path) as file:
            while part := file.read(2**24):
                parts.append(part)
                if file.tell() > MAX_FILE_BYTES:
                    raise BadInputError(
                        f"{path} unpacks to over the limit of {MAX_FILE_BYTES >> 30} GiB a file"
                    )
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadInputError(f"{path} is not a readable .gz file ({type(error).__name__})") from None
    return b"".join(parts)
