"""Real sites' scores of the final model: one noisy histogram of the held-out rows from each."""

from typing import Any, ClassVar

import numpy as np

from conf.errors import BadInputError
from conf.schema import MAX_SITES
from conf.schema.egress import Egress, Form
from strategies.privacy.accounts import Accounts
from strategies.privacy.intervals import noised_scores
from strategies.queries.base import Ask, Query, Shapes, Site
from task.files import Arrays, as_json
from task.loading.shares import SPLITS
from task.models.weights import Weights
from task.objectives.base import Objective
from task.objectives.scoring import dummy_labels
from task.training.noise import Noise


class NoisedScores(Query):
    """A row is in one cell of one split, so all the cells together are one release."""

    kind: ClassVar[str] = "noised scores"

    cells: tuple[int, ...]
    places: int
    """One for each site, so that a sum tells what each has spent."""

    def shapes(self) -> Shapes:
        each_site = dict.fromkeys(("answered", "released"), self.places)
        each_split = dict.fromkeys(("rows", "variance"), len(SPLITS))
        return {**dict.fromkeys(SPLITS, self.cells), **each_split, **each_site}

    def support_shapes(self) -> Shapes:
        return {}  # the noise hides each row

    def compute(self, site: Site) -> Arrays:
        client, trainer = site.client, site.trainer
        source, place = client.context.noise_source, client.context.client
        if not place < self.places <= MAX_SITES or self.cells != cells_of(trainer.objective):
            raise BadInputError("the query for noised scores does not fit this run")
        sums = {name: np.zeros(shape) for name, shape in self.shapes().items()}
        if secret := source.scoring(client.turn.round):
            noise = Noise(secret, deviation := source.terms.score_noise or 0)
            for n, split in enumerate(SPLITS):
                if told := site.split_sizes[1 + n]:
                    if len(rows := site.held_out[split]):
                        weights = Weights.from_sections(client.received)
                        outputs = np.nan_to_num(trainer.predict(weights, rows))
                        sums[split] += trainer.objective.cells(np.asarray(rows.labels), outputs)
                    sums[split] += noise.draw(sums[split].size).numpy().reshape(self.cells)
                    sums["rows"][n], sums["variance"][n] = told, deviation**2
        sums["answered"][place], sums["released"][place] = 1, source.count("scores")
        return sums

    def describe(self) -> str:
        return "noised scores"

    def form(self, egress: Egress, is_real: bool) -> Form:
        return egress.noised_scores


def ask_for_scores(ask: Ask, objective: Objective, accounts: Accounts) -> dict[str, Any]:
    places, scores = max(accounts.terms) + 1, dict[str, Any]()
    sums = ask.sum(NoisedScores(cells=cells_of(objective), places=places))
    for client in accounts.terms:
        released = max(0, round(sums["released"][client]))
        accounts.hear_of_scores(client, released if sums["answered"][client] > 0.5 else None)
    for split, rows, variance in zip(SPLITS, sums["rows"], sums["variance"], strict=True):
        if rows > 0.5:
            found = noised_scores(objective, sums[split], rows, max(variance, 0) ** 0.5)
            scores |= {f"{split}_{name}": value for name, value in as_json(found).items()}
    return scores


def cells_of(objective: Objective) -> tuple[int, ...]:
    labels = dummy_labels(objective)
    return objective.cells(labels, np.zeros((len(labels), objective.outputs), np.float32)).shape
