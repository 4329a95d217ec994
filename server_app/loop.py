"""The round loop that every engine runs. Flower's own loops cannot resume."""

import contextlib
import logging
import shlex
from collections.abc import Sequence
from typing import Any

from flwr.serverapp import Grid

from conf.errors import BadInputError, RunFailedError, UndriftError
from conf.schema import Config
from server_app.checkpoint import Progress, load_checkpoint, save_checkpoint
from server_app.observers import Observer, notify
from server_app.rounds import Record, evaluate, play_round
from server_app.run_folder import RunFolder, Status, new_folder
from server_app.setup import Setup, set_up_new, set_up_resumed
from strategies.lookup import find_strategy
from strategies.state_store import StateLostError
from task.export import Exported, export_model

log = logging.getLogger("undrift")

LISTED_CLIENTS = 20


def run_federation(
    grid: Grid, config: Config, observers: Sequence[Observer] = (), nodes: int | None = None
) -> dict[str, Any]:
    """Run or resume `config` on `grid`, and return the summary."""
    find_strategy(config)
    folder = RunFolder(config.out or new_folder(config.strategy["name"]))
    config = config.model_copy(update={"out": str(folder.path)})
    with folder.locked():
        if config.resume:
            setup, progress = _resume(grid, config, folder)
        else:
            folder.refuse_if_taken()
            setup, progress = set_up_new(grid, config, nodes), Progress()
        try:
            folder.begin(setup.run, progress.round)
            _announce(setup, progress)
            return _train(setup, folder, progress, observers)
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
    setup = set_up_resumed(grid, config, folder.read())
    if checkpoint:
        checkpoint.restore(setup.strategy)
    return setup, progress


def _train(
    setup: Setup, folder: RunFolder, progress: Progress, observers: Sequence[Observer]
) -> dict[str, Any]:
    config, strategy, clients = setup.run.config, setup.strategy, setup.run.roster.clients
    while progress.round < config.rounds and not progress.has_stalled(config.early_stopping):
        record = _next_round(setup, folder, progress)
        progress.advance(record)
        # The extra evaluation of a last round must not count, in case rounds are added later.
        if progress.round % config.eval_every == 0 and progress.is_scored(clients):
            progress.watch(config.early_stopping)
        folder.log_round(record)
        save_checkpoint(folder.checkpoint, progress, strategy)  # this commits the round
        notify(observers, config, record)

    if not progress.is_scored(clients):
        progress.keep_scores(evaluate(strategy, setup.federation, progress.round))
        save_checkpoint(folder.checkpoint, progress, strategy)
    setup.trainer.layout.write(strategy.weights)
    signature, tokenizer = setup.run.roster.signature, setup.run.tokenizer
    export_model(folder.path, Exported(setup.trainer.model, config, signature, tokenizer))
    absences = setup.federation.close(progress.round, strategy.versions, strategy.weights)
    for client, why in sorted(absences.items()):
        log.warning("Client %d missed the final model (%s); resume to send it again", client, why)
    stalled = progress.has_stalled(config.early_stopping)
    reason = f"stopped early: {config.early_stopping.metric} stalled" if stalled else None
    return folder.finish("completed", reason)


def _next_round(setup: Setup, folder: RunFolder, progress: Progress) -> Record:
    config, strategy, server_round = setup.run.config, setup.strategy, progress.round + 1
    try:
        return play_round(config, strategy, setup.federation, server_round)
    except StateLostError as error:
        if config.faults.lost_state == "stop":
            raise RunFailedError(
                f"round {server_round}: {error}. Restore it and resume, or resume with "
                "faults.lost_state=reset to keep the model and restart the algorithm's memory"
            ) from None
        log.warning("Round %d: %s. Restarting the algorithm's memory", server_round, error)
    strategy.forget()
    # Clients are about to delete the versions that the last checkpoint names.
    save_checkpoint(folder.checkpoint, progress, strategy)
    return play_round(config, strategy, setup.federation, server_round) | {"state_reset": True}


def _announce(setup: Setup, progress: Progress) -> None:
    config, rows = setup.run.config, setup.strategy.plan.rows
    log.info(
        "%s on %s, %d clients%s: %s",
        *(config.strategy["name"], config.task.name, len(rows)),
        f", after round {progress.round}" if progress.round else "",
        config.out,
    )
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
