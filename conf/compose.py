"""Turn overrides into validated configs: Hydra picks the groups, the schema checks the values."""

import copy
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from conf.embedding import EMBEDDED, embedded
from conf.errors import BadInputError
from conf.groups import CONF, GROUPS, PARTS, choices, is_reserved, own_choices, shipped
from conf.inheritance import inherited
from conf.overrides import Overrides, parse
from conf.pretrained import fit_to_task, own_optimiser
from conf.schema import Config, Is, is_hub_id
from conf.settings import keys
from conf.validation import flatten, suggestion, validate

CHOICES = (*GROUPS, "experiment")
_DATA_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet", ".xlsx", ".xlsm", ".gz")
_REPLACES = {"local.steps": "epochs", "local.epochs": "steps"}
# In no YAML file, since a user's class may have a parameter of the same name, with its own default.
_UNLISTED = ("model.head", "task.sites")


def compose(arguments: Sequence[str]) -> Config:
    """Return the config of a single run."""
    return compose_jobs(parse(arguments))[0][1]


def compose_jobs(jobs: Sequence[Overrides]) -> list[tuple[Overrides, Config]]:
    """Return each distinct job with the overrides that apply to it.

    A setting applies to the jobs that have it, and is an error only if none does.
    """
    bases = [_base(job) for job in jobs]
    _refuse_unknown_keys({key: None for job in jobs for key in job}, bases)
    composed = {}
    for job, base in zip(jobs, bases, strict=True):
        applied = _applicable(job, base)
        config = _apply(base, own_optimiser(base, applied) | applied)
        composed[config.model_dump_json()] = (applied, config)
    return list(composed.values())


def applicable(job: Overrides) -> Overrides:
    """Return the overrides that the job's groups have a setting for."""
    return _applicable(job, _base(job))


def _applicable(job: Overrides, base: dict[str, Any]) -> Overrides:
    known = {*CHOICES, *_UNLISTED, *flatten(base)}
    applied = {key: value for key, value in job.items() if key in known or key[0] == "+"}
    if job.get("partition.column") and "partition.column" not in known and "task.ignore" in known:
        # A job with another partition must not gain the site as a feature.
        ignored = job.get("task.ignore", base["task"]["ignore"])
        ignored = ignored if isinstance(ignored, list) else [ignored]
        applied["task.ignore"] = [*ignored, job["partition.column"]]
    return applied


def amend(stored: Config, overrides: Overrides) -> Config:
    """Return a stored run's config with `overrides` on top."""
    base = stored.model_dump()
    for group in GROUPS:
        if overrides.get(group, base[group].get("name")) != base[group].get("name"):
            base[group] = _base({group: overrides[group]})[group]
    base["experiment"] = overrides.get("experiment", stored.experiment)
    _refuse_unknown_keys(overrides, [base])
    return _apply(base, overrides)


def _base(job: Overrides) -> dict[str, Any]:
    """Compose the groups that a job chooses."""
    chosen = {group: job[group] for group in CHOICES if group in job}
    for group in ("task", "model", "partition"):
        if {f"{group}._target_", f"+{group}._target_"} & job.keys():
            chosen.setdefault(group, "custom")
    if job.get("task.sites") is not None:
        chosen.setdefault("partition", "natural")
    if "task" in (earlier := inherited(job)):  # for what that task's file sets in other groups
        chosen["task"] = earlier["task"]["name"]
    if chosen.get("experiment") is None:
        chosen.pop("experiment", None)
    for group, choice in chosen.items():
        if choice not in shipped(group) and choice not in choices(group):
            raise BadInputError(
                f"unknown {group} '{choice}' (there are {', '.join(choices(group))})"
                + suggestion(str(choice), choices(group))
            )
    # These set no key outside their group, so a multirun need not compose each combination.
    parts = {group: _part(group, chosen.pop(group)) for group in PARTS if group in chosen}
    base = _hydra_compose(tuple(chosen.items()))
    if chosen.pop("experiment", None):
        # Choosing a group drops the preset's settings for it.
        plain = _hydra_compose(tuple(chosen.items()))
        base = base | {group: plain[group] for group in chosen}
    fit_to_task(base := copy.deepcopy(base | parts))
    return base | earlier


@functools.cache
def _shipped_part(group: str, choice: str) -> dict[str, Any]:
    return _read_part(CONF / group / f"{choice}.yaml", choice)


