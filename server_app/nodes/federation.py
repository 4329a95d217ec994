"""The clients of a run as they come and go, and the messages to them."""

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Error, MessageType, RecordDict
from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes
from flwr.server import SimpleClientManager
from flwr.serverapp import Grid

from conf.errors import SITE_ABSENT, BadInputError, OtherDataError, RunFailedError
from conf.schema import Config
from conf.validation import listed
from server_app.nodes import discovery
from server_app.nodes.exchange import exchange, reason
from server_app.nodes.grids import direct_grid, is_simulation, needs_everyone
from server_app.nodes.messenger import MOST_RESENDS, Absences, Result
from server_app.nodes.participants import Participants
from server_app.nodes.pending_fits import PendingFits
from server_app.nodes.query_runner import Audience, QueryRunner
from strategies.privacy.noise_source import OverBudgetError
from strategies.queries.answers import instruction
from strategies.queries.base import Query
from strategies.runtime.scores_query import GLOBAL
from strategies.transport.direct import Call, DirectGrid
from strategies.transport.flower import ClientProxy, ErrorCode, GridClientProxy, compat
from strategies.transport.protocol import (
    KEYS_LOST,
    Close,
    Introduction,
    Invitation,
    Join,
    Refusal,
    Spending,
    Survey,
    own_code,
)
from strategies.transport.state_store import StateLostError, StateStore
from strategies.transport.wire import pack_array, to_parameters
from task.export import INITIAL, Outcome
from task.files import Arrays
from task.models.weights import Weights
from task.predictor import Predictor

log = logging.getLogger("undrift")

DEPARTURES = (ErrorCode.NODE_UNAVAILABLE, ErrorCode.MESSAGE_UNAVAILABLE)


