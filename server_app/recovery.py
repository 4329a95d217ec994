"""What to do when a client's stored state is gone."""

import logging
from collections.abc import Callable
from typing import Any

from conf.errors import RunFailedError
from strategies.base.replies import Role
from strategies.base.strategy import Strategy
from strategies.runtime.coordinator import Coordinator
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
            if _states_stand_alone(strategy) and error.client in strategy.versions:
                log.warning("Round %d: %s. That client starts again", server_round, error)
                del strategy.versions[error.client]
            elif marks and not strategy.versions:
                raise
            else:
                log.warning("Round %d: %s. Restarting the algorithm's memory", server_round, error)
                Coordinator.of(strategy).forget()
        marks = {"state_reset": True}
        before_retry()


def _states_stand_alone(strategy: Strategy) -> bool:
    """Whether clients hold only models of their own, and no term of a sum that the server keeps."""
    has_own_models = strategy.client.is_personal or bool(strategy.coordinator.groups.kept.size())
    return has_own_models and Role.VARIATE not in strategy.sends.values()
