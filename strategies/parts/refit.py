"""`refit=ridge`: solve the head in closed form, on the features that the body gives.

Skewed labels bias the head far more than the body (Luo et al., 2021; Fanì et al., 2024).

query 1:  clients send the sums of a ridge regression of the Objective's targets on the features
query 2:  clients send their loss under each of the Objective's calibrations of that regression
"""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from conf import schema
from conf.errors import BadInputError
from strategies.base.context import ClientContext
from strategies.parts import ridge
from strategies.queries.answers import Ask
from strategies.transport.keys import PREFIX
from task.data.examples import Examples
from task.data.signature import Signature
from task.files import Arrays
from task.models.groups import Group
from task.models.head import LinearHead
from task.models.probing import probe_forward
from task.models.weights import Weights
from task.objectives.base import Objective
from task.predictor import Predictor
from task.training.batch import Batch

if TYPE_CHECKING:
    from strategies.base.strategy import Strategy

log = logging.getLogger("undrift")

SETTING = "refit=ridge"
QUESTIONS = SUMS, LOSSES = f"{PREFIX}refit sums", f"{PREFIX}refit losses"
MOST_FEATURES, MOST_MASKED_FEATURES = 8192, 4096
MOST_WEIGHTS = 2**25
ENOUGH_HELD_OUT = 500
"""Validation rows to calibrate on. Fewer would give a noisy scale, and flatter their own loss."""
STANDARD_ERROR = 0.5
"""In summed log-likelihood. Without this slack, separable rows would choose an endless scale."""
GENTLE_PENALTY, GENTLE_NORM = 0.01, 5.0
"""A head multiplies the body's gradient by its spectral norm, and an exact one would wreck it."""


class Refit:
    """The server's half."""

    def __init__(self, strategy: "Strategy", settings: schema.Ridge) -> None:
        self._strategy, self.settings = strategy, settings
        self._head = LinearHead.of(strategy.plan.trainer.layout, SETTING)
        self.figures: dict[str, Any] = {}

    def refuse_unfit(self, signature: Signature) -> None:
        strategy, head, plan = self._strategy, self._head, self._strategy.plan
        is_masked = plan.config.privacy.secure_aggregation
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
        sums = ask(SUMS, ridge.shapes(head.width, objective.outputs) | {"rows": 2})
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
            losses = ask(
                LOSSES,
                {"losses": len(tried)},
                regression=solution.rows,
                scales=scales,
                shifts=shifts,
                is_held_out=is_held_out,
                leverage=0.0 if is_held_out else solution.leverage,
            )["losses"]
            best = int(np.argmax(losses <= losses.min() + STANDARD_ERROR))
        self.figures = {"rows": rows, "penalty": solution.penalty, "scale": float(scales[best])}
        log.info(
            "Refitted the head on %s rows of %s features, with penalty %.3g and scale %.3g",
            *(f"{rows:,}", f"{head.width:,}", solution.penalty, scales[best]),
        )
        scaled = solution.rows * scales[best]
        scaled[-1] += shifts[best]
        return head.written(weights, scaled)


def answer(context: ClientContext, question: str, arguments: Mapping[str, Any]) -> Arrays:
    """The client's half."""
    objective, head = context.trainer.objective, LinearHead.of(context.trainer.layout, SETTING)
    held_out = context.held_out.get("val")
    if question == SUMS:
        batches = (_rows(batch, objective) for batch in _batches(context, head, context.examples))
        sums = ridge.sums_of(batches, head.width, objective.outputs)
        return sums | {"rows": np.array([len(context.examples), len(held_out or ())])}
    regression, scales, shifts = (
        torch.tensor(arguments[name]) for name in ("regression", "scales", "shifts")
    )
    losses, leverage = np.zeros(len(scales)), arguments["leverage"]
    for batch in _batches(
        context, head, held_out if arguments["is_held_out"] else context.examples
    ):
        features, targets, _ = _rows(batch, objective)
        # What the regression would give a row that it had not seen.
        fitted = (features @ regression[:-1] + regression[-1] - leverage * targets) / (1 - leverage)
        for n, (scale, shift) in enumerate(zip(scales, shifts, strict=True)):
            outputs = (scale * fitted + shift).to(batch.outputs).view_as(batch.outputs)
            losses[n] += len(batch.labels) * float(objective.loss(outputs, batch.labels))
    return {"losses": losses}


def _batches(
    context: ClientContext, head: LinearHead, examples: Examples | None
) -> Iterator[Batch]:
    assert context.start
    for n, batch in enumerate(context.trainer.batches(context.start, examples) if examples else ()):
        if not n:  # the server could not, if the model rejects made-up examples
            head.check(context.trainer.objective, batch.outputs, batch.features, context.start)
        yield batch


def _rows(batch: Batch, objective: Objective) -> ridge.Rows:
    """Where the outputs are a sequence, each of its places is a row."""

    def flat(values: Tensor, width: int) -> Tensor:
        return values.reshape(-1, width).cpu().double()

    targets = flat(objective.regression_targets(batch.labels), objective.outputs)
    weights = objective.row_weights(batch.labels)
    return (
        flat(batch.features, batch.features.shape[-1]),
        targets,
        targets.new_ones(len(targets)) if weights is None else flat(weights, 1)[:, 0],
    )
