"""A site's policy: what its operator may set in node.toml."""

from collections.abc import Sequence
from dataclasses import replace

from conf.errors import BadInputError
from conf.schema import (
    Count,
    DataSettings,
    OwnFiles,
    Positive,
    Rules,
    Settings,
    Title,
    Titles,
    rules_of,
)
from conf.schema.policy import MIN_ROWS
from conf.schema.privacy import Delta
from task.data.signature import key


class Policy(Settings):
    """docs/reference/site.md gives each key's meaning."""

    modules: Titles = []  # noqa: RUF012
    pretrained: Titles = []  # noqa: RUF012
    features: Titles = []  # noqa: RUF012
    labels: Titles = []  # noqa: RUF012
    split_by: Titles = []  # noqa: RUF012
    person: Title | None = None
    columns: Titles | None = None
    tasks: Titles = []  # noqa: RUF012
    min_rows: Count = MIN_ROWS
    rows: Count | None = None
    secure_aggregation: bool = False
    min_noise: Positive | None = None
    max_epsilon: Positive | None = None
    delta: Delta = 1e-5
    noised_scores: bool = True

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    @property
    def splitters(self) -> list[str]:
        """The columns that may decide which rows are held out."""
        return [*self.features, *self.split_by, *filter(None, [self.person])]

    def applied_to(self, settings: DataSettings) -> DataSettings:
        """Return the settings of a site at which no other column exists."""
        task, rules = settings.task, rules_of(settings.task)
        if not isinstance(task, OwnFiles):
            return replace(settings, public_rows=self.rows)
        changes: dict[str, object] = {}
        unlisted = None
        if hasattr(task, "id"):
            given = task.id if task.id and among(rules, task.id, self.splitters) else None
            # An unlisted id is read only to refuse the run if it repeats.
            unlisted = None if settings.secret or self.person or given else task.id
            changes["id"] = self.person or given or unlisted
            if self.person and given and not among(rules, given, [self.person]):
                changes["group"] = task.group or given
        task = task.model_copy(update=changes)
        splitting = [getattr(task, "id", None), task.group, task.time, settings.site_column]
        offered = [*self.features, *filter(None, [self.person, unlisted])]
        offered += [name for title in task.labels for name in among(rules, title, self.labels)]
        if not task.labels:  # a survey, which reads an outcome as it does any column
            offered += self.labels
        for title in filter(None, splitting):
            offered += among(rules, title, self.splitters)
        for name in {"ignore", "accept"} & type(task).model_fields.keys():
            kept = [t for t in getattr(task, name) if key(t) == "all" or among(rules, t, offered)]
            task = task.model_copy(update={name: kept})
        return replace(
            settings, task=task, person=self.person, offered=tuple(offered), public_rows=self.rows
        )


def among(rules: Rules, title: str, listed: Sequence[str]) -> list[str]:
    """Return those of the `listed` columns that a run may mean by `title`."""
    sources = {*map(key, rules.sources_of(title))}
    return [name for name in listed if key(name) in sources]


class RefusedError(BadInputError):
    def __init__(self, rule: str, reason: str) -> None:
        super().__init__(f"refused by its rule {rule}: {reason}")
        self.rule = rule


def kept_here(error: BadInputError, told: str) -> BadInputError:
    """Return an error of which the server learns only `told`."""
    discreet = BadInputError(told)
    discreet.add_note(error.with_notes())
    return discreet
