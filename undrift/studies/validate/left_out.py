"""`undrift validate`: leave each site out in turn, train on the rest, and score all its rows."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from conf.errors import BadInputError, RunFailedError
from conf.overrides import as_arguments, parse
from conf.schema import Config
from conf.validation import listed
from server_app.startup.findings import has_real_sites
from server_app.storage.models import open_model
from strategies.privacy.masking import FEWEST_MASKED
from task.data.signature import OTHER
from task.objectives.lookup import objective_for
from task.objectives.survival import Survival
from undrift.report.gathering import FOLDS
from undrift.studies.backend import Backend, Sites
from undrift.studies.validate.asking import Model, assessed
from undrift.studies.validate.page import Written, write
from undrift.studies.validate.quieting import SHOWN, only_new_warnings
from undrift.studies.validate.training_rows import lineage, sites_of

log = logging.getLogger("undrift")


def validate(backend: Backend, arguments: Sequence[str]) -> Written:
    config, given = backend.compose(arguments), parse(arguments)[0]
    if backend.is_local and not has_real_sites(config) and "policy.min_rows" not in given:
        config = backend.compose([*arguments, "policy.min_rows=1"])  # as in a run of such clients
    _refuse_noise(config, backend.is_local)
    if backend.is_local and config.engine == "flower":
        log.warning("engine=flower has no effect in a validation")
    out = backend.folder(config.out, "validate")
    if "holdout" not in given and not config.early_stopping.patience:
        config = config.model_copy(update={"holdout": False})
    with only_new_warnings() as quieting:
        sites = backend.prepare(_on_every_row(config))
        _refuse_unfit(sites)
        quieting.begin()
        models, epsilons = _trained_without_each(backend, config, sites, out)
        scoring = _on_every_row(config)
        if isinstance(objective := objective_for(config.task, sites.signature), Survival):
            # Or each model would give its risks by the mean duration of its own sites.
            task = config.task.model_copy(update={"risk_by": objective.times})
            scoring = scoring.model_copy(update={"task": task})
        asked = backend.prepare(scoring)
        results = assessed(asked, {name: (model, "all") for name, model in models.items()})
    words = [word for word in arguments if not word.startswith("out=")]
    document = results.document(
        _notes(sites, models, epsilons),
        design="leave one site out",
        method=config.strategy_title,
        command=backend.command("validate", *words),
        next=backend.command("run", *words),
    )
    return write(out, document)


def _on_every_row(config: Config) -> Config:
    stopping = config.early_stopping.model_copy(update={"patience": None})
    return config.model_copy(update={"holdout": False, "early_stopping": stopping})


def _trained_without_each(
    backend: Backend, config: Config, sites: Sites, out: Path
) -> tuple[dict[str, Model], list[float]]:
    models, epsilons = {}, []
    for number, name in enumerate(sites.names, 1):
        log.info("Training without %s (%d of %d)", name, number, len(sites.names), extra=SHOWN)
        folder = out.resolve() / FOLDS / re.sub(r"[^\w-]+", "_", f"{number}-{name[:40]}")
        others = [other for other in sites.names if other != name]
        try:
            summary = backend.train(config.model_copy(update={"out": str(folder)}), others)
        except (BadInputError, RunFailedError) as error:
            error.args = (f"without {name}: {error}",)
            raise
        except KeyboardInterrupt:
            log.warning("To go on, repeat the command with %s", *as_arguments({"out": str(out)}))
            raise
        models[name] = Model.of(open_model(folder))
        if unseen := {*sites.signature.classes} - {*models[name].signature.classes, OTHER}:
            raise BadInputError(
                f"only {name} has the label {min(unseen)[:40]!r}, so a model of the other sites "
                "cannot give it; recode it with task.harmonize, or list it in task.schema"
            )
        if summary.get("epsilon"):
            epsilons.append(summary["epsilon"])
    return models, epsilons


def _refuse_noise(config: Config, is_local: bool) -> None:
    if config.egress.scores(is_real=not is_local):
        return
    if config.privacy.hides_clients:
        raise BadInputError(
            "validation tells each site's own scores, which is what privacy.unit=client hides"
        )
    raise BadInputError(
        "validation needs exact scores from each site, which record-level privacy withholds, so "
        "nothing is run or charged. `undrift deploy score` gets noised scores of one finished "
        "model, and `undrift validate` on files shows what the noise costs"
    )


def _refuse_unfit(sites: Sites) -> None:
    config, fewest = sites.config, 2
    if config.egress.is_masked:
        fewest = FEWEST_MASKED + 1
    if len(sites.names) < fewest:
        how = " under secure aggregation" if config.egress.is_masked else ""
        raise BadInputError(
            f"to leave a site out{how} there must be {fewest} or more, and there are only these: "
            f"{listed(sites.names)}. For a finished model, use `undrift score`"
        )
    if not sites.participants.site_fingerprints:
        raise BadInputError("these sites have no data of their own; use `undrift validate`")
    if not sites.has_shared_model:
        raise BadInputError(
            f"{config.strategy_title} leaves all or part of its model at each site, so it has "
            "none for a site that is left out; choose a method with a whole global model"
        )
    for run in lineage(config.init):
        then, now = ((c.task.name, c.task.path, c.site_files) for c in (run.config, config))
        is_same = then == now and not run.participants.site_fingerprints
        if is_same or sites_of(run).keys() & {*sites.names}:
            raise BadInputError("init was trained on these sites, so none of them can be left out")


def _notes(sites: Sites, models: dict[str, Model], epsilons: Sequence[float]) -> list[str]:
    notes = []
    if short := [n for n, m in models.items() if m.signature.classes != sites.signature.classes]:
        notes.append(
            f"Rows with a rare label that no other site has are left out at {listed(short)}."
        )
    if sites.has_own_models:
        notes.append("These are scores of the global model, since a new site has none of its own.")
    if epsilons:
        notes.append(
            f"Each of the {len(models)} runs has epsilon {max(epsilons):.3g}. The scores are "
            "exact, and outside it."
        )
    return notes
