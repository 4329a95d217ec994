"""The round loop that every engine runs. Flower's own loops cannot resume."""

import contextlib
import logging
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from conf.errors import BadInputError, RunFailedError, UndriftError, plain_memory_errors
from conf.groups import own_choices, shipped
from conf.inheritance import scored_model
from conf.overrides import as_arguments
from conf.schema import Config
from conf.validation import counted, listed
from server_app.observers.observer import Observer
from server_app.observers.tracking import tracked
from server_app.run_loop import RunLoop, Stopper
from server_app.startup.setup import Setup, set_up_new, set_up_resumed
from server_app.storage.checkpoint import Checkpoint, load_checkpoint
from server_app.storage.progress import Progress
from server_app.storage.run_folder import RunFolder, Status, folder_for
from server_app.storage.statement import STATEMENT, write_statement
from strategies.runtime.coordinator import Coordinator
from strategies.runtime.lookup import find_strategy
from task.loading.data import loading_once
from task.targets import is_ours

log = logging.getLogger("undrift")


def run_federation(
    grid: Grid,
    config: Config,
    observers: Sequence[Observer] = (),
    nodes: int | None = None,
    stopper: Stopper | None = None,
    resume_with: Sequence[str] = (),
    examine: Callable[[Setup, str | None], None] | None = None,
) -> dict[str, Any]:
    """Run or resume `config` on `grid`, and return the summary.

    `resume_with` is the command that takes `resume=`, for a run that `undrift resume` cannot.
    Its last word is the federation's folder.
    With `examine` the run is a trial, of which the sites keep nothing. It is called before they
    leave, with any reason why the run ended early.
    """
    find_strategy(config)
    folder = RunFolder(folder_for(config))
    config = config.model_copy(update={"out": str(folder.path)})
    with loading_once(), folder.locked(), contextlib.ExitStack() as tracking:
        if config.resume:
            setup, checkpoint = _resume(grid, config, folder)
        else:
            folder.refuse_if_taken()
            setup, checkpoint = set_up_new(grid, config, nodes), None
        if resume_with:
            deployed = replace(setup.run, federation=str(Path(resume_with[-1]).resolve()))
            setup = replace(setup, run=deployed)
        run_loop = RunLoop(setup, folder, checkpoint)
        try:
            folder.begin(setup.run, run_loop.progress)
            _announce(setup, run_loop.progress)
            observers = [*observers, *tracking.enter_context(tracked(setup.run, folder))]
            tracking.callback(_state_privacy, setup, folder, run_loop.progress)
            with plain_memory_errors():
                return run_loop.finish(run_loop.train(observers, stopper), examine)
        except (UndriftError, OSError) as error:
            _record_end(folder, "failed", str(error))
            raise RunFailedError(str(error)) from None
        except Exception as error:
            _record_end(folder, "failed", repr(error))
            raise
        except BaseException:
            _record_end(folder, "interrupted", None)
            log.warning("Interrupted. To go on: %s", resume_command(folder, resume_with))
            raise


def resume_command(folder: RunFolder, resume_with: Sequence[str] = ()) -> str:
    setting = as_arguments({"resume": str(folder.path)})
    if resume_with:
        return shlex.join([*resume_with, *setting])
    if folder.holds_run() and folder.read().participants.sites:
        return f"give the same federation the setting {shlex.join(setting)}"
    return shlex.join(["undrift", "resume", str(folder.path)])


def _resume(grid: Grid, config: Config, folder: RunFolder) -> tuple[Setup, Checkpoint | None]:
    checkpoint = load_checkpoint(folder.checkpoint)
    progress = checkpoint.progress if checkpoint else Progress()
    if config.rounds < progress.round:
        raise BadInputError(f"rounds={config.rounds}, but the run has done {progress.round}")
    folder.check_log(progress)
    setup = set_up_resumed(grid, config, folder.read())
    if checkpoint:
        checkpoint.restore(setup.strategy)
    return setup, checkpoint


def _announce(setup: Setup, progress: Progress) -> None:
    config, rows = setup.run.config, setup.run.participants.rows()
    scored = scored_model(config)
    title = f"Scoring the {scored} model" if scored else config.strategy_title
    log.info(
        "%s on %s, %s%s: %s",
        *(title, config.task.name, counted(len(rows), "client")),
        f", after round {progress.round}" if progress.round else "",
        config.out,
    )
    name, target = config.strategy["name"], config.strategy["_target_"]
    is_hidden = name in shipped("strategy") and name in own_choices("strategy")
    if is_hidden and not is_ours(type(setup.strategy)):
        log.info("That is your own %s, and not the built-in %s", target, name)
    if names := setup.run.participants.names:
        log.info(
            "Sites, with their training rows: %s",
            listed([f"{name} ({rows[c]:,})" for c, name in zip(rows, names, strict=True)]),
        )
    if setup.run.participants.sites and (counts := setup.run.participants.no_outcome):
        log.warning(
            "Rows with no outcome are left out: %s. A site with very few does not tell of them",
            listed([f"{count:,} at {name}" for name, count in counts.items()]),
        )
    if (mechanism := setup.strategy.plan.privacy) and config.privacy.epsilon:
        log.info("privacy.epsilon=%g needs noise %.3g", config.privacy.epsilon, mechanism.noise)
    if (accounts := Coordinator.of(setup.strategy).accounts) and config.privacy.epsilon:
        noises = [terms.noise for terms in accounts.terms.values()]
        span = " to ".join(dict.fromkeys(f"{noise:.3g}" for noise in (min(noises), max(noises))))
        log.info("privacy.epsilon=%g needs noise %s at the sites", config.privacy.epsilon, span)
    if not setup.strategy.has_global_model:
        log.info("It has no global model, so only the clients' own predictors are scored")
    if empty := [client for client, count in rows.items() if not count]:
        skipped = listed([setup.run.participants.name_of(client) for client in empty])
        log.warning(
            "Skipping %d of %d clients, left empty by the split: %s", len(empty), len(rows), skipped
        )


def _state_privacy(setup: Setup, folder: RunFolder, progress: Progress) -> None:
    """However the run has ended, what it spent is spent."""
    if setup.run.config.egress.is_unrestricted:
        return
    try:
        write_statement(folder.path, setup.run, setup.strategy, progress.round)
        log.info("What is guaranteed, and what is not: %s", folder.path / STATEMENT)
    except OSError as error:
        log.warning("The privacy statement could not be written: %s", error)


def _record_end(folder: RunFolder, status: Status, reason: str | None) -> None:
    if folder.holds_run():
        with contextlib.suppress(OSError):  # a full disk must not hide why the run ended
            folder.finish(status, reason)
