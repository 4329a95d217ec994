"""The client half of every algorithm. Flower's types and the stored state end here."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar

from conf.errors import BadInputError
from conf.schema import Config
from strategies.base.marks import Marks
from strategies.base.replies import Role
from strategies.parts.attacks import flip_labels
from strategies.parts.uplink import Uplink
from strategies.transport.masking import Masking
from strategies.transport.state_store import StateStore
from strategies.transport.wire import pack, unpack, unpack_config
from task.data.examples import Examples
from task.data.shares import SPLITS
from task.files import Arrays, State
from task.models.weights import Weights
from task.objectives.scoring import Classification
from task.predictor import Predictor
from task.training.sgd import Correction
from task.training.trainer import Trained, Trainer, Turn

GLOBAL = "global."
"""Prefixes the global model's sections, where an evaluation also carries a client's own."""
_OWN_BUFFERS = "own buffers"

Instructions = Mapping[str, Any]
"""The fit config, with arrays as the strategy gave them."""


@dataclass(frozen=True)
class Workbench:
    """What the runtime lends a client for one message."""

    client: int
    config: Config
    roles: Mapping[str, Role]
    trainer: Trainer
    examples: Examples
    store: StateStore
    held_out: Mapping[str, Examples] = field(default_factory=dict)
    """Its own `val` and `test` examples, if it is evaluating."""
    is_silent: bool = False
    """Whether privacy forbids it to send scores."""

    @property
    def seed(self) -> int:
        return self.config.seed


class Client(NumPyClient):
    """Loads the state, trains with the algorithm's correction, reports, and saves the state."""

    is_personal: ClassVar[bool] = False
    """Whether it has a predictor of its own, from `personalise`."""
    adapts_with_correction: ClassVar[bool] = False
    """Whether `personalise` trains as a round does, and not on the plain loss."""
    shares_buffers: ClassVar[bool] = True

    state: State
    """Arrays and scalars kept between rounds. Empty until the client first sets any."""
    received: Arrays
    """The global weights' sections, or the strategy's `download`."""
    turn: Turn

    def __init__(self, bench: Workbench, settings: Any) -> None:
        self.bench, self.settings = bench, settings

    def starting_weights(self, instructions: Instructions) -> Weights:
        return Weights.from_sections(self.received)

    @abstractmethod
    def correction(self, instructions: Instructions) -> Correction:
        """Return what to add to every local gradient."""

    @abstractmethod
    def report(self, start: Weights, trained: Trained, instructions: Instructions) -> Arrays:
        """Return the sections that the strategy's `sends` names, and update `self.state`."""

    def settle(self, received: Arrays) -> None:
        """Update `self.state` from the report as the server will read it, after any codec."""

    def personalise(self, instructions: Instructions) -> Predictor:
        """Return this client's predictor. Changes to `self.state` are not kept."""
        start = self.own_start(instructions)
        if not self.needs_adapting(instructions):
            return Predictor([start])
        correction = self.correction(instructions) if self.adapts_with_correction else None
        return Predictor([self.adapt(start, correction)])

    def needs_adapting(self, instructions: Instructions) -> bool:
        return bool(instructions["is_new"] or self.bench.config.personal.finetune)

    def adapt(self, start: Weights, correction: Correction | None = None) -> Weights:
        """Train for `personal.epochs`."""
        trainer, personal = self.bench.trainer, self.bench.config.personal
        changes = {"epochs": personal.epochs, "steps": None, "schedule": "constant"}
        local = trainer.local.model_copy(update=changes | {"lr": personal.lr or trainer.local.lr})
        correction = correction or Correction()
        return trainer.train(start, self.bench.examples, self.turn, correction, local).weights

    def train(self, start: Weights, correction: Correction | None = None) -> Trained:
        """Train for one round."""
        bench = self.bench
        return bench.trainer.train(start, bench.examples, self.turn, correction or Correction())

    def open(self, parameters: NDArrays, config: Mapping[str, Scalar]) -> Instructions:
        """Take in a message, and load the state that it names."""
        bench, work = self.bench, float(config.get("work", 1))
        self.turn = Turn(bench.seed, int(config["round"]), bench.client, work)
        self.received = unpack(parameters[0])
        self.state = bench.store.load(int(config["state"]))
        return unpack_config(config)

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        instructions, bench = self.open(parameters, config), self.bench
        bench.store.prune(accepted=int(config["state"]), before=self.turn.round)
        if config.get("flip_labels") and isinstance(bench.trainer.scoring, Classification):
            classes = len(bench.trainer.scoring.classes)
            self.bench = replace(bench, examples=flip_labels(bench.examples, classes))

        with np.errstate(over="ignore", invalid="ignore"):  # the server reports divergence
            start = self.own_start(instructions)
            trained = self.train(start, self.correction(instructions))
            report = trained.weights.sections() if self.shares_buffers else {}
            report.pop("trainable", None)
            report |= self.report(start, trained, instructions)
            report |= {"loss": np.array(trained.loss), "examples": np.array(trained.examples)}
            uplink = Uplink(bench.config, bench.roles, self.turn.round, bench.client)
            sent, received = uplink.send(report, self.state)
            self.settle(received)

        if bench.trainer.local.own_buffers and trained.weights.buffers.size:
            self.state[_OWN_BUFFERS] = trained.weights.buffers
        if self.state:
            bench.store.save(self.turn.round, self.state)
        if not bench.config.privacy.secure_aggregation:
            return [pack(sent)], len(bench.examples), {"saved": bool(self.state)}
        weight, limit = int(config["masking_weight"]), float(config["masking_range"])
        masking = Masking(bench.config, bench.roles, start, float(config["masking_examples"]))
        vector = masking.flatten(sent, weight, limit)
        # Flower rounds the vector at random, from NumPy's global generator.
        np.random.seed(self.turn.stream("rounding").integers(2**32))
        return [vector], weight, {"saved": bool(self.state)}

    def evaluate(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[float, int, dict[str, Scalar]]:
        instructions, bench, marks = self.open(parameters, config), self.bench, Marks()
        scoring, splits = bench.trainer.scoring, () if bench.is_silent else SPLITS
        held_out = {split: rows for split in splits if len(rows := bench.held_out[split])}
        outputs, shared = {}, None
        if config["tally"]:
            shared = self._global_predictor(instructions)
            outputs = {split: shared.outputs(bench.trainer, held_out[split]) for split in held_out}
            marks.tallies = dict.fromkeys(SPLITS, scoring.empty())
            marks.tallies |= {s: scoring.tally(held_out[s].labels, outputs[s]) for s in held_out}
        if config["own"] and len(bench.examples):
            with np.errstate(over="ignore", invalid="ignore"):
                own = self.personalise(instructions)
            if not own.is_finite():
                raise BadInputError("its adaptation diverged; lower personal.lr")
            digest = own.sha256()
            if shared is None or digest != shared.sha256():
                outputs = {split: own.outputs(bench.trainer, held_out[split]) for split in held_out}
            for split, rows in held_out.items():
                owners = np.zeros(len(rows), np.int64)
                marks.own[split] = scoring.headlines(rows.labels, outputs[split], owners).item()
            marks.digest = b"" if bench.is_silent else digest
            if config["keep"]:
                bench.store.keep_predictor(self.turn.round, own)
        count = sum(map(len, held_out.values())) if config["tally"] else 0
        # Flower's slot for a loss stays 0: the losses are in the tallies, which pool exactly.
        return 0.0, count, {"tallies": marks.packed()}

    def _global_predictor(self, instructions: Instructions) -> Predictor:
        if not self.is_personal:
            return Predictor([self.own_start(instructions)])
        return Predictor.from_sections(
            {k.removeprefix(GLOBAL): v for k, v in self.received.items() if k.startswith(GLOBAL)}
        )

    def own_start(self, instructions: Instructions) -> Weights:
        """Return `starting_weights`, with the client's own buffers if it keeps any."""
        weights = self.starting_weights(instructions)
        return weights._replace(buffers=self.state.get(_OWN_BUFFERS, weights.buffers))
