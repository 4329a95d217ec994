"""FedPer (Arivazhagan et al., 2019): FedAvg on the body. The head stays with the client."""

from collections.abc import Mapping
from typing import ClassVar

from strategies.base.client import Client
from strategies.fedavg import FedAvg


class FedPerClient(Client):
    is_personal = True


class FedPer(FedAvg):
    client: ClassVar[type[Client]] = FedPerClient
    parameter_groups: ClassVar[Mapping[str, str]] = {"head": "kept"}
    has_global_model = False
