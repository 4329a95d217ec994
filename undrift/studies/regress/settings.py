"""The settings of a regression: its own few, and a run's that say where the rows are."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from conf import schema
from conf.errors import BadInputError
from conf.overrides import as_arguments, parse
from conf.validation import listed, validate
from task.data.signature import key
from task.regression.families import Family
from undrift.studies.backend import Backend

log = logging.getLogger("undrift")

_IN_FORMULA = ("task.label", "task.duration", "task.target", "task.positive")
_USED = ("task", "partition", "clients", "seed", "privacy", "policy", "faults", "workers", "out")
_IDLE = ("task.validation", "task.standardize", "task.time", "task.risk_by")


class Options(schema.Settings):
    family: Family | None = None
    site_effect: Literal["intercept", "none"] | None = None
    robust: bool | None = None
    """With null, errors are robust if any patient has several rows."""
    by: str | None = None
    """What divides the Kaplan-Meier curves."""
    penalty: schema.NonNegative = 0
    positive: schema.Titles | None = None
    target: Literal["class", "number", "survival"] | None = None
    label: str | None = None
    duration: str | None = None


@dataclass(frozen=True)
class Request:
    options: Options
    overrides: dict[str, Any]
    backend: Backend

    @classmethod
    def of(cls, backend: Backend, arguments: Sequence[str]) -> Self:
        by = [word.removeprefix("by=") for word in arguments if word.startswith("by=")]
        [given] = parse([word for word in arguments if not word.startswith("by=")])
        own: dict[str, Any] = {
            name: given.pop(name) for name in ("family", "robust", "site_effect") if name in given
        }
        own |= {
            k.partition(".")[2]: given.pop(k)
            for k in (*_IN_FORMULA, "strategy.penalty")
            if k in given
        }
        if by:
            own["by"] = _unquoted(by[-1])
        options = validate(Options, own)
        if given.setdefault("task", "table") != "table":
            raise BadInputError(f"a regression reads task=table, not task={given['task']}")
        idle = [k for k in given if k in _IDLE or k.lstrip("+").partition(".")[0] not in _USED]
        request = cls(options, backend.for_own_files(given), backend)
        if not request.config().egress.sums:
            raise BadInputError("a regression needs exact sums, so it cannot go with privacy noise")
        if idle:
            log.warning("A regression has no use for %s", listed(idle))
        return request

    def config(
        self, columns: Sequence[str] | None = None, categories: Sequence[str] = ()
    ) -> schema.Config:
        """Read only `columns`, if they are given, and take `categories` as such."""
        config = self.backend.compose([*as_arguments(self.overrides), "task.label=null"])
        if columns is None:
            return config
        task, used = config.task, {*map(key, columns)}
        assert isinstance(task, schema.Table)
        roles = {
            "task.id": task.id,
            "task.group": task.group,
            "partition.column": config.site_column,
        }
        for setting, title in roles.items():
            if title and key(title) in used:
                raise BadInputError(f"'{title}' is {setting}, so it cannot be in the formula")
        named = [title for title in [*task.categories, *categories] if key(title) in used]
        changes = {"use": [*columns], "ignore": [], "categories": named, "time": None}
        return config.model_copy(update={"task": task.model_copy(update=changes)})


def _unquoted(text: str) -> str:
    """`as_arguments` quotes whatever is not a plain word."""
    if text[:1] == text[-1:] == "'":
        return str(parse([f"by={text}"])[0]["by"])
    return text
