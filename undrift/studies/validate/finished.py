"""`undrift score` and `deploy score`: a finished model, on the rows that it did not train on."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from conf.compose import amend
from conf.errors import BadInputError
from conf.inheritance import scored_model
from conf.overrides import as_arguments, parse
from conf.schema import Config, Is, with_rules_of
from conf.settings import keys
from conf.validation import listed
from server_app.observers.console import describe_summary
from server_app.storage.models import open_model
from server_app.storage.run_folder import RunFolder, new_folder
from task.data.examples import Examples
from task.export import Exported, described
from task.loading.data import conform
from task.models.weights import Weights
from task.objectives.lookup import objective_kind
from task.predictor import Predictor
from task.readers import read_labelled
from task.training.trainer import Trainer
from task.validation.assessment import assess
from undrift.studies.backend import Backend
from undrift.studies.validate.asking import Model, assessed
from undrift.studies.validate.page import Written, write
from undrift.studies.validate.quieting import only_new_warnings
from undrift.studies.validate.results import Results
from undrift.studies.validate.training_rows import ALL_ROWS, held_out_of, unseen_rows

DESIGN = "finished model"


def score_file(model: Path, exported: Exported, file: Path, arguments: Sequence[str]) -> Written:
    """`exported` is the model in the folder `model`."""
    overrides = parse(arguments)[0]
    allowed = [*keys(Is.FOR_PREDICT), "task.label", "task.duration", "metric", "holdout", "out"]
    allowed.remove("task.positive")
    for key in overrides.keys() - allowed:
        raise BadInputError(f"{key} cannot change when scoring; only {', '.join(allowed)} can")
    exported.refuse_if_incomplete()
    exported.require_probabilities("scoring")
    config, signature = (
        amend(exported.config, {"holdout": True, "out": None} | overrides),
        exported.signature,
    )
    RunFolder(out := Path(config.out or new_folder("score"))).refuse_if_taken()
    config = config.model_copy(update={"task": with_rules_of(config.task, file.stem)})

    note = f"The model was trained on {file.name}, so only the rows that it held out are scored."
    examples = held_out_of(model, exported.config, signature, file) if config.holdout else None
    if examples is None:
        examples = _every_row(exported, config, file)
        note = f"Every row of {file.name} is scored, and is taken to be new to the model."
    trainer = Trainer.for_run(config.training, signature, "auto", model=exported.model)
    outputs = (exported.predictor or Predictor([trainer.initial])).outputs(trainer, examples)
    found = {file.stem: assess(trainer.objective, examples, outputs)}
    results = Results.of(trainer.objective, found)
    if (metric := config.metric) and metric not in results.pooled:
        raise BadInputError(f"metric={metric} should be {', '.join(results.pooled)}")
    command = shlex.join(["undrift", "score", str(model), str(file), *arguments])
    facts = {"design": DESIGN, "method": exported.config.strategy_title, "command": command}
    return write(out, results.document([note], **facts))


def _every_row(exported: Exported, config: Config, file: Path) -> Examples:
    signature = exported.signature
    examples, own = read_labelled(
        replace(config.data, min_rows=1), file, signature, exported.tokenizer
    )
    for name in objective_kind(config.task).names(own.classes):
        if name not in signature.classes:
            raise BadInputError(
                f"{file} has the label {name[:40]!r}, which the model does not know; "
                f"its labels are {listed(signature.classes)}"
            )
    if not len(examples := conform(examples, own, signature, config.task)):
        raise BadInputError(f"{file} has no example to score")
    return examples


def score_sites(model: Path, backend: Backend, arguments: Sequence[str]) -> str:
    """Under noise no exact score may leave, so there is only the summary of a run of no rounds."""
    if (config := _scoring(model, backend, arguments)).egress.scores(is_real=True):
        return str(assess_sites(model, backend, arguments))
    return describe_summary(backend.train(config))


def refuse_training(arguments: Sequence[str]) -> None:
    for key in parse(arguments)[0].keys() & {"init", "rounds", "resume"}:
        raise BadInputError(f"scoring takes no {key}; to train, use `undrift deploy run`")


def _scoring(model: Path, backend: Backend, arguments: Sequence[str]) -> Config:
    refuse_training(arguments)
    given, fixed = parse(arguments)[0], {"init": str(model), "rounds": 0}
    metric = {"metric": described(model)[0].metric} if (model / "model.json").is_file() else {}
    config = backend.compose(as_arguments(metric | given | fixed))
    out = backend.folder(config.out, "score")
    return config.model_copy(update={"out": str(out.resolve())})


def assess_sites(model: Path, backend: Backend, arguments: Sequence[str]) -> Written:
    """It ends with a run of no rounds, which leaves each site the model."""
    if not (config := _scoring(model, backend, arguments)).egress.scores(is_real=True):
        raise BadInputError(
            "privacy withholds exact scores; `undrift deploy score` gets noised ones"
        )
    mixture = None
    if model.is_dir():
        (exported := open_model(model)).refuse_if_incomplete()
        mixture = exported.predictor

    with only_new_warnings() as quieting:
        sites = backend.prepare(config)
        rows = unseen_rows(model, sites)
        assert isinstance(sites.weights, Weights)
        scored = Model(mixture or Predictor([sites.weights]), sites.signature)
        if not (asked := {name: (scored, own) for name, own in rows.items() if own}):
            raise BadInputError(f"the model was trained on every row of these sites. {ALL_ROWS}")
        results = assessed(sites, asked)
        quieting.begin()
        backend.train(config, [*asked])
    words = {
        "all": "Every row is scored at {}.",
        "held out": "Only the rows that training holds out are scored at {}.",
        None: "The model was trained on every row of {}, so none is scored.",
    }
    notes = [
        sentence.format(listed(names))
        for kind, sentence in words.items()
        if (names := [name for name, own in rows.items() if own == kind])
    ]
    command = backend.command("score", str(model), *arguments)
    facts = {"design": DESIGN, "method": scored_model(config), "command": command}
    return write(Path(str(config.out)), results.document(notes, **facts))
