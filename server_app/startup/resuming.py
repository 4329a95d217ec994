"""Decide the config of a run that is new, or of one that goes on from its checkpoint."""

import json
from pathlib import Path
from typing import Any

from conf.compose import amend, compose_jobs
from conf.errors import BadInputError
from conf.overrides import Overrides
from conf.schema import Config
from conf.validation import flatten
from server_app.storage.run_folder import RunFolder
from strategies.fedprox import SCHEDULE_KEYS

# These cannot alter a round that completes. The data's fingerprint guards the paths.
FREE_KEYS = (
    "rounds",
    "engine",
    "workers",
    "max_loss",
    "task.path",
    "task.tokenizer",
    "faults.timeout",
    "faults.connect_timeout",
    "faults.min_replies",
    "faults.lost_state",
    "privacy.max_epsilon",
    "privacy.secure_range",
    "wandb.mode",
    "wandb.project",
    "wandb.entity",
    "wandb.group",
)


def config_for(overrides: Overrides) -> Config:
    if overrides.get("resume") is None:
        return compose_jobs([overrides])[0][1]
    folder = str(Path(str(overrides["resume"])).expanduser().resolve())
    stored = RunFolder(folder).read().config.model_copy(update={"out": folder, "resume": folder})
    config = amend(stored, overrides)
    before, after = flatten(stored.model_dump()), flatten(config.model_dump())
    changed = [
        key for key in before | after if key not in FREE_KEYS and before.get(key) != after.get(key)
    ]
    if changed:
        key = next((key for key in changed if key in overrides), changed[0])
        raise BadInputError(
            f"{key.removesuffix('.name')} cannot change in a resumed run: "
            f"it was {before.get(key)}, not {after.get(key)}"
        )
    return config


def is_incidental(key: str) -> bool:
    """Whether runs that differ in `key` alone are the same run."""
    return key in ("out", "resume") or (
        key in FREE_KEYS and key not in ("rounds", "privacy.max_epsilon")
    )


def comparable(config: Config, own_code: str) -> dict[str, Any]:
    """Return the settings by dotted key, without those that the run does not use."""
    settings = flatten(config.model_dump()) | ({"strategy.code": own_code} if own_code else {})
    if settings.get("strategy.schedule") == "constant":  # which older runs of FedProx do not say
        return {
            k: v for k, v in settings.items() if k.removeprefix("strategy.") not in SCHEDULE_KEYS
        }
    return settings


def identity(config: Config, own_code: str = "", fingerprint: str = "") -> str:
    settings = {k: v for k, v in comparable(config, own_code).items() if not is_incidental(k)}
    return json.dumps([fingerprint, settings], sort_keys=True)
