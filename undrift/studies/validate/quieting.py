"""Keep a study's many runs from saying the same things many times."""

import contextlib
import logging
from collections.abc import Iterator

SHOWN = {"is_shown": True}
"""The `extra` of a message that is to pass."""
_SAID_BY_THE_STUDY = ("Interrupted", "Rows with no outcome")


class Quieting(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._said, self._has_begun = set[str](), False

    def begin(self) -> None:
        self._has_begun = True

    def filter(self, record: logging.LogRecord) -> bool:
        text = record.getMessage()
        if getattr(record, "is_shown", False) or text.startswith("Waiting"):
            return True
        is_new = text not in self._said and not text.startswith(_SAID_BY_THE_STUDY)
        self._said.add(text)
        return is_new and (record.levelno >= logging.WARNING or not self._has_begun)


@contextlib.contextmanager
def only_new_warnings() -> Iterator[Quieting]:
    """Until `begin`, information passes too."""
    log = logging.getLogger("undrift")
    log.addFilter(quieting := Quieting())
    try:
        yield quieting
    finally:
        log.removeFilter(quieting)
