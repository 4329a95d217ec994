"""Decide the config of a run that is new, or of one that goes on from its checkpoint."""

import json
from pathlib import Path
from typing import Any

from conf.compose import amend, compose_jobs
from conf.defaults import shipped_block
from conf.embedding import EMBEDDED
from conf.errors import BadInputError
from conf.overrides import Overrides
from conf.schema import Config
from conf.settings import forbidden_changes, is_implied, is_incidental
from conf.validation import flatten
from server_app.storage.run_folder import RunFolder
from task.targets import find_target

# Stored sweeps and choices hold identities, which have these even at their defaults.
_ALWAYS_RECORDED = {
    *(f"privacy.{key}" for key in ("noise", "clip", "delta", "max_epsilon", "secure_aggregation")),
    *(f"personal.{key}" for key in ("finetune", "epochs", "lr", "new_clients", "every")),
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
        if key in EMBEDDED:
            raise BadInputError(f"{key} cannot change in a resumed run, which has its own copy")
        raise BadInputError(
            f"{key.removesuffix('.name')} cannot change in a resumed run: "
            f"it was {before}, not {after}"
        )
    return config


def comparable(config: Config, own_code: str) -> dict[str, Any]:
    """Return the settings by dotted key, without those that the run does not use."""
    blocks = config.model_dump(exclude={"auto_precision"})
    if not config.metric:
        blocks["early_stopping"]["metric"] = config.early_stopping.metric or "val_loss"
    # By the shipped class of that name, since reading a run must import no code that it names.
    if shipped := shipped_block("strategy", str(config.strategy.get("name"))):
        blocks["strategy"] = find_target(shipped["_target_"]).Settings.comparable(
            blocks["strategy"]
        )
    settings = {
        k: v for k, v in flatten(blocks).items() if k in _ALWAYS_RECORDED or not is_implied(k, v)
    }
    return settings | ({"strategy.code": own_code} if own_code else {})


def identity(config: Config, own_code: str = "", fingerprint: str = "") -> str:
    settings = {k: v for k, v in comparable(config, own_code).items() if not is_incidental(k, v)}
    return json.dumps([fingerprint, settings], sort_keys=True)
