"""A site's own findings, for runs in which its summaries may not leave."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from pydantic import TypeAdapter, ValidationError

from conf.errors import BadInputError
from conf.schema import Settings, UsersData, schema_of
from conf.schema.egress import Egress, Form
from strategies.queries.base import Query, Shapes, Site
from strategies.queries.columns import LENGTH, Columns
from strategies.queries.summaries import exact_profile
from task.data.profile import Variable
from task.data.signature import key
from task.files import Arrays, as_json
from task.findings.codings import COMMON_NAMES
from task.findings.finding import Finding, as_text, unaccepted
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
        total = {name: each.variable() for name, each in self.total.items()}
        found = own_findings(Columns.at(site), site.config.egress, site.min_rows, total)
        found = unaccepted(found, self.accepted)
        if found and site.has_budget:  # whose promise is that nothing else tells of the rows
            named = [finding.model_copy(update={"site": site.name}) for finding in found]
            logging.getLogger("undrift").warning("Not told to the server:\n%s", as_text(named))
            found = []
        found = [finding.model_copy(update={"evidence": ""}) for finding in found]
        while len(text := _FINDINGS.dump_json(found, exclude_defaults=True)) > MOST_BYTES:
            found.pop()
        return {"findings": np.frombuffer(text.ljust(MOST_BYTES), np.uint8)}

    @staticmethod
    def read(answer: Arrays, site: str) -> list[Finding]:
        try:
            found = _FINDINGS.validate_json(
                answer["findings"].clip(0, 255).astype(np.uint8).tobytes()
            )
        except ValidationError:
            raise BadInputError(f"site {site}: its findings are unreadable") from None
        return [finding.model_copy(update={"site": site}) for finding in found]


def own_findings(
    columns: Columns, egress: Egress, min_rows: int, total: Mapping[str, Variable]
) -> list[Finding]:
    task, is_noised = columns.task, not egress.sums
    fewest = max(min_rows, FEWEST_UNDER_NOISE if is_noised else 1)
    own = exact_profile(columns, fewest)
    written = columns.corpus.as_written if schema_of(task) else {}
    variables = {
        name: _without_rare(variable, written.get(name), fewest, is_noised)
        for name, variable in own.variables.items()
        if name != LENGTH and not 0 < variable.filled < fewest
    }
    own = replace(own, variables=variables)
    if not (isinstance(task, UsersData) and task.public):
        return against_total(own, {} if is_noised else total)
    schema = {key(title): facts for title, facts in task.public.columns.items()}
    if task.label_facts:
        schema[key(task.labels[0])] = task.label_facts
    found = against_schema(own, schema, [title for title, rows in written.items() if not rows])
    return [*map(_with_public_names, found)] if is_noised else found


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
