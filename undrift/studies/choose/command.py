"""`undrift choose` from start to end: the field, the race, the winner's run and choice.json."""

import contextlib
import functools
import hashlib
import logging
import math
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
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
from undrift.studies.choose.jobs import Job, work
from undrift.studies.choose.ledger import Ledger, first_format
from undrift.studies.choose.preset import MOST_TRIALS, by_key, read_preset
from undrift.studies.choose.record import record
from undrift.studies.choose.sequential import SequentialComparison

log = logging.getLogger("undrift")

PAGE_SECONDS = 3
_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class Budget:
    seconds: float
    started: float

    @classmethod
    def of(cls, given: str | float, started: float | None = None) -> "Budget":
        found = re.fullmatch(r"(\d*\.?\d+) ?([smh]?)", str(given))
        if not found or not float(found[1]):
            raise BadInputError(f"the budget {given} should be a time such as 90s, 5m or 2h")
        return cls(float(found[1]) * _SECONDS_IN[found[2]], started or time.monotonic())

    @property
    def spent(self) -> float:
        return time.monotonic() - self.started

    def __str__(self) -> str:
        return " of ".join(f"{s // 60:.0f}:{s % 60 // 1:02.0f}" for s in (self.spent, self.seconds))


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
    preset = read_preset(
        str(parse([given.pop("candidates", "candidates=default")])[0]["candidates"])
    )
    own = parse([given.pop(key) for key in ("out", "workers") if key in given])[0]
    placed = compose_jobs([own])[0][1]
    field = CandidateSet(given, preset, trials or preset.trials, backend)
    if placed.out and first_format(Path(placed.out)) == 1:
        rules = by_key(as_arguments(earlier_defaults(_configs(field), given)), {})
        if rules:
            field = CandidateSet(rules | given, preset, trials or preset.trials, backend)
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
            [*field.candidates], [*field.references], scale, margin, ledger.looks, field.unpooled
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
    log.info("References: %s", ", ".join(field.references))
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
    progress = _Progress(race, budget, Unit(field.data.objective.metric))

    def is_enough() -> bool:
        """One split is always finished, since without it there is nothing to say."""
        firsts = (race.outcomes[name].get(0) for name in race.candidates)
        closing = PAGE_SECONDS + max(o.facts.get("seconds", 0) if o else 0 for o in firsts)
        is_late = budget.spent + closing > budget.seconds
        if is_late and not race.splits:
            progress.warn_of_overrun()
        return race.is_over or (is_late and race.splits > 0)

    scratch.mkdir(exist_ok=True)
    try:
        jobs = _jobs(race, field, scratch)
        elsewhere = functools.partial(cluster.submit, config=field.problem) if cluster else None
        with contextlib.closing(spread(work, jobs, at_once, is_enough, elsewhere)) as results:
            for job, outcome in results:
                ledger.add(job.name, job.split, outcome)
                race.add(job.name, job.split, outcome)
                progress.show(job)
    except KeyboardInterrupt:
        log.warning("Interrupted. To go on, repeat the command")
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _jobs(race: SequentialComparison, field: CandidateSet, scratch: Path) -> Iterator[Job | None]:
    """Folds test each other's validation rows, so each tunes anew. A test file needs it once."""
    entrants = field.candidates | field.references
    for name, split in race.wanted():
        trials = dict(enumerate(entrants[name].trials))
        if split and field.has_fixed_test:
            while not (first := race.outcomes[name].get(0)):
                yield None
            if not first.scored:
                continue
            trials = {first.facts["trial"]: trials[first.facts["trial"]]}
        yield Job(
            name,
            split,
            field.problem,
            trials,
            field.is_cross_validated,
            scratch,
            field.data.federation,
        )


class _Progress:
    def __init__(self, race: SequentialComparison, budget: Budget, unit: Unit) -> None:
        self._race, self._budget, self._unit = race, budget, unit
        self._splits, self._dropped, self._has_warned = race.splits, {*race.dropped}, False

    def show(self, job: Job) -> None:
        race = self._race
        if failure := race.outcomes[job.name][job.split].facts.get("failure"):
            log.warning(
                "[%s] %s failed on split %d: %s", self._budget, job.name, job.split + 1, failure
            )
        elif job.split == 0:
            log.info("[%s] tuned %s", self._budget, job.name)
        if race.splits > self._splits:
            self._splits = count = race.splits
            scores = [
                f"{name} {self._unit.amount(mean_score(race.scored(name, count)))}"
                for name in race.candidates
                if name not in self._dropped and not race.failure(name, count)
            ]
            log.info("[%s] split %d: %s", self._budget, count, ", ".join(scores))
        for name in sorted(race.dropped.keys() - self._dropped):
            log.info("[%s] %s is clearly behind, and is dropped", self._budget, name)
            self._dropped.add(name)

    def warn_of_overrun(self) -> None:
        if not self._has_warned:
            log.warning("The budget is too short, but the first split is always finished")
        self._has_warned = True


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
    picks = [outcomes[split].facts["trial"] for split in range(race.standing.splits)]
    usual = Counter(picks).most_common(1)[0][0]
    for trial in dict.fromkeys([usual, picks[0]]):
        config = entrant.trials[trial].model_copy(update={"out": str(folder)})
        if (earlier := RunFolder(folder)).holds_run():
            stored = earlier.read().config
            if identity(stored) != identity(config.model_copy(update={"clients": stored.clients})):
                shutil.rmtree(folder)
        try:
            with muted("undrift"):
                backend.train(config)
            break
        except RunFailedError as error:
            if trial == picks[0] or isinstance(error, CutOffError):
                raise
    return entrant.fixed | entrant.tuned[trial]
