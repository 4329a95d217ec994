"""The settings that a run takes from the run folder that `init` names."""

import contextlib
import json
from pathlib import Path
from typing import Any

import yaml

from conf import formats, migrations
from conf.errors import BadInputError
from conf.overrides import Overrides
from conf.schema import Config, with_path
from conf.validation import validate

_SOURCES = {"task.path", "task.sites"}


def inherited(job: Overrides) -> dict[str, Any]:
    """Return the earlier run's model and task, and on its own data its split too."""
    if job.get("init") is None or not (earlier := _config_in(Path(str(job["init"])).expanduser())):
        return {}
    if _SOURCES & job.keys() and hasattr(earlier.task, "path"):
        earlier = earlier.model_copy(update={"task": with_path(earlier.task, None)})
    keys = ["model"]
    if not {"task", "experiment", "task._target_"} & job.keys():
        keys += (
            ["task"] if _SOURCES & job.keys() else ["task", "partition", "seed", "fold", "stratify"]
        )
    chosen = {key.lstrip("+").removesuffix("._target_") for key in job}
    found = earlier.model_dump(include=set(keys) - chosen)
    # Another seed would test the model on rows that it was trained on.
    is_pinned = "seed" in keys and job.get("seed", earlier.seed) != earlier.data.seed
    return found | ({"split_seed": earlier.data.seed} if is_pinned else {})


def scored_model(config: Config) -> str | None:
    """Name the model that a run only scores, by the strategy that trained it if known."""
    if not config.init or config.rounds or config.refit.name != "none":
        return None
    with contextlib.suppress(BadInputError):
        earlier = _config_in(Path(config.init))
        if earlier and (earlier.rounds or not earlier.init):
            return earlier.strategy_title
    return Path(config.init).name


def _config_in(folder: Path) -> Config | None:
    """A stopped run has only config.yaml, and a site's model folder only model.json."""
    try:
        if (folder / "model.json").is_file():
            described = json.loads((folder / "model.json").read_bytes())
            formats.check_format(folder / "model.json", {**described}, formats.RUN)
            stored = described["config"]
        elif (folder / "config.yaml").is_file():
            stored = yaml.safe_load((folder / "config.yaml").read_bytes())
            formats.check_format(folder / "config.yaml", {**stored}, formats.RUN)
        else:
            return None
        values = migrations.settings(stored)
        return validate(Config, {key: values[key] for key in Config.model_fields if key in values})
    except (OSError, yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise BadInputError(f"init={folder} is not a readable run folder: {error!r}") from None