class Federation(SimpleClientManager):
    """Holds a proxy for each client that is connected and has joined, under its partition id."""

    def __init__(
        self,
        grid: Grid,
        config: Config,
        participants: Participants,
        run_id: str,
        awaits_names: bool = False,
        survey: Survey = None,
    ) -> None:
        super().__init__()
        self._awaits_names, self._survey = awaits_names, survey
        self._grid, self._config, self._run_id = grid, config, run_id
        self._places = {client: place for place, client in enumerate(participants.clients)}
        self._sites = set(participants.sites)
        self._participants, self._join = participants, self._join_for(participants)
        self._strangers: set[int] = set()
        self._given_up: set[int] = set()
        """Sites that did not return in time, and that nothing waits for until they do."""
        self._all_answer, self._needs_everyone = True, needs_everyone(grid)
        self._is_simulation, self._direct = is_simulation(grid), direct_grid(grid, config)
        self._unjoined: set[str] = set()
        """Simulated clients whose next message must carry their invitation."""
        self.pending_fits = PendingFits(grid, config.faults.timeout)
        self.spending: dict[int, Spending] = {}
        """What each site's ledger held for this run when the site last joined or closed."""
        self.checked_queries: dict[bytes, Arrays | None] = {}
        self.masked_unasked: set[str] = set()

    def sum(
        self,
        query: Query,
        weights: Weights | Predictor | None = None,
        *,
        masked: bool = False,
        partial: bool = False,
    ) -> Arrays:
        """Return the sum of every client's answer, as `Ask.sum` does."""
        return QueryRunner(self, self._config).sum(query, self._audience(weights), masked, partial)

    def each(self, query: Query, weights: Weights | Predictor | None = None) -> dict[int, Arrays]:
        """Return every client's answer, with NaN for what it withholds."""
        return QueryRunner(self, self._config).each(query, self._audience(weights))

    def each_own(self, queries: Mapping[int, Query]) -> dict[int, Arrays]:
        """Put to each of these clients its own query. They are of one kind, with one shape."""
        return QueryRunner(self, self._config).each(*self._addressed(queries))

    def sum_own(self, queries: Mapping[int, Query]) -> Arrays:
        """Return the sum of what `each_own` would."""
        return QueryRunner(self, self._config).sum(*self._addressed(queries), partial=True)

    def _addressed(self, queries: Mapping[int, Query]) -> tuple[Query, Audience]:
        self.regroup()
        audience = Audience(
            [*queries], len(queries), None, lambda c: instruction(queries[c]).config
        )
        return next(iter(queries.values())), audience

    def _audience(self, weights: Weights | Predictor | None) -> Audience:
        self.regroup()
        sections = weights.sections() if weights else {}
        if isinstance(weights, Predictor):
            sections = {GLOBAL + name: array for name, array in sections.items()}
        model = to_parameters(sections) if weights else None
        return Audience(self.everyone, len(self.everyone), model)

    @property
    def has_thresholds(self) -> bool:
        is_limited = bool(self._sites) or self._config.policy.min_rows > 1
        return is_limited and bool(self._participants.site_fingerprints)

    @property
    def is_simulated(self) -> bool:
        return not self._sites

    @property
    def everyone(self) -> list[int]:
        return self._participants.clients

    def who(self, client: int) -> str:
        return self._participants.who(client)

    def causes(self, absences: Absences) -> str:
        """Word the first few for a message."""
        return "; ".join(f"{self.who(c)}: {why}" for c, why in sorted(absences.items())[:5])

    def admit(self, introductions: Mapping[int, Introduction]) -> None:
        """Let these nodes join, or raise what is wrong with one."""
        for who in introductions.values():
            self._refuse_changed(who)
        are_alike = self._is_simulation and not self._participants.site_fingerprints
        most = discovery.sample_size(self._config) if are_alike else None
        asked = list(introductions)[:most]
        joins = {node: self._join_record(introductions[node].client) for node in asked}
        patience = discovery.patience(self._config)
        answers, errors = exchange(self._grid, joins, MessageType.QUERY, patience)
        for node, error in errors.items():
            if error.code not in discovery.ABSENCES:
                raise BadInputError(discovery.describe(node, error))
        run_id = self._grid.run.run_id
        for node in introductions if self._is_simulation else answers:
            proxy = GridClientProxy(node, self._grid, run_id)
            proxy.cid = str(introductions[node].client)
            self.clients[proxy.cid] = proxy
            if node not in answers:
                self._unjoined.add(proxy.cid)
            else:
                self._note_spending(introductions[node].client, answers[node])

    def _note_spending(self, client: int, answer: RecordDict) -> None:
        with contextlib.suppress(KeyError, ValueError):  # only private sites send any
            self.spending[client] = Spending.from_record(answer)

    def revise(self, participants: Participants, introductions: Mapping[int, Introduction]) -> None:
        """Have these nodes join again, if their scaling or class weights have changed."""
        before, self._participants, self._join = (
            self._join,
            participants,
            self._join_for(participants),
        )
        if (before.signature, before.class_counts) != (
            participants.signature,
            self._join.class_counts,
        ):
            self.clients.clear()
            self.admit(introductions)

    def await_clients(
        self,
        wanted: Collection[int],
        enough: int,
        seconds: float,
        *,
        strict: bool = False,
        regroups: bool = True,
    ) -> None:
        """Admit whoever has come back, and wait until `enough` of `wanted` are here."""

        def ready() -> bool:
            self._refresh(strict)
            return sum(str(client) in self.clients for client in wanted) >= enough

        if regroups and not strict:
            self.regroup()
        discovery.wait_until(
            ready, seconds, lambda: f"{self._names(self._away()) or 'clients'} to connect"
        )
        self._give_up()

    def regroup(self) -> None:
        """Give the sites that have left `faults.rejoin_timeout` to come back."""
        if not (self._sites and (seconds := self._config.faults.rejoin_timeout)):
            return

        def awaited() -> str:
            self._refresh(strict=False)
            self._given_up &= self._away()
            return self._names(self._away() - self._given_up)

        if names := awaited():
            discovery.wait_until(lambda: not awaited(), seconds, lambda: f"{names} to come back")
        self._give_up()

    def _give_up(self) -> None:
        self._given_up = self._away()
        if self._given_up and self._needs_everyone:
            raise RunFailedError(f"{SITE_ABSENT}: {self._names(self._given_up)} is not connected")

    def _names(self, clients: Collection[int]) -> str:
        return listed([self.who(client) for client in sorted(clients)])

    def _away(self) -> set[int]:
        return {client for client in self._sites if str(client) not in self.clients}

    def fit(
        self, instructions: Sequence[tuple[ClientProxy, FitIns]]
    ) -> tuple[list[tuple[ClientProxy, FitRes]], Absences]:
        if self._direct:
            return self._call(self._direct, instructions)
        contents = {p.cid: compat.fitins_to_recorddict(ins, True) for p, ins in instructions}
        return self.ask(contents, MessageType.TRAIN, lambda r: compat.recorddict_to_fitres(r, True))

    def _call(
        self, grid: DirectGrid, instructions: Sequence[tuple[ClientProxy, FitIns]]
    ) -> tuple[list[tuple[ClientProxy, FitRes]], Absences]:
        calls = [Call(p.node_id, self._invitation(int(p.cid)), ins) for p, ins in instructions]
        replies = [*zip((proxy for proxy, _ in instructions), grid.call(calls), strict=True)]
        errors = {int(proxy.cid): error for proxy, error in replies if isinstance(error, Error)}
        results = [(proxy, reply) for proxy, reply in replies if isinstance(reply, FitRes)]
        return results, {client: self.explain(client, error) for client, error in errors.items()}

    def evaluate(
        self, instructions: Sequence[tuple[ClientProxy, EvaluateIns]]
    ) -> tuple[list[tuple[ClientProxy, EvaluateRes]], Absences]:
        contents = {p.cid: compat.evaluateins_to_recorddict(ins, True) for p, ins in instructions}
        return self.ask(contents, MessageType.EVALUATE, compat.recorddict_to_evaluateres)

    def close(
        self, last_round: int, versions: Mapping[int, int], outcome: Outcome | None
    ) -> Absences:
        """Commit the last round everywhere, and leave each site the model, or with None nothing."""
        if self._is_simulation:
            for client, version in versions.items():
                StateStore.of(str(self._config.out), client).prune(version, before=last_round + 1)
            return {}
        self._refresh(strict=False)
        self.regroup()
        final = ArrayRecord([pack_array(outcome.sections())]) if outcome else None
        contents = {}
        for client in self._sites | versions.keys():
            content = Close(round=last_round, accepted=versions.get(client, 0)).to_record()
            if final and client in self._sites:
                content["weights"] = final
            contents[str(client)] = content
        answers, absences = self.ask(contents, MessageType.QUERY, lambda answer: answer)
        for proxy, answer in answers:
            self._note_spending(int(proxy.cid), answer)
        return absences

    def ask(
        self, contents: Mapping[str, RecordDict], kind: str, read: Callable[[RecordDict], Result]
    ) -> tuple[list[tuple[ClientProxy, Result]], Absences]:
        faults, began = self._config.faults, time.monotonic()
        answers, errors = self._send(contents, kind)
        self._all_answer &= not errors
        for _ in range(MOST_RESENDS if faults.rejoin_timeout else 1):
            is_patient = faults.rejoin_timeout and time.monotonic() - began < faults.timeout
            codes = (Refusal.NOT_JOINED, *(DEPARTURES if is_patient else ()))
            if not (again := [cid for cid, error in errors.items() if error.code in codes]):
                break
            for cid in again:
                self.clients.pop(cid, None)
                del errors[cid]
            self._refresh(strict=False)
            self.regroup()
            began = time.monotonic()
            late, late_errors = self._send({cid: contents[cid] for cid in again}, kind)
            answers, errors = answers | late, errors | late_errors

        absences = {int(cid): "not connected" for cid in contents if cid not in answers}
        absences |= {int(cid): self.explain(int(cid), error) for cid, error in errors.items()}
        if absences and self._needs_everyone:
            raise RunFailedError(f"{SITE_ABSENT}: {self.causes(absences)}")
        results = []
        for cid, (proxy, answer) in answers.items():
            try:
                results.append((proxy, read(answer)))
            except (KeyError, TypeError, ValueError):
                absences[int(cid)] = "its reply is unreadable"
        return results, absences

    def explain(self, client: int, error: Error) -> str:
        """Return why a client gave no result, or raise if the run cannot go on without it."""
        who = self.who(client)
        why = reason(error).removeprefix(f"client {client}: ").removeprefix(f"{who}: ")
        if error.code == Refusal.STATE_LOST:
            lost = StateLostError(f"{who}: {why}")
            lost.client = client
            raise lost
        # Going on without a simulated client would silently change the result.
        is_needed = client not in self._sites or self._needs_everyone
        if is_needed and error.code == Refusal.OVER_BUDGET:
            raise OverBudgetError(why)
        has_restarted = client in self._sites and (
            error.code == Refusal.NOT_JOINED or why == KEYS_LOST
        )
        if is_needed and error.code not in discovery.ABSENCES and not has_restarted:
            raise RunFailedError(f"{who} failed: {why}")
        return why

    def _send(
        self, contents: Mapping[str, RecordDict], kind: str
    ) -> tuple[dict[str, tuple[ClientProxy, RecordDict]], dict[str, Error]]:
        proxies = {self.clients[c].node_id: self.clients[c] for c in contents if c in self.clients}
        for cid in self._unjoined.intersection(contents):
            contents[cid]["Join"] = self._join_record(int(cid))["Join"]
            self._unjoined.remove(cid)
        by_node = {node: contents[proxy.cid] for node, proxy in proxies.items()}
        answers, errors = exchange(self._grid, by_node, kind, self._config.faults.timeout)
        return (
            {proxies[node].cid: (proxies[node], answer) for node, answer in answers.items()},
            {proxies[node].cid: error for node, error in errors.items()},
        )

    def _refresh(self, strict: bool) -> None:
        """Drop nodes that left and admit those that came. If `strict`, refuse one that is unfit."""
        if self.is_simulated and self._all_answer and len(self.clients) == len(self._places):
            return  # a round must not cost a look at each of thousands of idle nodes
        connected = set(self._grid.get_node_ids())
        self.clients = {c: p for c, p in self.clients.items() if p.node_id in connected}
        self._strangers &= connected
        new = connected - self._strangers - {proxy.node_id for proxy in self.clients.values()}
        introductions, errors = discovery.greet(self._grid, self._config, new)
        if strict:
            discovery.refuse_other_count(self._config, introductions.values())
            discovery.refuse_duplicates(introductions.values())
        for node, error in errors.items():
            if error.code not in discovery.ABSENCES:
                if strict:
                    raise BadInputError(discovery.describe(node, error))
                self._ignore(node, discovery.describe(node, error))
        returning = {}
        for node, who in introductions.items():
            if who.sits_out and who.client not in self._places:
                self._strangers.add(node)
            elif who.client not in self._places:
                self._ignore(node, f"{who.who} is not part of this run")
            # A twin may be the same site under a new node id, so it is asked again next time.
            elif str(who.client) not in self.clients:
                returning[who.client] = node
        self.admit({node: introductions[node] for node in returning.values()})

    def _ignore(self, node: int, why: str) -> None:
        self._strangers.add(node)
        log.warning("Ignoring a node: %s", why)

    def _refuse_changed(self, who: Introduction) -> None:
        if who.is_site != (who.client in self._sites):
            home = "the run folder" if who.is_site else "a site; resume it on its deployment"
            raise BadInputError(f"{who.who}: this run keeps its state at {home}")
        if who.sits_out:
            raise BadInputError(
                f"{who.who}: it took part, but is too small for its policy.min_rows"
            )
        if who.data and who.data.fingerprint != self._fingerprint(who.client):
            raise OtherDataError(f"{who.who}: its data differ from those that the run began with")

    def _join_for(self, participants: Participants) -> Join:
        # Counts by label are not known until the sites have joined once.
        counts = participants.class_counts() if self._config.local.class_weights != "none" else []
        return Join(
            run_id=self._run_id,
            config=self._config,
            own_code=own_code(self._config),
            signature=participants.signature,
            class_counts=counts if len(counts) > 1 else [],
            awaits_names=self._awaits_names,
            survey=self._survey,
        )

    def _fingerprint(self, client: int) -> str:
        own = self._participants.site_fingerprints
        return own[self._places[client]] if own else self._participants.fingerprint

    def _invitation(self, client: int) -> Invitation:
        return self._join.invitation(client, self._places[client], self._fingerprint(client))

    def _join_record(self, client: int) -> RecordDict:
        content = self._invitation(client).to_record()
        if self._config.init and client in self._sites:  # for what stays frozen, or with the client
            content.config_records["Join"]["init"] = True
            content["init"] = ArrayRecord(
                [np.fromfile(Path(str(self._config.out), INITIAL), np.uint8)]
            )
        return content
