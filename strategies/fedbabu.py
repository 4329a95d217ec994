"""FedBABU (Oh et al., 2022): the random head stays frozen, and clients fine-tune at the end."""

from collections.abc import Mapping
from typing import ClassVar

from strategies.base.client import Client, Instructions
from strategies.fedavg import FedAvg


class FedBabuClient(Client):
    is_personal = True

    def needs_adapting(self, instructions: Instructions) -> bool:
        return True


class FedBabu(FedAvg):
    client = FedBabuClient
    parameter_groups: ClassVar[Mapping[str, str]] = {"head": "frozen"}
