"""A site's own findings, for runs in which its summaries may not leave."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from pydantic import TypeAdapter, ValidationError

from conf.errors import BadInputError
from conf.schema import Facts, Settings, UsersData
from conf.schema.egress import Egress, Form
from strategies.queries.base import Query, Shapes, Site
from strategies.queries.columns import LENGTH, Columns
from strategies.queries.summaries import exact_profile
from task.data.profile import Variable
from task.data.signature import key
from task.files import Arrays, as_json
from task.findings.codings import COMMON_NAMES
from task.findings.finding import Finding, unaccepted
from task.findings.self_check import against_schema, against_total

MOST_BYTES = 8192
FEWEST_UNDER_NOISE = 10
_FINDINGS = TypeAdapter(list[Finding])


class Total(Settings):
    """One column's training rows at all sites together. None is withheld."""

    filled: float
    mean: float | None
    sd: float | None
    counts: dict[str, float | None] | None

    @classmethod
    def of(cls, variable: Variable) -> Self:
        return cls(**as_json({name: getattr(variable, name) for name in cls.model_fields}))

    def variable(self) -> Variable:
        counts = None if self.counts is None else {n: _or_nan(c) for n, c in self.counts.items()}
        mean, sd = _or_nan(self.mean), _or_nan(self.sd)
        return Variable("", filled=self.filled, counts=counts, mean=mean, sd=sd)


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value


class SelfCheck(Query):
    """The answer is the bytes of a JSON list, which is empty unless something is wrong."""

    kind: ClassVar[str] = "findings"
    is_never_masked: ClassVar[bool] = True

    total: dict[str, Total]
    accepted: list[str]

    @classmethod
    def against(cls, total: Mapping[str, Variable], accepted: list[str]) -> Self:
        known = {name: Total.of(each) for name, each in total.items() if each.filled > 0}
        return cls(total=known, accepted=accepted)

    def shapes(self) -> Shapes:
        return {"findings": MOST_BYTES}

    def support_shapes(self) -> Shapes:
        return {}  # a finding names only values that enough people share

    def describe(self) -> str:
        return "the columns that it seems to write differently, if any"

    def form(self, egress: Egress, is_real: bool) -> Form:
        return Form.PLAIN

    def compute(self, site: Site) -> Arrays:
        found = [finding.model_copy(update={"evidence": ""}) for finding in self._findings(site)]
        while len(text := _FINDINGS.dump_json(found, exclude_defaults=True)) > MOST_BYTES:
            found.pop()
        return {"findings": np.frombuffer(text.ljust(MOST_BYTES), np.uint8)}

    def _findings(self, site: Site) -> list[Finding]:
        task, is_noised = site.config.task, site.config.egress.updates != "exact"
        fewest = max(site.min_rows, FEWEST_UNDER_NOISE if is_noised else 1)
        columns = Columns.at(site)
        own = exact_profile(columns, fewest)
        written = columns.corpus.as_written
        has_schema = isinstance(task, UsersData) and task.public
        variables = {
            name: _without_rare(v, written.get(name) if has_schema else None, fewest, is_noised)
            for name, v in own.variables.items()
            if name != LENGTH and v.filled not in range(1, fewest)
        }
        own = replace(own, variables=variables)
        if not (isinstance(task, UsersData) and task.public):
            found = against_total(own, {name: t.variable() for name, t in self.total.items()})
        else:
            schema: dict[str, Facts] = {key(t): facts for t, facts in task.public.columns.items()}
            if task.label_facts:
                schema[key(task.labels[0])] = task.label_facts
            found = against_schema(own, schema, [t for t, rows in written.items() if not rows])
            found = [*map(_with_public_names, found)] if is_noised else found
        return unaccepted(found, self.accepted)

    @staticmethod
    def read(answer: Arrays, site: str) -> list[Finding]:
        try:
            found = _FINDINGS.validate_json(
                answer["findings"].clip(0, 255).astype(np.uint8).tobytes()
            )
        except ValidationError:
            raise BadInputError(f"site {site}: its findings are unreadable") from None
        return [finding.model_copy(update={"site": site}) for finding in found]


def _without_rare(
    variable: Variable, written: Mapping[str, int] | None, fewest: int, is_noised: bool
) -> Variable:
    """A rare code for a missing value is told without its count, but not under noise."""
    codes = {
        code: rows if rows >= fewest else math.nan
        for code, rows in variable.codes.items()
        if rows >= fewest or not is_noised
    }
    if variable.counts is None:
        return replace(variable, codes=codes)
    if not written:
        return replace(variable, counts={n: c for n, c in variable.counts.items() if c >= fewest})
    counts = {name: float(rows) for name, rows in written.items() if rows >= fewest}
    return replace(variable, counts=counts, filled=sum(written.values()), events=())


def _with_public_names(finding: Finding) -> Finding:
    """Under noise, only a name that anyone could guess leaves. The site's log has the others."""
    olds = [old for codes in finding.rule.recode.values() for old in codes]
    if {*map(key, olds)} <= COMMON_NAMES:
        return finding
    why = "has values that task.schema does not list; its log names one. Write a recode rule"
    setting = f"task.ignore=[{finding.column}]"
    return Finding(kind=finding.kind, column=finding.column, why=why, setting=setting)
