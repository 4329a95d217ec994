"""What a study is written against: sites that it can query, and train on."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from flwr.serverapp import Grid

from conf.compose import compose_jobs
from conf.defaults import shipped_block
from conf.errors import BadInputError, RunFailedError
from conf.overrides import Overrides, parse
from conf.schema import Config, Table
from conf.validation import listed
from server_app.nodes.federation import Federation
from server_app.nodes.participants import Participants
from server_app.run_loop import Stopper
from server_app.startup.resuming import identity
from server_app.startup.setup import Setup, set_up_new
from server_app.startup.survey import set_up_survey
from server_app.storage.run_folder import RunFolder, new_folder
from strategies.queries.base import Query
from strategies.runtime.coordinator import Coordinator
from strategies.transport.protocol import DataSummary
from task.data.signature import Signature
from task.files import Arrays
from task.models.weights import Weights
from task.predictor import Predictor

Summary = dict[str, Any]
Only = Collection[str] | None
"""The names of the sites that take part, or None for all. They keep their numbers, and so their
random streams, and nothing of the others enters, not even their means."""


class CutOffError(RunFailedError):
    """A site or the server is absent. It says nothing of the run's settings."""


@dataclass(frozen=True)
class Sites:
    """Sites that have joined. They answer until the back end is next used."""

    config: Config
    participants: Participants
    told: Mapping[str, DataSummary]
    """In a survey, by name: each site's own signature, its rows, and its data's fingerprint."""
    weights: Weights | Predictor | None
    """The model that queries are about, unless they are given another."""
    _federation: Callable[[], Federation]
    invited: Sequence[str]
    """The `names`, with those of the sites that sit out for having too few people."""
    has_own_models: bool = False
    """Whether the run leaves each site a predictor of its own."""
    has_shared_model: bool = False
    """Whether it leaves a whole global model, of which no part stays at the sites."""

    @property
    def names(self) -> list[str]:
        return [*self.participants.all_names().values()]

    @property
    def rows(self) -> dict[str, int]:
        """Each site's training rows, which in a survey are all its rows."""
        return dict(zip(self.names, self.participants.rows().values(), strict=True))

    @property
    def signature(self) -> Signature:
        """The columns, categories and labels that all have agreed on. A survey has no scaling."""
        return self.participants.signature

    def sum(
        self,
        query: Query,
        weights: Weights | None = None,
        *,
        masked: bool = False,
        partial: bool = False,
    ) -> Arrays:
        """Return the sum of every site's answer, as `Ask.sum` does."""
        federation = self._federation()
        return federation.sum(query, weights or self.weights, masked=masked, partial=partial)

    def each(self, query: Query, weights: Weights | None = None) -> dict[str, Arrays]:
        """Return every site's answer by its name, with NaN for what it withholds."""
        answers = self._federation().each(query, weights or self.weights)
        names = self.participants.all_names()
        return {names[client]: answer for client, answer in answers.items()}

    def each_own(self, queries: Mapping[str, Query]) -> dict[str, Arrays]:
        """Put to each of these sites its own query. They are of one kind, with one shape."""
        answers = self._federation().each_own(self._by_number(queries))
        return {self.participants.name_of(client): answer for client, answer in answers.items()}

    def sum_own(self, queries: Mapping[str, Query]) -> Arrays:
        """Return the sum of what `each_own` would."""
        return self._federation().sum_own(self._by_number(queries))

    def _by_number(self, queries: Mapping[str, Query]) -> dict[int, Query]:
        return {c: queries[n] for c, n in self.participants.all_names().items() if n in queries}


