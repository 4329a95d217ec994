"""Everything before the first round. Whatever is wrong with the input is found here."""

import functools
import logging
import secrets
from dataclasses import dataclass

from flwr.serverapp import Grid

from conf.errors import BadInputError
from conf.schema import Config
from server_app.discovery import discover
from server_app.federation import Federation
from server_app.roster import Roster, agree_roster, split_roster
from server_app.run_folder import RunFolder, StoredRun
from strategies.lookup import find_strategy
from strategies.strategy import Plan, Strategy
from task.data import Data, load_data
from task.devices import pick_device
from task.trainer import Trainer
from task.weights import Weights

log = logging.getLogger("undrift")


@dataclass(frozen=True)
class Setup:
    run: StoredRun
    strategy: Strategy
    federation: Federation
    trainer: Trainer
    data: Data | None
    """None where the sites keep their own."""


def check_simulation(config: Config) -> None:
    """Refuse what a simulation would, before any process is started for it."""
    find_strategy(config.strategy)
    pick_device(config.device)
    if config.out and not config.resume:
        RunFolder(config.out).refuse_if_taken()
    if config.resume and RunFolder(config.resume).read().roster.sites:
        raise BadInputError(
            f"{config.resume} ran on a deployment, whose sites hold its state; "
            "resume it there, with resume= under `flwr run`"
        )
    load_data(config.task, config.seed)


def set_up_new(grid: Grid, config: Config, announced: int | None) -> Setup:
    nodes = discover(grid, config, announced)
    config = config.model_copy(update={"clients": len(nodes)})
    data = None
    if any(node.data for node in nodes.values()):
        roster = agree_roster(list(nodes.values()))
        log.info("The sites keep their own data, so task.path and partition are not used")
    else:
        data = load_data(config.task, config.seed)
        roster = split_roster(config, data, list(nodes.values()))
    setup = _assemble(grid, StoredRun(config, roster, secrets.token_hex(8)), data)
    setup.federation.admit(nodes)
    return setup


def set_up_resumed(grid: Grid, config: Config, stored: StoredRun) -> Setup:
    roster = stored.roster
    data = None if roster.site_fingerprints else load_data(config.task, config.seed)
    if data and data.fingerprint != roster.fingerprint:
        source = config.task.path or f"task={config.task.name}"
        raise BadInputError(f"the data ({source}) differ from those that the run began with")
    setup = _assemble(grid, StoredRun(config, roster, stored.run_id), data)
    setup.federation.await_clients(
        roster.clients, len(roster.clients), config.faults.connect_timeout, strict=True
    )
    return setup


def _assemble(grid: Grid, run: StoredRun, data: Data | None) -> Setup:
    config, roster = run.config, run.roster
    classes = len(roster.signature.classes)
    # A deployment's server need not have the GPU that its sites train on.
    device = "auto" if roster.sites and config.device == "cuda" else config.device
    trainer = Trainer.for_run(config, roster.signature, device)

    score = functools.partial(_score, trainer, data) if data else None
    plan = Plan(config.seed, config.fraction, roster.rows(), classes, trainer.layout.read(), score)
    _refuse_impossible(config, roster, plan)
    strategy, settings = find_strategy(config.strategy)
    federation = Federation(grid, config, roster, run.run_id)
    return Setup(run, strategy(plan, settings), federation, trainer, data)


def _score(trainer: Trainer, data: Data, weights: Weights) -> dict[str, float]:
    classes = len(data.signature.classes)
    validation = trainer.evaluate(weights, data.validation, classes).scores("val")
    return validation | trainer.evaluate(weights, data.test, classes).scores("test")


def _refuse_impossible(config: Config, roster: Roster, plan: Plan) -> None:
    if plan.classes < 2:
        raise BadInputError("the data have only one class")
    if config.faults.min_replies > plan.cohort_size:
        raise BadInputError(
            f"faults.min_replies={config.faults.min_replies}, "
            f"but only {plan.cohort_size} clients train in a round"
        )
    if config.early_stopping.patience and not roster.validation_rows:
        raise BadInputError("early stopping needs validation data; raise task.validation")
