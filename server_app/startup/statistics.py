"""Learn the label counts and the columns' scaling of sites that keep their data, by queries."""

import numpy as np
from flwr.common import EvaluateIns

from conf.schema import Config, schema_of
from server_app.nodes.federation import Federation
from server_app.nodes.participants import Participants
from server_app.nodes.query_runner import QueryRunner
from strategies.base.replies import EVERYONE
from strategies.queries import answers as queries
from strategies.runtime.composition import refuse_too_few_to_mask
from strategies.transport import keys
from strategies.transport.wire import to_parameters
from task.data import features
from task.files import Arrays
from task.objectives.lookup import objective_for
from task.objectives.scoring import dummy_labels


def with_statistics(
    participants: Participants, federation: Federation, config: Config
) -> Participants:
    if config.privacy.secure_aggregation:
        refuse_too_few_to_mask(len(participants.clients))
    objective, signature = (
        objective_for(config.task, participants.signature),
        participants.signature,
    )
    labels, by_client = objective.label_counts(dummy_labels(objective)).shape, dict[int, Arrays]()
    counts = {"categories": (features.category_total(signature),), "rows": (1,)}

    def sums(centres: np.ndarray) -> Arrays:
        shapes = {"moments": (3, len(centres)), "train": labels, "test": labels}
        shapes |= {} if schema_of(config.task) else counts
        query = EvaluateIns(to_parameters({"centres": centres}), {keys.QUERY: queries.STATISTICS})
        asking = QueryRunner(federation, config.privacy.secure_aggregation)
        answers = asking.from_everyone(query, shapes, "statistics of its data")
        by_client.update(answers.by_client)
        return answers.total(shapes)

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
