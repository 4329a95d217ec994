"""Which columns the sites have, for a formula's dot and for its errors."""

from collections.abc import Iterable
from dataclasses import replace

from conf.errors import BadInputError
from conf.schema import Config, rules_of, with_path, with_rules_of
from task.data.signature import key
from task.loading.sites import site_paths
from task.readers.locations import find_sources
from task.readers.tables.harmonizing import harmonized
from task.readers.tables.sheet import Reading
from task.readers.tables.sheets import read_sheets
from undrift.studies.backend import Backend


def features(backend: Backend, config: Config) -> list[str]:
    """Return the columns that any site offers, and that no setting gives another role."""
    told = backend.survey(config, is_agreed=False).told.values()
    return _distinct(c.title or c.name for site in told for c in site.signature.columns)


def titles(backend: Backend, config: Config) -> list[str]:
    """Return every column that a formula may name, or none if the sites cannot be read."""
    task = config.task
    try:
        if not backend.is_local:
            every = task.model_copy(update={"use": None, "ignore": []})
            return features(backend, config.model_copy(update={"task": every}))
        if not (task.path or config.site_files):
            return []
        found: list[str] = []
        for name, path in (
            site_paths(config.site_files).items() if config.site_files else [("", None)]
        ):
            own = with_path(with_rules_of(task, name), str(path)) if path else task
            sheets = read_sheets(find_sources(own), Reading.of(own, ()))["train"]
            settings = replace(config.data, task=own, is_site=True)
            found += harmonized(sheets, rules_of(own), config.site_column, settings)[
                0
            ].titles.values()
        return _distinct(found)
    except BadInputError:
        return []


def _distinct(names: Iterable[str]) -> list[str]:
    return [*{key(name): name for name in names}.values()]
