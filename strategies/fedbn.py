"""FedBN (Li et al., 2021): FedAvg, but each client keeps its normalisation layers whole."""

from collections.abc import Mapping
from typing import ClassVar

from strategies.fedavg import FedAvg


class FedBn(FedAvg):
    parameter_groups: ClassVar[Mapping[str, str]] = {"norm": "kept"}
