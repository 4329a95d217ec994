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
from strategies.queries.derivatives import with_own_intercepts
from strategies.runtime.client_runtime import context_for, open_message
from strategies.runtime.coordinator import Coordinator, coordinated
from strategies.runtime.lookup import find_strategy
from strategies.transport.state_store import StateStore
from task.adaptation import Adaptation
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
    is_intercept = config.site_effect == "intercept"
    config = config.model_copy(update={"site_effect": run.config.site_effect})
    run = replace(run, config=config.model_copy(update={"out": str(folder.path)}))
    whole, examples, held_out = _read(run, file)

    signature, kind, settings = run.participants.signature, *find_strategy(config)
    counts, tensors = run.participants.class_counts(), initial_tensors(folder.path, config)
    if signature.class_weights is None:  # as in run formats 1 and 2
        signature = with_class_weights(signature, config, counts)
    trainer = Trainer.for_run(config.training, signature, config.device, counts, tensors=tensors)
    plan = replace(make_plan(run, trainer, None), server_examples=lambda _: examples)
    strategy = coordinated(kind(plan, settings))
    (checkpoint.final or checkpoint).restore(strategy)
    shared = strategy.coordinator.predictor() if strategy.has_global_model else None
    if is_intercept:
        predictor, tested = (_with_intercept(trainer, shared, rows) for rows in (whole, examples))
        lines, examples, adaptation = (
            [f"Refitted the intercept to {len(whole):,} examples."],
            whole,
            None,
        )
    else:
        client = max(run.participants.clients) + 1
        parameters = strategy.initialize_parameters(SimpleClientManager())
        (evaluation := Coordinator.of(strategy).evaluation).is_closing = True
        message = evaluation.query(checkpoint.progress.round, client, parameters)
        with tempfile.TemporaryDirectory() as empty:
            groups, store = strategy.coordinator.groups, StateStore(Path(empty))
            context = context_for(client, config, kind.sends, trainer, groups, examples, store)
            context.held_out = {"val": held_out}
            user = kind.client(context, settings)
            arrays = parameters_to_ndarrays(message.parameters)
            predictor = tested = user.personalise(open_message(user, arrays, message.config))
        lines = [_how_adapted(len(examples), adaptation := user.adaptation)]
    if not predictor.is_finite():
        raise RunFailedError("the adaptation diverged; lower personal.lr")

    before = {"before": shared} if shared else {}
    table = [["", *before, "after"]]
    if len(held_out):
        table += _scores(trainer, held_out, [*before.values(), tested], adaptation)
    else:
        lines.append("They are too few to hold any out, so there is no score.")
    table += _risks(trainer, examples, [*before.values(), predictor])
    account = "\n".join([*lines, aligned(table)] if table[1:] else lines)
    outcome = Outcome.of(predictor.models[-1], predictor)
    try:
        export_model(out, outcome, trainer, config, signature, run.tokenizer)
    except OSError as error:
        raise BadInputError(f"cannot write to {out}: {error.strerror}") from None
    return out, account


def _with_intercept(trainer: Trainer, shared: Predictor | None, rows: Examples) -> Predictor:
    if not shared or len(shared.models) > 1:
        raise BadInputError("site_effect=intercept needs a run with one model for all sites")
    [weights] = shared.models
    return Predictor([with_own_intercepts(trainer, weights, trainer.batches(weights, rows), 0)])


def _how_adapted(rows: int, adaptation: Adaptation | None) -> str:
    if adaptation and not adaptation.share:
        return f"Adapting to {rows:,} examples did not help, so the model is unchanged."
    words = f"Adapted to {rows:,} examples."
    if adaptation and adaptation.share < 1:
        words += f" The full rate failed its checks, so it took 1/{1 / adaptation.share:g} of it."
    return words


def _scores(
    trainer: Trainer, rows: Examples, models: list[Predictor], adaptation: Adaptation | None
) -> list[list[str]]:
    outputs = [model.outputs(trainer, rows) for model in models]
    if adaptation and adaptation.chose(models[-1]):
        outputs[-1] = adaptation.validation_outputs()
    scores = [ScoredRows(trainer.objective, rows.labels, each).scores for each in outputs]
    return [
        [f"{name} on {len(rows):,} held-out examples", *(f"{s[name]:.3f}" for s in scores)]
        for name in dict.fromkeys([trainer.objective.metric, "loss"])
        if all(name in each for each in scores)
    ]


def _risks(trainer: Trainer, rows: Examples, models: list[Predictor]) -> list[list[str]]:
    objective = trainer.objective
    if not (isinstance(objective, Classes) and len(objective.classes) == 2):
        return []
    title = f"mean risk of {objective.classes[1][:20]!r} ({rows.labels.mean():.1%} observed)"
    each = (objective.class_probabilities(model.outputs(trainer, rows)) for model in models)
    return [[title, *(f"{chances[:, 1].mean():.1%}" for chances in each)]]


def _read(run: StoredRun, file: Path) -> tuple[Examples, Examples, Examples]:
    """Return all the examples, those to learn from, and those to check and score on."""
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
    whole = conform(examples, own, agreed, config.task)
    if len(examples) >= FEWEST_TO_SPLIT and is_held.any():
        learnt, held_out = (
            conform(examples.select(np.flatnonzero(side)), own, agreed, config.task)
            for side in (~is_held, is_held)
        )
        if len(learnt) and len(held_out):  # a short series may hold no window
            return whole, learnt, held_out
    return whole, whole, whole.select(np.arange(0))
