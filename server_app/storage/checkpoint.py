"""All that the server needs in order to go on after a round, in one file."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from conf.errors import BadInputError
from server_app.storage.progress import Progress
from strategies.runtime import state
from task.export import Outcome
from task.files import State, load_state, save_state
from task.models.weights import Weights
from task.predictor import Predictor

if TYPE_CHECKING:  # reading a run must not wait for Flower
    from strategies.base.strategy import Strategy

_STATE, _PARTS, _PREDICTOR, _BEST = "state.", "parts.", "predictor.", "best."
_FINAL = "final."


@dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    weights: Weights
    state: State
    versions: dict[int, int]
    parts: State
    predictor: Predictor | None
    """The global model, if that is not the weights alone."""
    best: Outcome | None
    """The best model on validation, if that is of an earlier round."""
    final: "Checkpoint | None" = None
    """The same after the queries that end a run, if it has any. Rounds never go on from this."""

    @classmethod
    def of(cls, progress: Progress, strategy: "Strategy", best: Outcome | None) -> Self:
        stored, coordinator = state.joined(strategy.state, {}), strategy.coordinator
        return cls(
            progress,
            strategy.weights,
            stored,
            coordinator.versions,
            coordinator.state,
            outcome_of(strategy).predictor,
            None if progress.best_model.get("round") == progress.round else best,
        )

    def outcome(self) -> Outcome:
        return Outcome(self.weights if self.progress.has_global_model else None, self.predictor)

    def best_outcome(self) -> Outcome:
        return self.best or self.outcome()

    def restore(self, strategy: "Strategy") -> None:
        if [*map(len, self.weights)] != [*map(len, strategy.weights)]:
            raise BadInputError("the model has other sizes than when the checkpoint was written")
        strategy.weights, strategy.state = self.weights, state.parted(self.state)[0]
        strategy.coordinator.versions, strategy.coordinator.state = self.versions, self.parts
        strategy.round = self.progress.round

    def save(self, path: Path) -> None:
        save_state(
            path,
            {
                "progress": vars(self.progress),
                "versions": np.array(list(self.versions.items()), dtype=np.int64),
                **self._model(),
                **_above(self.parts, _PARTS),
                **_above(self.best.sections() if self.best else {}, _BEST),
                **_above(self.final._model() if self.final else {}, _FINAL),
            },
        )

    def _model(self) -> State:
        predictor = _above(self.predictor.sections() if self.predictor else {}, _PREDICTOR)
        return self.weights.sections() | _above(self.state, _STATE) | predictor


def outcome_of(strategy: "Strategy") -> Outcome:
    return Outcome.of(strategy.weights, strategy.coordinator.predictor(), strategy.has_global_model)


def load_checkpoint(path: Path) -> Checkpoint | None:
    if not path.exists():
        return None
    stored = load_state(path)
    try:
        return _read(stored)
    except (KeyError, TypeError, ValueError) as error:
        raise BadInputError(f"{path} is damaged: {error}") from None


def _read(stored: State) -> Checkpoint:
    predictor, best, final = (_below(stored, prefix) for prefix in (_PREDICTOR, _BEST, _FINAL))
    return Checkpoint(
        Progress(**stored["progress"]),
        Weights.from_sections(stored),
        _below(stored, _STATE),
        dict(stored["versions"].tolist()),
        _below(stored, _PARTS),
        Predictor.from_sections(predictor) if predictor else None,
        Outcome.from_sections(best) if best else None,
        _read(final | {key: stored[key] for key in ("progress", "versions")}) if final else None,
    )


def _above(values: State, prefix: str) -> State:
    return {prefix + key: value for key, value in values.items()}


def _below(stored: State, prefix: str) -> State:
    return {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}
