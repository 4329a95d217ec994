"""A site's audit log: a line of JSON for each message, written before the answer leaves."""

import datetime
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conf.validation import printable

AUDIT_LOG = "audit.jsonl"


def record(folder: Path, entry: Mapping[str, Any]) -> None:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    line = json.dumps({"time": now, **entry}).encode() + b"\n"
    with (folder / AUDIT_LOG).open("a+b") as file:
        if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
            line = b"\n" + line  # a full disk cut the last one short
        file.write(line)
        file.flush()
        os.fsync(file.fileno())


def describe(line: str) -> str:
    """Word one line for a person, without the settings."""
    try:
        entry = json.loads(line)
        where = [f"{key} {entry[key]}" for key in ("run", "round") if key in entry]
        outcome = entry.get("error") or f"sent {entry['sent']}, {entry['bytes']:,} bytes"
        return printable("  ".join([entry["time"][:19], *where, f"{entry['asked']}: {outcome}"]))
    except (ValueError, KeyError, TypeError):
        return printable(f"damaged line: {line.strip()}")
