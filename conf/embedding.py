"""Read the YAML files that `task.schema` and `task.harmonize` name, for the config to hold."""

from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from conf.errors import BadInputError
from conf.schema import Rules, Schema

MAX_BYTES = 2**23
EMBEDDED: dict[str, type[Schema | Rules]] = {"task.schema": Schema, "task.harmonize": Rules}


class _TextLoader(yaml.BaseLoader):
    """Leaves every value as it is typed, so that the categories `no` and `007` stay names."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):  # YAML would keep the last in silence
            [(name, _)] = Counter(key.value for key, _ in node.value).most_common(1)
            raise KeyError(name[:40])
        return mapping


def embedded(key: str, given: object) -> str:
    """Return the setting as a config holds it, from a path, or from the content itself."""
    if isinstance(given, str):
        try:
            source = given if given.startswith("{") else _content(key, Path(given).expanduser())
            given = yaml.load(source, _TextLoader)
        except KeyError as error:
            raise BadInputError(f"{key} has '{error.args[0]}' twice") from None
        except (yaml.YAMLError, RecursionError) as error:
            raise BadInputError(
                f"{key} is not YAML in UTF-8 or UTF-16: {' '.join(str(error).split())[:300]}"
            ) from None
    try:
        return EMBEDDED[key].of(given).text()
    except ValueError as error:
        raise BadInputError(str(error)) from None


def _content(key: str, path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInputError(f"cannot read {key}={path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise BadInputError(f"{key}={path} is over the limit of {MAX_BYTES >> 20} MiB")
    return content
