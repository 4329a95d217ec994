"""The client half of every algorithm. Flower's types and the stored state end here."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar

from strategies.replies import tally_sections
from strategies.state_store import StateStore
from strategies.wire import pack, unpack
from task.examples import Examples
from task.files import Arrays, State
from task.sgd import Correction
from task.trainer import Trained, Trainer, Turn
from task.weights import Weights

Instructions = Mapping[str, Any]
"""The fit config, with arrays as the strategy gave them."""


@dataclass(frozen=True)
class Workbench:
    """What the runtime lends a client for one message."""

    client: int
    seed: int
    trainer: Trainer
    examples: Examples
    held_out: Mapping[str, Examples]
    """Its own `val` and `test` examples, if it evaluates."""
    classes: int
    store: StateStore


class Client(NumPyClient):
    """Loads the state, trains with the algorithm's correction, reports, and saves the state."""

    state: State
    """Arrays and scalars kept between rounds. Empty until the client first sets any."""
    turn: Turn

    def __init__(self, bench: Workbench, settings: Any) -> None:
        self.bench, self.settings = bench, settings

    @abstractmethod
    def correction(self, instructions: Instructions) -> Correction:
        """Return what to add to every local gradient."""

    @abstractmethod
    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        """Return the sections that the strategy's `sends` names, and update `self.state`."""

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        bench = self.bench
        instructions: dict[str, Any] = {
            key: unpack(value)[key] if isinstance(value, bytes) else value
            for key, value in config.items()
        }
        self.turn = Turn(
            bench.seed, int(config["round"]), bench.client, float(config.get("work", 1))
        )
        self.state = bench.store.load(int(config["state"]))
        bench.store.prune(accepted=int(config["state"]), before=self.turn.round)

        start = Weights.from_sections(unpack(parameters[0]))
        with np.errstate(over="ignore", invalid="ignore"):  # the server reports divergence
            correction = self.correction(instructions)
            trained = bench.trainer.train(start, bench.examples, self.turn, correction)
            sections = trained.weights.sections() | self.report(start, trained, instructions)
        del sections["trainable"]
        sections |= {"loss": np.array(trained.loss), "examples": np.array(trained.examples)}

        if self.state:
            bench.store.save(self.turn.round, self.state)
        return [pack(sections)], len(bench.examples), {"saved": bool(self.state)}

    def evaluate(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[float, int, dict[str, Scalar]]:
        bench = self.bench
        weights = Weights.from_sections(unpack(parameters[0]))
        tallies = {
            split: bench.trainer.evaluate(weights, examples, bench.classes)
            for split, examples in bench.held_out.items()
        }
        return (
            tallies["test"].scores("test").get("test_loss", 0.0),
            sum(map(len, bench.held_out.values())),
            {"tallies": pack(tally_sections(tallies)).tobytes()},
        )
