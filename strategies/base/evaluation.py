"""One evaluation for every strategy: the global model, and each client's own predictor."""

import hashlib
from typing import Any, ClassVar

import flwr.server.strategy
import numpy as np
from flwr.common import EvaluateIns, EvaluateRes, Parameters, Scalar
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy

from strategies.base.client import GLOBAL, Client
from strategies.base.marks import Marks, read_marks
from strategies.base.plan import OwnScores, Plan
from strategies.transport.wire import MalformedError, pack_config, to_parameters
from task.data.shares import SPLITS
from task.files import Arrays
from task.models.weights import Weights
from task.objectives.scoring import personal_scores, split_scores
from task.predictor import Predictor


class Evaluating(flwr.server.strategy.Strategy):
    """What a strategy offers its clients, and how the result is scored."""

    client: ClassVar[type[Client]]
    has_global_model: ClassVar[bool] = True

    plan: Plan
    weights: Weights
    versions: dict[int, int]
    rejected: dict[int, MalformedError]
    is_closing = False
    """Set for a run's last evaluation, in which clients also save their predictors."""

    def instructions(self, server_round: int) -> dict[str, Scalar | np.ndarray]:
        """Return the algorithm's part of the fit config."""
        return {}

    def download(self, server_round: int, client: int) -> Arrays | None:
        """Return what `client`, who may be new, gets in place of the global weights."""
        return None

    def predictor(self) -> Predictor:
        """Return the global model."""
        return Predictor([self.weights])

    @property
    def has_own_models(self) -> bool:
        """Whether clients predict with anything but the global model."""
        config = self.plan.config
        has_own_buffers = config.local.own_buffers and bool(self.weights.buffers.size)
        return self.client.is_personal or config.personal.finetune or has_own_buffers

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        """Score the global model on the server's data, if there are both."""
        self._own: OwnScores = {split: {} for split in SPLITS}
        if self.plan.score is None or not self.has_global_model:
            return None
        scores, own = self.plan.score(self.predictor())
        if not self.has_own_models:
            self._own = {s: {c: v for c, v in own[s].items() if self.plan.rows.get(c)} for s in own}
        return scores.get("test_loss", 0.0), dict(scores)

    def evaluators(self, server_round: int) -> list[int]:
        """Return the clients to ask."""
        plan = self.plan
        if self._wants_tallies:
            return sorted([*plan.rows, *plan.newcomers])
        if not self._is_thorough(server_round):
            return []
        return sorted([*(plan.active if self.has_own_models else ()), *plan.newcomers])

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        proxies = client_manager.all().values()
        return [(p, self.evaluation(server_round, int(p.cid), parameters)) for p in proxies]

    def evaluation(self, server_round: int, client: int, parameters: Parameters) -> EvaluateIns:
        config: dict[str, Scalar] = {
            "round": max(1, server_round),
            "state": self.versions.get(client, 0) if self._needs_state else 0,
            "is_new": client not in self.plan.rows,
            "tally": self._wants_tallies,
            "own": self._wants_own(server_round, client),
            "keep": self.is_closing and (self.has_own_models or client not in self.plan.rows),
        }
        if not self.client.is_personal:
            return EvaluateIns(parameters, config)
        sections = self.download(server_round + 1, client)
        sections = self.weights.sections() if sections is None else dict(sections)
        if self._wants_tallies:
            sections |= {GLOBAL + k: v for k, v in self.predictor().sections().items()}
        config |= pack_config(self.instructions(server_round + 1))
        return EvaluateIns(to_parameters(sections), config)

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        """Return the clients' scores, joined with those that `evaluate` found for them."""
        scoring, self.rejected = self.plan.scoring, {}
        pooled = {split: scoring.empty() for split in SPLITS}
        marked: dict[int, Marks] = {}
        for client, result in sorted({int(proxy.cid): res for proxy, res in results}.items()):
            try:
                marked[client] = read_marks(result, scoring, self._wants_tallies)
            except MalformedError as error:
                self.rejected[client] = error
                continue
            for split, tally in marked[client].tallies.items():
                pooled[split] = {name: pooled[split][name] + tally[name] for name in tally}
        scores = split_scores(scoring, pooled) | self._personal(marked)
        return scores.get("test_loss"), scores

    def _personal(self, marked: dict[int, Marks]) -> dict[str, Any]:
        plan = self.plan
        new: OwnScores = {split: {} for split in SPLITS}
        for client, marks in marked.items():
            for split, score in marks.own.items():
                (self._own if client in plan.rows else new)[split][client] = score
        scores = personal_scores(plan.scoring, self._own)
        for split, prefix in (("val", "val_"), ("test", "")):
            if values := list(new[split].values()):
                scores[f"{prefix}new_client_{plan.scoring.headline}"] = float(np.mean(values))
        if self.is_closing:
            scores["personal_by_client"] = {str(c): v for c, v in sorted(self._own["test"].items())}
            digests = [marks.digest for client, marks in marked.items() if client in plan.rows]
            if not self.has_global_model and any(digests):
                scores["weights_sha256"] = hashlib.sha256(b"".join(digests)).hexdigest()
        return scores

    @property
    def _needs_state(self) -> bool:
        return self.client.is_personal or self.plan.config.local.own_buffers

    @property
    def _wants_tallies(self) -> bool:
        plan = self.plan
        return plan.score is None and self.has_global_model and not plan.config.privacy.is_on

    def _wants_own(self, server_round: int, client: int) -> bool:
        is_free = not self.has_own_models and client in self.plan.rows
        return is_free or self._is_thorough(server_round)

    def _is_thorough(self, server_round: int) -> bool:
        return self.is_closing or server_round % self.plan.config.personal.every == 0
