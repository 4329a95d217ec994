"""`undrift personalize`: adapt a finished run to a new user's data, by its strategy's own rule."""

import tempfile
from dataclasses import replace
from pathlib import Path

from flwr.common import parameters_to_ndarrays
from flwr.server import SimpleClientManager

from conf.compose import amend
from conf.errors import BadInputError, RunFailedError
from conf.overrides import Overrides
from server_app.startup.planning import make_plan
from server_app.storage.checkpoint import load_checkpoint
from server_app.storage.run_folder import RunFolder, StoredRun
from strategies.base.bench import Workbench
from strategies.base.client_runtime import open_message
from strategies.base.lookup import find_strategy
from strategies.transport.state_store import StateStore
from task.data.examples import Examples
from task.data.loading import conform
from task.data.readers import FILE_KEYS, read_labelled
from task.export import Outcome, export_model, initial_tensors
from task.objectives.lookup import objective_kind
from task.training.trainer import Trainer

KEYS = ("out", "personal.epochs", "personal.lr", *FILE_KEYS, "device")


def personalize(path: Path, file: Path, overrides: Overrides) -> tuple[Path, int]:
    """Return the folder of the adapted predictor, and how many examples it learnt from."""
    for key in overrides.keys() - KEYS:
        raise BadInputError(f"{key} cannot change when personalising; only {', '.join(KEYS)} can")
    folder = RunFolder(path.resolve())
    run, checkpoint = folder.read(), load_checkpoint(folder.checkpoint)
    if checkpoint is None or (folder.summary() or {}).get("status") != "completed":
        raise BadInputError(f"{path} holds no finished run; resume it first")
    out = folder.path / "personal" / file.stem
    config = amend(run.config, {"out": str(out), "device": "auto"} | overrides)
    if (out := Path(str(config.out))).joinpath("model.json").exists():
        raise BadInputError(f"{out} already holds a model; choose another out")
    run = replace(run, config=config.model_copy(update={"out": str(folder.path)}))
    examples = _read(run, file)

    signature, kind, settings = run.roster.signature, *find_strategy(config)
    counts, tensors = run.roster.class_counts(), initial_tensors(folder.path, config)
    trainer = Trainer.for_run(config.training, signature, config.device, counts, tensors=tensors)
    plan = replace(make_plan(run, trainer, None), server_examples=lambda _: examples)
    strategy, client = kind(plan, settings), max(run.roster.clients) + 1
    (checkpoint.final or checkpoint).restore(strategy)
    parameters = strategy.initialize_parameters(SimpleClientManager())
    strategy.coordinator.evaluation.is_closing = True
    message = strategy.coordinator.evaluation.query(checkpoint.progress.round, client, parameters)
    with tempfile.TemporaryDirectory() as empty:
        groups, store = strategy.coordinator.groups, StateStore(Path(empty))
        bench = Workbench.of(client, config, kind.sends, trainer, groups, examples, store)
        user = kind.client(bench, settings)
        arrays = parameters_to_ndarrays(message.parameters)
        predictor = user.personalise(open_message(user, arrays, message.config))
    if not predictor.is_finite():
        raise RunFailedError("the adaptation diverged; lower personal.lr")

    outcome = Outcome.of(predictor.models[-1], predictor)
    try:
        export_model(out, outcome, trainer, config, signature, run.tokenizer)
    except OSError as error:
        raise BadInputError(f"cannot write to {out}: {error.strerror}") from None
    return out, len(examples)


def _read(run: StoredRun, file: Path) -> Examples:
    config, agreed = run.config, run.roster.signature
    examples, own = read_labelled(config.data, file, agreed, run.tokenizer)
    if unknown := [
        n for n in objective_kind(config.task).names(own.classes) if n not in agreed.classes
    ]:
        raise BadInputError(
            f"{file} has the label {unknown[0][:40]!r}, which the run does not know; "
            f"its labels are {', '.join(agreed.classes[:20])}"
        )
    return conform(examples, own, agreed, config.task)
