"""A run from its checkpoint to its end: commit each round, keep the best model, and finish."""

import copy
import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

from conf.errors import DIVERGED, RunFailedError
from conf.validation import listed
from server_app.nodes.asynchronous import pending_clients
from server_app.nodes.clock import seconds_of_round
from server_app.observers.console import describe_sites
from server_app.observers.observer import Observer, notify
from server_app.querying import evaluate
from server_app.rounds import query, run_round
from server_app.startup.setup import Setup
from server_app.storage.checkpoint import Checkpoint, outcome_of
from server_app.storage.models import as_trained
from server_app.storage.progress import CLOSING, Progress, Record
from server_app.storage.run_folder import RunFolder
from server_app.storage.tables import write_table
from strategies.privacy.intervals import WITHHELD
from strategies.privacy.ledger import LEDGER, Ledger
from strategies.privacy.noise_source import OverBudgetError, spending_of
from strategies.queries.noised_scores import ask_for_scores
from strategies.runtime.coordinator import Coordinator
from strategies.transport.state_store import StateStore
from task.export import export_model, write_outcome

log = logging.getLogger("undrift")

Stopper = Callable[[Record], str | None]
"""Given a committed round, returns a reason to end the run there."""


class RunLoop:
    def __init__(self, setup: Setup, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
        self._setup, self._folder, self._strategy = setup, folder, setup.strategy
        self._coordinator = Coordinator.of(setup.strategy)
        self._config, self._clients = setup.run.config, setup.run.participants.clients
        self.progress = progress = checkpoint.progress if checkpoint else Progress()
        objective, strategy, config = setup.trainer.objective, setup.strategy, self._config
        progress.has_global_model = strategy.has_global_model
        progress.has_own_models = self._coordinator.evaluation.has_own_models
        progress.metric, progress.lower_is_better = (
            objective.metric,
            ["loss", *objective.lower_is_better],
        )
        progress.has_exact_scores = not (config.egress.sums or strategy.plan.has_real_sites)
        self._best = checkpoint.best_outcome() if checkpoint and progress.best_model else None
        of_global = f"val_{config.metric or 'loss'}"
        is_personal = not strategy.has_global_model or (config.metric and progress.has_own_models)
        self._watched = config.early_stopping.metric or (
            f"val_personal_{objective.metric}" if is_personal else of_global
        )
        is_followed = config.early_stopping.patience and "personal" not in self._watched
        self._best_by = self._watched if is_followed else of_global
        if not config.egress.sums or self._coordinator.groups.kept:
            self._best_by = ""  # the choice would reveal the data, or the model is not whole

    def train(self, observers: Sequence[Observer], stopper: Stopper | None) -> str | None:
        """Run the rounds that are left, and return any reason why they ended early."""
        config, strategy, progress = self._config, self._strategy, self.progress
        federation = self._setup.federation
        if self._coordinator.askers("before") and not self._folder.checkpoint.exists():
            progress.totals = progress.add_traffic(self._query("before"))
            self._save()
        while not (reason := self._reason_to_stop()) and progress.round < config.rounds:
            try:
                record = run_round(config, strategy, federation, progress.round + 1, self._save)
            except OverBudgetError as error:
                strategy.round = progress.round
                return f"stopped early: {error}"
            progress.advance(record := self._timed(record))
            if progress.is_scored(self._clients):
                self._watch()
            record = {key: value for key, value in record.items() if key not in CLOSING}
            self._folder.log_round(record, progress)
            self._save()  # this commits the round
            notify(observers, config, record)
            if stopper and (reason := stopper(record)):
                break
        return reason

    def finish(
        self, reason: str | None, examine: Callable[[Setup, str | None], None] | None = None
    ) -> dict[str, Any]:
        setup, strategy, progress = self._setup, self._strategy, self.progress
        path = self._folder.path
        if is_changed := bool(self._coordinator.askers("after")):
            self._finish_by_queries()
        elif not progress.is_closed(self._clients):
            progress.keep_scores(evaluate(strategy, setup.federation, progress.round, True))
            self._save()
        self._score_privately()
        self._stop_if_diverged()
        outcome, is_scored = outcome_of(strategy), progress.is_scored(self._clients)
        final = progress.as_best_model(self._best_by) if is_scored else None
        if best := outcome if final else self._best:
            write_outcome(path, best, setup.trainer, best=True)
        signature, tokenizer = setup.run.participants.signature, setup.run.tokenizer
        unshared = self._coordinator.groups.kept.names
        export_model(path, outcome, setup.trainer, self._config, signature, tokenizer, unshared)
        for name, table in strategy.result_tables().items() if self._config.write_tables else ():
            write_table(path / f"{name}.csv", table)
        busy = pending_clients(strategy)
        settled = {client: v for client, v in strategy.versions.items() if client not in busy}
        if examine:
            examine(setup, reason)
        absences = setup.federation.close(progress.round, settled, None if examine else outcome)
        for client, why in sorted(absences.items()):
            who = setup.run.participants.who(client)
            log.warning("The final model missed %s (%s); resume to send it again", who, why)
        if is_changed and progress.best_model and not final:
            final = progress.best_model | {"as_trained": True}
        self._settle_epsilon()
        summary = self._folder.finish("completed", reason, final)
        if summary.get("sites") and not all(map(str.isdecimal, summary["sites"])):
            log.info("%s", describe_sites(summary))
        kept = summary["best"] if strategy.trains_clients else None  # else rounds only approach it
        if kept and (kept["round"] != progress.round or "as_trained" in kept):
            note = as_trained(self._config) if is_changed else ""
            log.info(
                "Round %d was best by %s, and is kept too%s: predict with --best",
                *(kept["round"], kept["by"], note),
            )
        return summary

    def _timed(self, record: Record) -> Record:
        is_timed = self._config.clock.spread is not None and self._setup.federation.is_simulated
        if not is_timed or "virtual_seconds" in record:
            return record
        seconds = (self.progress.virtual_seconds or 0) + seconds_of_round(self._strategy, record)
        return record | {"virtual_seconds": seconds}

    def _save(self) -> None:
        Checkpoint.of(self.progress, self._strategy, self._best).save(self._folder.checkpoint)

    def _watch(self) -> None:
        """The extra evaluation of a last round must not count, in case rounds are added later."""
        config, progress = self._config, self.progress
        is_rare = "personal" in self._watched and progress.has_own_models
        if (
            progress.round % math.lcm(config.eval_every, config.personal.every if is_rare else 1)
            == 0
        ):
            progress.watch(self._watched)
        if progress.round % config.eval_every == 0 and (
            best := progress.as_best_model(self._best_by)
        ):
            progress.best_model, self._best = best, copy.deepcopy(outcome_of(self._strategy))

    def _finish_by_queries(self) -> None:
        """The checkpoint gets the final scores, and keeps the weights that rounds go on from."""
        strategy, federation, progress = self._strategy, self._setup.federation, self.progress
        before = copy.deepcopy(Checkpoint.of(progress, strategy, self._best))
        progress.closing_traffic = self._query("after")
        progress.keep_scores(evaluate(strategy, federation, progress.round, is_closing=True))
        if strategy.has_global_model:
            progress.scores["weights_sha256"] = strategy.weights.sha256()
        if self._coordinator.final and (refit := self._coordinator.refit):
            progress.scores["refit"] = refit.summary
        final = Checkpoint.of(progress, strategy, None)
        replace(before, progress=progress, final=final).save(self._folder.checkpoint)

    def _score_privately(self) -> None:
        """Each release of scores costs epsilon, so only the final model gets any, and once."""
        strategy, progress, accounts = self._strategy, self.progress, self._coordinator.accounts
        if not (accounts and strategy.plan.has_real_sites):
            return
        if accounts.has_scores and not any(key.startswith("test_") for key in progress.scores):
            objective = strategy.plan.objective
            progress.closing_traffic = query(
                [lambda ask: progress.scores.update(ask_for_scores(ask, objective, accounts))],
                strategy,
                self._setup.federation,
            )
            progress.epsilon = accounts.epsilon()
            self._save()
        if any(key.startswith("test_") for key in progress.scores):
            log.info("The scores come from counts with noise, and are counted in epsilon")
            if withheld := progress.scores.get(f"test_{WITHHELD}"):
                log.warning(
                    "The noise hides the test %s: there are too few test rows at this epsilon. "
                    "Score the model at each site with `undrift predict`",
                    listed([name.replace("_", " ") for name in withheld]),
                )
        else:
            log.info("The sites sent no scores; score the model at each with `undrift predict`")

    def _settle_epsilon(self) -> None:
        """The ledgers have the last word. Those of simulated clients are in the run folder."""
        federation, accounts = self._setup.federation, self._coordinator.accounts
        if not accounts:
            return
        accounts.catch_up(federation.spending)
        if federation.is_simulated:
            homes = {c: StateStore.of(self._folder.path, c).folder for c in accounts.terms}
            run = self._setup.run.run_id
            accounts.catch_up({c: spending_of(Ledger(homes[c] / LEDGER), run) for c in homes})
        if (epsilon := accounts.epsilon()) > (self.progress.epsilon or 0):
            self.progress.epsilon = epsilon
            self._save()

    def _query(self, moment: Literal["before", "after"]) -> dict[str, Any]:
        strategy, started = self._strategy, time.perf_counter()
        traffic = query(self._coordinator.askers(moment), strategy, self._setup.federation)
        return {**traffic, "seconds": round(time.perf_counter() - started, 4)}

    def _reason_to_stop(self) -> str | None:
        config, progress = self._config, self.progress
        if accounts := self._coordinator.accounts:
            accounts.catch_up(self._setup.federation.spending)
        if progress.has_stalled(config.early_stopping.patience):
            return f"stopped early: {self._watched} stalled"
        if progress.round < config.rounds and (budget := self._coordinator.overspending()):
            return f"stopped early: another round would pass {budget}"
        return self._strategy.reason_to_stop()

    def _stop_if_diverged(self) -> None:
        """The last step may ruin a model whose training loss was still small."""
        config, scores = self._config, self.progress.scores
        if (
            not (config.max_loss and self.progress.round)
            or config.attack.name != "none"
            or not config.egress.sums
        ):
            return
        # The lower of the two, since one wild row may be the data's fault.
        pooled = [scores[key] for key in ("val_loss", "test_loss") if key in scores]
        own = [
            site["test_loss"] for site in scores.get("sites", {}).values() if "test_loss" in site
        ]
        loss = min(pooled) if pooled else statistics.median_low(own or [0])
        if loss > config.max_loss:
            raise RunFailedError(
                f"{DIVERGED}: after round {self.progress.round} the held-out loss "
                f"{loss:.3g} is over max_loss={config.max_loss:g}; "
                + ", or ".join(self._strategy.remedies)
            )
