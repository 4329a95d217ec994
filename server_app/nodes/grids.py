"""Tell which kind of Grid a run has."""

import sys
from typing import TYPE_CHECKING, TypeGuard

from flwr.serverapp import Grid

from conf.schema import Config
from strategies.runtime.lookup import find_strategy
from strategies.transport.direct import DirectGrid

if TYPE_CHECKING:
    from flwr.superlink.grid import HttpGrid


def is_simulation(grid: Grid) -> bool:
    """Whether the nodes share one pool of workers, so that a few can answer for all."""
    return _is_flowers(grid, "InMemoryGrid") or getattr(grid, "is_simulation", False)


def direct_grid(grid: Grid, config: Config) -> DirectGrid | None:
    """Return the grid if its clients may train without messages. Privacy works on their bytes."""
    needs_messages = config.privacy.is_on or find_strategy(config)[0].handles_messages()
    return (
        grid if isinstance(grid, DirectGrid) and grid.takes_calls and not needs_messages else None
    )


def is_remote(grid: Grid) -> TypeGuard["HttpGrid"]:
    return _is_flowers(grid, "HttpGrid")


def _is_flowers(grid: Grid, kind: str) -> bool:
    # Importing Flower's grids takes half a second, and none can exist until that is done.
    module = sys.modules.get("flwr.superlink.grid")
    return module is not None and isinstance(grid, getattr(module, kind))
