"""Learn the label counts and the columns' scaling of sites that keep their data, by queries."""

from typing import Any

import numpy as np

from conf.schema import Config, schema_of
from server_app.nodes.federation import Federation
from server_app.nodes.participants import Participants
from strategies.base.replies import EVERYONE
from strategies.queries.statistics import Statistics
from strategies.runtime.composition import refuse_too_few_to_mask
from task.data import features
from task.files import Arrays
from task.objectives.lookup import objective_for
from task.objectives.scoring import dummy_labels


def with_statistics(
    participants: Participants, federation: Federation, config: Config
) -> Participants:
    if config.egress.is_masked:
        refuse_too_few_to_mask(len(participants.clients))
    objective, signature = (
        objective_for(config.task, participants.signature),
        participants.signature,
    )
    labels, by_client = objective.label_counts(dummy_labels(objective)).shape, dict[int, Arrays]()
    counts = {"categories": (features.category_total(signature),), "rows": (1,)}

    def sums(centres: np.ndarray) -> Arrays:
        shapes: dict[str, Any] = {"moments": (3, len(centres)), "train": labels, "test": labels}
        shapes |= {} if schema_of(config.task) else counts
        query = Statistics(sizes=shapes, centres=centres)
        if config.egress.is_masked:
            by_client[EVERYONE] = federation.sum(query)
        else:
            by_client.update(federation.each(query))
        return {name: np.sum([own[name] for own in by_client.values()], 0) for name in shapes}

    if schema_of(config.task):
        sums(np.zeros(0))  # for the label counts alone
    else:
        signature = features.with_statistics(signature, sums)
    if EVERYONE in by_client:
        pooled = [_counts(by_client[EVERYONE], split) for split in ("train", "test")]
        return participants.model_copy(update={"signature": signature, "pooled_counts": pooled})
    return participants.model_copy(
        update={
            "signature": signature,
            "label_counts": [
                _counts(by_client[client], "train") for client in participants.clients
            ],
            "test_label_counts": [
                _counts(by_client[client], "test") for client in participants.clients
            ],
        }
    )


def _counts(answer: Arrays, split: str) -> list[int]:
    return answer[split].clip(0, 1e12).astype(np.int64).tolist()
