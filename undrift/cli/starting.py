"""The commands that show what there is, and start something of your own."""

from typing import Literal

from undrift.cli.listing import list_choices
from undrift.cli.starter import start


def new(group: Literal["strategy", "aggregator"], name: str) -> None:
    """Start a strategy or an aggregator of your own."""
    written = ", ".join(map(str, start(group, name)))
    print(f"Wrote {written}. To try it: undrift run {group}={name}")


def list_() -> None:
    """List the strategies, tasks, models and presets."""
    print(list_choices())
