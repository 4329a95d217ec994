"""`undrift describe`: ask every site for summaries, compare them, and write the description."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from conf.errors import BadInputError
from conf.overrides import as_arguments, parse
from conf.schema import Config, Pictures, Table, Task, rules_of, schema_of
from conf.validation import printable
from server_app.muting import muted
from server_app.startup import findings as checks
from strategies.transport.protocol import DataSummary
from task.data.profile import Profile
from task.data.signature import absent_everywhere, key
from task.findings.finding import refuse, rules_file
from undrift.report.page import PAGE
from undrift.studies.backend import Backend, Sites
from undrift.studies.describe.description import Description, LeftOut
from undrift.studies.describe.masked import with_quartiles
from undrift.studies.describe.naming import with_shown_names
from undrift.studies.describe.pooling import pooled
from undrift.studies.describe.writing import DOCUMENT, RULES, as_printed, write_description


@dataclass(frozen=True)
class Described:
    description: Description
    folder: Path
    has_rules: bool

    def __str__(self) -> str:
        lines = [as_printed(self.description)]
        if self.has_rules:
            setting = shlex.quote(printable(f"task.harmonize={self.folder / RULES}"))
            lines.append(
                f"Check the rules, and add {setting}. Name real differences in task.accept."
            )
        return "\n".join([*lines, f"Wrote {PAGE}, table1.csv and {DOCUMENT} in {self.folder}"])


def describe(backend: Backend, arguments: Sequence[str]) -> Described:
    given = backend.for_own_files(parse(arguments)[0])
    config = backend.compose(as_arguments(given), needs_label=False)
    if not config.egress.sums:
        raise BadInputError(
            "a description is exact, so differential privacy allows none; leave out the privacy "
            "settings, or keep only privacy.secure_aggregation=true"
        )
    folder = backend.folder(config.out, "description")
    is_checked = checks.has_findings(config.task) and (
        not backend.is_local or checks.has_real_sites(config)
    )
    build = _masked if config.egress.is_masked else _by_site
    description = build(backend, _unscreened(config), config.task, is_checked)
    rules = [finding for finding in description.findings if not finding.setting]
    more = {RULES: rules_file(rules, rules_of(config.task))} if rules else {}
    write_description(description, folder, more)
    return Described(description, folder, bool(rules))


def _unscreened(config: Config) -> Config:
    """What would stop a run must not stop its description."""
    if (accepted := getattr(config.task, "accept", None)) is None:
        return config
    changes: dict[str, object] = {"accept": [*accepted, "all"]}
    if isinstance(config.task, Table) and config.task.use is None:
        changes["skip_unreadable"] = True
    return config.model_copy(update={"task": config.task.model_copy(update=changes)})


def _survey(backend: Backend, config: Config) -> Sites:
    """The sites may differ in any way, but a column that a setting names must be somewhere."""
    sites = backend.survey(config, is_agreed=False)
    for setting in sorted(set.intersection(*({*s.signature.absent} for s in sites.told.values()))):
        if not setting.startswith("task.positive="):  # which may only be rare
            raise absent_everywhere(setting)
    return sites


def _left_out(told: Mapping[str, DataSummary]) -> dict[str, LeftOut]:
    """A column that one site leaves out would look missing there, so no site's is described."""
    found: dict[str, LeftOut] = {}
    for reason in ("dates", "row_numbers", "unreadable"):
        for site, summary in told.items():
            for title in getattr(summary.signature, reason):
                found.setdefault(key(title), LeftOut(title, reason, [])).sites.append(site)
    return found


def _without(profiles: Mapping[str, Profile], names: Collection[str]) -> dict[str, Profile]:
    return {
        site: replace(own, variables={n: v for n, v in own.variables.items() if n not in names})
        for site, own in profiles.items()
    }


def _ignoring(config: Config, titles: Collection[str]) -> Config:
    if not (titles and isinstance(task := config.task, Table)):
        return config
    changes = {"ignore": [*task.ignore, *titles]}
    if task.use:
        changes = {"use": [title for title in task.use if key(title) not in map(key, titles)]}
    return config.model_copy(update={"task": task.model_copy(update=changes)})


def _by_site(backend: Backend, config: Config, task: Task, is_checked: bool) -> Description:
    sites = _survey(backend, config)
    left_out = _left_out(sites.told)
    profiles = _without(checks.profiles_of(sites.each, sites.told, task, steps=40), left_out)
    found = checks.compared(sites.each, profiles, sites.participants, task) if is_checked else []
    shape = next(iter(sites.told.values())).signature.shape if isinstance(task, Pictures) else ()
    profiles = with_shown_names(profiles, (site.signature for site in sites.told.values()))
    total = pooled(profiles.values())
    small = [name for name in backend.names(config) if name not in profiles]
    return Description(
        profiles, total, len(profiles), found, shape, is_checked, small, [*left_out.values()]
    )


def _masked(backend: Backend, config: Config, task: Task, is_checked: bool) -> Description:
    with muted("undrift"):  # the second survey shows the same notes
        told = _survey(backend, config).told
    left_out = _left_out(told)
    named = _without(checks.profiles_by_names(told, task), left_out)
    found = checks.between(named, task) if is_checked else []
    # A column that the sites code differently has no total, and the sites must agree on a label.
    recoded = [finding for finding in found if finding.kind != "renamed"]
    labels = {*map(key, getattr(task, "labels", ()))}
    unsummed: dict[str, LeftOut] = {}
    for each in recoded:
        if key(each.column) in labels or not isinstance(task, Table):
            refuse(recoded)
        unsummed.setdefault(key(each.column), LeftOut(each.column, "coding", [])).sites.append(
            each.site
        )
    sites = backend.survey(_ignoring(config, [each.column for each in unsummed.values()]))
    total = checks.masked_total(sites.sum, sites.participants, task)
    if is_checked:
        usual = {} if schema_of(task) else total.variables
        found += checks.self_checks(sites.each, usual, sites.participants, task)
    [total] = with_shown_names({"": total}, [sites.signature]).values()
    shape = sites.signature.shape if isinstance(task, Pictures) else ()
    small = [name for name in backend.names(config) if name not in named]
    return Description(
        {},
        with_quartiles(total, sites),
        len(named),
        found,
        shape,
        is_checked,
        small,
        [*(left_out | unsummed).values()],
    )
