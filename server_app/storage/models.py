"""Open the model in a folder: a finished run's, a stopped run's, or the best on validation."""

import contextlib
import json
import logging
from dataclasses import replace
from pathlib import Path

from conf.errors import BadInputError
from conf.schema import Config, Ridge, with_rules_of
from server_app.nodes.participants import Participants
from server_app.storage.checkpoint import load_checkpoint
from server_app.storage.run_folder import RunFolder
from strategies.transport.state_store import StateStore
from task.data.features import with_even_shares
from task.export import Exported, import_model, initial_tensors
from task.objectives.class_weights import with_class_weights
from task.predictor import Predictor
from task.training.trainer import Trainer

log = logging.getLogger("undrift")


def open_model(
    path: Path, best: bool = False, client: int | str | None = None, site: str | None = None
) -> Exported:
    """`client` is a number or a site's name, and `site` is always a name."""
    folder, is_own = RunFolder(path), (client, site) != (None, None)
    summary = folder.summary() or {}
    is_stopped = folder.holds_run() and summary.get("status") != "completed"
    if best and not is_stopped and not summary.get("best"):
        raise _no_best(path)
    exported = _from_checkpoint(folder, best) if is_stopped else import_model(path, best)
    exported = replace(exported, signature=with_even_shares(exported.signature))
    if exported.config.local.class_weights != "none" and exported.signature.class_weights is None:
        exported = _with_stored_weights(exported, path.resolve())
    if best and not is_stopped:
        kept = summary["best"]
        lacking = as_trained(exported.config) if "as_trained" in kept else ""
        log.info("Using round %d, the best by %s%s", kept["round"], kept["by"], lacking)
    if is_own:
        participants = folder.read().participants
        number = participants.named(site) if site is not None else participants.find(str(client))
        task = with_rules_of(exported.config.task, participants.name_of(number))
        exported = replace(exported, config=exported.config.model_copy(update={"task": task}))
        if own := _own_predictor(folder, participants, number, best):
            return replace(exported, predictor=own, unshared=[])
    if not (exported.predictor or exported.has_model):
        raise BadInputError(
            f"strategy={exported.config.strategy['name']} has no global model; choose a client's "
            "with --client NAME, or adapt one with `undrift personalize`"
        )
    return exported


def _with_stored_weights(exported: Exported, path: Path) -> Exported:
    """Run formats 1 and 2 have them only as the label counts of the run, or of a site's join."""
    run, joined = RunFolder(path), path.parent / "joined.json"
    if path.parent.name == "personal" and not run.holds_run():
        run = RunFolder(path.parents[1])
    counts: list[int] = []
    if run.holds_run():
        counts = run.read().participants.class_counts()
    elif joined.exists():
        with contextlib.suppress(KeyError, TypeError, ValueError):
            counts = json.loads(joined.read_bytes())["class_counts"]
    even = [1] * len(exported.signature.classes)
    signature = with_class_weights(exported.signature, exported.config, counts or even)
    is_known = bool(counts or not signature.class_weights)
    return replace(exported, signature=signature, has_probabilities=is_known)


def as_trained(config: Config) -> str:
    """Say that a round's model lacks what the end of the run does to it."""
    lacking = "the refit" if _ends_in_refit(config) else "the strategy's last queries"
    return f", as it was trained, without {lacking}"


def _ends_in_refit(config: Config) -> bool:
    return isinstance(config.refit, Ridge) and config.refit.when != "before"


def _from_checkpoint(folder: RunFolder, best: bool) -> Exported:
    """Any model file in the folder is of an earlier round."""
    from strategies.parts.sharing import groups_of
    from strategies.runtime.lookup import find_strategy  # Flower is slow to import
    from strategies.runtime.overrides import asks

    run, checkpoint = folder.read(), load_checkpoint(folder.checkpoint)
    if checkpoint is None:
        raise BadInputError(f"{folder.path} holds no model: its run has not finished a round")
    progress, config, signature = checkpoint.progress, run.config, run.participants.signature
    if best and not progress.best_model:
        raise _no_best(folder.path)
    outcome = checkpoint.best_outcome() if best else (checkpoint.final or checkpoint).outcome()
    trainer = Trainer.for_run(
        config.training, signature, "cpu", tensors=initial_tensors(folder.path, config)
    )
    if outcome.weights:
        trainer.layout.write(outcome.weights)
    strategy = find_strategy(config)[0]
    groups = groups_of(strategy.parameter_groups, config.local.own_buffers, trainer.layout)
    which = f"{progress.best_model['round']}, the best so far" if best else progress.round
    lacking = ""
    if (asks(strategy, "after") or _ends_in_refit(config)) and (best or not checkpoint.final):
        lacking = f"{as_trained(config)}; to end the run here, resume with rounds={progress.round}"
    log.warning("The run has not finished. Using round %s, from its checkpoint%s", which, lacking)
    return Exported(
        trainer.model,
        config,
        signature,
        run.tokenizer,
        outcome.predictor,
        bool(outcome.weights),
        sorted(groups.kept.names),
    )


def _no_best(path: Path) -> BadInputError:
    return BadInputError(
        f"{path} keeps no best model; that needs a global model, validation rows and no "
        "differential privacy"
    )


def _own_predictor(
    folder: RunFolder, participants: Participants, client: int, best: bool
) -> Predictor | None:
    """Return None for a client that predicts with the global model."""
    checkpoint, who = load_checkpoint(folder.checkpoint), participants.who(client)
    if checkpoint and not checkpoint.progress.has_own_models and (best or participants.sites):
        return None
    if best:
        raise BadInputError(
            "only the global model is kept from the best round, and no client's own"
        )
    if client in participants.sites:
        raise BadInputError(
            f"{who}'s predictor stays at its site; predict there, from its model folder"
        )
    if not participants.rows()[client]:
        raise BadInputError(f"{who} had no data, so it has no predictor of its own")
    if checkpoint is None:
        raise BadInputError(f"{folder.checkpoint} is missing, and {who}'s predictor needs it")
    store, progress = StateStore.of(folder.path, client), checkpoint.progress
    predictor = store.predictor(max(1, progress.round))
    if predictor is None and progress.has_own_models:
        if (folder.summary() or {}).get("status") == "completed":
            raise BadInputError(f"{who}'s predictor is missing from {store.folder}")
        raise BadInputError(
            "clients make their own predictors when a run ends; to end this one where it is, "
            f"resume it with rounds={progress.round}"
        )
    return predictor
