"""Find the runs below a folder, and sort them into problems and methods."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from conf import formats
from conf.compose import amend
from conf.defaults import defaults_of
from conf.errors import BadInputError
from conf.inheritance import scored_model
from conf.migrations import OUTDATED_DEFAULTS
from conf.overrides import as_arguments
from conf.schema import Config, Is
from conf.settings import has, is_incidental
from conf.validation import flatten
from server_app.nodes.participants import Participants
from server_app.startup.resuming import comparable
from server_app.storage.run_folder import RunFolder
from task.export import unreadable
from task.objectives.scoring import SCORES

SWEEP_FILE, TRIALS = "sweep.json", "trials"
VALIDATION_FILE, FOLDS = "validation.json", "without"
CHOICE_FILE, WINNER = "choice.json", "winner"
REFUSAL = "refusal.txt"
"""Why a job of a multirun has no run."""
COSTS = ("bytes_up", "bytes_down", "seconds")
_PARTS_OF_A_RUN = ("clients", "server", "wandb", "personal")

DEFAULT_PARTS = {
    "aggregator.name": "mean",
    "server_opt.name": "sgd",
    "codec.name": "none",
    "attack.name": "none",
    "refit.name": "none",
    "privacy.noise": None,
    "privacy.secure_aggregation": False,
    "personal.finetune": False,
}

Flat = dict[str, Any]


@dataclass(frozen=True)
class ReportedRun:
    path: Path
    settings: Flat
    participants: Participants
    summary: Flat
    records: list[Flat]
    """The lines of metrics.jsonl."""
    config: Config
    """For the commands that a report suggests."""
    data: str = ""
    """A name for its data, which all runs on the same contents share."""

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @property
    def is_complete(self) -> bool:
        return self.summary.get("status") == "completed"

    @property
    def is_deployed(self) -> bool:
        return bool(self.participants.sites)

    def part(self, of_problem: bool) -> Flat:
        part = {
            key: value
            for key, value in self.settings.items()
            if has(key, Is.PROBLEM) == of_problem
            and not is_incidental(key, value)
            and not has(key, Is.POOLED)
        }
        is_synthetic = self.settings["task.name"] == "regression"
        return part | ({"data": self.data} if of_problem and not is_synthetic else {})


Methods = dict[str, list[ReportedRun]]
"""Runs that differ only in seed, by a label of what sets them apart from the others."""


def gather(roots: Iterable[Path]) -> tuple[dict[str, Methods], list[str]]:
    """Return the methods of each problem, and a line for each folder that is left out."""
    runs, left_out = [], []
    for path in sorted({path for root in roots for path in _run_folders(root)}, key=_in_order):
        folder = RunFolder(path)
        try:
            if not folder.holds_run():
                raise BadInputError(f"{path} {(path / REFUSAL).read_text('utf-8', 'replace')}")
            runs.append(_read(folder))
        except BadInputError as error:
            left_out.append(str(error))
    runs = _with_data_named(runs)
    problems = {}
    for problem, members in _labelled(
        runs, True, ("task.name", "partition.name", "partition.alpha", "clients")
    ).items():
        problems[problem] = methods = _labelled(members, False, ())
        for label, twins in methods.items():
            by_seed: dict[int, ReportedRun] = {}
            for run in sorted(twins, key=lambda run: (run.seed, not run.is_complete)):
                if (first := by_seed.setdefault(run.seed, run)) is not run:
                    left_out.append(f"{run.path} repeats the settings and seed of {first.path}")
            methods[label] = list(by_seed.values())
    return problems, left_out


def _read(folder: RunFolder) -> ReportedRun:
    stored, summary, records = folder.read(), folder.summary() or {}, folder.metrics()
    try:
        if summary.get("status") == "completed":
            _check_numbers(summary, COSTS, "summary.json")
        for record in records:
            _check_numbers(record, ("round", *COSTS), "metrics.jsonl")
    except ValueError as error:
        raise unreadable(folder.path, error) from None
    settings = comparable(stored.config, stored.own_code)
    # A problem's label must tell `fold=0` from the others, though a stored run may omit it.
    settings["fold"] = stored.config.fold
    scored = scored_model(stored.config)
    settings["strategy.name"] = f"{scored} (scored)" if scored else stored.config.strategy_title
    if stored.participants.site_fingerprints:  # no partition deals out the sites' own rows
        for key in [k for k in settings if k.startswith("partition.") and k != "partition.name"]:
            del settings[key]
        settings["partition.name"] = "natural"
    config = stored.config if stored.first_format == formats.RUN else _renewed(stored.config)
    return ReportedRun(folder.path, settings, stored.participants, summary, records, config)


def _renewed(config: Config) -> Config:
    """Return an old run's config with today's defaults where it has those of its release."""
    values, defaults = flatten(config.model_dump()), defaults_of(config)
    outdated = (k for k, old in OUTDATED_DEFAULTS.items() if k in defaults and values.get(k) == old)
    return amend(config, {key: defaults[key] for key in outdated})


def _check_numbers(numbers: Flat, needed: Sequence[str], file: str) -> None:
    scores = (k for k, v in numbers.items() if k.startswith(SCORES) and isinstance(v, str | float))
    for key in {*needed, *scores} - {"weights_sha256"}:
        if not (isinstance(value := numbers.get(key), int | float) and math.isfinite(value)):
            raise ValueError(f"{file} has no number for {key}")


def _with_data_named(runs: Sequence[ReportedRun]) -> list[ReportedRun]:
    """Older runs have no digest of their source, so they borrow one where that is safe."""
    known = {
        run.participants.fingerprint: run.participants.source
        for run in runs
        if run.participants.source
    }
    built_in = (
        run for run in runs if run.participants.source and run.settings["task.path"] is None
    )
    known |= {run.settings["task.name"]: run.participants.source for run in built_in}
    names: dict[str, str] = {}
    named = []
    for run in runs:
        sites = run.settings.get("task.sites")
        task, path = run.settings["task.name"], run.settings["task.path"]
        if isinstance(sites, str | list):
            path = os.path.commonpath(sites) if isinstance(sites, list) else sites.partition("*")[0]
        borrowed = known.get(run.participants.fingerprint) or path or known.get(task, task)
        source = str(run.participants.source or borrowed)
        if source not in names:
            name = Path(path or task).name
            names[source] = f"{name}-{len(names) + 1}" if name in names.values() else name
        named.append(replace(run, data=names[source]))
    return named


def _run_folders(root: Path) -> Iterator[Path]:
    if not root.is_dir():
        raise BadInputError(f"{root} is not a folder")
    for here, below, files in os.walk(root.resolve()):
        if ("config.yaml" in files and "partition.json" in files) or REFUSAL in files:
            below[:] = [name for name in below if name not in _PARTS_OF_A_RUN]
            yield Path(here)
        # These were picked by their scores, so they are no fair sample.
        picked = [
            name for name, file in ((TRIALS, SWEEP_FILE), (WINNER, CHOICE_FILE)) if file in files
        ]
        picked += ["splits"] if CHOICE_FILE in files else []
        picked += [FOLDS] if VALIDATION_FILE in files else []
        below[:] = [name for name in below if name[0] != "." and name not in picked]


def _in_order(path: Path) -> tuple[Path, int, str]:
    number = path.name.partition("-")[0]
    return path.parent, int(number) if number.isdecimal() else 0, path.name


def _labelled(runs: Sequence[ReportedRun], of_problem: bool, always: Sequence[str]) -> Methods:
    groups = defaultdict(list)
    for run in runs:
        groups[json.dumps(run.part(of_problem), sort_keys=True)].append(run)
    parts = [members[0].part(of_problem) for members in groups.values()]
    labelled: Methods = {}
    for part, members in zip(parts, groups.values(), strict=True):
        shown = {
            key.removesuffix(".name"): value
            for key, value in part.items()
            if key != "strategy.name"
            and (key in always or _differs(key, part, parts))
            and not (key in DEFAULT_PARTS and value == DEFAULT_PARTS[key])
        }
        if "local.epochs" in shown and "local.steps" in shown:  # one replaces the other
            shown = {
                key: value
                for key, value in shown.items()
                if value is not None or "local." not in key
            }
        label = " ".join([part.get("strategy.name", ""), *as_arguments(shown)]).strip()
        if part.get("attack.name") == "none" and _differs("attack.name", part, parts):
            label += " clean"
        while label in labelled:  # they differ in a key that only one of them has
            label += "'"
        labelled[label] = members
    return labelled


def _differs(key: str, part: Flat, parts: Sequence[Flat]) -> bool:
    """A group's setting is compared only among the runs that made the same choice for it."""
    choice = key if key.endswith(".name") else f"{key.partition('.')[0]}.name"
    peers = [other for other in parts if key == choice or other.get(choice) == part.get(choice)]
    return any(other.get(key, part[key]) != part[key] for other in peers)
