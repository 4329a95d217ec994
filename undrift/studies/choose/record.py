"""What choice.json holds. docs/reference/choice.md describes it."""

import os
import statistics
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from conf.embedding import EMBEDDED
from conf.overrides import Overrides, as_arguments
from conf.schema import Is
from conf.settings import keys
from conf.validation import flatten
from server_app.storage.run_folder import RunFolder
from task.files import as_json
from task.objectives.scoring import curves_of
from undrift.report.commands import commands_for
from undrift.report.decision import sentences
from undrift.report.naming import describe_method
from undrift.statistics.gains import Gain
from undrift.statistics.jackknife import Pair, Scored, mean_score, site_means
from undrift.studies.choose.calibration import miscalibrated, risks, tallies_of
from undrift.studies.choose.candidates import CandidateSet, Entrant
from undrift.studies.choose.references import REFERENCES
from undrift.studies.choose.sequential import (
    ALONE,
    BASELINE,
    LOOKS,
    Outcome,
    SequentialComparison,
    Standing,
)
from undrift.studies.choose.site_answers import ALL_ROWS
from undrift.studies.choose.tuning import usual

_COSTS: dict[str, Any] = {"bytes": statistics.fmean, "seconds": statistics.fmean, "epsilon": max}


def record(
    race: SequentialComparison,
    field: CandidateSet,
    overrides: Overrides,
    run: Path,
    more: dict[str, Any] | None = None,
) -> dict[str, Any]:
    standing, data = race.standing, field.data
    assert standing
    winner, settings = standing.winner, flatten(field.problem.model_dump())
    # Paths as the run resolved them, so that the overrides work from any folder.
    overrides |= {k: settings[k] for k in overrides.keys() & keys(Is.PATH) if k in settings}
    for key in EMBEDDED:
        if isinstance(path := overrides.get(key), str) and os.path.isfile(path):
            overrides[key] = os.path.abspath(path)  # the run holds only its content
    scores = {name: mean_score(scored) for name, scored in standing.scored.items()}
    rivals = [n for n in race.candidates if n in standing.gains and n not in race.set_aside]
    versus = {name: _versus(standing, name) for name in (BASELINE, *REFERENCES) if name in scores}
    if rivals:
        runner_up = min(rivals, key=lambda name: standing.gains[name].gain)
        versus["runner_up"] = {"name": runner_up} | _versus(standing, runner_up)
    outcomes = {
        name: [race.outcomes[name][split] for split in range(len(scored))]
        for name, scored in standing.scored.items()
    }
    absent = {
        name: race.failure(name, LOOKS[-1]) or "the budget ended first"
        for name in race.outcomes
        if name not in scores
    }
    choice = {
        "metric": data.objective.metric,
        "is_lower_better": race.scale.is_error,
        "winner": {
            "name": winner,
            "overrides": as_arguments(overrides),
            "run": str(run),
            "score": scores[winner],
        },
        "scores": scores,
        "versus": versus,
        "sites": _sites(race, standing, field),
        "has_real_sites": bool(data.names),
        "margin": standing.margin,
        "is_decided": not standing.unsettled,
        "unsettled": standing.unsettled,
        "would_help": standing.would_help,
        "leader": standing.leader,
        "splits": standing.splits,
        "looks": race.looks,
        "is_cross_validated": field.is_cross_validated,
        "data": field.facts,
        "methods": {name: _method(name, each, standing, field) for name, each in outcomes.items()},
        "left_out": field.left_out | absent,
        "set_aside": race.set_aside,
        "commands": _commands(field, run, overrides, outcomes[winner][0].facts["is_personal"]),
        "curves": _curves(outcomes, field),
    }
    choice = as_json(choice | (more or {}))
    return {"answer": sentences(choice)} | choice


def _commands(
    field: CandidateSet, run: Path, overrides: Overrides, is_personal: bool
) -> dict[str, str]:
    if not field.data.federation:
        return commands_for(run, field.problem, overrides, field.data.names, is_personal)
    if is_personal:  # each site has its own model, and the server none of them
        run = Path("SITE_DIR", "state", RunFolder(run).read().run_id, "model")
    commands = commands_for(run, field.problem, overrides, field.data.names, False)
    return {name: text for name, text in commands.items() if not name.startswith("deploy")}


