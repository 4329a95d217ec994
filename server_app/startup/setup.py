"""Everything before the first round. Whatever is wrong with the input is found here."""

import logging
import secrets
from dataclasses import dataclass, replace

import numpy as np
from flwr.serverapp import Grid

from conf.errors import BadInputError
from conf.schema import Config, CustomModel
from server_app.nodes.discovery import discover
from server_app.nodes.federation import Federation
from server_app.nodes.roster import Roster, agree_roster, split_roster
from server_app.startup.planning import make_plan
from server_app.storage.run_folder import RunFolder, StoredRun
from strategies.base.lookup import find_aggregator, find_strategy
from strategies.base.plan import Plan
from strategies.base.strategy import Strategy
from strategies.parts.composition import refuse_unfit
from task.data.loading import Data, load_data
from task.targets import own_digest
from task.training.devices import pick_device
from task.training.trainer import Trainer

log = logging.getLogger("undrift")


@dataclass(frozen=True)
class Setup:
    run: StoredRun
    strategy: Strategy
    federation: Federation
    trainer: Trainer


def check_simulation(config: Config) -> Data:
    """Refuse what a simulation would, before any process is started for it."""
    find_strategy(config)
    find_aggregator(config)
    pick_device(config.device)
    if config.out and not config.resume:
        RunFolder(config.out).refuse_if_taken()
    if config.resume and RunFolder(config.resume).read().roster.sites:
        raise BadInputError(
            f"{config.resume} ran on a deployment, whose sites hold its state; "
            "resume it there, with resume= under `flwr run`"
        )
    return load_data(config)


def set_up_new(grid: Grid, config: Config, announced: int | None) -> Setup:
    nodes = discover(grid, config, announced)
    config = config.model_copy(update={"clients": len(nodes)})
    data = None
    if any(node.data for node in nodes.values()):
        roster = agree_roster(list(nodes.values()), config.privacy.is_on)
        tokenizer = next(node.data.tokenizer for node in nodes.values() if node.data)
        log.info("The sites keep their own data, so task.path and partition are not used")
    else:
        data = load_data(config)
        sites = [node.client for node in nodes.values() if node.is_site]
        roster = split_roster(config, data, (node.client for node in nodes.values()), sites)
        tokenizer = data.tokenizer
    run = StoredRun(config, roster, secrets.token_hex(8), tokenizer, own_digest(config))
    setup = _assemble(grid, run, data)
    setup.federation.admit(nodes)
    return setup


def set_up_resumed(grid: Grid, config: Config, stored: StoredRun) -> Setup:
    roster = stored.roster
    data = None if roster.site_fingerprints else load_data(config)
    if data and data.fingerprint != roster.fingerprint:
        source = config.task.path or f"task={config.task.name}"
        raise BadInputError(f"the data ({source}) differ from those that the run began with")
    setup = _assemble(grid, replace(stored, config=config), data)
    setup.federation.await_clients(
        roster.clients, len(roster.clients), config.faults.connect_timeout, strict=True
    )
    return setup


def _assemble(grid: Grid, run: StoredRun, data: Data | None) -> Setup:
    config, roster = run.config, run.roster
    run = replace(run, privacy_key=RunFolder(str(config.out)).key_for(config))
    _check_problem(roster, has_counts=bool(data) or not config.privacy.is_on)
    # A deployment's server need not have the GPU that its sites train on.
    device = "auto" if roster.sites and config.device == "cuda" else config.device
    trainer = Trainer.for_run(config, roster.signature, device)

    if isinstance(config.model, CustomModel) and data:
        _try_model(trainer, data)
    plan = make_plan(run, trainer, data)
    _refuse_impossible(config, roster, plan)
    refuse_unfit(plan, bool(roster.sites), has_own_data=not data)
    strategy, settings = find_strategy(config)
    federation = Federation(grid, config, roster, run.run_id)
    return Setup(run, strategy(plan, settings), federation, trainer)


def _try_model(trainer: Trainer, data: Data) -> None:
    sample = data.train.select(np.zeros(2, np.int64))
    try:
        shape = list(trainer.predict(trainer.layout.read(), sample).shape)
    except Exception as error:  # a user's code may raise anything
        raise BadInputError(
            f"the model fails on examples of shape {data.signature.shape}: {error!r}"
        ) from None
    if shape != [2, data.signature.outputs]:
        raise BadInputError(
            f"for 2 examples the model returns {shape}, not [2, {data.signature.outputs}]"
        )


def _check_problem(roster: Roster, has_counts: bool) -> None:
    classes = roster.signature.classes
    if not roster.signature.width:
        raise BadInputError("the data have no feature that holds anything")
    if not classes or not has_counts:
        return
    trained, tested = np.sum(roster.label_counts, 0) > 0, np.sum(roster.test_label_counts, 0) > 0
    if trained.sum() < 2:
        raise BadInputError("the training data have only one class")
    unlearnt = ", ".join([repr(classes[n]) for n in np.flatnonzero(tested & ~trained)][:10])
    if tested.any() and not (trained & tested).any():
        raise BadInputError(f"no test label ({unlearnt}) occurs in the training data")
    if unlearnt:
        log.warning("These test labels have no training rows: %s", unlearnt)


def _refuse_impossible(config: Config, roster: Roster, plan: Plan) -> None:
    if config.faults.min_replies > plan.cohort_size:
        raise BadInputError(
            f"faults.min_replies={config.faults.min_replies}, "
            f"but only {plan.cohort_size} clients train in a round"
        )
    if config.early_stopping.patience and not roster.validation_rows:
        raise BadInputError("early stopping needs validation data; raise task.validation")
