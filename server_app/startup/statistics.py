"""Learn the label counts and the columns' scaling of sites that keep their data, by queries."""

import numpy as np
from flwr.common import EvaluateIns

from conf.errors import RunFailedError
from conf.schema import Config, schema_of
from server_app.nodes.asking import Asking
from server_app.nodes.federation import Federation
from server_app.nodes.roster import Roster
from strategies.base import queries
from strategies.transport import keys
from strategies.transport.wire import to_parameters
from task.data import features
from task.files import Arrays
from task.objectives.lookup import objective_for
from task.objectives.scoring import made_up_labels


def with_statistics(roster: Roster, federation: Federation, config: Config) -> Roster:
    objective, signature = objective_for(config.task, roster.signature), roster.signature
    labels, by_client = objective.label_counts(made_up_labels(objective)).shape, dict[int, Arrays]()

    def sums(centres: np.ndarray) -> np.ndarray:
        shapes = {"moments": (3, len(centres)), "train": labels, "test": labels}
        query = EvaluateIns(to_parameters({"centres": centres}), {keys.QUERY: queries.STATISTICS})
        federation.regroup()
        asking = Asking(federation, is_masked=False)
        answers = asking.answers(dict.fromkeys(roster.clients, query), shapes)
        for client, why in asking.absences.items():
            raise RunFailedError(f"{roster.who(client)} sent no statistics of its data: {why}")
        by_client.update(answers.by_client)
        return answers.total(shapes)["moments"]

    if schema_of(config.task):
        sums(np.zeros(0))  # for the label counts alone
    else:
        signature = features.with_statistics(signature, sums)
    return roster.model_copy(
        update={
            "signature": signature,
            "label_counts": [_counts(by_client[client], "train") for client in roster.clients],
            "test_label_counts": [_counts(by_client[client], "test") for client in roster.clients],
        }
    )


def _counts(answer: Arrays, split: str) -> list[int]:
    return answer[split].clip(0, 1e12).astype(np.int64).tolist()
