"""The client half of every algorithm. Flower's types and the stored state end here."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar

from strategies.replies import SPLITS, tally_sections
from strategies.state_store import StateStore
from strategies.wire import pack, unpack
from task.examples import Examples
from task.files import Arrays, State
from task.sgd import Correction
from task.trainer import Trained, Trainer, Turn
from task.weights import Weights

_OWN_BUFFERS = "own buffers"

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

        start = self._received(parameters)
        with np.errstate(over="ignore", invalid="ignore"):  # the server reports divergence
            correction = self.correction(instructions)
            trained = bench.trainer.train(start, bench.examples, self.turn, correction)
            sections = trained.weights.sections() | self.report(start, trained, instructions)
        del sections["trainable"]
        sections |= {"loss": np.array(trained.loss), "examples": np.array(trained.examples)}

        if bench.trainer.local.own_buffers and trained.weights.buffers.size:
            self.state[_OWN_BUFFERS] = trained.weights.buffers
        if self.state:
            bench.store.save(self.turn.round, self.state)
        return [pack(sections)], len(bench.examples), {"saved": bool(self.state)}

    def evaluate(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[float, int, dict[str, Scalar]]:
        bench = self.bench
        self.state = (
            bench.store.load(int(config["state"])) if bench.trainer.local.own_buffers else {}
        )
        weights = self._received(parameters)
        tallies = {
            split: bench.trainer.evaluate(weights, bench.held_out[split]) for split in SPLITS
        }
        rows = sum(len(bench.held_out[split]) for split in SPLITS)
        # Flower's slot for a loss stays 0: the losses are in the tallies, which pool exactly.
        return 0.0, rows, {"tallies": pack(tally_sections(tallies)).tobytes()}

    def _received(self, parameters: NDArrays) -> Weights:
        weights = Weights.from_sections(unpack(parameters[0]))
        return weights._replace(buffers=self.state.get(_OWN_BUFFERS, weights.buffers))
