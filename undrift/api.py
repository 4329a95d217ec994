"""Runs from a script or a notebook."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from conf.errors import BadInputError
from conf.groups import import_from_here
from conf.overrides import parse
from server_app.startup.resuming import config_for
from server_app.storage.run_folder import RunFolder, new_folder
from task.export import import_model
from task.training.process import as_guest
from undrift.engines import running


@dataclass(frozen=True)
class Run:
    """A run folder, read."""

    path: Path
    config: Mapping[str, Any]
    summary: Mapping[str, Any]
    """Empty while the run is going."""
    metrics: list[dict[str, Any]]
    """A record for each round."""

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def model(self) -> nn.Module:
        """Return the final global model, in evaluation mode."""
        exported = import_model(self.path)
        if not exported.has_model:
            raise BadInputError(f"strategy={self.config['strategy']['name']} has no global model")
        exported.warn_if_incomplete()
        return exported.model.eval()


def run(*arguments: str, **settings: Any) -> Run:
    """Train or resume, as `undrift run` does: `run("local.lr=0.05", strategy="scaffold")`."""
    import_from_here()
    given = {key: str(v) if isinstance(v, os.PathLike) else v for key, v in settings.items()}
    config = config_for(parse(arguments)[0] | given)
    out = config.out or str(new_folder(config.strategy["name"]))
    with as_guest():
        running.run(config.model_copy(update={"out": out}))
    return load_run(out)


def load_run(path: str | os.PathLike[str]) -> Run:
    folder = RunFolder(Path(path).resolve())
    config = folder.read().config.model_dump()
    return Run(folder.path, config, folder.summary() or {}, folder.metrics())
