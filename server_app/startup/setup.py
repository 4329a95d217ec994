"""Everything before the first round. Whatever is wrong with the input is found here."""

import logging
import secrets
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from flwr.serverapp import Grid
from torch import Tensor

from conf.errors import BadInputError, OtherDataError
from conf.schema import Config, CustomModel, EarlyStopping, Form, Ridge, UsersData, rules_of
from conf.validation import listed
from server_app.nodes.discovery import discover, taking_part
from server_app.nodes.federation import Federation
from server_app.nodes.participants import WITHHELD, Participants, agree_participants, names_of
from server_app.startup.agreements import agreement_key, agreements_of
from server_app.startup.findings import (
    refuse_differences,
    refuse_differences_here,
    refuse_own_findings,
)
from server_app.startup.idle_settings import warn_of_idle_settings
from server_app.startup.naming import with_masked_names
from server_app.startup.pinning import with_origin
from server_app.startup.planning import make_plan
from server_app.startup.precision import with_precision, with_stored_precision
from server_app.startup.releases import warn_of_names, warn_of_unscaled
from server_app.startup.simulation import simulated_split
from server_app.startup.statistics import with_folding_settled, with_statistics
from server_app.startup.warm_start import Earlier, check_fit, copy_initial
from server_app.storage.run_folder import RunFolder, StoredRun
from strategies.base.plan import Plan
from strategies.base.strategy import Strategy
from strategies.runtime.composition import refuse_unfit
from strategies.runtime.coordinator import Coordinator, coordinated
from strategies.runtime.lookup import find_strategy
from strategies.transport.protocol import Introduction
from task.data.overview import show_reading
from task.data.public import with_schema
from task.data.signature import OTHER
from task.export import initial_tensors
from task.loading.data import Data
from task.loading.pooling import load_all
from task.loading.shares import Shares
from task.models.outputs import place_of_predictions
from task.objectives.base import Objective
from task.objectives.class_weights import with_class_weights
from task.objectives.scoring import score_names
from task.targets import own_digest
from task.training.trainer import Trainer

log = logging.getLogger("undrift")

_STILL_OPENS = "The run cannot go on, but it still predicts, exports and reports"


@dataclass(frozen=True)
class Setup:
    run: StoredRun
    strategy: Strategy
    federation: Federation
    trainer: Trainer


def set_up_new(grid: Grid, config: Config, announced: int | None) -> Setup:
    if isinstance(config.task, UsersData) and not config.task.labels:
        raise BadInputError("task.label needs a value")
    earlier = copy_initial(config.init, config.task, Path(str(config.out))) if config.init else None
    nodes = discover(grid, config, announced)
    config = with_precision(config.model_copy(update={"clients": len(nodes)}), nodes.values())
    nodes = taking_part(nodes)
    if config.faults.min_replies == config.clients:  # which means all that take part
        faults = config.faults.model_copy(update={"min_replies": len(nodes)})
        config = config.model_copy(update={"faults": faults})
    run_id, own_code = secrets.token_hex(8), own_digest(config.code_targets)
    agreements, key, shares = agreements_of(grid), agreement_key(config, nodes.values()), None
    is_known = key in agreements
    if is_known and earlier:  # as when a study refits one of its own runs
        is_known = (
            agreements[key][0].signature == earlier.signature and not earlier.signature.origin
        )
    if is_known:
        participants, tokenizer = agreements[key]
    else:
        shares, participants, tokenizer = _gather(grid, config, run_id, nodes, earlier)
        participants = _with_weights(with_origin(config, participants), config)
    is_new_at_sites = not (shares or is_known)
    federation = Federation(grid, config, participants, run_id)
    if is_asked := is_new_at_sites and bool(config.egress.sums):
        federation.admit(nodes)
        if not earlier:
            participants = with_folding_settled(participants, federation, nodes)
        participants = with_statistics(participants, federation, config)
        refuse_own_findings(federation, config, participants, nodes.values())
    if is_new_at_sites:
        show_reading(config.data, participants.signature, sum(participants.rows().values()))
    if earlier:
        signature = earlier.signature.model_copy(update={"origin": participants.signature.origin})
        participants = participants.model_copy(update={"signature": signature})
        earlier.check_overlap(config, participants)
    participants = _with_weights(
        participants, config
    )  # sites have only now told their label counts
    setup = _assemble(
        StoredRun(config, participants, run_id, tokenizer, own_code), shares, federation
    )
    warn_of_idle_settings(config, setup.strategy, bool(participants.sites))
    if not earlier:
        warn_of_names(config, participants.signature)
    if setup.strategy.trains_clients:
        warn_of_unscaled(config, participants.signature)
    if is_asked:
        federation.revise(participants, nodes)
    else:
        federation.admit(nodes)
        if is_new_at_sites:
            refuse_own_findings(federation, config, participants, nodes.values())
    if is_new_at_sites and not earlier:
        agreements[key] = participants, tokenizer
    return setup


