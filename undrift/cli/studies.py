"""The commands that ask a question of the sites' data."""

import time
from typing import Annotated

from typer import Option

from undrift.cli import imports
from undrift.cli.arguments import Settings
from undrift.cli.training import report


def choose(
    settings: Settings,
    budget: Annotated[str, Option(metavar="TIME", help="Such as 90s or 2h.")] = "5m",
    trials: Annotated[int | None, Option(help="For each method on a split.  [default: 5]")] = None,
    margin: Annotated[
        float | None, Option(help="The gain too small to matter.  [default: 0.01]")
    ] = None,
) -> None:
    """Find the best method for your data, and what each site gains.

    Example: undrift choose task=table task.sites=hospitals task.label=outcome
    """
    started = time.monotonic()
    imports.load("undrift.engines.running")
    from undrift.studies.choose import command

    report(command.choose(settings, command.Budget.of(budget, started), trials, margin))


def partition(settings: Settings) -> None:
    """Show and plot a split, and train nothing."""
    from conf.compose import compose
    from undrift.studies.partition_view import show_partition

    show_partition(compose(settings))


def schema(settings: Settings) -> None:
    """Draft a task.schema from data that are public."""
    from conf.compose import compose
    from undrift.studies.schema_draft import draft

    print(draft(compose(settings)), end="")
