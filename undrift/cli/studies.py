"""The commands that ask a question of the sites' data."""

import functools
import time
from pathlib import Path

from undrift.cli import imports
from undrift.cli.arguments import Formula, Margin, Settings, TimeBudget, Trials
from undrift.cli.training import report


def describe(settings: Settings) -> None:
    """Show the sites side by side, and find where their files differ in meaning.

    Example: undrift describe task=table task.sites=hospitals
    """
    describe_on(None, None, settings)


def describe_on(federation: Path | None, sites: str | None, settings: list[str]) -> None:
    imports.load("undrift.engines.running")
    from undrift.studies.conducting import conduct
    from undrift.studies.describe import command

    print(conduct(command.describe, settings, federation, sites))


def choose(
    settings: Settings, budget: TimeBudget = "5m", trials: Trials = None, margin: Margin = None
) -> None:
    """Find the best method for your data, and what each site gains.

    Example: undrift choose task=table task.sites=hospitals task.label=outcome
    """
    choose_on(None, None, settings, budget, trials, margin)


def choose_on(
    federation: Path | None,
    sites: str | None,
    settings: list[str],
    budget: str,
    trials: int | None,
    margin: float | None,
) -> None:
    started = time.monotonic()
    imports.load("undrift.engines.running")
    from undrift.studies.choose import command
    from undrift.studies.choose.schedule import Budget
    from undrift.studies.conducting import conduct

    limit = Budget.of(budget, started)
    study = functools.partial(command.choose, budget=limit, trials=trials, margin=margin)
    report(conduct(study, settings, federation, sites))


def regress(formula: Formula, settings: Settings) -> None:
    """Fit a regression, or Cox's model, to every row of every site.

    Example: undrift regress "died ~ age + sex + log(crp)" task.sites=hospitals
    """
    regress_on(None, None, formula, settings)


def regress_on(
    federation: Path | None, sites: str | None, formula: str, settings: list[str]
) -> None:
    imports.load("undrift.studies.conducting", "undrift.studies.regress.study")
    from undrift.studies.conducting import conduct
    from undrift.studies.regress import study

    conduct(functools.partial(study.regress, formula), settings, federation, sites)


def validate(settings: Settings) -> None:
    """Leave each site out in turn, and score it with the others' model.

    Example: undrift validate task=table task.sites=hospitals task.label=outcome
    """
    validate_on(None, None, settings)


def validate_on(federation: Path | None, sites: str | None, settings: list[str]) -> None:
    imports.load("undrift.engines.running")
    from undrift.studies.conducting import conduct
    from undrift.studies.validate import left_out

    print(conduct(left_out.validate, settings, federation, sites))


def partition(settings: Settings) -> None:
    """Show and plot a split, and train nothing."""
    from conf.compose import compose
    from undrift.studies.describe.partition import show_partition

    show_partition(compose(settings))


def schema(settings: Settings) -> None:
    """Draft a task.schema from data that are public."""
    from conf.compose import compose
    from undrift.studies.schema_draft import draft

    print(draft(compose(settings)), end="")