def _with_weights(participants: Participants, config: Config) -> Participants:
    """A run that only scores `init` has that model's class weights, and not its own."""
    if config.init and not config.rounds and not isinstance(config.refit, Ridge):
        signature = participants.signature
        if config.local.class_weights != "none" and signature.class_weights is None:
            signature = signature.model_copy(update={"class_weights": []})
    else:
        signature = with_class_weights(participants.signature, config, participants.class_counts())
    return participants.model_copy(update={"signature": signature})


def _gather(
    grid: Grid, config: Config, run_id: str, found: dict[int, Introduction], earlier: Earlier | None
) -> tuple[Shares | None, Participants, str | None]:
    """Return the server's data if it has any, who takes part, and the tokenizer."""
    nodes = list(found.values())
    if summaries := [node.data for node in nodes if node.data]:
        refuse_differences(grid, config, run_id, found)
        participants = agree_participants(nodes)
        participants = participants.model_copy(
            update={"signature": with_schema(participants.signature, config.data)}
        )
        if config.egress.names is Form.MASKED:
            participants = with_masked_names(grid, config, participants, run_id, found)
        if participants.sites and (
            unknown := rules_of(config.task).unknown(participants.all_names().values())
        ):
            log.warning(
                "task.harmonize has rules for %s, and no such site takes part", listed(unknown)
            )
        if participants.sites:
            log.info(
                "The sites keep their own data, so task.path, task.sites and partition are not used"
            )
        if participants.signature.classes == [OTHER]:
            raise BadInputError(
                "no label is shared by enough people at any site (policy.min_rows), so none may "
                "be named"
            )
        if earlier:
            check_fit(participants.signature, earlier.signature)
            participants = participants.model_copy(update={"signature": earlier.signature})
        return None, participants, summaries[0].tokenizer
    refuse_differences_here(config)
    if earlier:
        check_fit(load_all(config.data).signature, earlier.signature)
    clients, sites = [n.client for n in nodes], [n.client for n in nodes if n.is_site]
    shares, participants = simulated_split(
        config, clients, sites, earlier.signature if earlier else None
    )
    return (
        shares,
        participants.model_copy(update={"names": participants.names or names_of(nodes)}),
        shares.data.tokenizer,
    )


def set_up_resumed(grid: Grid, config: Config, stored: StoredRun) -> Setup:
    if stored.why_not_resumable:
        raise BadInputError(f"{config.out}: {stored.why_not_resumable}. {_STILL_OPENS}")
    try:
        return _set_up_stored(grid, config, stored)
    except OtherDataError as error:
        if stored.first_format > 2:
            raise
        raise BadInputError(
            f"{error}. If the files are the same, the release that began it misread them, or let a "
            f"copy or an id cross a split; CHANGELOG.md lists the cases. {_STILL_OPENS}"
        ) from None


