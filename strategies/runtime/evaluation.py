"""One evaluation for every strategy: the global model, and each client's own predictor."""

import functools
import hashlib
import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from flwr.common import EvaluateIns, EvaluateRes, Parameters, Scalar

from conf.schema.egress import Form
from strategies.base.client import Client
from strategies.base.coordination import Coordination
from strategies.base.strategy import Strategy
from strategies.queries import answers as queries
from strategies.runtime import masked_scores
from strategies.runtime.scores_query import GLOBAL, Scores
from strategies.transport import keys
from strategies.transport.state_store import StateStore
from strategies.transport.wire import MalformedError, pack_config
from task.files import Arrays
from task.left_out import UNNAMED, worded_sites
from task.loading.shares import SPLITS
from task.objectives.scoring import (
    OwnScores,
    blank_tally,
    curves_of,
    histograms_of,
    left_out_of,
    needing_every_class,
    personal_scores,
    score_names,
    split_scores,
)

log = logging.getLogger("undrift")

MOST_TALLIED, LEAST_TALLY = 2**26, 2**14
"""Values in all clients' tallies, and what the smallest counts as."""


class Evaluation:
    """The server scores what it can on its own data, and queries the clients for the rest."""

    def __init__(self, strategy: Strategy, coordinator: Coordination) -> None:
        self._strategy, self._coordinator, self._plan = strategy, coordinator, strategy.plan
        plan, client, keeps = self._plan, strategy.client, bool(coordinator.groups.kept)
        self.has_own_models = client.is_personal or plan.config.adapts_clients or keeps
        """Whether clients predict with anything but the global model."""
        self.is_closing = False
        """Set for a run's last evaluation, in which clients also save their predictors."""
        self.rejected: dict[int, MalformedError] = {}
        self._own: OwnScores = {split: {} for split in SPLITS}
        self._sites: dict[str, Any] = {}
        self._is_central = plan.score is not None and not keeps
        form = plan.config.egress.scores(plan.has_real_sites)
        is_withheld = plan.score is None and not form
        self.is_masked = plan.score is None and form is Form.MASKED
        """Whether `scores` gets one result, which is the sum of all sites' answers."""
        self._wants_tallies = strategy.has_global_model and not (self._is_central or is_withheld)
        self._is_instructed = (
            client.is_personal or client.starting_weights is not Client.starting_weights
        )
        """Whether a client needs a round's whole message in order to make its own predictor."""

    def on_server(self) -> dict[str, Any] | None:
        """Begin an evaluation. Score the global model on the server's data, if there are both."""
        plan, self._own, self._sites = self._plan, {split: {} for split in SPLITS}, {}
        if not (plan.score and self._is_central and self._strategy.has_global_model):
            return None
        is_final = self.is_closing and not self.has_own_models
        scores, own = plan.score(
            self._coordinator.predictor(), is_final, is_final and self._fits_sites
        )
        self._sites = scores.pop("sites", {})
        if not self.has_own_models:
            self._own = {s: {c: v for c, v in own[s].items() if plan.rows.get(c)} for s in own}
        return scores

    def evaluators(self, server_round: int) -> list[int]:
        """Return the clients to ask."""
        plan = self._plan
        if self._wants_tallies:
            return sorted([*plan.rows, *plan.newcomers])
        if not self._is_thorough(server_round):
            return []
        return sorted([*(plan.active if self.has_own_models else ()), *plan.newcomers])

    def query(self, server_round: int, client: int, parameters: Parameters) -> EvaluateIns:
        strategy, is_new = self._strategy, client not in self._plan.rows
        is_own = self.has_own_models or is_new
        wants_own = is_own and self._is_thorough(server_round)
        own = "global" if not is_own else "personal" if wants_own else "none"
        query = self.wanted().model_copy(
            update={"own": own, "keeps_own": self.is_closing and is_own}
        )
        config: dict[str, Scalar] = {**self._coordinator.address(server_round, client)}
        config[keys.IS_NEW] = is_new
        sections, is_instructed = None, wants_own and self._is_instructed
        if is_instructed:
            sections = strategy.download(server_round + 1, client)
            config |= pack_config(strategy.instructions(server_round + 1))
        elif not self._coordinator.groups.kept:
            config[keys.VERSION] = 0
        if self._wants_tallies:
            predictor = self._coordinator.predictor()
            if sections is not None or not predictor.is_only(strategy.weights):
                sections = strategy.weights.sections() if sections is None else dict(sections)
                sections |= {GLOBAL + k: v for k, v in predictor.sections().items()}
        sent = parameters if sections is None else self._coordinator.packed(sections)
        return queries.instruction(query, sent, config)

    def wanted(self) -> Scores:
        """Return what all clients' queries share, which fixes the shapes of their answers."""
        has_baseline = self.is_closing and self._plan.score is None
        of_own = self.is_closing and self._fits_sites
        is_tallied = self._wants_tallies or self.is_closing
        return Scores(
            tally=self._tally if is_tallied else {},
            histograms=sorted(histograms_of(self._plan.objective)) if self.is_masked else [],
            names=score_names(self._plan.objective) if of_own and self._plan.score is None else [],
            of_global=self._wants_tallies,
            of_own=of_own,
            constant=self._constant if has_baseline else None,
            is_summed=self.is_masked,
        )

    @functools.cached_property
    def _tally(self) -> dict[str, tuple[int, ...]]:
        return {name: sums.shape for name, sums in blank_tally(self._plan.objective).items()}

    @functools.cached_property
    def _constant(self) -> np.ndarray | None:
        return self._plan.objective.constant(self._plan.label_counts)

    @functools.cached_property
    def _fits_sites(self) -> bool:
        """Whether a whole tally for every client takes a tolerable time and memory."""
        plan = self._plan
        size = sum(map(math.prod, self._tally.values()))
        return max(size, LEAST_TALLY) * (len(plan.rows) + len(plan.newcomers)) <= MOST_TALLIED

    def scores(self, results: Iterable[tuple[int, EvaluateRes]]) -> dict[str, Any]:
        """Return the clients' scores, joined with those that `on_server` found for them."""
        objective, results = self._plan.objective, list(results)
        shapes = self.wanted().shapes() if results else {}
        if self.is_masked and results:
            return self._of_sum(queries.read_answers(results, shapes, self._check_tallies))
        total = {name: np.zeros(shape) for name, shape in shapes.items()}
        answers, partial, self.rejected = {}, (list[str](), list[str]()), {}
        for result in sorted(dict(results).items()):  # one at a time, since tallies are large
            read = queries.read_answers([result], shapes, self._check)
            self.rejected |= read.rejected
            for client, told in read.by_client.items():
                answer = {name: np.nan_to_num(sums) for name, sums in told.items()}
                total = {name: total[name] + answer[name] for name in total}
                answers[client] = {name: answer[name] for name in (*SPLITS, "digest")}
                if own := masked_scores.own_scores(objective, answer):
                    self._sites[self._plan.name_of(client)] = own
                for sites in itertools.compress(partial, answer[masked_scores.PARTIAL]):
                    sites.append(self._plan.name_of(client))
        pooled = _tallies(total)
        scores = split_scores(objective, {s: pooled[s] for s in SPLITS if s in pooled})
        scores |= self._personal(answers) | self._held_back(total)
        return scores | (self._details(pooled, *partial) if self.is_closing else {})

    def _of_sum(self, answers: queries.Answers) -> dict[str, Any]:
        plan, objective = self._plan, self._plan.objective
        if answers.rejected:
            return {}
        [total] = answers.by_client.values()
        partial = ([UNNAMED] * round(count) for count in total[masked_scores.PARTIAL])
        pooled = _tallies(total)
        scores = split_scores(objective, {s: pooled[s] for s in SPLITS if s in pooled})
        scores |= masked_scores.mean_scores(objective, total) | self._held_back(total)
        if not self.is_closing:
            return scores
        for client in sorted(
            [*plan.rows, *plan.newcomers]
        ):  # only simulated ones leave theirs here
            if own := masked_scores.kept_scores(StateStore.of(str(plan.config.out), client)):
                self._sites[plan.name_of(client)] = own
        return scores | {"personal_by_client": {}} | self._details(pooled, *partial)

    def _held_back(self, total: Arrays) -> dict[str, int]:
        slowed, unadapted = map(round, total.get(masked_scores.HELD_BACK, (0, 0)))
        if self.is_closing and slowed + unadapted:
            log.info(
                "Adapting at the full rate failed some clients' checks: %d took a lower rate, "
                "and %d kept the model as it came (personal.checked)",
                *(slowed, unadapted),
            )
        counts = {"personal_slowed": slowed, "personal_unadapted": unadapted}
        return {key: count for key, count in counts.items() if count}

    def _details(
        self, pooled: dict[str, Arrays], thin: Sequence[str], unscored: Sequence[str]
    ) -> dict[str, Any]:
        plan, objective, details = self._plan, self._plan.objective, dict[str, Any]()
        if self._fits_sites:
            details["sites"] = self._sites
        else:
            log.info("There are too many clients to list each one's scores under `sites`")
        if "own" in pooled and (self.has_own_models or plan.score is None):
            details["curves"] = curves_of(objective, pooled["own"])
        if plan.score and self._constant is not None:
            pooled = {"constant": plan.score.of_constant(self._constant)}
        if "constant" in pooled:
            details["constant"] = split_scores(objective, {"test": pooled["constant"]})
        if thin and "constant" in details:  # its other scores would be of fewer rows than a model's
            alike = {f"test_{name}" for name in needing_every_class(objective)}
            details["constant"] = {k: v for k, v in details["constant"].items() if k in alike}
        if left_out := left_out_of(objective, thin, unscored):
            details["left_out"] = left_out
        if thin:
            log.info(
                "A class has too few people among the test rows of %s (policy.min_rows). The "
                "scores that need each class are of the other sites, and so is the baseline",
                worded_sites(thin, 20),
            )
        if unscored:
            log.info(
                "Too few people would be tested at %s (policy.min_rows), so none are",
                worded_sites(unscored, 20),
            )
        return details

    def _check_tallies(self, answer: Arrays) -> None:
        for tally in _tallies(answer).values():
            if tally["rows"] < 0 or not self._plan.objective.is_possible(tally):
                raise MalformedError("impossible counts")

    def _check(self, answer: Arrays) -> None:
        objective = self._plan.objective
        self._check_tallies(answer)
        for score, count in (answer[split] for split in SPLITS):
            if count not in (0, 1) or not objective.is_possible_score(score):
                raise MalformedError("impossible counts")
        if not np.isin(answer[masked_scores.HELD_BACK], (0, 1)).all():
            raise MalformedError("impossible counts")

    def _personal(self, answers: dict[int, Arrays]) -> dict[str, Any]:
        plan = self._plan
        new: OwnScores = {split: {} for split in SPLITS}
        for client, answer in answers.items():
            for split in SPLITS:
                score, is_scored = answer[split].tolist()
                if is_scored:
                    (self._own if client in plan.rows else new)[split][client] = score
        scores = personal_scores(plan.objective, self._own)
        for split, prefix in (("val", "val_"), ("test", "")):
            if values := list(new[split].values()):
                scores[f"{prefix}new_client_{plan.objective.metric}"] = float(np.mean(values))
        if self.is_closing:
            scores["personal_by_client"] = {str(c): v for c, v in sorted(self._own["test"].items())}
            digests = [
                a["digest"] for c, a in answers.items() if c in plan.rows and a["digest"].any()
            ]
            if not self._strategy.has_global_model and digests:
                joined = np.concatenate(digests).astype(np.uint8)
                scores["weights_sha256"] = hashlib.sha256(joined.tobytes()).hexdigest()
        return scores

    def _is_thorough(self, server_round: int) -> bool:
        return self.is_closing or server_round % self._plan.config.personal.every == 0


def _tallies(answer: Arrays) -> dict[str, Arrays]:
    tallies: dict[str, Arrays] = {}
    for key, sums in answer.items():
        split, _, name = key.partition(".")
        if name:
            tallies.setdefault(split, {})[name] = sums
    return tallies
