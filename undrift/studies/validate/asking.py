"""Have each site assess a model, and pool what they tell."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from conf.validation import listed
from strategies.privacy.masking import FEWEST_MASKED
from strategies.queries.validation import Rows, Validation
from strategies.transport.wire import pack_array
from task.data.signature import Signature
from task.export import Exported
from task.objectives.lookup import objective_for
from task.predictor import Predictor
from task.training.trainer import Trainer
from task.validation.assessment import scales_of
from undrift.statistics.meta_analysis import from_sums
from undrift.studies.backend import Sites
from undrift.studies.validate.results import Results


class Model(NamedTuple):
    predictor: Predictor
    signature: Signature

    @classmethod
    def of(cls, exported: Exported) -> "Model":
        signature, settings = exported.signature, exported.config.training
        if exported.predictor:
            return cls(exported.predictor, signature)
        trainer = Trainer.for_run(settings, signature, "cpu", model=exported.model)
        return cls(Predictor([trainer.initial]), signature)


def assessed(sites: Sites, asked: Mapping[str, tuple[Model, Rows]]) -> Results:
    """`asked` is by the site's name. Under secure aggregation there is only the total."""
    config = sites.config
    objective = objective_for(config.task, sites.signature, config.metric)
    names, is_masked = [*scales_of(objective)], config.egress.is_masked
    queries = {
        site: Validation(
            signature=model.signature,
            predictor=pack_array(model.predictor.sections()),
            names=names,
            rows=rows,
            is_summed=is_masked,
        )
        for site, (model, rows) in asked.items()
    }
    notes = []
    if small := [name for name in sites.invited if name not in sites.names]:
        notes.append(f"Too small to take part (policy.min_rows): {listed(small)}.")
    if counts := sites.participants.no_outcome:
        places = listed([f"{count:,} at {name}" for name, count in counts.items()])
        notes.append(f"Rows with no outcome are left out, among them {places}.")
    if not is_masked:
        answers = sites.each_own(queries)
        found = Results.of(objective, {site: queries[site].read(answers[site]) for site in asked})
        return replace(found, notes=[*notes, *found.notes])
    total = sites.sum_own(queries)
    pooled = {
        name: from_sums(round(count), *sums) if round(count) >= FEWEST_MASKED else None
        for name, (count, *sums) in zip(names, total["estimates"].tolist(), strict=True)
    }
    notes.append(
        "Secure aggregation hides each site's scores, so there is only their summary, in which "
        "all sites weigh the same."
    )
    if thin := round(float(total["is_partial"])):
        notes.append(f"Some scores lack {thin} of the sites, for a small cell (policy.min_rows).")
    return Results(objective, {}, pooled, round(float(total["rows"])), notes)