def _part(group: str, choice: str) -> dict[str, Any]:
    own = None if is_reserved(group, choice) else own_choices(group).get(choice)
    return _read_part(own, choice) if own else _shipped_part(group, choice)


def _read_part(path: Path, choice: str) -> dict[str, Any]:
    try:
        block = OmegaConf.to_container(OmegaConf.load(path))
    except (yaml.YAMLError, OmegaConfBaseException, OSError, ValueError) as error:
        raise BadInputError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(block, dict):
        raise BadInputError(f"{path} must hold keys and values")
    return cast(dict[str, Any], block) | {"name": choice}


@functools.cache
def _hydra_compose(chosen: tuple[tuple[str, str], ...]) -> dict[str, Any]:
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        config = hydra.compose("config", [f"{group}={choice}" for group, choice in chosen])
    return cast(dict[str, Any], OmegaConf.to_container(config))


def _refuse_unknown_keys(job: Overrides, bases: Sequence[dict[str, Any]]) -> None:
    known = sorted({*CHOICES, *_UNLISTED, *(key for base in bases for key in flatten(base))})
    for key in job:
        if key in known or key[0] == "+":
            continue
        group, _, setting = key.partition(".")
        if group in GROUPS:
            owners = [c for c in choices(group) if setting in _base({group: c})[group]]
            if owners:
                raise BadInputError(
                    f"{key} is a setting of {group}={', '.join(owners)}, "
                    f"not of {group}={bases[0][group]['name']}"
                )
            if bases[0][group]["name"] == "custom":
                raise BadInputError(f"unknown key {key}; to pass it to your own code, write +{key}")
        raise BadInputError(f"unknown key {key}{suggestion(key, known)}")


def _apply(base: dict[str, Any], overrides: Overrides) -> Config:
    if base["task"]["name"] == "custom":  # for which +task.sites is the loader's own argument
        overrides = {"task._sites_" if k == "task.sites" else k: v for k, v in overrides.items()}
    for key, other in _REPLACES.items():
        if overrides.get(key) is not None:
            base["local"][other] = None
    # OmegaConf is slow, so it gets only the groups that change, unless a value refers to another.
    changed = {key.lstrip("+").partition(".")[0] for key in overrides if key not in CHOICES}
    has_references = "${" in repr((base, overrides))
    try:
        config = OmegaConf.create({k: base[k] for k in base if has_references or k in changed})
        for key, value in overrides.items():
            if key not in CHOICES:
                OmegaConf.update(config, key.lstrip("+"), value)
        resolved: Any = OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException as error:
        raise BadInputError(f"cannot resolve a setting: {str(error).splitlines()[0]}") from None
    values = copy.deepcopy(base) | resolved
    _fix_paths(values)
    for key in EMBEDDED if (task := values["task"])["name"] != "custom" else ():
        if task.get(name := key.removeprefix("task.")) is not None:
            task[name] = embedded(key, task[name])
    local = values["local"]
    if local["schedule"] != "constant" and local["schedule_rounds"] is None:
        # Stored with the run, so that adding rounds later cannot bend the schedule.
        local["schedule_rounds"] = values["rounds"] or 1
    privacy = values["privacy"]
    if privacy["planned_rounds"] is None and (privacy["epsilon"] or privacy["unit"] == "record"):
        privacy["planned_rounds"] = values["rounds"] or 1  # likewise, or the noise would change
    return validate(Config, values)


def _fix_paths(values: dict[str, Any]) -> None:
    """Make paths absolute, since clients run in other processes and folders."""
    for key in keys(Is.PATH):
        group, _, name = key.rpartition(".")
        block = values[group] if group else values
        if name == "sites" and block["name"] in ("custom", "regression"):
            continue  # a loader's own argument, or a count
        if (given := block.get(name)) is None:
            continue
        if not group or "sites" in name:
            block[name] = [*map(_absolute, given)] if isinstance(given, list) else _absolute(given)
        elif isinstance(given, str) and not _is_on_hub(given, name):
            block[name] = _absolute(given)


def _absolute(path: object) -> str:
    return str(Path(str(path)).expanduser().resolve())


def _is_on_hub(given: str, name: str) -> bool:
    path = Path(given).expanduser()
    if name == "server_data":
        return False
    if name != "path":
        return not path.is_dir()
    is_file_name = path.suffix.lower() in _DATA_SUFFIXES
    return is_hub_id(given) and not (is_file_name or path.parent.exists())
