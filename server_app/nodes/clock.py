"""Virtual time: each simulated client has a lasting speed and bandwidth, drawn from the seed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from strategies.base.strategy import Strategy
from strategies.runtime.coordinator import Coordinator
from task.seeds import stream
from task.training.schedule import examples_seen


def seconds_for(strategy: Strategy, client: int, examples: float, traffic: float) -> float:
    config = strategy.plan.config
    draws = stream(config.seed, "clock", client).standard_normal(2)
    speed, bandwidth = np.exp((config.clock.spread or 0) * draws).tolist()
    return examples / (speed * config.clock.speed) + traffic / (bandwidth * config.clock.bandwidth)


def seconds_of_round(strategy: Strategy, record: Mapping[str, Any]) -> float:
    """Return the time of the slowest client whose reply counted."""
    config, rows, clients = strategy.plan.config, strategy.plan.rows, record["clients"]
    traffic = (record["bytes_up"] + record["bytes_down"]) / len(clients)
    work = dict.fromkeys(record.get("stragglers", ()), config.faults.straggler_work)
    passes = len(Coordinator.of(strategy).askers("between"))

    def examples(client: int) -> int:
        trained = examples_seen(config.local, rows[client], work.get(client, 1))
        return trained * strategy.trains_clients + passes * rows[client]

    return max(seconds_for(strategy, client, examples(client), traffic) for client in clients)
