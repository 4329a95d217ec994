"""The code, and the downloads, that a run's settings name."""

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from client_app.node import Node
from conf.defaults import shipped_block
from conf.groups import GROUPS, shipped
from conf.pretrained import IMAGE_MODEL, LANGUAGE_MODEL
from conf.schema import TARGETS, Config, target_of
from conf.validation import flatten
from task.targets import find_target

Named = Iterator[tuple[str, str]]
"""Settings, each with its value."""

_PUBLIC_NAME = re.compile(r"[^\W\d_]\w*(\.[^\W\d_]\w*)+")
_OUR_QUERY = re.compile(r"strategies(\.\w+)+:[A-Z]\w*")
_REPLACED_HERE = ("task.path", "task._sites_", "strategy.server_data")


class NamedCode:
    def __init__(self, config: Config, query: object = None) -> None:
        self._config, blocks = config, config.model_dump(include=set(GROUPS))
        # Only what ships under that very group: the rest of Undrift could write or read any file.
        self._own = {
            group: block
            for group, block in blocks.items()
            if block.get("_target_") not in _shipped_targets(group)
        }
        self._targets = {f"{g}._target_": str(b.get("_target_")) for g, b in self._own.items()}
        if (target := target_of(config.task)) not in TARGETS:
            self._targets["task.target"] = target
        if query is not None and not _OUR_QUERY.fullmatch(str(query)):
            self._targets["query"] = str(query)

    def unlisted(self, allowed: Sequence[str]) -> Named:
        for setting, target in self._targets.items():
            if not (_PUBLIC_NAME.fullmatch(_dotted(target)) and _is_below(target, allowed)):
                yield setting, target

    def defined_elsewhere(self, allowed: Sequence[str]) -> Named:
        """A listed module also has as attributes all that it imports, such as `mine.os.system`."""
        for setting, target in self._targets.items():
            # The server alone runs an aggregator, so a site need not have it.
            if setting != "aggregator._target_" and _dotted(target) not in map(_dotted, allowed):
                home = getattr(find_target(target), "__module__", None)
                if not _is_below(str(home), allowed):
                    yield setting, target

    def arguments_like_paths(self, folder: Path) -> Iterator[str]:
        for key, value in flatten(self._own).items():
            is_argument = key not in _REPLACED_HERE and key.partition(".")[2] != "name"
            if is_argument and _names_file(value, folder):
                yield key

    def downloads(self, node: Node) -> Named:
        """Yield the pretrained models and tokenizers that are not the site's own or a default."""
        task, model = self._config.task, self._config.model
        for setting, name, own in (
            ("task.tokenizer", _field(task, "tokenizer"), node.tokenizer or node.pretrained),
            ("model.pretrained", _field(model, "pretrained"), node.pretrained),
        ):
            if name is not None and not own and name not in _default_downloads():
                yield setting, name
        # Anyone can open a pull request on a hub model, and that is a revision of it.
        if (revision := _field(model, "revision")) and not node.pretrained:
            yield "model.pretrained@revision", f"{_field(model, 'pretrained')}@{revision}"


def _field(block: Any, name: str) -> str | None:
    """An argument of the same name for a user's own code is no download of ours."""
    return getattr(block, name) if name in type(block).model_fields else None


def _dotted(target: str) -> str:
    return target.replace(":", ".")


def _is_below(name: str, allowed: Sequence[str]) -> bool:
    return any(f"{_dotted(name)}.".startswith(f"{_dotted(entry)}.") for entry in allowed)


def _names_file(value: object, folder: Path) -> bool:
    if isinstance(value, list | dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return any(_names_file(item, folder) for item in items)
    if not (isinstance(value, str) and value):
        return False
    return bool(
        re.search(r"[/\\]|^[~.]+$", value) or any(p.name == value for p in folder.iterdir())
    )


@functools.cache
def _shipped_targets(group: str) -> list[str | None]:
    """None stands for the choices that name no code."""
    return [shipped_block(group, choice).get("_target_") for choice in shipped(group)]


@functools.cache
def _default_downloads() -> list[str]:
    fallback = shipped_block("task", "text")["tokenizer"].rstrip("}").rpartition(",")[2]
    usual = shipped_block("model", "transformer")["pretrained"]
    return [usual, IMAGE_MODEL, LANGUAGE_MODEL["pretrained"], fallback]
