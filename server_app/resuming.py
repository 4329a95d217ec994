"""Decide the config of a run that is new, or of one that goes on from its checkpoint."""

import json
from pathlib import Path

from conf.compose import amend, compose_jobs
from conf.errors import BadInputError
from conf.overrides import Overrides
from conf.schema import Config
from conf.validation import flatten
from server_app.run_folder import RunFolder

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


def identity(config: Config, fingerprint: str) -> str:
    settings = flatten(config.model_dump())
    return json.dumps(
        [fingerprint, {k: v for k, v in settings.items() if not is_incidental(k)}], sort_keys=True
    )
