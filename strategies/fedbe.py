"""FedBE (Chen and Chao, 2021): the server distils an ensemble into the average model.

The teachers are the clients' models, their average, and draws from a diagonal Gaussian fitted to
them. The student learns their mean prediction on unlabelled examples, and its steps are averaged.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from conf import schema
from conf.errors import BadInputError
from strategies.base.plan import Plan
from strategies.base.replies import Reply
from strategies.fedavg import FedAvg
from task.models.weights import Weights
from task.objectives.lookup import require
from task.seeds import stream
from task.training.schedule import step_count
from task.training.sgd import Correction
from task.training.stepping import EpochMeans
from task.training.trainer import Turn
from task.vectors import weighted_sum


class FedBe(FedAvg):
    class Settings(schema.Settings):
        server_data: str | None
        """A file of unlabelled examples for the server to distil on. With null it uses the
        validation set's inputs."""
        draws: Annotated[int, Field(ge=0, le=10_000)]
        """Extra teachers, drawn from a Gaussian fitted to the clients' models."""
        epochs: Annotated[int, Field(ge=0, le=10**6)]
        """Epochs of distillation in each round. With 0 this is FedAvg."""
        batch_size: schema.Count
        """The batch size of the distillation."""
        lr: schema.Positive
        """The learning rate of the distillation."""

        def without_effect(self) -> dict[str, str]:
            unused = () if self.epochs else ("draws", "batch_size", "lr")
            return {f"strategy.{key}": "with strategy.epochs=0" for key in unused}

    @classmethod
    def refuse(cls, config: schema.Config, settings: Any) -> None:
        require(config.task, "soft_labels", "strategy=fedbe", "labels to distil from")

    def __init__(self, plan: Plan, settings: Any) -> None:
        super().__init__(plan, settings)
        if not (examples := plan.server_examples(settings.server_data)):
            raise BadInputError(
                "strategy=fedbe needs unlabelled examples on the server: give "
                "strategy.server_data=FILE, or where one data set is split, raise task.validation"
            )
        self._examples = examples

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        step, settings, trainer = super().aggregate(replies), self.settings, self.plan.trainer
        if not settings.epochs:
            return step
        average = self.weights._replace(trainable=self._moved(step))
        if average.buffers.size:
            average = average._replace(buffers=self.merge_buffers(replies).astype(np.float32))
        outputs = (trainer.predict(t, self._examples) for t in self._teachers(replies, average))
        targets = np.mean([*map(trainer.objective.soft_labels, outputs)], axis=0)

        changes = settings.model_dump(include={"epochs", "batch_size", "lr"})
        local = trainer.local.model_copy(
            update=changes
            | {"steps": None, "batch_share": None, "accumulate": 1, "schedule": "constant"}
        )
        iterates = EpochMeans(step_count(local, len(targets)))
        turn, examples = (
            Turn(self.plan.seed, self.round, 0),
            replace(self._examples, labels=targets),
        )
        trainer.train(average, examples, turn, Correction(step=iterates), local)
        return iterates.means()[0] - self.weights.trainable

    def _teachers(self, replies: Sequence[Reply], average: Weights) -> Iterator[Weights]:
        yield average
        for reply in replies:
            buffers = reply.sections.get("buffers", average.buffers)
            yield Weights(self._moved(reply["update"]), buffers, average.counters)
        squares = ((self._moved(reply["update"]) - average.trainable) ** 2 for reply in replies)
        deviation = np.sqrt(weighted_sum(squares, [reply.cohort_share for reply in replies]))
        random = stream(self.plan.seed, "teachers", self.round)
        for _ in range(self.settings.draws):
            draw = random.normal(average.trainable, deviation)
            yield average._replace(trainable=draw.astype(np.float32))

    def _moved(self, step: np.ndarray) -> np.ndarray:
        return np.asarray(self.weights.trainable + step, np.float32)
