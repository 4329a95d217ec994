"""Real sites' scores of the final model: one noisy histogram of the held-out rows from each."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from conf.errors import BadInputError
from conf.schema import MAX_SITES
from strategies.privacy.accounts import Accounts
from strategies.privacy.intervals import noised_scores
from strategies.queries.answers import NOISED_SCORES, Ask
from task.files import Arrays, as_json
from task.loading.shares import SPLITS
from task.objectives.base import Objective
from task.objectives.scoring import dummy_labels
from task.training.noise import Noise

if TYPE_CHECKING:
    from strategies.base.context import ClientContext


def answer(context: "ClientContext", server_round: int, arguments: Mapping[str, Any]) -> Arrays:
    """A row is in one cell of one split, so all the cells together are one release."""
    noise_source, trainer, places = context.noise_source, context.trainer, int(arguments["places"])
    if not (noise_source and context.start and context.client < places <= MAX_SITES):
        raise BadInputError("the run's privacy settings forbid noised scores")
    sums = {name: np.zeros(shape) for name, shape in _shapes(trainer.objective, places).items()}
    if secret := noise_source.scoring(server_round):
        noise = Noise(secret, noise_source.terms.score_noise or 0)
        for place, split in enumerate(SPLITS):
            if len(rows := context.held_out[split]):
                outputs = np.nan_to_num(trainer.predict(context.start, rows))
                sums[split] += trainer.objective.cells(np.asarray(rows.labels), outputs)
                sums[split] += noise.draw(sums[split].size).numpy().reshape(sums[split].shape)
                sums["rows"][place] = len(rows)
                sums["variance"][place] = (noise_source.terms.score_noise or 0) ** 2
    sums["answered"][context.client], sums["released"][context.client] = (
        1,
        noise_source.count("scores"),
    )
    return sums


def ask_for_scores(ask: Ask, objective: Objective, accounts: Accounts) -> dict[str, Any]:
    places, scores = max(accounts.terms) + 1, dict[str, Any]()
    sums = ask(NOISED_SCORES, _shapes(objective, places), places=places)
    for client in accounts.terms:
        released = max(0, round(sums["released"][client]))
        accounts.hear_of_scores(client, released if sums["answered"][client] > 0.5 else None)
    for split, rows, variance in zip(SPLITS, sums["rows"], sums["variance"], strict=True):
        if rows > 0.5:
            found = noised_scores(objective, sums[split], rows, max(variance, 0) ** 0.5)
            scores |= {f"{split}_{name}": value for name, value in as_json(found).items()}
    return scores


def _shapes(objective: Objective, places: int) -> dict[str, tuple[int, ...]]:
    labels = dummy_labels(objective)
    cells = objective.cells(labels, np.zeros((len(labels), objective.outputs), np.float32)).shape
    each_site = dict.fromkeys(("answered", "released"), (places,))
    each_split = dict.fromkeys(("rows", "variance"), (len(SPLITS),))
    return {**dict.fromkeys(SPLITS, cells), **each_split, **each_site}
