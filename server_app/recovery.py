"""What to do when a client's stored state is gone."""

import logging
from collections.abc import Callable
from typing import Any

from conf.errors import RunFailedError
from strategies.base.strategy import Strategy
from strategies.transport.state_store import StateLostError

log = logging.getLogger("undrift")


def surviving_lost_state(
    strategy: Strategy,
    server_round: int,
    attempt: Callable[[], dict[str, Any]],
    before_retry: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Return what `attempt` does, which must change nothing if it meets a lost state."""
    marks: dict[str, Any] = {}
    while True:
        try:
            return attempt() | marks
        except StateLostError as error:
            if strategy.plan.config.faults.lost_state == "stop":
                raise RunFailedError(
                    f"round {server_round}: {error}. Restore it and resume, or resume with "
                    "faults.lost_state=reset to keep the model and restart the algorithm's memory"
                ) from None
            # Clients' own models are in no sum that the others must agree with.
            if strategy.client.is_personal and error.client in strategy.versions:
                log.warning("Round %d: %s. That client starts again", server_round, error)
                del strategy.versions[error.client]
            elif marks and not strategy.versions:
                raise
            else:
                log.warning("Round %d: %s. Restarting the algorithm's memory", server_round, error)
                strategy.forget()
        marks = {"state_reset": True}
        before_retry()
