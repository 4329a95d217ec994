"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Settings = Annotated[
    list[str], Argument(metavar="[KEY=VALUE]...", default_factory=list, show_default=False)
]
RunFolder = Annotated[Path, Argument(metavar="RUN")]
"""Name the parameter `folder`: no module is then imported from inside it."""
Federation = Annotated[Path, Argument(metavar="DIR")]
Sites = Annotated[str | None, Option(metavar="A,B", help="Only these sites.  [default: all]")]
Formula = Annotated[str, Argument(help="As in R: 'y ~ age + sex' or 'Surv(days, died) ~ arm'.")]
Multirun = Annotated[bool, Option("--multirun", "-m", help="Run every combination.")]
TimeBudget = Annotated[str, Option(metavar="TIME", help="Such as 90s or 2h.")]
Trials = Annotated[int | None, Option(help="For each method on a split.  [default: 5]")]
Margin = Annotated[float | None, Option(help="The gain too small to matter.  [default: 0.01]")]
