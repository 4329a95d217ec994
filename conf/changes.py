"""Which settings may change while a run goes on. The server and each site both hold to this."""

from conf.schema import Config
from conf.validation import flatten

# These cannot alter a round that completes. The data's fingerprint guards the paths and
# task.accept.
FREE_KEYS = (
    "rounds",
    "engine",
    "workers",
    "max_loss",
    "task.path",
    "task.tokenizer",
    "task.accept",
    "faults.timeout",
    "faults.connect_timeout",
    "faults.rejoin_timeout",
    "faults.min_replies",
    "faults.lost_state",
    "privacy.max_epsilon",
    "privacy.min_signal",
    "privacy.secure_range",
    "wandb.mode",
    "wandb.project",
    "wandb.entity",
    "wandb.group",
)


def is_free(key: str, value: object) -> bool:
    return key in FREE_KEYS or (
        key in ("task.sites", "task._sites_") and isinstance(value, str | list)
    )


def forbidden_changes(earlier: Config, later: Config) -> dict[str, tuple[object, object]]:
    """Return the two values of each key that would make `later` another run."""
    before, after = flatten(earlier.model_dump()), flatten(later.model_dump())
    return {
        key: (before.get(key), after.get(key))
        for key in before | after
        if not is_free(key, before.get(key)) and before.get(key) != after.get(key)
    }
