"""`undrift personalize`: adapt a finished run to a new user's data, by its strategy's own rule."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from flwr.common import parameters_to_ndarrays
from flwr.server import SimpleClientManager

from conf.compose import amend
from conf.errors import BadInputError, RunFailedError
from conf.overrides import Overrides
from conf.schema import Is
from conf.settings import keys
from server_app.startup.planning import make_plan
from server_app.storage.checkpoint import load_checkpoint
from server_app.storage.run_folder import RunFolder, StoredRun
from strategies.base.client import Client
from strategies.runtime.client_runtime import context_for, open_message
from strategies.runtime.coordinator import Coordinator, coordinated
from strategies.runtime.lookup import find_strategy
from strategies.transport.state_store import StateStore
from task.cells import aligned
from task.data.examples import Examples
from task.data.splitting import held_for_validation
from task.export import Outcome, export_model, initial_tensors
from task.loading.data import conform
from task.objectives.class_weights import with_class_weights
from task.objectives.classes import Classes
from task.objectives.lookup import objective_kind
from task.objectives.scored_rows import ScoredRows
from task.predictor import Predictor
from task.readers import read_labelled
from task.seeds import stream
from task.training.trainer import Trainer

HELD_OUT, FEWEST_TO_SPLIT = 0.2, 25


def personalize(path: Path, file: Path, overrides: Overrides) -> tuple[Path, str]:
    """Return the folder of the adapted predictor, and an account of how it does."""
    allowed = keys(Is.FOR_PERSONALIZE)
    for key in overrides.keys() - allowed:
        raise BadInputError(
            f"{key} cannot change when personalising; only {', '.join(allowed)} can"
        )
    folder = RunFolder(path.resolve())
    run, checkpoint = folder.read(), load_checkpoint(folder.checkpoint)
    if checkpoint is None or (folder.summary() or {}).get("status") != "completed":
        raise BadInputError(f"{path} holds no finished run; resume it first")
    out = folder.path / "personal" / file.stem
    defaults = {"out": str(out), "device": "auto", "personal.checked": True}
    config = amend(run.config, defaults | overrides)
    if (out := Path(str(config.out))).joinpath("model.json").exists():
        raise BadInputError(f"{out} already holds a model; choose another out")
    run = replace(run, config=config.model_copy(update={"out": str(folder.path)}))
    examples, held_out = _read(run, file)

    signature, kind, settings = run.participants.signature, *find_strategy(config)
    counts, tensors = run.participants.class_counts(), initial_tensors(folder.path, config)
    if signature.class_weights is None:  # as in run formats 1 and 2
        signature = with_class_weights(signature, config, counts)
    trainer = Trainer.for_run(config.training, signature, config.device, counts, tensors=tensors)
    plan = replace(make_plan(run, trainer, None), server_examples=lambda _: examples)
    strategy, client = coordinated(kind(plan, settings)), max(run.participants.clients) + 1
    (checkpoint.final or checkpoint).restore(strategy)
    parameters = strategy.initialize_parameters(SimpleClientManager())
    Coordinator.of(strategy).evaluation.is_closing = True
    message = Coordinator.of(strategy).evaluation.query(
        checkpoint.progress.round, client, parameters
    )
    with tempfile.TemporaryDirectory() as empty:
        groups, store = strategy.coordinator.groups, StateStore(Path(empty))
        context = context_for(client, config, kind.sends, trainer, groups, examples, store)
        context.held_out = {"val": held_out}
        user = kind.client(context, settings)
        arrays = parameters_to_ndarrays(message.parameters)
        predictor = user.personalise(open_message(user, arrays, message.config))
    if not predictor.is_finite():
        raise RunFailedError("the adaptation diverged; lower personal.lr")

    shared = strategy.coordinator.predictor() if strategy.has_global_model else None
    account = _account(user, shared, predictor)
    outcome = Outcome.of(predictor.models[-1], predictor)
    try:
        export_model(out, outcome, trainer, config, signature, run.tokenizer)
    except OSError as error:
        raise BadInputError(f"cannot write to {out}: {error.strerror}") from None
    return out, account


def _account(user: Client, shared: Predictor | None, own: Predictor) -> str:
    trainer, examples = user.context.trainer, user.context.examples
    held_out = user.context.held_out["val"]
    objective, adaptation = trainer.objective, user.adaptation
    lines = [f"Adapted to {len(examples):,} examples."]
    if adaptation and not adaptation.share:
        lines = [f"Adapting to {len(examples):,} examples did not help, so the model is unchanged."]
    elif adaptation and adaptation.share < 1:
        lines[0] += (
            f" The full rate failed its checks, so it took 1/{1 / adaptation.share:g} of it."
        )
    models = {"before": shared, "after": own} if shared else {"after": own}
    table = [["", *models]]
    if len(held_out):
        outputs = {name: model.outputs(trainer, held_out) for name, model in models.items()}
        if adaptation and adaptation.chose(own):
            outputs["after"] = adaptation.validation_outputs()
        scores = [ScoredRows(objective, held_out.labels, o).scores for o in outputs.values()]
        table += [
            [f"{name} on {len(held_out):,} held-out examples", *(f"{s[name]:.3f}" for s in scores)]
            for name in dict.fromkeys([objective.metric, "loss"])
            if all(name in each for each in scores)
        ]
    else:
        lines.append("They are too few to hold any out, so there is no score.")
    if isinstance(objective, Classes) and len(objective.classes) == 2:
        event, observed = objective.classes[1][:20], examples.labels.mean()
        title = f"mean risk of {event!r} ({observed:.1%} observed)"
        each = (
            objective.class_probabilities(model.outputs(trainer, examples))
            for model in models.values()
        )
        table.append([title, *(f"{chances[:, 1].mean():.1%}" for chances in each)])
    return "\n".join([*lines, aligned(table)] if table[1:] else lines)


def _read(run: StoredRun, file: Path) -> tuple[Examples, Examples]:
    """Return the examples to learn from, and those to check and score on."""
    config, agreed = run.config, run.participants.signature
    examples, own = read_labelled(config.data, file, agreed, run.tokenizer)
    if unknown := [
        n for n in objective_kind(config.task).names(own.classes) if n not in agreed.classes
    ]:
        raise BadInputError(
            f"{file} has the label {unknown[0][:40]!r}, which the run does not know; "
            f"its labels are {', '.join(agreed.classes[:20])}"
        )
    has_classes, random = objective_kind(config.task).reads_text, stream(config.seed, "validation")
    is_held = held_for_validation(examples, HELD_OUT, has_classes, random)
    if len(examples) >= FEWEST_TO_SPLIT and is_held.any():
        learnt, held_out = (
            conform(examples.select(np.flatnonzero(side)), own, agreed, config.task)
            for side in (~is_held, is_held)
        )
        if len(learnt) and len(held_out):  # a short series may hold no window
            return learnt, held_out
    whole = conform(examples, own, agreed, config.task)
    return whole, whole.select(np.arange(0))
