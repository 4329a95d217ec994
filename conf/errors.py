"""The failures that reach a user as one plain message."""

DIVERGED = "training diverged"
"""How the reason of a diverged run begins. Only that text crosses from Flower's processes."""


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
