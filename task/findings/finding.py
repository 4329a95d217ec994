"""A finding, and the rules file that would mend several."""

import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import yaml

from conf.errors import BadInputError
from conf.schema import Rules, Settings, Steps
from conf.schema.rules import Scale
from conf.validation import counted, printable
from task.data.signature import key

LISTED = 10
Kind = Literal["units", "missing_code", "constant", "label_coding", "coding", "spelling", "renamed"]


class Finding(Settings):
    kind: Kind
    column: str
    why: str
    """It follows the column's name. It quotes no figure, so a site may send it under masking."""
    rule: Steps = Steps()
    setting: str = ""
    """What mends it where no rule can."""
    is_guess: bool = False
    """Whether the data leave the rule open, so that only the site's codebook can confirm it."""
    evidence: str = ""
    site: str = ""

    @property
    def fix(self) -> str:
        return self.setting or _yaml(self.site, self.rule)

    @property
    def message(self) -> str:
        evidence = f" ({self.evidence})" if self.evidence else ""
        guess = ". The rule is a guess: ask the site" if self.is_guess else ""
        return printable(f"site {self.site}: column '{self.column}' {self.why}{evidence}{guess}")


def unaccepted(findings: Iterable[Finding], accepted: Iterable[str]) -> list[Finding]:
    names = {*map(key, accepted)}
    return [f for f in findings if names.isdisjoint(map(key, ["all", f.column, *f.rule.rename]))]


def refuse(findings: Sequence[Finding]) -> None:
    if not findings:
        return
    names = ",".join(dict.fromkeys(finding.column for finding in findings[:LISTED]))
    raise BadInputError(
        f"the sites' files do not seem to mean the same.\n{as_text(findings)}\n"
        "Put the rules in a YAML file, and name it in task.harmonize; `undrift describe` writes "
        f"one. If a difference is real, add {shlex.quote(printable(f'task.accept=[{names}]'))}"
    )


def as_text(findings: Sequence[Finding]) -> str:
    lines = [f"{each.message}\n    {printable(each.fix)}" for each in findings[:LISTED]]
    if len(findings) > LISTED:
        lines.append(f"... and {counted(len(findings) - LISTED, 'more finding')}")
    return "\n".join(lines)


def rules_file(findings: Iterable[Finding], given: Rules) -> str:
    """Return the `given` rules with those of the findings applied after them."""
    blocks, names, guesses = dict(given.blocks), {key(name): name for name in given.blocks}, []
    for finding in findings:
        if not finding.setting:
            site = names.setdefault(key(finding.site), finding.site)
            blocks[site] = _followed_by(blocks.get(site, Steps()), finding.rule)
        if finding.is_guess and not finding.setting:
            guesses.append(f"# A guess, to check with site {finding.site}: {finding.column}")
    lines = [*map(printable, guesses), *(_yaml(site, steps) for site, steps in blocks.items())]
    return "".join(f"{line}\n" for line in lines)


def _followed_by(first: Steps, then: Steps) -> Steps:
    renamed = {key(old): new for old, new in then.rename.items()}
    rename = {old: renamed.pop(key(new), new) for old, new in first.rename.items()}
    rename |= {old: new for old, new in then.rename.items() if key(old) in renamed}
    titles = {key(title): title for title in then.columns}
    titles |= {key(old): titles.get(key(new), new) for old, new in then.rename.items()}
    missing = {titles.get(key(title), title): each for title, each in first.missing.items()}
    recode = {titles.get(key(title), title): each for title, each in first.recode.items()}
    scale = {titles.get(key(title), title): each for title, each in first.scale.items()}
    for title, values in then.missing.items():
        missing[title] = [*dict.fromkeys([*missing.get(title, ()), *values])]
    for title, codes in then.recode.items():
        later = {key(old): new for old, new in codes.items()}
        earlier = {old: later.get(key(new), new) for old, new in recode.get(title, {}).items()}
        taken = {*map(key, earlier)}
        recode[title] = earlier | {old: new for old, new in codes.items() if key(old) not in taken}
    for title, second in then.scale.items():
        before = scale.get(title, Scale())
        scale[title] = Scale(
            times=before.times * second.times, plus=before.plus * second.times + second.plus
        )
    return Steps(rename=rename, missing=missing, recode=recode, scale=scale)


def _yaml(site: str, steps: Steps) -> str:
    """Return one line of a rules file."""
    block = steps.model_dump(exclude_defaults=True)
    for title, scale in block.get("scale", {}).items():
        block["scale"][title] = scale if "plus" in scale else scale.get("times", 1)
    text = yaml.safe_dump(
        _unquoted({site: block}),
        default_flow_style=True,
        width=sys.maxsize,
        allow_unicode=True,
        sort_keys=False,
    )
    return text.strip()[1:-1]


def _unquoted(value: Any) -> Any:
    """A rules file is read as text, so a whole number needs neither quotes nor a point."""
    if isinstance(value, dict):
        return {_unquoted(name): _unquoted(each) for name, each in value.items()}
    if isinstance(value, list):
        return [*map(_unquoted, value)]
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    is_whole = isinstance(value, str) and value.removeprefix("-").isdecimal() and len(value) < 19
    return int(value) if is_whole and str(int(value)) == value else value
