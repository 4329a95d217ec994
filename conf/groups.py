"""The config groups and their choices: those that ship, and a user's own."""

import sys
from pathlib import Path

CONF = Path(__file__).parent
PARTS = ("strategy", "aggregator", "server_opt", "codec", "attack", "refit")
GROUPS = (*PARTS, "task", "model", "partition")
OPEN_GROUPS = ("strategy", "aggregator")
_REFERENCES = ("fedavg", "local")


def is_reserved(group: str, choice: str) -> bool:
    """A user's strategy may take a shipped name, but for those that others are compared with."""
    return choice in (_REFERENCES if group == "strategy" else shipped(group))


def shipped(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def own_choices(group: str) -> dict[str, Path]:
    """Return the YAML files that begin with `# @package GROUP`, wherever Python imports from."""
    header, found = f"# @package {group}".encode().split(), dict[str, Path]()
    for folder in sys.path if group in OPEN_GROUPS else ():
        for path in sorted(Path(folder).resolve().glob("*.yaml")):
            try:
                with path.open("rb") as file:
                    first = file.readline(100).removeprefix(b"\xef\xbb\xbf")
            except OSError:  # not ours to read, so not one of ours
                continue
            if first.split() == header and not is_reserved(group, path.stem):
                found.setdefault(path.stem, path)
    return found


def choices(group: str) -> list[str]:
    return sorted({*shipped(group), *own_choices(group)})


def import_from_here() -> None:
    """Let settings name modules in the working folder. It comes last, so it hides nothing."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
