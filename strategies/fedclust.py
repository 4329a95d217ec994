"""FedClust (Islam et al., 2024): cluster once by last layers, then FedAvg within each cluster.

In round 1 every client trains and sends its last layer. The server joins them by average linkage
on Euclidean distance, into K clusters. Whoever missed that round goes to the nearest centre.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from strategies.base.client import Instructions
from strategies.base.replies import Reply
from strategies.families.clustered import Choosing, ChoosingClient
from task.files import Arrays, State
from task.models.groups import Group
from task.models.weights import Weights
from task.training.trainer import Trained, Trainer


def _head(trainer: Trainer) -> Group:
    return Group.named(trainer.layout, "head")


class FedClustClient(ChoosingClient):
    def choose(self) -> int:
        if "centres" not in self.received:
            return 0
        turn, self.turn = self.turn, replace(self.turn, round=1, work=1.0)
        update, self.turn = self.train(self.context.trainer.initial).update, turn
        gaps = self.received["centres"] - _head(self.context.trainer).take(update)
        return int(np.square(gaps).sum(1).argmin())

    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        update = trained.update
        if "is_warming_up" in self.received:
            update = _head(self.context.trainer).take(update)
        cluster = self.received.get("cluster", np.array(float(self.cluster)))
        return {"update": update, "cluster": cluster}


class FedClust(Choosing):
    client = FedClustClient

    def initial_state(self) -> State:
        return {"models": self.plan.initial.floats()[None], "members": {}}

    @property
    def _is_warming_up(self) -> bool:
        return "centres" not in self.state

    def cohort(self, server_round: int) -> list[int]:
        return self.plan.active if self._is_warming_up else super().cohort(server_round)

    def size(self, section: str) -> int:
        return _head(self.plan.trainer).size() if self._is_warming_up else super().size(section)

    def download(self, server_round: int, client: int) -> Arrays:
        sections = super().download(server_round, client)
        if self._is_warming_up:
            return sections | {"is_warming_up": np.array(True)}
        if (cluster := self.state["members"].get(str(client))) is None:
            return sections | {"centres": self.state["centres"]}
        return sections | {
            "models": sections["models"][[cluster]],
            "cluster": np.array(cluster * 1.0),
        }

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        if self._is_warming_up:
            self._cluster(replies)
        else:
            super().aggregate(replies)
        self.state["members"] |= self.notes["clusters"]
        return np.zeros(())

    def _cluster(self, replies: Sequence[Reply]) -> None:
        from scipy.cluster.hierarchy import cut_tree, linkage  # slow to import

        heads = np.stack([reply["update"] for reply in replies])
        count, labels = min(self.settings.clusters, len(heads)), np.arange(len(heads))
        if count < len(heads):
            labels = cut_tree(linkage(heads, "average"), count).ravel()
        self.state["centres"] = np.stack([heads[labels == k].mean(0) for k in range(count)])
        self.state["models"] = self.state["models"].repeat(count, 0)
        self.notes["clusters"] = {
            str(r.client): int(k) for r, k in zip(replies, labels, strict=True)
        }