def _set_up_stored(grid: Grid, config: Config, stored: StoredRun) -> Setup:
    participants, shares = stored.participants, None
    config = with_stored_precision(config, stored.config, bool(participants.sites))
    if not participants.site_fingerprints:
        shares = Shares(
            load_all(config.data), config.partition, len(participants.clients), config.seed
        )
        if shares.fingerprint != participants.fingerprint:
            source = config.task.path or config.site_files or f"task={config.task.name}"
            raise OtherDataError(f"the data ({source}) differ from those that the run began with")
        shares = replace(shares, data=load_all(config.data, participants.signature))
    if not participants.signature.origin:  # format 1 has none
        participants = with_origin(config, participants)
    if not stored.config.rounds:
        participants = _with_weights(participants, config)
    if (code := own_digest(config.code_targets)) != stored.own_code.rpartition("+")[2]:
        log.warning("Your code has changed since the last round, so this run is a mix of the two")
        stored = replace(stored, own_code=f"{stored.own_code}+{code}")  # for a report to tell
    federation = Federation(grid, config, participants, stored.run_id)
    setup = _assemble(replace(stored, config=config, participants=participants), shares, federation)
    federation.await_clients(
        participants.clients, len(participants.clients), config.faults.connect_timeout, strict=True
    )
    return setup


def _assemble(run: StoredRun, shares: Shares | None, federation: Federation) -> Setup:
    config, participants = run.config, run.participants
    key = RunFolder(str(config.out)).key_for(config.privacy, run.key_digest)
    run = replace(run, privacy_key=key)
    if config.rounds or not config.init:  # a model may be scored on a site with one class
        _check_problem(participants, isinstance(config.task, UsersData))
    # A deployment's server need not have the GPU that its sites train on.
    device = "auto" if participants.sites and config.device == "cuda" else config.device
    tensors = initial_tensors(Path(str(config.out)), config)
    trainer = Trainer.for_run(config.training, participants.signature, device, tensors=tensors)
    _check_objective(trainer.objective, config.metric, config.early_stopping)
    if isinstance(config.model, CustomModel) and shares:
        _try_model(trainer, shares.data)
    plan = make_plan(run, trainer, shares)
    _refuse_impossible(config, participants, plan)
    kind, settings = find_strategy(config)
    strategy = coordinated(kind(plan, settings))
    refuse_unfit(strategy, bool(participants.sites), has_own_data=not shares)
    if refit := Coordinator.of(strategy).refit:
        refit.refuse_unfit(participants.signature)
    return Setup(run, strategy, federation, trainer)


def _check_objective(objective: Objective, metric: str | None, stopping: EarlyStopping) -> None:
    name = type(objective).__name__
    try:
        names = score_names(objective)
    except BadInputError:
        raise
    except Exception as error:  # a user's code may raise anything
        raise BadInputError(f"{name} fails to score two sample rows: {error!r}") from None
    if objective.headline not in names:
        raise BadInputError(
            f"{name}.headline is '{objective.headline}', but its scores are {', '.join(names)}"
        )
    if metric not in (None, *names):
        raise BadInputError(f"metric={metric} should be {', '.join(names)}")
    known = [f"val_{score}" for score in (*names, f"personal_{objective.metric}")]
    if stopping.metric not in (None, *known):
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


def _check_problem(participants: Participants, has_labels: bool) -> None:
    names = [name for name in participants.class_names() if name != WITHHELD]
    classes = names if names == participants.signature.classes else []
    if not participants.signature.width:
        raise BadInputError("the data have no feature that holds anything")
    if not (participants.signature.classes or participants.signature.targets) and has_labels:
        raise BadInputError(
            "no site names a label that enough people share; list them in task.schema"
        )
    if not classes or len(participants.class_counts()) != len(classes):
        return
    trained, tested = (
        np.array(participants.class_counts(of_test)) > 0 for of_test in (False, True)
    )
    if trained.sum() < 2:
        raise BadInputError("the training data have only one class")
    unlearnt = ", ".join([repr(classes[n]) for n in np.flatnonzero(tested & ~trained)][:10])
    if tested.any() and not (trained & tested).any():
        raise BadInputError(f"no test label ({unlearnt}) occurs in the training data")
    if unlearnt:
        log.warning("These test labels have no training rows: %s", unlearnt)


def _refuse_impossible(config: Config, participants: Participants, plan: Plan) -> None:
    if config.faults.min_replies > plan.cohort_size:
        raise BadInputError(
            f"faults.min_replies={config.faults.min_replies}, "
            f"but only {plan.cohort_size} clients train in a round"
        )
    if config.early_stopping.patience and not participants.validation_rows:
        raise BadInputError("early stopping needs validation data; raise task.validation")