class Backend(ABC):
    """Local files, or a running federation. `conduct` gives a study one or the other."""

    is_local: ClassVar[bool]
    """Whether the rows are on this machine, so that they may also be pooled."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._uses, self._folders = scratch, 0, dict[str, Path]()
        self._invited: list[str] = []

    def compose(self, arguments: Sequence[str], needs_label: bool = True) -> Config:
        """Return the config of KEY=VALUE arguments. A table may be left without a label."""
        overrides = parse(arguments)[0]
        if "resume" in overrides:
            raise BadInputError("a study takes no resume; to go on, repeat its command")
        config = compose_jobs([overrides := self.adapted(overrides)])[0][1]
        if needs_label or "task.label" in overrides or not isinstance(config.task, Table):
            return config
        is_default = config.task.label == shipped_block("task", "table")["label"]
        return compose_jobs([overrides | {"task.label": None}])[0][1] if is_default else config

    def for_own_files(self, given: Overrides) -> Overrides:
        """Return the settings of a study of every row. The files are tables unless it is said
        otherwise, and one that nothing divides is one site, not simulated clients."""
        keys = {key.lstrip("+") for key in given}
        if self.is_local and keys.isdisjoint({"task.path", "task.sites"}):
            return given
        defaults: Overrides = {} if "experiment" in keys else {"task": "table"}
        if "partition.column" in keys:
            defaults["partition"] = "natural"
        dividing = ("task.sites", "partition", "clients", "experiment")
        if self.is_local and not any(key.startswith(dividing) for key in keys):
            # Whoever asks can read it anyway.
            defaults |= {"clients": 1, "partition": "iid", "policy.min_rows": 1}
        return defaults | given

    def adapted(self, overrides: Overrides) -> Overrides:
        """Return a user's settings with what this back end adds."""
        return overrides

    def command(self, study: str, *words: str) -> str:
        """Return the command that carries out a study on this back end."""
        return shlex.join(["undrift", study, *words])

    def folder(self, out: str | Path | None, label: str) -> Path:
        """Return the study's folder: `out`, or else a new one. It is made when it is written to."""
        if label not in self._folders:  # or else the study is called again, and it is its own
            RunFolder(path := Path(out or new_folder(label))).refuse_if_taken()
            self._folders[label] = path
        return self._folders[label]

    @abstractmethod
    def clients(self, config: Config) -> dict[str, int]:
        """Return each site's number, by its name."""

    def names(self, config: Config) -> list[str]:
        return [*self.clients(config)]

    def survey(self, config: Config, only: Only = None, is_agreed: bool = True) -> Sites:
        """Have the sites join with no model. Queries read every row, as `site.table()`.

        Unless `is_agreed`, the sites' columns and labels may differ in any way, and each site's
        table follows its own signature, which is in `told`.
        """
        grid, config = self._reach(config.model_copy(update={"holdout": False}), only)
        assert config.clients
        federation, participants, told = set_up_survey(grid, config, config.clients, is_agreed)
        names = participants.all_names()
        by_name = {names[client]: summary for client, summary in told.items()}
        return Sites(
            config, participants, by_name, None, self._while_current(federation), self._invited
        )

    def prepare(self, config: Config, only: Only = None, checks_ledger: bool = False) -> Sites:
        """Have the sites join as for round 1. With `init=RUN`, queries are about that model.

        With `checks_ledger`, a site refuses if its lifetime budget has no room for the rounds.
        """
        if config.egress.has_ledger and not checks_ledger:
            config = config.model_copy(update={"rounds": 0})
        (out := self._scratch / str(self._uses)).mkdir(exist_ok=True)
        grid, config = self._reach(config.model_copy(update={"out": str(out)}), only)
        setup = set_up_new(grid, config, config.clients)
        return self._sites_of(setup, setup.trainer.initial)

    def _sites_of(self, setup: Setup, model: Weights | Predictor) -> Sites:
        run, current = setup.run, self._while_current(setup.federation)
        is_personal = Coordinator.of(setup.strategy).evaluation.has_own_models
        strategy = setup.strategy
        is_shared = strategy.has_global_model and not strategy.coordinator.groups.kept.names
        return Sites(
            run.config, run.participants, {}, model, current, self._invited, is_personal, is_shared
        )

    def train(self, config: Config, only: Only = None, stopper: Stopper | None = None) -> Summary:
        """Train into `config.out`, or go on with the run that is there. Return its summary."""
        self._uses += 1
        if (folder := RunFolder(str(config.out))).holds_run():
            stored = folder.read()
            config = config.model_copy(
                update={"resume": config.out, "clients": stored.config.clients}
                if only is None
                else {"resume": config.out}
            )
            self._refuse_other_run(folder, config, only)
        return self._train(config, only, stopper)

    def _refuse_other_run(self, folder: RunFolder, config: Config, only: Only) -> None:
        stored = folder.read()
        counted = config.model_copy(update={"clients": stored.config.clients})
        names = {*stored.participants.all_names().values()}
        if identity(counted) != identity(stored.config) or (only is not None and names != {*only}):
            raise BadInputError(
                f"{folder.path} holds a run with other settings or sites; choose another out"
            )

    def _reach(self, config: Config, only: Only) -> tuple[Grid, Config]:
        """Return a grid of these sites, and the config with their number."""
        self._uses += 1
        clients = self.clients(config)
        for name in {*(only or ())} - clients.keys():
            raise BadInputError(f"there is no site {name}; there are {listed([*clients])}")
        chosen = {name: n for name, n in clients.items() if only is None or name in only}
        self._invited = [*chosen]
        return self._grid(config, chosen), config.model_copy(update={"clients": len(chosen)})

    def _while_current(self, federation: Federation) -> Callable[[], Federation]:
        use = self._uses

        def current() -> Federation:
            if use != self._uses:
                raise RuntimeError("these sites have joined another run since")
            return federation

        return current

    @abstractmethod
    def _grid(self, config: Config, chosen: Mapping[str, int]) -> Grid: ...

    @abstractmethod
    def _train(self, config: Config, only: Only, stopper: Stopper | None) -> Summary: ...
