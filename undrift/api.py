"""Runs from a script or a notebook."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from conf import formats
from conf.errors import BadInputError
from conf.groups import import_from_here
from conf.overrides import as_arguments, parse
from server_app.startup.resuming import config_for
from server_app.storage.models import open_model
from server_app.storage.run_folder import RunFolder, folder_for
from task.documents import read_document
from task.export import Exported
from task.training.process import preserving_global_state
from undrift.engines import running
from undrift.inference.predict import predict
from undrift.report import decision
from undrift.studies.conducting import Result, Study, conduct

if TYPE_CHECKING:
    import pandas

    from undrift.studies.validate.page import Written


@dataclass(frozen=True)
class Run:
    """A run folder, read."""

    path: Path
    """The run folder."""
    config: Mapping[str, Any]
    """The settings, as nested dicts."""
    summary: Mapping[str, Any]
    """The contents of `summary.json`, which is empty while the run is going."""
    metrics: list[dict[str, Any]]
    """A dict for each round, from `metrics.jsonl`."""

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def model(self, best: bool = False) -> nn.Module:
        """Return the final global model, or the best on validation, in evaluation mode.

        It takes inputs that are already encoded and scaled.
        """
        if self.summary.get("has_global_model") is False:
            raise BadInputError(f"strategy={self.config['strategy']['name']} has no global model")
        exported = open_model(self.path, best)
        exported.warn_if_incomplete()
        return exported.model.eval()

    def predict(
        self,
        data: "pandas.DataFrame | str | os.PathLike[str]",
        *arguments: str,
        client: int | str | None = None,
        best: bool = False,
        probabilities: bool = False,
    ) -> "pandas.DataFrame":
        """Label a data frame or a file, as `undrift predict` does. A frame's index is kept.

        `client` is a number or, as text, a site's name.
        """
        import pandas

        source = data if isinstance(data, pandas.DataFrame) else Path(data)
        with preserving_global_state():
            exported = _open(self.path, best, client)
            columns = predict(exported, source, parse(arguments)[0], probabilities).columns
        frame = pandas.DataFrame(columns)
        index = getattr(source, "index", ())  # a forecast has a row for each series instead
        return frame.set_axis(index) if len(index) == len(frame) else frame


def run(*arguments: str, **settings: Any) -> Run:
    """Train or resume, as `undrift run` does: `run("local.lr=0.05", strategy="scaffold")`."""
    import_from_here()
    config = config_for(parse(arguments)[0] | _plain(settings))
    out = folder_for(config)
    with preserving_global_state():
        running.run(config.model_copy(update={"out": out}))
    return load_run(out)


class Choice(dict[str, Any]):
    """The contents of choice.json. Printing it gives the tables and the answer."""

    @property
    def answer(self) -> str:
        """The decision in words."""
        return " ".join(self["answer"])

    @property
    def run(self) -> Run:
        """The winner, trained."""
        return load_run(self["winner"]["run"])

    def __str__(self) -> str:
        return decision.as_text(self)

    def __repr__(self) -> str:
        return f"Choice({self.answer!r})"


def choose(
    *arguments: str,
    budget: str | float = "5m",
    trials: int | None = None,
    margin: float | None = None,
    federation: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Choice:
    """Do what `undrift choose` does: `choose("model=mlp", strategy=["fedavg", "fedper"])`.

    `budget` may be a number of seconds. With `federation`, the folder of one that is running, it
    does what `undrift deploy choose` does.
    """
    from undrift.report.comparison import compare
    from undrift.report.gathering import CHOICE_FILE
    from undrift.report.writing import write_report
    from undrift.studies.choose import command
    from undrift.studies.choose.schedule import Budget

    limit = Budget.of(budget)
    if listing := settings.pop("strategy", None):
        arguments += (f"strategy={listing if isinstance(listing, str) else ','.join(listing)}",)
    study = functools.partial(command.choose, budget=limit, trials=trials, margin=margin)
    folder = _conducted(study, arguments, settings, federation)
    write_report(compare(folder), folder)
    return Choice(read_document(folder / CHOICE_FILE, formats.CHOICE))


class Description(dict[str, Any]):
    """The contents of description.json. Printing it gives Table 1 and the findings."""

    def __init__(self, content: Mapping[str, Any], path: Path, text: str) -> None:
        super().__init__(content)
        self.path = path
        """The folder with the page and the tables."""
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Description({str(self.path)!r})"


def describe(
    *arguments: str, federation: str | os.PathLike[str] | None = None, **settings: Any
) -> Description:
    """Do what `undrift describe` does: `describe("task.sites=hospitals", task="table")`.

    With `federation`, a deployment's folder, it asks the running sites.
    """
    from undrift.studies.describe import command

    described = _conducted(command.describe, arguments, settings, federation)
    return Description(described.description.document(), described.folder, str(described))


@dataclass(frozen=True)
class Regression:
    """The folder of a regression, read. Printing it gives the table."""

    path: Path
    """The folder, which also has `report.html`."""
    summary: Mapping[str, Any]
    """The contents of `summary.json`."""

    @property
    def coefficients(self) -> "pandas.DataFrame":
        """The rows of `coefficients.csv`."""
        import pandas

        return pandas.DataFrame(self.summary["coefficients"]).fillna(float("nan")).infer_objects()

    def __str__(self) -> str:
        from undrift.studies.regress.page import as_text

        return as_text(self.summary)

    def __repr__(self) -> str:
        return f"Regression({str(self.path)!r})"


def regress(
    formula: str,
    *arguments: str,
    federation: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Regression:
    """Do what `undrift regress` does: `regress("died ~ age + sex", "task.sites=hospitals")`.

    With `federation`, a deployment's folder, do what `undrift deploy regress` does.
    """
    from undrift.studies.regress import page, study

    folder = _conducted(functools.partial(study.regress, formula), arguments, settings, federation)
    return Regression(folder.resolve(), json.loads((folder / page.SUMMARY).read_bytes()))


class Validation(dict[str, Any]):
    """The contents of validation.json. Printing it gives the table and the answer."""

    def __init__(self, written: "Written") -> None:
        super().__init__(written.document)
        self.path = written.folder
        """The folder with the page and the tables."""
        self._text = str(written)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Validation({str(self.path)!r})"


def validate(
    *arguments: str, federation: str | os.PathLike[str] | None = None, **settings: Any
) -> Validation:
    """Do what `undrift validate` does: `validate("task.sites=hospitals", task="table")`.

    With `federation`, a deployment's folder, it does what `undrift deploy validate` does.
    """
    from undrift.studies.validate import left_out

    return Validation(_conducted(left_out.validate, arguments, settings, federation))


def score(
    run: Run | str | os.PathLike[str],
    file: str | os.PathLike[str] | None = None,
    *arguments: str,
    client: int | str | None = None,
    best: bool = False,
    federation: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Validation:
    """Do what `undrift score` does: `score("runs/first", "new-hospital.csv")`.

    `client` is a number or, as text, a site's name. With `federation` in place of a file, it does
    what `undrift deploy score` does; under noise, use that command.
    """
    from undrift.studies.validate import finished

    path = run.path if isinstance(run, Run) else Path(run)
    if (file is None) == (federation is None) or (federation and (best or client is not None)):
        raise BadInputError("give either a file, or a federation with no client and no best")
    if file is None:
        study = functools.partial(finished.assess_sites, path)
        return Validation(_conducted(study, arguments, settings, federation))
    import_from_here()
    with preserving_global_state():
        words = [*arguments, *as_arguments(_plain(settings))]
        return Validation(finished.score_file(path, _open(path, best, client), Path(file), words))


def _open(path: Path, best: bool, client: int | str | None) -> Exported:
    if isinstance(client, str):
        return open_model(path, best, site=client)
    return open_model(path, best, client)


def _conducted(
    study: Study[Result],
    arguments: Sequence[str],
    settings: Mapping[str, Any],
    federation: str | os.PathLike[str] | None,
) -> Result:
    """Carry out a study as its command does, or with `federation` as `undrift deploy` does."""
    import_from_here()
    with preserving_global_state():
        words = [*arguments, *as_arguments(_plain(settings))]
        return conduct(study, words, Path(federation) if federation else None)


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: str(v) if isinstance(v, os.PathLike) else v for key, v in settings.items()}


def load_run(path: str | os.PathLike[str]) -> Run:
    """Read a run folder."""
    folder = RunFolder(Path(path).resolve())
    config = folder.read().config.model_dump()
    return Run(folder.path, config, folder.summary() or {}, folder.metrics())
