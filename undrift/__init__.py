"""Federated learning for clients whose data differ. These names are the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from conf.errors import BadInputError, RunFailedError
    from conf.schema import Settings
    from strategies.base.aggregator import Aggregator
    from strategies.base.client import Client
    from strategies.base.replies import Reply, Role
    from strategies.base.strategy import Strategy
    from strategies.fedavg import FedAvg, FedAvgClient
    from strategies.queries.base import Ask, Query, Site
    from strategies.transport.wire import MalformedError
    from task.models.weights import Weights
    from task.objectives.base import Objective
    from task.objectives.classes import Classes
    from task.objectives.labels import Labels
    from task.objectives.numbers import Numbers
    from task.objectives.survival import Survival
    from task.predictor import Predictor
    from task.training.batch import Batch
    from task.training.sgd import Correction
    from task.training.trainer import Trained
    from undrift.api import (
        Choice,
        Description,
        Regression,
        Run,
        Validation,
        choose,
        describe,
        load_run,
        regress,
        run,
        score,
        validate,
    )
    from undrift.conformance import check_conformance
    from undrift.report.comparison import Comparison, compare

__all__ = [
    "Aggregator",
    "Ask",
    "BadInputError",
    "Batch",
    "Choice",
    "Classes",
    "Client",
    "Comparison",
    "Correction",
    "Description",
    "FedAvg",
    "FedAvgClient",
    "Labels",
    "MalformedError",
    "Numbers",
    "Objective",
    "Predictor",
    "Query",
    "Regression",
    "Reply",
    "Role",
    "Run",
    "RunFailedError",
    "Settings",
    "Site",
    "Strategy",
    "Survival",
    "Trained",
    "Validation",
    "Weights",
    "check_conformance",
    "choose",
    "compare",
    "describe",
    "load_run",
    "regress",
    "run",
    "score",
    "validate",
]

# Imported on first use, so that `undrift --help` does not wait for PyTorch.
_HOMES = {
    "Aggregator": "strategies.base.aggregator",
    "Ask": "strategies.queries.base",
    "BadInputError": "conf.errors",
    "Batch": "task.training.batch",
    "Choice": "undrift.api",
    "Classes": "task.objectives.classes",
    "Client": "strategies.base.client",
    "Comparison": "undrift.report.comparison",
    "Correction": "task.training.sgd",
    "Description": "undrift.api",
    "FedAvg": "strategies.fedavg",
    "FedAvgClient": "strategies.fedavg",
    "Labels": "task.objectives.labels",
    "MalformedError": "strategies.transport.wire",
    "Numbers": "task.objectives.numbers",
    "Objective": "task.objectives.base",
    "Predictor": "task.predictor",
    "Query": "strategies.queries.base",
    "Regression": "undrift.api",
    "Reply": "strategies.base.replies",
    "Role": "strategies.base.replies",
    "Run": "undrift.api",
    "RunFailedError": "conf.errors",
    "Settings": "conf.schema",
    "Site": "strategies.queries.base",
    "Strategy": "strategies.base.strategy",
    "Survival": "task.objectives.survival",
    "Trained": "task.training.trainer",
    "Validation": "undrift.api",
    "Weights": "task.models.weights",
    "check_conformance": "undrift.conformance",
    "choose": "undrift.api",
    "compare": "undrift.report.comparison",
    "describe": "undrift.api",
    "load_run": "undrift.api",
    "regress": "undrift.api",
    "run": "undrift.api",
    "score": "undrift.api",
    "validate": "undrift.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'undrift' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
