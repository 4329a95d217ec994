"""Which label is the event, where its name says so."""

from collections.abc import Sequence

from task.data.signature import key
from task.data.spellings import FALSE, TRUE, same_number

_UNEVENTFUL = {
    *("0", "0.0", "-1", "no", "n", "false", "negative", "neg", "absent", "absence", "none"),
    *("healthy", "well", "normal", "benign", "control", "alive", "survived"),
}
_CENSORED = {*FALSE, "censored", "censor", "alive", "living", "survived", "no event", "none"}
_HAPPENED = {*TRUE, "event", "dead", "died", "death", "deceased", "failed", "failure"}


def happened(name: str) -> bool | None:
    """Whether a status says that the event happened, or that time was censored, or neither."""
    plain = same_number(key(name.replace("_", " ")))
    return plain in _HAPPENED if plain in _HAPPENED | _CENSORED else None


def event_of(classes: Sequence[str]) -> int | None:
    """Return the place of the one class that is not named as the lack of an event."""
    names = [key(name.replace("_", " ")) for name in classes]
    if len(names) != 2:
        return None
    is_plain = [name in _UNEVENTFUL for name in names]
    for place, (name, other) in enumerate(zip(names, names[::-1], strict=True)):
        if name in (f"{word} {other}" for word in ("no", "not", "non")):
            return place if is_plain[1 - place] else 1 - place  # "not well" is an event
    return is_plain.index(False) if sum(is_plain) == 1 else None
