"""From a file on disk to its text."""

import codecs
import contextlib
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from conf.errors import BadInputError
from task import mapped
from task.readers.locations import MAX_FILE_BYTES

PIECE_BYTES = 2**22
WINDOWS = "windows-1252"
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19]")
_BY_MARK = {  # UTF-32's mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}


def read_utf8(path: Path, encoding: str | None = None) -> tuple[memoryview, list[str]]:
    """Return a file's text as UTF-8, and a note if its encoding is a guess.

    A byte-order mark decides. Otherwise it is UTF-8 if it can be, and else `encoding`.
    """
    other = encoding or WINDOWS
    # Text in these passes for UTF-8.
    is_first = codecs.lookup(other).name.startswith(("utf", "iso2022"))
    order = [other, "utf-8"] if is_first else ["utf-8", other]
    content = _held(_pieces(path))
    start = bytes(content[:4])
    marked = [name for marks, name in _BY_MARK.items() if start.startswith(marks)]
    note = "The text is not UTF-8, so it is read as Windows-1252; task.encoding can name another"
    for name in marked[:1] or order:
        with contextlib.suppress(UnicodeError):
            starts = range(0, len(content), PIECE_BYTES)
            pieces = (bytes(content[place : place + PIECE_BYTES]) for place in starts)
            text = _held(piece.encode() for piece in codecs.iterdecode(pieces, name))
            if not _is_binary(bytes(text[:4096])):
                return text, [note] if not encoding and name == WINDOWS else []
    raise BadInputError(
        f"{path} is not text in UTF-8, UTF-16 or {other}; "
        "save it as UTF-8, or name its encoding in task.encoding"
    )


def without_last_breaks(text: memoryview) -> memoryview:
    while len(kept := bytes(text[-4096:]).rstrip(b"\r\n")) < min(len(text), 4096):
        text = text[: len(text) - min(len(text), 4096) + len(kept)]
    return text


def _is_binary(start: bytes) -> bool:
    return b"\0" in start[:16] or len(_CONTROL.findall(start)) > max(2, len(start) / 50)


def _held(pieces: Iterator[bytes]) -> memoryview:
    pieces, is_large = mapped.peeked(pieces, len)
    return mapped.written(pieces) if is_large else memoryview(b"".join(pieces))


def _pieces(path: Path) -> Iterator[bytes]:
    size = 0
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                if (size := size + len(piece)) > MAX_FILE_BYTES:
                    raise BadInputError(
                        f"{path} unpacks to over the limit of {MAX_FILE_BYTES >> 30} GiB a file"
                    )
                yield piece
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadInputError(f"{path} is not a readable .gz file ({type(error).__name__})") from None
