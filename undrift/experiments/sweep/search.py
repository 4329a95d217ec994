"""Run a sweep's trials with Optuna. Repeating the command goes on where it stopped."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from conf import formats, migrations
from conf.compose import compose_jobs
from conf.errors import BadInputError, UndriftError
from conf.overrides import Overrides, as_arguments
from conf.schema import Config
from server_app.observers.console import show_log
from server_app.startup.resuming import identity
from server_app.startup.simulation import check_simulation
from server_app.storage.run_folder import RunFolder
from strategies.runtime.lookup import find_strategy
from task.documents import read_document, write_document
from task.files import DamagedError
from task.objectives.lookup import objective_kind
from task.objectives.scoring import is_error
from task.seeds import stream
from task.targets import own_digest
from undrift.engines.cluster import Cluster
from undrift.experiments.multirun import default_folder, placed
from undrift.experiments.spreading import spread
from undrift.experiments.sweep.findings import DONE, importance, list_best, list_trials
from undrift.experiments.sweep.space import Study
from undrift.experiments.sweep.trial import Ending, Trial, run_trial
from undrift.report.gathering import SWEEP_FILE, TRIALS

TRIALS_BEFORE_PRUNING = 3
REDRAWS = 200


def tuning_metric(studies: Sequence[Study]) -> str:
    """Return one validation score that every strategy has."""
    is_personal = any(
        (kind := find_strategy(study.config)[0]).client.is_personal
        or "kept" in kind.parameter_groups.values()
        or study.config.adapts_clients
        or study.config.local.own_buffers
        or study.space.keys() & {"personal.finetune", "site_effect", "local.own_buffers"}
        for study in studies
    )
    score, *others = dict.fromkeys(_score(study.config) for study in studies)
    if others:
        raise BadInputError(
            f"a sweep follows one score, but its problems have {score} and {others[0]}; "
            "set a metric that all of them have, or sweep them apart"
        )
    return f"val_personal_{score}" if is_personal else f"val_{score}"


def tuning_direction(studies: Sequence[Study]) -> str:
    config = studies[0].config
    return "minimize" if is_error(objective_kind(config.task), _score(config)) else "maximize"


def _score(config: Config) -> str:
    return config.metric or objective_kind(config.task).headline


def trials_for(studies: Sequence[Study], trials: int) -> list[int]:
    """Share each strategy's trials out over the problems, in the same way for all."""
    problems = list(dict.fromkeys(study.problem for study in studies))
    if trials < len(problems):
        raise BadInputError(
            f"{trials} trials cannot cover {len(problems)} problems; raise --trials"
        )
    counts = Counter(problems[number % len(problems)] for number in range(trials))
    return [counts[study.problem] for study in studies]


