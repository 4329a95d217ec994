"""From a file on disk to its text."""

import codecs
import contextlib
import gzip
import re
import zlib
from pathlib import Path

from conf.errors import BadInputError
from task.readers.locations import MAX_FILE_BYTES

WINDOWS = "windows-1252"
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
_BY_MARK = {  # UTF-32's mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}


def read_utf8(path: Path, encoding: str | None = None) -> tuple[bytes, list[str]]:
    """Return a file's text as UTF-8, and a note if its encoding is a guess.

    A byte-order mark decides. Otherwise it is UTF-8 if it can be, and else `encoding`.
    """
    other = encoding or WINDOWS
    # Text in these passes for UTF-8.
    is_first = codecs.lookup(other).name.startswith(("utf", "iso2022"))
    order = [other, "utf-8"] if is_first else ["utf-8", other]
    content = _content(path)
    marked = [name for marks, name in _BY_MARK.items() if content.startswith(marks)]
    note = "The text is not UTF-8, so it is read as Windows-1252; task.encoding can name another"
    for name in marked[:1] or order:
        with contextlib.suppress(UnicodeError):
            if not _is_binary((text := content.decode(name))[:4096]):
                return text.encode(), [note] if not encoding and name == WINDOWS else []
    raise BadInputError(
        f"{path} is not text in UTF-8, UTF-16 or {other}; "
        "save it as UTF-8, or name its encoding in task.encoding"
    )


def _is_binary(start: str) -> bool:
    return "\0" in start[:16] or len(_CONTROL.findall(start)) > max(2, len(start) / 50)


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