def _judged(gain: Gain, margin: float) -> dict[str, Any]:
    return {"gain": gain.gain, "low": gain.low, "high": gain.high, "verdict": gain.verdict(margin)}


def _versus(standing: Standing, name: str) -> dict[str, Any]:
    gain = Gain(0.0, 0.0, 0.0) if name == standing.winner else standing.gains[name]
    return _judged(gain, standing.margin)


def _method(
    name: str, outcomes: list[Outcome], standing: Standing, field: CandidateSet
) -> dict[str, Any]:
    entrant, facts = (field.candidates | field.references)[name], [o.facts for o in outcomes]
    picks = Counter(each["trial"] for each in facts)
    costs = {
        key: over(each[key] for each in facts)
        for key, over in _COSTS.items()
        if facts[0].get(key) is not None
    }
    return {
        **({} if name in REFERENCES else {"about": describe_method(entrant.trials[0])}),
        "is_candidate": name in field.candidates,
        "is_personal": facts[0].get("is_personal", False),
        "splits": len(outcomes),
        "trials": [{"settings": s, "picked": picks[n]} for n, s in enumerate(entrant.tuned)],
        **costs,
        **_training(entrant, facts),
        **_calibration(outcomes, field),
        **_versus(standing, name),
    }


def _training(entrant: Entrant, facts: list[dict[str, Any]]) -> dict[str, Any]:
    if "rounds" not in (picked := usual(facts)):
        return {}
    is_improving = facts[0].get("is_improving", False) and not entrant.follows
    return {"rounds": picked["rounds"], "is_improving": is_improving}


def _calibration(outcomes: list[Outcome], field: CandidateSet) -> dict[str, Any]:
    """Name the site where it is worst."""
    if not (sites := risks(outcome.details for outcome in outcomes)):
        return {}
    off = miscalibrated(sites)
    worst = off[0] if off else max(sites, key=lambda site: sites[site].gap)
    risk, name = sites[worst], None if worst == ALL_ROWS else field.data.names[worst]
    found = {"site": name, "observed": risk.observed, "expected": risk.expected}
    return {"calibration": found | {"is_off": bool(off)}}


def _sites(race: SequentialComparison, standing: Standing, field: CandidateSet) -> dict[str, Any]:
    if ALONE not in standing.scored or not field.data.has_site_scores:
        return {}
    names, rows, both = field.data.names, field.data.rows, (standing.winner, ALONE)
    if names:
        ours, theirs = (standing.scored[name] for name in both)
    else:  # other splits have other clients
        details = (race.outcomes[name][0].details for name in both)
        ours, theirs = ([Scored(*(d[f"client.{key}"] for key in Scored._fields))] for d in details)
    pair = Pair(ours, theirs, race.scale)
    winner, alone = site_means(ours[: pair.splits]), site_means(theirs[: pair.splits])
    interval, rate = pair.at if names else pair.in_this_run, standing.error_rate / len(pair.sites)
    risk = risks(race.outcomes[standing.winner][n].details for n in range(len(ours)))
    unscored = dict.fromkeys(("gain", "low", "high")) | {"verdict": "undecided"}
    return {
        names[site] if names else str(site): {
            "rows": count,
            "winner": winner[site],
            "alone": alone[site],
            "observed": risk[site].observed if site in risk else None,
            "expected": risk[site].expected if site in risk else None,
        }
        | (_judged(interval(site, rate), standing.margin) if site in pair.sites else unscored)
        for site, count in enumerate(rows)
        if count
    }


def _curves(outcomes: dict[str, list[Outcome]], field: CandidateSet) -> dict[str, Any]:
    """The Objective's curves over every tested row, and the first split's learning curves."""
    data, by_site = field.data, defaultdict[str, dict[str, Any]](dict)
    for name, each in outcomes.items():
        for site, tally in tallies_of(outcome.details for outcome in each).items():
            where = "all rows" if site == ALL_ROWS else data.names[site]
            by_site[where][name] = curves_of(data.objective, tally)
    learning = {
        name: curve for name, each in outcomes.items() if (curve := each[0].facts.get("curve"))
    }
    return {"test": by_site, "learning": learning}
