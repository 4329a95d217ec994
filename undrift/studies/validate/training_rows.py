"""Which rows of a file or a site a finished model has been trained on."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from conf import formats
from conf.errors import BadInputError
from conf.schema import Config, with_path, with_rules_of
from server_app.storage.run_folder import RunFolder, StoredRun
from strategies.queries.validation import Rows
from task.data.examples import Examples
from task.data.signature import Signature
from task.loading.data import load_data
from task.loading.own_rows import all_for_training
from task.loading.shares import GROUPED
from task.loading.sites import site_paths
from undrift.studies.backend import Sites

ALL_ROWS = "To score every row all the same, add holdout=false"


def lineage(path: str | Path | None) -> Iterator[StoredRun]:
    """Yield the run that trained a model, and those that it began from by `init`."""
    seen = set()
    while path and (folder := RunFolder(path)).holds_run() and str(path) not in seen:
        seen.add(str(path))
        config = (run := folder.read()).config
        if config.rounds or config.refit.name != "none" or not config.init:
            yield run
        path = config.init


def unseen_rows(model: Path, sites: Sites) -> dict[str, Rows | None]:
    """Return which of each site's rows the model has not seen, or None if it has seen them all."""
    now, runs = sites.participants, [*lineage(model)]
    if not sites.config.holdout:
        return dict.fromkeys(sites.names, "all")
    if not (RunFolder(model).holds_run() and now.site_fingerprints):  # any site may have trained it
        return dict.fromkeys(sites.names, "held out")
    found: dict[str, Rows | None] = dict.fromkeys(sites.names, "all")
    for run in reversed(runs):
        then, sizes = run.participants, sites_of(run)
        has_files = bool(then.site_fingerprints or run.config.site_files)
        is_split_alike = has_files and _split(run.config) == _split(sites.config)
        for name, fingerprint in zip(sites.names, now.site_fingerprints, strict=True):
            is_known = fingerprint in then.site_fingerprints
            if found[name] is None or not (is_known or name in sizes):
                continue
            if not run.config.holdout:
                found[name] = None
            # A policy that offers other columns changes the fingerprint, but not the split.
            elif is_known or (is_split_alike and sizes[name] in (None, sites.rows[name])):
                found[name] = "held out"
            else:
                raise BadInputError(
                    f"{name} trained this model, on other data or another split than it has now, "
                    f"so the rows that the model has seen are not known. {ALL_ROWS}"
                )
    return found


def sites_of(run: StoredRun) -> dict[str, int | None]:
    """Return the real sites that trained it, with their training rows unless it pooled them."""
    then = run.participants
    if then.site_fingerprints or then.names:
        return dict(zip(then.all_names().values(), then.rows().values(), strict=True))
    return dict.fromkeys(_site_files(run.config))


def _site_files(config: Config) -> dict[str, Path]:
    with contextlib.suppress(BadInputError):  # they may be gone
        return site_paths(config.site_files) if config.site_files else {}
    return {}


def _split(config: Config) -> tuple[object, ...]:
    keys = ("validation", "subset", "id", "group", "time")
    own = (getattr(config.task, key, None) for key in keys)
    return config.data.seed, config.fold, config.stratify, *own


def held_out_of(model: Path, config: Config, signature: Signature, file: Path) -> Examples | None:
    """Return the rows that were held out if the model was trained on `file`, or else None."""
    runs = [*lineage(model)]
    for run in runs:
        if not ((then := run.participants).site_fingerprints or run.config.task.path):
            continue
        task = with_rules_of(with_path(run.config.task, str(file.resolve())), file.stem)
        settings = replace(run.config.data, task=task, is_site=bool(then.site_fingerprints))
        known = then.site_fingerprints or [then.fingerprint.removesuffix(GROUPED)]
        data = None
        with contextlib.suppress(BadInputError):  # then it is not a file that the run could read
            own, rows = load_data(settings), sites_of(run).get(file.stem)
            # A real site's fingerprint depends on its policy, which is not here.
            if own.fingerprint in known or (then.sites and rows == len(own.train)):
                data = load_data(settings, signature)
        if data:
            held_out = all_for_training({**data.held_out, "train": data.train.select(np.arange(0))})
            if not len(held_out["train"]):
                raise BadInputError(f"the model was trained on every row of {file}. {ALL_ROWS}")
            return held_out["train"]
    configs = [config, *(run.config for run in runs)]
    is_named = any(_has_name_of(run, file.resolve()) for run in runs)
    if is_named or any(_is_within(each, file.resolve()) for each in configs):
        raise BadInputError(
            f"the model was trained on data of the name {file.stem}, and which rows of {file} it "
            f"has seen is not known. {ALL_ROWS}"
        )
    return None


def _has_name_of(run: StoredRun, file: Path) -> bool:
    """Earlier formats have other fingerprints, so a copy of their file would pass for new."""
    is_old = run.first_format < formats.RUN and Path(run.config.task.path or "").name == file.name
    places = [path.resolve() for n, path in _site_files(run.config).items() if n in sites_of(run)]
    is_in_site = any(file.is_relative_to(p) and not _is_test(file, p) for p in places)
    return is_old or is_in_site or file.stem in sites_of(run)


def _is_within(config: Config, file: Path) -> bool:
    """Whether the file is at `task.path`, other than as its test set."""
    if not (config.task.path and file.is_relative_to(source := Path(config.task.path).resolve())):
        return False
    return not _is_test(file, source)


def _is_test(file: Path, source: Path) -> bool:
    return "test" in str(file.relative_to(source)).lower()
