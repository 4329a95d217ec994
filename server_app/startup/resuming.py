"""Decide the config of a run that is new, or of one that goes on from its checkpoint."""

import json
from pathlib import Path
from typing import Any

from conf.changes import forbidden_changes, is_free
from conf.compose import amend, compose_jobs
from conf.defaults import shipped_block
from conf.errors import BadInputError
from conf.formats import ADDED_IN_3
from conf.overrides import Overrides
from conf.schema import Config
from conf.validation import flatten
from server_app.storage.run_folder import RunFolder
from task.targets import find_target

# Keys that format 1 lacks, with the values that it stands for. At those, a run is the same run.
_ADDED: dict[str, Any] = {
    "clock.spread": None,
    "clock.speed": 1000.0,
    "clock.bandwidth": 1e7,
    "local.batch_share": None,
    "model.head": None,
    "model.revision": None,
    "model.pooling": "cls",
    "model.freeze": [],
    "model.dropout": True,
    "model.gradient_checkpointing": False,
    "model.image_size": None,
    "server_opt.warmup_rounds": 0,
    "server_opt.decay_rounds": None,
    "task.positive": None,
    "task.id": None,
    "task.time": None,
    "task.columns": None,
    "task.encoding": None,
    "task.missing": None,
    "task.indicators": False,
    "task.schema": None,
    "task.accept": [],
    "metric": None,
    "init": None,
    "fold": 0,
    "split_seed": None,
    "refit.name": "none",
    "privacy.unit": "client",
    "privacy.epsilon": None,
    "privacy.planned_rounds": None,
    "privacy.score_share": 0.1,
    "strategy.damping": 1.0,
    "strategy.layers": None,
    "faults.rejoin_timeout": 0.0,
    "task.sites": None,
    "task._sites_": None,
    **ADDED_IN_3,
}


def config_for(overrides: Overrides) -> Config:
    if overrides.get("resume") is None:
        return compose_jobs([overrides])[0][1]
    folder = str(Path(str(overrides["resume"])).expanduser().resolve())
    stored = RunFolder(folder).read().config.model_copy(update={"out": folder, "resume": folder})
    config = amend(stored, overrides)
    if changed := forbidden_changes(stored, config):
        key = next((key for key in changed if key in overrides), next(iter(changed)))
        before, after = changed[key]
        if key == "task.schema":
            raise BadInputError(f"{key} cannot change in a resumed run, which has its own copy")
        raise BadInputError(
            f"{key.removesuffix('.name')} cannot change in a resumed run: "
            f"it was {before}, not {after}"
        )
    return config


def is_incidental(key: str, value: object = None) -> bool:
    """Whether runs that differ in `key` alone are the same run."""
    return key in ("out", "resume") or (
        is_free(key, value) and key not in ("rounds", "privacy.max_epsilon")
    )


def comparable(config: Config, own_code: str) -> dict[str, Any]:
    """Return the settings by dotted key, without those that the run does not use."""
    blocks = config.model_dump(exclude={"compatibility", "auto_precision"})
    if not config.metric:
        blocks["early_stopping"]["metric"] = config.early_stopping.metric or "val_loss"
    # By the shipped class of that name, since reading a run must import no code that it names.
    if shipped := shipped_block("strategy", str(config.strategy.get("name"))):
        blocks["strategy"] = find_target(shipped["_target_"]).Settings.comparable(
            blocks["strategy"]
        )
    settings = {k: v for k, v in flatten(blocks).items() if k not in _ADDED or v != _ADDED[k]}
    return settings | ({"strategy.code": own_code} if own_code else {})


def identity(config: Config, own_code: str = "", fingerprint: str = "") -> str:
    settings = {k: v for k, v in comparable(config, own_code).items() if not is_incidental(k, v)}
    return json.dumps([fingerprint, settings], sort_keys=True)


def first_identity(identity_now: str) -> str:
    """Return it as format 1 did, which took any strategy's `schedule` for FedProx's."""
    fingerprint, settings = json.loads(identity_now)
    if settings.get("strategy.schedule") == "constant":
        for key in ("schedule", "mu_start", "mu_step", "ramp_rounds"):
            settings.pop(f"strategy.{key}", None)
    return json.dumps([fingerprint, settings], sort_keys=True)
