"""Learn the label counts and the columns' scaling of sites that keep their data, by queries."""

import numpy as np
from flwr.common import EvaluateIns

from conf.errors import RunFailedError
from server_app.nodes.asking import Asking
from server_app.nodes.federation import Federation
from server_app.nodes.roster import Roster
from strategies.base import queries
from strategies.transport import keys
from strategies.transport.wire import to_parameters
from task.data import features
from task.files import Arrays
from task.objectives.base import Objective
from task.objectives.scoring import made_up_labels


def with_statistics(roster: Roster, federation: Federation, objective: Objective) -> Roster:
    signature = roster.signature
    columns = [*signature.columns, *signature.targets]
    labels = objective.label_counts(made_up_labels(objective)).shape
    shapes = {"moments": (3, len(columns)), "train": labels, "test": labels}
    for _ in range(2 if any(column.categories is None for column in columns) else 1):
        centres = to_parameters({"centres": np.array([column.mean for column in columns])})
        query = EvaluateIns(centres, {keys.QUERY: queries.STATISTICS})
        asking = Asking(federation, is_masked=False)
        answers = asking.answers(dict.fromkeys(roster.clients, query), shapes)
        for client, why in asking.absences.items():
            raise RunFailedError(f"client {client} sent no statistics of its data: {why}")
        columns = features.with_moments(columns, answers.total(shapes)["moments"])
    split = len(signature.columns)
    by_client = [answers.by_client[client] for client in roster.clients]
    return roster.model_copy(
        update={
            "signature": signature.model_copy(
                update={"columns": columns[:split], "targets": columns[split:]}
            ),
            "label_counts": [_counts(answer, "train") for answer in by_client],
            "test_label_counts": [_counts(answer, "test") for answer in by_client],
        }
    )


def _counts(answer: Arrays, split: str) -> list[int]:
    return answer[split].clip(0, 1e12).astype(np.int64).tolist()
