"""Everything before the first round. Whatever is wrong with the input is found here."""

import logging
import secrets
from dataclasses import dataclass, replace

import numpy as np
from flwr.serverapp import Grid
from torch import Tensor

from conf.errors import BadInputError
from conf.schema import Config, CustomModel, EarlyStopping
from server_app.nodes.discovery import discover
from server_app.nodes.federation import Federation
from server_app.nodes.roster import Roster, agree_roster, split_roster
from server_app.startup.idle_settings import warn_of_idle_settings
from server_app.startup.planning import make_plan
from server_app.startup.statistics import with_statistics
from server_app.storage.run_folder import RunFolder, StoredRun
from strategies.base.lookup import find_aggregator, find_strategy
from strategies.base.plan import Plan
from strategies.base.strategy import Strategy
from strategies.parts.composition import refuse_unfit
from task.data.loading import Data, load_data
from task.data.overview import show_reading
from task.data.shares import Shares
from task.models.outputs import place_of_predictions
from task.objectives.base import Objective
from task.objectives.lookup import objective_for
from task.objectives.scoring import score_names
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
    return load_data(config.data)


def set_up_new(grid: Grid, config: Config, announced: int | None) -> Setup:
    nodes = discover(grid, config, announced)
    config = config.model_copy(update={"clients": len(nodes)})
    run_id, sites = secrets.token_hex(8), [node.client for node in nodes.values() if node.is_site]
    own_code, shares = own_digest(config.code_targets), None
    if has_own_data := any(node.data for node in nodes.values()):
        roster = agree_roster(list(nodes.values()))
        tokenizer = next(node.data.tokenizer for node in nodes.values() if node.data)
        log.info("The sites keep their own data, so task.path and partition are not used")
    else:
        shares, roster = simulated_split(config, [node.client for node in nodes.values()], sites)
        tokenizer = shares.data.tokenizer
    federation = Federation(grid, config, roster, run_id)
    if is_asked := has_own_data and not config.privacy.is_on:
        federation.admit(nodes)
        roster = with_statistics(roster, federation, objective_for(config.task, roster.signature))
    setup = _assemble(StoredRun(config, roster, run_id, tokenizer, own_code), shares, federation)
    warn_of_idle_settings(config, setup.strategy, bool(roster.sites))
    if is_asked:
        federation.revise(roster, nodes)
    else:
        federation.admit(nodes)
    return setup


def simulated_split(config: Config, clients: list[int], sites: list[int]) -> tuple[Shares, Roster]:
    shares = Shares(load_data(config.data), config.partition, len(clients), config.seed)
    data = shares.data
    show_reading(config.data, data.signature, len(data.train), data.raw.notes)
    strata = objective_for(config.task, data.signature).strata_names()
    return shares, split_roster(shares, strata, clients, sites)


def set_up_resumed(grid: Grid, config: Config, stored: StoredRun) -> Setup:
    roster, shares = stored.roster, None
    if not roster.site_fingerprints:
        shares = Shares(load_data(config.data), config.partition, len(roster.clients), config.seed)
    if shares and shares.data.fingerprint != roster.fingerprint:
        source = config.task.path or f"task={config.task.name}"
        raise BadInputError(f"the data ({source}) differ from those that the run began with")
    federation = Federation(grid, config, roster, stored.run_id)
    setup = _assemble(replace(stored, config=config), shares, federation)
    federation.await_clients(
        roster.clients, len(roster.clients), config.faults.connect_timeout, strict=True
    )
    return setup


def _assemble(run: StoredRun, shares: Shares | None, federation: Federation) -> Setup:
    config, roster = run.config, run.roster
    run = replace(run, privacy_key=RunFolder(str(config.out)).key_for(config.privacy))
    _check_problem(roster)
    # A deployment's server need not have the GPU that its sites train on.
    device = "auto" if roster.sites and config.device == "cuda" else config.device
    trainer = Trainer.for_run(config.training, roster.signature, device)
    _check_objective(trainer.objective, config.early_stopping)
    if isinstance(config.model, CustomModel) and shares:
        _try_model(trainer, shares.data)
    plan = make_plan(run, trainer, shares)
    _refuse_impossible(config, roster, plan)
    kind, settings = find_strategy(config)
    strategy = kind(plan, settings)
    refuse_unfit(strategy, bool(roster.sites), has_own_data=not shares)
    return Setup(run, strategy, federation, trainer)


def _check_objective(objective: Objective, stopping: EarlyStopping) -> None:
    name = type(objective).__name__
    try:
        names = score_names(objective)
    except Exception as error:  # a user's code may raise anything
        raise BadInputError(f"{name} fails to score two made-up rows: {error!r}") from None
    if objective.headline not in names:
        raise BadInputError(
            f"{name}.headline is '{objective.headline}', but its scores are {', '.join(names)}"
        )
    known = [f"val_{score}" for score in (*names, f"personal_{objective.headline}")]
    if stopping.metric not in known:
        raise BadInputError(f"early_stopping.metric={stopping.metric} should be {', '.join(known)}")


def _try_model(trainer: Trainer, data: Data) -> None:
    sample, outputs = data.train.select(np.zeros(2, np.int64)), trainer.objective.outputs
    returned: list[object] = []
    try:
        with trainer.model.register_forward_hook(lambda _, __, result: returned.append(result)):
            shape = list(trainer.predict(trainer.layout.read(), sample).shape)
    except BadInputError:
        raise
    except Exception as error:  # a user's code may raise anything
        raise BadInputError(
            f"the model fails on examples of shape {data.signature.shape}: {error!r}"
        ) from None
    if (shape[0], shape[-1]) != (2, outputs) or len(shape) > max(2, sample.labels.ndim + 1):
        raise BadInputError(f"for 2 examples the model returns {shape}, not [2, {outputs}]")
    if returned and not isinstance(returned[0], Tensor):
        place = place_of_predictions(returned[0], trainer.objective)
        log.info("Of what the model returns, item %r is taken as its predictions", place)


def _check_problem(roster: Roster) -> None:
    classes = roster.signature.classes if roster.class_names() == roster.signature.classes else []
    if not roster.signature.width:
        raise BadInputError("the data have no feature that holds anything")
    if not classes or len(roster.label_counts[0]) != len(classes):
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
