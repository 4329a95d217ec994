"""What a setting's schema entry says of it besides its type: `Annotated[str, Is.PATH]`."""

from enum import Flag, auto


class Is(Flag):
    """A block's traits hold for each setting in it. `conf.settings` looks them up by key."""

    RESUMABLE = auto()
    """It may change when a run resumes."""
    INCIDENTAL = auto()
    """Runs that differ only in it are the same run."""
    PATH = auto()
    """It is taken as typed, and made absolute."""
    TEXT = auto()
    """It names columns or labels, so it is taken as typed."""
    FOR_PREDICT = auto()
    """It may change when a stored model predicts."""
    FOR_PERSONALIZE = auto()
    """It may change when a stored model is adapted to a new file."""
    PROBLEM = auto()
    """It changes what is to be learnt, so scores across its values do not compare."""
    POOLED = auto()
    """Runs that differ only in it are repeats of one method, which a report pools."""
    SIMULATED = auto()
    """A deployment has no use for it."""
    PER_RUN = auto()
    """A command that a report suggests leaves it out."""
    AFTER_CACHE = auto()
    """It acts on data that have been read, so changing it reads nothing again."""
    ENCODING = auto()
    """A model's weights depend on it, so a run with `init` must keep it."""

    OPERATIONAL = RESUMABLE | INCIDENTAL
    """It cannot alter a round that completes, or else the data's fingerprint guards it."""
    FILE_FORMAT = FOR_PREDICT | FOR_PERSONALIZE
    """It says how one file is written, and a new file may differ."""
