"""Bring what earlier formats stored up to date. `Config` and `load_state` call this on opening.

A setting that is added needs nothing here: its default in the schema is what older folders mean.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

FORMAT_2_DEFAULTS: dict[str, Any] = {
    "personal.checked": False,
    "policy.min_rows": 1,
    "strategy.absent": 1e-8,
    "strategy.safeguard": False,
}
"""How runs of formats 1 and 2 trained, where a new run's default is another."""
FORMAT_1_DEFAULTS: dict[str, Any] = {"stratify": False, "probe_model": False, "model.min_tokens": 1}
"""The same for format 1 alone."""
OUTDATED_DEFAULTS = FORMAT_1_DEFAULTS | FORMAT_2_DEFAULTS | {"privacy.min_signal": 0.0}
"""What a stored run has only for its age, and a new run must not copy."""

_OWN_DATA = ("table", "text", "image", "series", "generate", "custom")


def settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored config with today's keys."""
    values = {key: value for key, value in stored.items() if key != "compatibility"}
    task, model = values.get("task"), values.get("model")
    if not (_has_format_1_rules(stored) and isinstance(task, dict) and isinstance(model, dict)):
        return values
    values["stratify"] = task.get("name") not in _OWN_DATA
    values["probe_model"] = model.get("name") != "custom"
    if model.get("name") == "bag":
        values["model"] = model | {"min_tokens": 1}
    return values


def why_not_resumable(stored: Mapping[str, Any]) -> str:
    """Return what keeps a stored run from going on as it began, if its config shows that."""
    model = stored["model"]
    is_head_alone = model["name"] == "transformer" and model["train"] == "head"
    if is_head_alone and _has_format_1_rules(stored):
        return "the release that began it trained a head with dropout in the frozen layers"
    return ""


def _has_format_1_rules(stored: Mapping[str, Any]) -> bool:
    """Format 2 has the key `compatibility`, which is 1 for a run that began in format 1."""
    return "stratify" not in stored and stored.get("compatibility", 1) == 1


def differing(defaults: Mapping[str, Any], jobs: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Return those of `defaults` that would change one of these jobs, each by dotted key."""
    return {k: v for job in jobs for k, v in defaults.items() if job.get(k, v) != v}


def identity(current: str, version: int) -> str:
    """Return a run's identity as a sweep of format `version` recorded it."""
    fingerprint, values = json.loads(current)
    unrecorded = [*FORMAT_1_DEFAULTS] if version < 3 else []
    if version == 1 and values.get("strategy.schedule") == "constant":  # taken for FedProx's
        unrecorded += [f"strategy.{k}" for k in ("schedule", "mu_start", "mu_step", "ramp_rounds")]
    kept = {key: value for key, value in values.items() if key not in unrecorded}
    return json.dumps([fingerprint, kept], sort_keys=True)


def state(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint or a client's state of format 1 with today's keys."""
    renamed = {_state_key(key, "progress" in stored): value for key, value in stored.items()}
    # Either the runtime's kept head or an algorithm's own key. Each reads only its own.
    return renamed | ({"undrift.kept.trainable": stored["head"]} if "head" in stored else {})


def _state_key(key: str, is_checkpoint: bool) -> str:
    if key == "own buffers":
        return "undrift.kept.buffers"
    if key.startswith("unsent ") and " of " in key:
        return f"undrift.codec.{key}"
    return f"parts.{key}" if key.startswith("moments.") and is_checkpoint else key
