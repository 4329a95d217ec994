"""A round's training under secure aggregation."""

from conf.errors import RunFailedError
from server_app.nodes.federation import Federation
from server_app.nodes.secure_exchange import Instructions, SecureExchange
from server_app.nodes.simulated_faults import SimulatedFaults
from strategies.base.strategy import Strategy
from strategies.privacy.masking import FEWEST_MASKED
from strategies.runtime.coordinator import Coordinator
from strategies.transport import keys


def train_masked(
    strategy: Strategy,
    federation: Federation,
    instructions: Instructions,
    simulated: SimulatedFaults,
    needed: int,
) -> SecureExchange:
    coordinator, server_round = Coordinator.of(strategy), strategy.round
    values = coordinator.chain.describe(coordinator.expected())[keys.MASKED].size
    masked = SecureExchange(federation, values, needed, simulated.stages)
    masked.run(server_round, instructions)
    if not masked.results:
        away = {*strategy.cohort(server_round)} - {int(proxy.cid) for proxy, _ in instructions}
        absences = dict.fromkeys(away, "not connected") | masked.absences | simulated.lost
        raise RunFailedError(
            f"round {server_round}: too few clients stayed for secure aggregation, which needs "
            f"{max(needed, FEWEST_MASKED)} and a majority ({federation.causes(absences)})"
        )
    return masked
