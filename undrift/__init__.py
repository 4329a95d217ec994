"""Federated learning for clients whose data differ. These names are the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from conf.schema import Settings
    from strategies.client import Client
    from strategies.fedavg import FedAvg, FedAvgClient
    from strategies.parts.aggregator import Aggregator
    from strategies.replies import Role
    from strategies.strategy import Strategy
    from task.sgd import Correction
    from undrift.conformance import check_conformance

__all__ = [
    "Aggregator",
    "Client",
    "Correction",
    "FedAvg",
    "FedAvgClient",
    "Role",
    "Settings",
    "Strategy",
    "check_conformance",
]

# Imported on first use, so that `undrift --help` does not wait for PyTorch.
_HOMES = {
    "Aggregator": "strategies.parts.aggregator",
    "Client": "strategies.client",
    "Correction": "task.sgd",
    "FedAvg": "strategies.fedavg",
    "FedAvgClient": "strategies.fedavg",
    "Role": "strategies.replies",
    "Settings": "conf.schema",
    "Strategy": "strategies.strategy",
    "check_conformance": "undrift.conformance",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'undrift' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
