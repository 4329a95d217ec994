"""Tell which kind of Grid a run has."""

from flwr.serverapp import Grid

from conf.schema import Config
from strategies.runtime.lookup import find_strategy
from strategies.runtime.overrides import handles_messages
from strategies.transport.direct import DirectGrid
from strategies.transport.flower import is_in_memory


def is_simulation(grid: Grid) -> bool:
    """Whether the nodes share one pool of workers, so that a few can answer for all."""
    return is_in_memory(grid) or getattr(grid, "is_simulation", False)


def needs_everyone(grid: Grid) -> bool:
    """Whether a run stops for a real site that is absent, as a study's must."""
    return getattr(grid, "needs_everyone", False)


def direct_grid(grid: Grid, config: Config) -> DirectGrid | None:
    """Return the grid if its clients may train without messages. Privacy works on their bytes."""
    needs_messages = not config.egress.is_unrestricted or handles_messages(find_strategy(config)[0])
    return (
        grid if isinstance(grid, DirectGrid) and grid.takes_calls and not needs_messages else None
    )
