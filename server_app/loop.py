"""The round loop that every engine runs. Flower's own loops cannot resume."""

import contextlib
import copy
import logging
import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from flwr.serverapp import Grid

from conf.errors import BadInputError, RunFailedError, UndriftError
from conf.schema import Config
from server_app.observers.observer import Observer, notify
from server_app.observers.tracking import tracked
from server_app.rounds import Record, evaluate, play_round, query
from server_app.startup.setup import Setup, set_up_new, set_up_resumed
from server_app.storage.checkpoint import CLOSING, Checkpoint, Progress, load_checkpoint
from server_app.storage.run_folder import RunFolder, Status, new_folder
from strategies.base.lookup import find_strategy
from task.data.loading import loading_once
from task.export import Outcome, export_model

log = logging.getLogger("undrift")

LISTED_CLIENTS = 20

Stopper = Callable[[Record], str | None]
"""Given a committed round, returns a reason to end the run there."""


def run_federation(
    grid: Grid,
    config: Config,
    observers: Sequence[Observer] = (),
    nodes: int | None = None,
    stopper: Stopper | None = None,
) -> dict[str, Any]:
    """Run or resume `config` on `grid`, and return the summary."""
    find_strategy(config)
    folder = RunFolder(config.out or new_folder(config.strategy["name"]))
    config = config.model_copy(update={"out": str(folder.path)})
    with loading_once(), folder.locked(), contextlib.ExitStack() as tracking:
        if config.resume:
            setup, progress = _resume(grid, config, folder)
        else:
            folder.refuse_if_taken()
            setup, progress = set_up_new(grid, config, nodes), Progress()
        progress.has_global_model = setup.strategy.has_global_model
        progress.has_own_models = setup.strategy.coordinator.evaluation.has_own_models
        objective = setup.trainer.objective
        progress.headline, progress.lower_is_better = (
            objective.headline,
            ["loss", *objective.lower_is_better],
        )
        try:
            folder.begin(setup.run, progress)
            _announce(setup, progress)
            observers = [*observers, *tracking.enter_context(tracked(setup.run, folder))]
            return _train(setup, folder, progress, observers, stopper)
        except (UndriftError, OSError) as error:
            _record_end(folder, "failed", str(error))
            raise RunFailedError(str(error)) from None
        except Exception as error:
            _record_end(folder, "failed", repr(error))
            raise
        except BaseException:
            _record_end(folder, "interrupted", None)
            log.warning("Interrupted. To go on: %s", resume_command(folder))
            raise


def resume_command(folder: RunFolder) -> str:
    if folder.holds_run() and folder.read().roster.sites:
        return f"add resume={shlex.quote(str(folder.path))} to the overrides of `flwr run`"
    return shlex.join(["undrift", "resume", str(folder.path)])


def _resume(grid: Grid, config: Config, folder: RunFolder) -> tuple[Setup, Progress]:
    checkpoint = load_checkpoint(folder.checkpoint)
    progress = checkpoint.progress if checkpoint else Progress()
    if config.rounds < progress.round:
        raise BadInputError(f"rounds={config.rounds}, but the run has done {progress.round}")
    folder.check_log(progress)
    setup = set_up_resumed(grid, config, folder.read())
    if checkpoint:
        checkpoint.restore(setup.strategy)
    return setup, progress


def _train(
    setup: Setup,
    folder: RunFolder,
    progress: Progress,
    observers: Sequence[Observer],
    stopper: Stopper | None,
) -> dict[str, Any]:
    config, strategy, clients = setup.run.config, setup.strategy, setup.run.roster.clients

    def save() -> None:
        Checkpoint.of(progress, strategy).save(folder.checkpoint)

    if strategy.asks("before") and not folder.checkpoint.exists():
        progress.totals = progress.add_traffic(
            query(strategy.before_rounds, strategy, setup.federation)
        )
        save()
    while not (reason := _reason_to_stop(setup, progress)) and progress.round < config.rounds:
        record = play_round(config, strategy, setup.federation, progress.round + 1, save)
        progress.advance(record)
        if _is_regular(setup, progress.round) and progress.is_scored(clients):
            progress.watch(config.early_stopping)
        record = {key: value for key, value in record.items() if key not in CLOSING}
        folder.log_round(record, progress)
        save()  # this commits the round
        notify(observers, config, record)
        if stopper and (reason := stopper(record)):
            break

    if strategy.asks("after"):
        _finish_by_queries(setup, folder, progress)
    elif not progress.is_closed(clients):
        progress.keep_scores(evaluate(strategy, setup.federation, progress.round, is_closing=True))
        save()
    outcome = Outcome.of(strategy.weights, strategy.predictor(), strategy.has_global_model)
    signature, tokenizer = setup.run.roster.signature, setup.run.tokenizer
    unshared = strategy.coordinator.groups.kept.names
    export_model(folder.path, outcome, setup.trainer, config, signature, tokenizer, unshared)
    absences = setup.federation.close(progress.round, strategy.versions, outcome)
    for client, why in sorted(absences.items()):
        log.warning("Client %d missed the final model (%s); resume to send it again", client, why)
    return folder.finish("completed", reason)


def _finish_by_queries(setup: Setup, folder: RunFolder, progress: Progress) -> None:
    """The checkpoint gets the final scores, and keeps the weights that rounds go on from."""
    strategy, federation = setup.strategy, setup.federation
    before = replace(copy.deepcopy(Checkpoint.of(progress, strategy)), progress=progress)
    progress.closing_traffic = query(strategy.after_rounds, strategy, federation)
    progress.keep_scores(evaluate(strategy, federation, progress.round, is_closing=True))
    if strategy.has_global_model:
        progress.scores["weights_sha256"] = strategy.weights.sha256()
    before.save(folder.checkpoint)


def _reason_to_stop(setup: Setup, progress: Progress) -> str | None:
    config, privacy = setup.run.config, setup.strategy.plan.privacy
    if progress.has_stalled(config.early_stopping):
        return f"stopped early: {config.early_stopping.metric} stalled"
    if privacy and progress.round < config.rounds and not privacy.allows(progress.round + 1):
        return "stopped early: another round would pass privacy.max_epsilon"
    return None


def _is_regular(setup: Setup, server_round: int) -> bool:
    """The extra evaluation of a last round must not count, in case rounds are added later."""
    config = setup.run.config
    is_rare = (
        "personal" in config.early_stopping.metric
        and setup.strategy.coordinator.evaluation.has_own_models
    )
    return server_round % math.lcm(config.eval_every, config.personal.every if is_rare else 1) == 0


def _announce(setup: Setup, progress: Progress) -> None:
    config, rows = setup.run.config, setup.run.roster.rows()
    log.info(
        "%s on %s, %d clients%s: %s",
        *(config.strategy["name"], config.task.name, len(rows)),
        f", after round {progress.round}" if progress.round else "",
        config.out,
    )
    if not setup.strategy.has_global_model:
        log.info("It has no global model, so only the clients' own predictors are scored")
    if empty := [client for client, count in rows.items() if not count]:
        listed = ", ".join(map(str, empty[:LISTED_CLIENTS])) + ", ..." * (
            len(empty) > LISTED_CLIENTS
        )
        log.warning(
            "Skipping %d of %d clients, left empty by the split: %s", len(empty), len(rows), listed
        )


def _record_end(folder: RunFolder, status: Status, reason: str | None) -> None:
    if folder.holds_run():
        with contextlib.suppress(OSError):  # a full disk must not hide why the run ended
            folder.finish(status, reason)
