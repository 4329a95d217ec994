"""The failures that reach a user as one plain message."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

OUT_OF_MEMORY = (
    "out of memory; use fewer rows or columns, a smaller model, local.batch_size or workers, or a "
    "machine with more"
)
DIVERGED = "training diverged"
"""How the reason of a diverged run begins. Only that text crosses from Flower's processes."""
SITE_ABSENT = "a study needs every site"
"""Likewise, where a study's run has stopped for a site that is absent."""


class UndriftError(Exception):
    """A failure whose text says all that the user needs, so no traceback is shown."""

    exit_status = 1

    def with_notes(self) -> str:
        """Return the text and its notes, which quote data and so never leave a site."""
        return "; ".join([str(self), *getattr(self, "__notes__", [])])


class BadInputError(UndriftError):
    """The settings or the data are wrong, and nothing has been trained."""

    exit_status = 2


class OtherDataError(BadInputError):
    """The data are not those that a stored run began with."""


class RunFailedError(UndriftError):
    """A run stopped before its last round."""


@contextmanager
def plain_memory_errors() -> Iterator[None]:
    """Turn running out of memory into one message, whichever library met it or wrapped it."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not _is_out_of_memory(cause):
            cause = cause.__context__
        if cause is None:
            raise
        raise RunFailedError(OUT_OF_MEMORY) from None


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):  # as PyTorch's are, on a CPU and on a GPU
        return "can't allocate memory" in str(error) or type(error).__name__ == "OutOfMemoryError"
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


class TooSmallError(BadInputError):
    """A site has too few people to take part, and so sits out."""


class ColumnError(BadInputError):
    """A fault of a whole column, found in many rows. A site may tell the server of it."""
