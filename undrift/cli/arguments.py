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
Multirun = Annotated[bool, Option("--multirun", "-m", help="Run every combination.")]
