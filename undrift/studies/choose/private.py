"""A choice at real sites under record-level privacy, where `privacy.epsilon` is for all its runs.

Every run spends some of it, so they are fixed beforehand: each trial once, on one split. The
winner is the best of them, and is not trained again.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from conf.errors import BadInputError, RunFailedError
from conf.schema import Config
from conf.validation import counted
from server_app.storage.run_folder import RunFolder
from strategies.privacy.accountant import Releases, epsilon_of, noise_for
from strategies.privacy.intervals import noised_scores
from strategies.privacy.terms import Terms, has_noised_scores
from strategies.queries.noised_scores import cells_of
from task.data.blocks import BLOCKS
from task.objectives.scoring import is_error
from undrift.statistics.jackknife import Scored
from undrift.studies.backend import CutOffError
from undrift.studies.choose.candidates import CandidateSet, Entrant
from undrift.studies.choose.data_facts import DataFacts
from undrift.studies.choose.sequential import Outcome

log = logging.getLogger("undrift")

TRIALS = 2
"""For each method, unless the user gives more: every further run makes all of them noisier."""
LEAST_EPSILON = 0.01
ROOM = 0.99
"""Noise is rounded up, which lets a run that repeats a lost round take a few more steps."""


@dataclass(frozen=True)
class Plan:
    budget: float
    runs: int
    each: float
    """One run's epsilon."""
    epsilon: float
    """All runs' together, at the site that spends the most."""


def planned(field: CandidateSet) -> Plan:
    """Give every trial its share of the budget, or raise why there can be no private choice."""
    data, privacy = field.data, field.problem.privacy
    if not privacy.epsilon:
        raise BadInputError("a private choice needs privacy.epsilon, the budget of all its runs")
    if not has_noised_scores(privacy, data.objective, is_real=True):
        raise BadInputError(
            "a private choice needs noised scores, and so classes and privacy.score_share above 0"
        )
    trials = [t for each in (field.candidates | field.references).values() for t in each.trials]
    # Exact for Gaussian releases. Sampled ones are checked below.
    noise = noise_for(privacy.epsilon * ROOM, privacy.delta, 1.0, len(trials))
    each = epsilon_of([Releases(1.0, noise, 1)], privacy.delta)
    while (each := float(f"{each:.3g}")) >= LEAST_EPSILON:
        shares = [_with_epsilon(trial, each) for trial in trials]
        if (total := _epsilon_of(shares, data)) <= privacy.epsilon * ROOM:
            break
        each *= min(0.98, privacy.epsilon * ROOM / total)
    else:
        raise BadInputError(f"privacy.epsilon={privacy.epsilon:g} is too little for these trials")
    _refuse_hidden_scores(shares[0], data, len(trials))
    for entrants in (field.candidates, field.references):
        entrants |= {name: _sharing(entrant, each) for name, entrant in entrants.items()}
    return Plan(privacy.epsilon, len(trials), each, total)


def check_ledgers(data: DataFacts) -> None:
    """Have each site check that its lifetime budget has room for the whole study."""
    assert data.federation
    whole = data.problem.privacy.model_copy(update={"score_share": 0, "max_epsilon": None})
    try:
        data.federation.prepare(
            data.problem.model_copy(update={"privacy": whole}), checks_ledger=True
        )
    except BadInputError as error:
        raise BadInputError(f"the study is not begun, since {error}") from None


def announce(plan: Plan) -> None:
    log.info(
        "privacy.epsilon=%g is for the whole study: %s at epsilon %g each, %.3g together",
        *(plan.budget, counted(plan.runs, "run"), plan.each, plan.epsilon),
    )


def trial_folder(root: Path, place: int, trial: int) -> Path:
    """`place` is the method's among all. These runs are kept, since a repeat would be charged."""
    return root / "splits" / f"run-{place}-{trial}"


def tuned(data: DataFacts, entrant: Entrant, root: Path, place: int) -> Outcome:
    """Run a method's trials, and return the best on validation. A score is over all sites' rows."""
    assert data.federation
    metric, found, failure = data.objective.metric, {}, "the noise hides its scores"
    for number, config in enumerate(entrant.trials):
        folder = RunFolder(trial_folder(root, place, number))
        try:
            if (summary := folder.summary() or {}).get("status") != "completed":
                summary = data.federation.train(config.model_copy(update={"out": str(folder.path)}))
        except CutOffError:
            raise
        except RunFailedError as error:
            failure = str(error)
        if f"test_{metric}" in summary:
            found[number] = summary
    if not found:
        return Outcome(None, {"failure": failure})
    sign = -1 if is_error(data.objective, metric) else 1
    best = max(found, key=lambda n: sign * found[n].get(f"val_{metric}", -sign * math.inf))
    summary, score = found[best], found[best][f"test_{metric}"]
    facts = {
        "trial": best,
        "is_personal": False,
        "bytes": summary["bytes_up"] + summary["bytes_down"],
        "seconds": summary["seconds"],
        "epsilon": summary["epsilon"],
    }
    scored = Scored(np.array([score]), np.full((1, BLOCKS), np.nan), np.array([data.test_rows]))
    return Outcome(scored, facts)


def _with_epsilon(config: Config, epsilon: float) -> Config:
    privacy = config.privacy.model_copy(update={"epsilon": epsilon})
    return config.model_copy(update={"privacy": privacy})


def _sharing(entrant: Entrant, epsilon: float) -> Entrant:
    trials = [_with_epsilon(trial, epsilon) for trial in entrant.trials]
    return replace(entrant, trials=trials, fixed=entrant.fixed | {"privacy.epsilon": epsilon})


def _epsilon_of(configs: Sequence[Config], data: DataFacts) -> float:
    def releases(config: Config, rows: int) -> list[Releases]:
        terms = Terms.of(config.privacy, config.local, rows, has_scores=True)
        return terms.releases(terms.round_steps * (config.privacy.planned_rounds or 1), 1)

    return max(
        epsilon_of([r for c in configs for r in releases(c, rows)], data.problem.privacy.delta)
        for rows in {*data.training_rows}
    )


def _refuse_hidden_scores(config: Config, data: DataFacts, runs: int) -> None:
    """Try the noise on an even table, before anything is spent on scores that it would hide."""
    objective, cells = data.objective, cells_of(data.objective)
    noise = Terms.of(config.privacy, config.local, max(data.training_rows), True).score_noise or 0
    counts = np.full(cells, data.test_rows / math.prod(cells))
    if objective.metric not in (known := objective.cell_scores(counts)):
        raise BadInputError(f"a private choice needs metric to be {', '.join(known)}")
    deviation = noise * math.sqrt(len(data.names))
    if objective.metric not in noised_scores(objective, counts, data.test_rows, deviation):
        raise BadInputError(
            f"shared among {counted(runs, 'run')}, this budget's noise would hide the scores of "
            f"{data.test_rows:,} test rows; try fewer strategies or --trials, or raise "
            "privacy.epsilon or privacy.score_share"
        )