class Search:
    def __init__(self, studies: Sequence[Study]) -> None:
        self.studies, self.metric, works = studies, tuning_metric(studies), []
        for study in studies:
            checked = check_simulation(study.config.model_copy(update={"out": None}))
            if not checked.validation_rows:
                raise BadInputError("a sweep tunes on validation data; raise task.validation")
            own_code = own_digest(study.config.code_targets)
            works.append(identity(study.config, own_code, checked.fingerprint))
        self._identity = [*map(_digest, works, studies)]
        self._works = works
        self.root = Path(studies[0].config.out or default_folder("sweep", self._identity))
        self.best: list[dict[str, Any]] = []

    def run(self, trials: int, cluster: Cluster | None = None) -> list[Overrides]:
        """Return the best settings of each study that has any."""
        counts = trials_for(self.studies, trials)
        if min(counts) <= TRIALS_BEFORE_PRUNING:
            print(f"Some problems get only {min(counts)} trials, so those are random draws")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        show_log(logging.WARNING)
        RunFolder(self.root).refuse_if_taken()
        with RunFolder(self.root).locked():
            self._open_studies(self._earlier_trials())
            self._write({})
            self._search(counts, cluster)
            self._write(importance(list(zip(self.studies, self._stored, strict=True))))
        return [best["overrides"] for best in self.best]

    def _open_studies(self, earlier: Sequence[dict[str, Any]]) -> None:
        """SQLite has no checksums, so its trials are held against those in sweep.json."""
        path, direction = self.root / "study.db", tuning_direction(self.studies)
        address, is_new = f"sqlite:///{path.as_uri()}?uri=true", not path.exists()
        try:
            self._stored = [
                optuna.create_study(
                    study_name=s.name, storage=address, direction=direction, load_if_exists=True
                )
                for s in self.studies
            ]
            found = list_trials(list(zip(self.studies, self._stored, strict=True)))
            is_whole = all(stored.direction.name.lower() == direction for stored in self._stored)
            is_whole &= is_new or all(trial in found for trial in earlier)
        except Exception:  # SQLite, SQLAlchemy and Optuna each have their own errors
            if is_new:
                raise
            is_whole = False
        if not is_whole:
            raise DamagedError(
                f"{path} is damaged. Restore it, or delete it to search again with the trials' runs"
            )

    def _earlier_trials(self) -> list[dict[str, Any]]:
        try:
            earlier = read_document(self.root / SWEEP_FILE, formats.SWEEP)
            works = [migrations.identity(work, earlier["format_version"]) for work in self._works]
            ours = [*map(_digest, works, self.studies)]
            is_same = earlier["identity"] == ours
        except FileNotFoundError:
            return []
        except KeyError:
            is_same = False
        if not is_same:
            raise BadInputError(
                f"{self.root} holds a sweep of other settings, data or code; choose another out"
            )
        return earlier.get("trials", [])

    def _search(self, counts: Sequence[int], cluster: Cluster | None) -> None:
        """A study has one trial under way at most, so it draws the same on any cluster."""
        done = [len(stored.get_trials(False, DONE)) for stored in self._stored]
        under_way: dict[int, optuna.Trial] = {}

        def trials() -> Iterator[Trial | None]:
            while True:
                due = [n for n, most in enumerate(counts) if done[n] < most and n not in under_way]
                if not due:
                    yield None
                    continue
                # In turns, so that an interrupted sweep has given each strategy as much.
                place = min(due, key=done.__getitem__)
                study, stored = self.studies[place], self._stored[place]
                under_way[place] = asked = _ask(study, stored, done[place], counts[place])
                try:
                    config = self._config_of(study, asked.params)
                except UndriftError as error:
                    tell(place, Ending("failed", f"failed: {error}"))
                    continue
                complete = stored.get_trials(states=[TrialState.COMPLETE])
                yield Trial(place, config, self.metric, stored.direction, stored.pruner, complete)

        def tell(place: int, ending: Ending) -> None:
            study, stored, asked = self.studies[place], self._stored[place], under_way.pop(place)
            for server_round, score in ending.curve.items():
                asked.report(score, server_round)
            asked.set_user_attr("outcome", ending.outcome)
            if ending.outcome == "completed":
                stored.tell(asked, ending.score)
            else:  # the sampler learns nothing from a trial that Optuna calls failed
                stored.tell(asked, state=TrialState.PRUNED)
            done[place] += 1
            settings = " ".join(as_arguments(study.drawn(asked.params)))
            count = f"{done[place]}/{counts[place]}"
            print(f"[{study.name}, {count}] {settings}: {ending.words}", flush=True)
            self._write({})

        elsewhere = (lambda work, job: cluster.submit(work, job, job.config)) if cluster else None
        at_once = len(counts) if cluster else 1
        for trial, ending in spread(run_trial, trials(), at_once, lambda: False, elsewhere):
            tell(trial.study, ending)

    def _config_of(self, study: Study, params: Overrides) -> Config:
        config = compose_jobs([study.overrides(params)])[0][1]
        # Named by its settings, so that settings drawn twice are run once.
        name = hashlib.sha256(identity(config).encode()).hexdigest()[:10]
        return placed(config, self.root / TRIALS / name, self.root)

    def _write(self, shares: dict[str, dict[str, float]]) -> None:
        searched = list(zip(self.studies, self._stored, strict=True))
        self.best = list_best(searched)
        header = {"identity": self._identity}
        found = {"trials": list_trials(searched), "importance": shares, "best": self.best}
        is_lower_better = tuning_direction(self.studies) == "minimize"
        scale = {"metric": self.metric, "is_lower_better": is_lower_better}
        write_document(self.root / SWEEP_FILE, header | scale | found, formats.SWEEP)


def _digest(work: str, study: Study) -> str:
    return hashlib.sha256(f"{work} {sorted(study.space.items())}".encode()).hexdigest()


def _ask(study: Study, stored: optuna.Study, number: int, count: int) -> optuna.Trial:
    for broken in stored.get_trials(False, [TrialState.RUNNING]):
        stored.enqueue_trial(broken.params)
        stored.tell(broken.number, state=TrialState.FAIL)
    # Seeded for each trial, so that a resumed sweep draws what an unbroken one would.
    random, at_random = stream(study.config.seed, "sweep", number), min(10, max(3, count // 3))
    seed = int(random.integers(2**32))
    stored.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=at_random)
    stored.pruner = optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING, study.config.rounds // 4)
    trial, seen = stored.ask(study.space), [t.params for t in stored.get_trials(False, DONE)]
    # On a grid TPE soon draws its favourite again, which would waste the trial.
    lists = {key: each.choices for key, each in study.space.items() if hasattr(each, "choices")}
    for _ in range(REDRAWS if trial.params in seen else 0):
        other = trial.params | {
            k: values[random.integers(len(values))] for k, values in lists.items()
        }
        if other not in seen:
            stored.tell(trial, state=TrialState.FAIL)
            stored.enqueue_trial(other)
            return stored.ask(study.space)
    return trial
