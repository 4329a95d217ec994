"""The content of `task.harmonize`: how each site's file is made to mean what the others' do.

A config holds it as one line of JSON, so it travels and is stored with the other settings.
"""

import functools
import json
from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from conf.schema.common import MAX_SITES, Settings, Title, Titles
from conf.schema.public import MAX_COLUMNS, MAX_LABELS, as_line, plain, refuse_repeats

EVERY_SITE = "all"
_THIS_SITE = ""
_Name = Annotated[Title, Field(pattern=r"\S")]
_Number = Annotated[float, Field(ge=-1e15, le=1e15)]
_Values = Annotated[Titles, Field(max_length=MAX_LABELS)]
_Codes = Annotated[dict[Title, Title], Field(max_length=MAX_LABELS)]


class Scale(Settings):
    model_config = ConfigDict(strict=False)  # a file's values are all read as text

    times: _Number = 1.0
    plus: _Number = 0.0

    @model_validator(mode="after")
    def _keeps_differences(self) -> Self:
        if not self.times:
            raise ValueError("multiplies by 0; to leave a column out, name it in task.ignore")
        return self


_Scale = Annotated[
    Scale, BeforeValidator(lambda v: v if isinstance(v, dict | Scale) else {"times": v})
]


class Steps(Settings):
    """One block of rules. They apply in this order, so the last three take the new names."""

    rename: Annotated[dict[_Name, _Name], Field(max_length=MAX_COLUMNS)] = {}  # noqa: RUF012
    missing: Annotated[dict[_Name, _Values], Field(max_length=MAX_COLUMNS)] = {}  # noqa: RUF012
    recode: Annotated[dict[_Name, _Codes], Field(max_length=MAX_COLUMNS)] = {}  # noqa: RUF012
    scale: Annotated[dict[_Name, _Scale], Field(max_length=MAX_COLUMNS)] = {}  # noqa: RUF012

    @property
    def columns(self) -> list[str]:
        """Those whose cells it changes."""
        return list(dict.fromkeys([*self.missing, *self.recode, *self.scale]))

    @model_validator(mode="after")
    def _says_each_once(self) -> Self:
        steps = (self.rename, self.rename.values(), self.missing, self.recode, self.scale)
        for names in (*steps, *self.recode.values()):
            refuse_repeats([*names])
        return self


class Rules(Settings):
    blocks: Annotated[dict[Title, Steps], Field(max_length=MAX_SITES)] = {}  # noqa: RUF012
    """By site, or `all`."""

    @property
    def sites(self) -> list[str]:
        """Those that have a block of their own."""
        return [name for name in self.blocks if name not in (EVERY_SITE, _THIS_SITE)]

    @property
    def own(self) -> Steps:
        """After `for_site`, that site's block."""
        return self.blocks.get(_THIS_SITE, Steps())

    @property
    def shared(self) -> Steps:
        return self.blocks.get(EVERY_SITE, Steps())

    def for_site(self, name: str) -> Self:
        """Return the rules for a file that is all of this site."""
        own = [self.blocks[site] for site in self.sites if plain(site) == plain(name)]
        blocks = {_THIS_SITE: own[0] if own else self.own, EVERY_SITE: self.shared}
        return type(self)(blocks={key: steps for key, steps in blocks.items() if steps != Steps()})

    def sources_of(self, title: str) -> list[str]:
        """Return the names that a file may have for the column that the run calls `title`."""
        names = [title]
        for steps in (self.shared, *(s for n, s in self.blocks.items() if n != EVERY_SITE)):
            known = {*map(plain, names)}
            names += [old for old, new in steps.rename.items() if plain(new) in known]
        return names

    def unknown(self, sites: Iterable[str]) -> list[str]:
        """Return the names of the blocks that are for none of these sites."""
        known = {*map(plain, sites)}
        return [name for name in self.sites if plain(name) not in known]

    @classmethod
    def of(cls, given: Any) -> Self:
        """Raise a ValueError that names the first fault."""
        try:
            rules = cls.model_validate({"blocks": given})
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
            path = [str(part)[:40] for part in fault["loc"][1:]]
            why = {
                "value_error": fault["msg"].removeprefix("Value error, "),
                "extra_forbidden": "is not known; a site's name, or all, holds rename, missing, "
                "recode and scale, and a scale holds times and plus",
                "model_type": "should hold steps, as in {scale: {glucose: 18}}",
                "dict_type": "should hold keys and values",
                "string_pattern_mismatch": "is empty",
            }.get(fault["type"], fault["msg"].removeprefix("Input "))
            where = f": {'.'.join(path)}" if path else ""
            raise ValueError(f"task.harmonize{where} {why}") from None
        if len({*map(plain, rules.blocks)}) < len(rules.blocks):
            raise ValueError("task.harmonize has two blocks for one site")
        return rules

    def text(self) -> str:
        return as_line(self.model_dump(exclude_defaults=True).get("blocks", {}))


@functools.lru_cache(maxsize=4)
def parsed_rules(text: str) -> Rules:
    try:
        given = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("task.harmonize must hold the rules here, and not a path") from None
    return Rules.of(given)
