"""`undrift choose`: the candidates, their comparison, the winner's run and choice.json."""

import contextlib
import functools
import hashlib
import logging
import math
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from conf import formats
from conf.compose import compose_jobs
from conf.errors import BadInputError, RunFailedError
from conf.overrides import Overrides, as_arguments, parse
from conf.schema import Config
from server_app.muting import muted
from server_app.startup.resuming import identity
from server_app.storage.run_folder import RunFolder
from task.devices import pick_device
from task.documents import write_document
from task.objectives.scoring import is_error
from task.targets import own_digest
from undrift.engines.cluster import Cluster
from undrift.engines.workers import usable_cores
from undrift.experiments.launching import Launcher, split_launcher
from undrift.experiments.multirun import default_folder, earlier_defaults
from undrift.experiments.spreading import spread
from undrift.report.gathering import CHOICE_FILE, WINNER
from undrift.report.units import Unit, is_share
from undrift.statistics.jackknife import Scale, mean_score
from undrift.studies.backend import Backend, CutOffError
from undrift.studies.choose import private
from undrift.studies.choose.candidates import CandidateSet, Entrant
from undrift.studies.choose.jobs import Job, scored_every, work
from undrift.studies.choose.ledger import Ledger, first_format
from undrift.studies.choose.preset import MOST_TRIALS, by_key, read_preset
from undrift.studies.choose.record import record
from undrift.studies.choose.schedule import Budget, Schedule
from undrift.studies.choose.sequential import Outcome, SequentialComparison
from undrift.studies.choose.tuning import CHECKS, usual

log = logging.getLogger("undrift")


def choose(
    backend: Backend,
    arguments: Sequence[str],
    budget: Budget,
    trials: int | None,
    margin: float | None,
) -> Path:
    """Return the folder that holds choice.json."""
    if trials is not None and not 1 <= trials <= MOST_TRIALS:
        raise BadInputError(f"--trials must be 1 to {MOST_TRIALS:,}")
    if margin is not None and not 0 < margin < math.inf:
        raise BadInputError("--margin must be above 0")
    typed = [*arguments, f"--budget={budget.seconds:g}s"]
    typed += [
        f"--{flag}={value}" for flag, value in (("trials", trials), ("margin", margin)) if value
    ]
    arguments, for_launcher = split_launcher(arguments)
    if for_launcher not in ([], ["hydra/launcher=ray"]):
        raise BadInputError("choose uses every core by itself. Its one launcher is ray")
    given = by_key(arguments, {})
    if not backend.is_local:
        if for_launcher:
            raise BadInputError("a federation's sites do the work, so it takes no launcher")
        backend.adapted(dict.fromkeys(given))  # which says that these have no effect
        given = {key: word for key, word in given.items() if key not in ("engine", "workers")}
        is_private = "privacy.unit" in given and "record" in given["privacy.unit"]
        trials = trials or (private.TRIALS if is_private else None)
    for key in given.keys() & {"fold", "resume"}:
        raise BadInputError(
            f"choose takes no {key}: it tests every fold, and goes on when repeated"
        )
    named = parse([given.pop("candidates", "candidates=default")])[0]["candidates"]
    own = parse([given.pop(key) for key in ("out", "workers") if key in given])[0]
    placed = compose_jobs([own])[0][1]
    is_format_1 = bool(placed.out) and first_format(Path(str(placed.out))) == 1
    preset = read_preset("format_1" if is_format_1 and named == "default" else str(named))
    preset = preset.model_copy(update={"most_rounds": 1}) if is_format_1 else preset
    field = CandidateSet(given, preset, trials or preset.trials, backend)
    if is_format_1 and (rules := earlier_defaults(_configs(field), given)):
        given = by_key(as_arguments(rules), {}) | given
        field = CandidateSet(given, preset, trials or preset.trials, backend)
    plan = private.planned(field) if field.data.is_private else None
    objective, entrants = field.data.objective, field.candidates | field.references
    metric = objective.metric
    scale = Scale(is_error(objective, metric), is_share(metric), field.is_cross_validated)
    if margin and scale.is_share and margin >= 1:
        raise BadInputError(f"--margin is a fraction, so {margin:g} points are {margin / 100:g}")
    described = _identity(entrants, field.fingerprint)
    if not backend.is_local:  # the same files simulated have other references
        described = f"deployed {described}"
    root = backend.folder(placed.out or default_folder("choice", described), "choice")
    if plan and not any(root.glob("splits/run-*")):
        private.check_ledgers(field.data)
    with RunFolder(root).locked():
        ledger = Ledger(root, described, [*entrants])
        race = SequentialComparison(
            [*field.candidates], [*field.references], scale, margin, ledger.looks
        )
        for stored in ledger.read():
            race.add(*stored)
        _announce(field, root, race.splits)
        if plan:
            _run_privately(race, field, ledger, plan, root)
        elif field.data.federation:
            _run(race, field, ledger, budget, 1, root / ".scratch", None)
        else:
            with Launcher(for_launcher, 1, root).cluster(_configs(field), root) as cluster:
                room = cluster.room_for(field.problem) if cluster else _at_once(field.problem)
                at_once = placed.workers if "workers" in own else room
                _run(race, field, ledger, budget, at_once, root / ".scratch", cluster)
        standing = race.finish()
        ledger.note_looks(race.looks)
        (root / CHOICE_FILE).unlink(missing_ok=True)  # it may name a winner that is replaced now
        more = {"privacy": asdict(plan), "would_help": "data"} if plan else {}
        more["command"] = backend.command("choose", *typed)
        if plan:
            overrides = _keep_winner(race, entrants, root)
        else:
            overrides = _train_winner(backend, race, entrants[standing.winner], root / WINNER)
        choice = record(race, field, overrides, root / WINNER, more)
        write_document(root / CHOICE_FILE, choice, formats.CHOICE)
    return root


