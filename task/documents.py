"""Stored JSON and YAML, with a version and a checksum."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conf.formats import check_format
from task.files import DamagedError, checksum, write_json


def stamped(content: Mapping[str, Any], version: int) -> dict[str, Any]:
    """The checksum comes first, so that a file which is cut short still has it."""
    content = {"format_version": version, **content}
    return {"checksum": checksum_of(content), **content}


def checksum_of(content: Mapping[str, Any], earlier: str = "") -> str:
    """Of the values, so that other indents or line ends are no damage."""
    plain = json.loads(json.dumps(content, default=str))  # whose keys are all text
    return checksum({}, earlier + json.dumps(plain, sort_keys=True))


def verified(path: Path, stored: Any, newest: int) -> dict[str, Any]:
    """Return it without the checksum, which earlier formats lack and an edited file has as null."""
    content = {**stored}
    written = content.pop("checksum", None)
    check_format(path, content, newest)
    is_lost = "checksum" not in stored and content.get("format_version") == newest
    if is_lost or written not in (None, checksum_of(content)):
        raise DamagedError(
            f"{path} is damaged: its checksum does not match. Restore it or, if you edited it "
            "on purpose, set its checksum to null"
        )
    return content


def write_document(path: Path, content: Mapping[str, Any], version: int) -> None:
    write_json(path, stamped(content, version))


def read_document(path: Path, newest: int) -> dict[str, Any]:
    content = path.read_bytes()
    try:
        return verified(path, json.loads(content), newest)
    except (TypeError, ValueError) as error:
        raise DamagedError(f"{path} is damaged: {error}") from None
