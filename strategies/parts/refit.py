"""`refit=ridge`: solve the head in closed form, on the features that the body gives.

Skewed labels bias the head far more than the body (Luo et al., 2021; Fanì et al., 2024).

query 1:  clients send the sums of a ridge regression of the Objective's targets on the features
query 2:  clients send their loss under each of the Objective's calibrations of that regression
"""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from conf import schema
from conf.errors import BadInputError
from strategies.base.strategy import Strategy
from strategies.parts import ridge
from strategies.queries.base import Ask
from strategies.queries.ridge import SETTING, CalibrationLosses, RidgeSums
from task.data.signature import Signature
from task.models.groups import Group
from task.models.head import LinearHead
from task.models.probing import probe_forward
from task.models.weights import Weights
from task.predictor import Predictor

log = logging.getLogger("undrift")

MOST_FEATURES, MOST_MASKED_FEATURES = 8192, 4096
MOST_WEIGHTS = 2**25
ENOUGH_HELD_OUT = 500
"""Validation rows to calibrate on. Fewer would give a noisy scale, and flatter their own loss."""
STANDARD_ERROR = 0.5
"""In summed log-likelihood. Without this slack, separable rows would choose an endless scale."""
GENTLE_PENALTY, GENTLE_NORM = 0.01, 5.0
"""A head multiplies the body's gradient by its spectral norm, and an exact one would wreck it."""


class Refit:
    def __init__(self, strategy: Strategy, settings: schema.Ridge) -> None:
        self._strategy, self.settings = strategy, settings
        self._head = LinearHead.of(strategy.plan.trainer.layout, SETTING)
        self.summary: dict[str, Any] = {}

    def refuse_unfit(self, signature: Signature) -> None:
        strategy, head, plan = self._strategy, self._head, self._strategy.plan
        is_masked = plan.config.egress.is_masked
        most = min(
            MOST_MASKED_FEATURES if is_masked else MOST_FEATURES,
            MOST_WEIGHTS // head.layer.out_features,
        )
        if head.width > most:
            raise BadInputError(
                f"{SETTING} sends the products of every two features, and can take {most:,} "
                f"here; this model's head has {head.width:,}"
            )
        if strategy.coordinator.groups.kept.names & head.names:
            raise BadInputError(f"{SETTING} needs a shared head, and each client keeps its own")
        if found := probe_forward(head.layout, signature, plan.objective):
            head.check(plan.objective, *found, head.layout.read())
        personal = plan.config.personal
        adapts = (personal.finetune or personal.new_clients) and not (
            personal.lr or personal.checked
        )
        if adapts and self.is_due("after") and Group.named(head.layout, "body").size():
            log.warning(
                "Fine-tuning under a refitted head can wreck the body at local.lr; set a smaller "
                "personal.lr, or personal.checked=true"
            )

    def is_due(self, moment: str) -> bool:
        is_all = self._strategy.plan.config.rounds == 0 and self._is_gentle
        return self.settings.when in (moment, "both") or (moment == "after" and is_all)

    @property
    def _is_gentle(self) -> bool:
        """Whether a body will train below the head that the rounds start from."""
        moving = self._head.layout.trainable.keys() - self._strategy.coordinator.groups.frozen.names
        return bool(moving - self._head.names)

    def before(self, ask: Ask) -> None:
        strategy = self._strategy
        strategy.weights = self._refitted(strategy.weights, ask, self._is_gentle)
        strategy.state = strategy.initial_state()  # which may hold copies of the model

    def after(self, ask: Ask) -> None:
        """A global model that mixes several networks has each of them refitted."""
        strategy = self._strategy
        weights, mix = strategy.weights, strategy.predictor()
        others = [] if mix.is_only(weights) else [self._refitted(m, ask) for m in mix.models]
        strategy.weights = self._refitted(weights, ask)
        final = replace(mix, models=others) if others else Predictor([strategy.weights])
        strategy.coordinator.final = final

    def _refitted(self, weights: Weights, ask: Ask, is_gentle: bool = False) -> Weights:
        head, objective = self._head, self._strategy.plan.objective
        self._strategy.weights = weights  # which a query is about
        terms = [f"feature {n}" for n in range(head.width)]
        sums = ask.sum(RidgeSums(terms=terms, outputs=objective.outputs))
        solution = ridge.solve(
            sums, self.settings.penalty, head.has_bias, GENTLE_PENALTY * is_gentle
        )
        rows, held_out = map(round, sums["rows"])
        tried = objective.calibrations(solution.means, solution.explained)
        if is_gentle:
            norm = float(torch.linalg.matrix_norm(torch.from_numpy(solution.rows[:-1]), 2))
            tried = [each for each in tried if each[0] * norm <= GENTLE_NORM] or tried[:1]
        scales = np.array([scale for scale, _ in tried], np.float64)
        shifts = np.array([np.zeros(objective.outputs) + s * head.has_bias for _, s in tried])
        best, is_held_out = 0, held_out >= ENOUGH_HELD_OUT
        if len(tried) > 1:
            query = CalibrationLosses(
                regression=solution.rows,
                scales=scales,
                shifts=shifts,
                is_held_out=is_held_out,
                leverage=0.0 if is_held_out else solution.leverage,
            )
            losses = ask.sum(query, partial=True)["losses"]
            best = int(np.argmax(losses <= losses.min() + STANDARD_ERROR))
        self.summary = {"rows": rows, "penalty": solution.penalty, "scale": float(scales[best])}
        log.info(
            "Refitted the head on %s rows of %s features, with penalty %.3g and scale %.3g",
            *(f"{rows:,}", f"{head.width:,}", solution.penalty, scales[best]),
        )
        scaled = solution.rows * scales[best]
        scaled[-1] += shifts[best]
        return head.written(weights, scaled)