def _configs(field: CandidateSet) -> list[Config]:
    entrants = (field.candidates | field.references).values()
    return [trial for each in entrants for trial in each.trials if isinstance(trial, Config)]


def _identity(entrants: dict[str, Entrant], fingerprint: str) -> str:
    described = [
        (name, identity(t, own_digest(t.code_targets), fingerprint) if isinstance(t, Config) else t)
        for name, entrant in entrants.items()
        for t in entrant.trials
    ]
    described += [(name, e.most_rounds) for name, e in entrants.items() if e.most_rounds]
    return hashlib.sha256(repr(described).encode()).hexdigest()


def _at_once(problem: Config) -> int:
    cores = max(1, usable_cores() // problem.threads)
    is_on_gpu = pick_device(problem.device).type == "cuda"
    return min(cores, torch.cuda.device_count()) if is_on_gpu else cores


def _announce(field: CandidateSet, root: Path, splits: int) -> None:
    facts = field.facts
    log.info(
        "Choosing for %d clients with %s rows%s%s: %s",
        *(facts["clients"], f"{facts['rows']:,}"),
        "" if math.isnan(facts["skew"]) else f" and label skew {facts['skew']:.2f}",
        *(f", after {splits} splits" * bool(splits), root),
    )
    log.info("Candidates: %s", ", ".join(field.candidates))
    log.info("References: %s", ", ".join(field.references) or "none")
    for name, why in field.left_out.items():
        log.warning("Not trying %s: %s", name, why)


def _run(
    race: SequentialComparison,
    field: CandidateSet,
    ledger: Ledger,
    budget: Budget,
    at_once: int,
    scratch: Path,
    cluster: Cluster | None,
) -> None:
    schedule = Schedule(race, field, budget, scratch)
    progress = _Progress(race, budget, Unit(field.data.objective.metric))
    scratch.mkdir(exist_ok=True)
    try:
        elsewhere = functools.partial(cluster.submit, config=field.problem) if cluster else None
        results = spread(work, schedule.jobs(), at_once, schedule.is_enough, elsewhere)
        with contextlib.closing(results):
            for job, outcome in results:
                if outcome.facts.get("is_cut"):  # a repeat of the command does it in full
                    schedule.is_cut = True
                else:
                    ledger.add(job.name, job.split, outcome)
                if job.is_needed or not outcome.facts.get("is_cut"):
                    race.add(job.name, job.split, outcome)
                    progress.show(job, outcome)
    except KeyboardInterrupt:
        log.warning("Interrupted. To go on, repeat the command")
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


class _Progress:
    def __init__(self, race: SequentialComparison, budget: Budget, unit: Unit) -> None:
        self._race, self._budget, self._unit = race, budget, unit
        self._splits, self._paused = race.splits, {*race.paused}

    def show(self, job: Job, outcome: Outcome) -> None:
        race, budget = self._race, self._budget
        if failure := outcome.facts.get("failure"):
            log.warning("[%s] %s failed on split %d: %s", budget, job.name, job.split + 1, failure)
        elif outcome.facts.get("is_cut"):
            log.warning("[%s] the budget is too short to tune %s in full", budget, job.name)
        elif job.split == 0:
            log.info("[%s] tuned %s", budget, job.name)
        if self._splits < (count := race.splits):
            self._splits = count
            scores = [
                f"{name} {self._unit.amount(mean_score(race.scored(name, count)))}"
                for name in race.candidates
                if name not in self._paused and race.has_scores(name, count)
            ]
            log.info("[%s] split %d: %s", budget, count, ", ".join(scores))
        if (paused := sorted(race.paused.keys() - self._paused)) and not race.is_over:
            log.info("[%s] no more splits are needed of %s", budget, ", ".join(paused))
        self._paused = {*race.paused}


def _run_privately(
    race: SequentialComparison, field: CandidateSet, ledger: Ledger, plan: private.Plan, root: Path
) -> None:
    private.announce(plan)
    for place, (name, entrant) in enumerate((field.candidates | field.references).items()):
        if not race.outcomes[name]:
            with muted("undrift"):
                outcome = private.tuned(field.data, entrant, root, place)
            ledger.add(name, 0, outcome)
            race.add(name, 0, outcome)
            log.info("%s: %s", name, outcome.facts.get("failure", "tuned"))


def _keep_winner(race: SequentialComparison, entrants: dict[str, Entrant], root: Path) -> Overrides:
    assert race.standing
    name = race.standing.winner
    trial = race.outcomes[name][0].facts["trial"]
    shutil.rmtree(root / WINNER, ignore_errors=True)
    shutil.copytree(private.trial_folder(root, [*entrants].index(name), trial), root / WINNER)
    return entrants[name].fixed | entrants[name].tuned[trial]


def _train_winner(
    backend: Backend, race: SequentialComparison, entrant: Entrant, folder: Path
) -> Overrides:
    """Use the settings that validation picked most often, or the first split's if those fail."""
    assert race.standing
    outcomes = race.outcomes[race.standing.winner]
    facts = [outcomes[n].facts for n in range(len(race.standing.scored[race.standing.winner]))]
    for picked in (usual(facts), facts[0]):
        config = entrant.trial(picked).model_copy(update={"out": str(folder)})
        if entrant.most_rounds:  # scoring each of many rounds would take longer than training
            config = scored_every(config, max(1, config.rounds // CHECKS))
        if (earlier := RunFolder(folder)).holds_run():
            stored = earlier.read().config
            if identity(stored) != identity(config.model_copy(update={"clients": stored.clients})):
                shutil.rmtree(folder)
        try:
            with muted("undrift"):
                backend.train(config)
            break
        except RunFailedError as error:
            if entrant.settings(picked) == entrant.settings(facts[0]) or isinstance(
                error, CutOffError
            ):
                raise
    return entrant.fixed | entrant.settings(picked)
