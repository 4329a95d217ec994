"""The commands that use a finished model."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Context, Option

from conf.errors import BadInputError
from undrift.cli import imports
from undrift.cli.arguments import RunFolder, Settings

if TYPE_CHECKING:
    from task.export import Exported

ModelFolder = Annotated[Path, Argument(metavar="RUN", help="A run, or a site's model folder.")]
Client = Annotated[
    str | None, Option(metavar="NAME", help="Use this client's own predictor; by name or number.")
]
Site = Annotated[str | None, Option(metavar="NAME", help="The same, for a name that is a number.")]
Best = Annotated[bool, Option("--best", help="Use the best round on validation.")]


def predict(
    context: Context,
    folder: ModelFolder,
    file: Path,
    settings: Settings,
    client: Client = None,
    site: Site = None,
    best: Best = False,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add one for every class.")
    ] = False,
) -> None:
    """Label new examples, as CSV on standard output."""
    imports.load("server_app.storage.models", "undrift.inference.predict")
    from undrift.inference.predict import predict

    overrides = {}
    if settings:
        from conf.overrides import parse  # Hydra is slow to import

        overrides = parse(settings)[0]
    exported = _open(folder, best, client, site)
    is_table = exported.config.task.name == "table" and file.suffix.lower() != ".parquet"
    if context.obj["is_own_process"] and is_table:
        imports.spare_pandas()
    predict(exported, file, overrides, probabilities).write(sys.stdout)


def score(
    folder: ModelFolder,
    file: Annotated[Path, Argument(help="Labelled examples.")],
    settings: Settings,
    client: Client = None,
    site: Site = None,
    best: Best = False,
) -> None:
    """Score a finished model on a file's rows, with intervals."""
    imports.load("undrift.studies.validate.finished")
    from undrift.studies.validate.finished import score_file

    print(score_file(folder, _open(folder, best, client, site), file, settings))


def export(
    folder: ModelFolder,
    out: Annotated[Path, Argument(help="The file or folder to write.")],
    settings: Settings,
    format_name: Annotated[Literal["onnx", "huggingface"], Option("--format")] = "onnx",
    adapter: Annotated[bool, Option("--adapter", help="Keep LoRA apart from the model.")] = False,
    client: Client = None,
    site: Site = None,
    best: Best = False,
) -> None:
    """Write a model for other programs to run. For survival, `task.risk_by` sets the times."""
    from undrift.export.writing import export, with_settings

    exported = _open(folder, best, client, site)
    if settings:
        exported = with_settings(exported, settings)
    print(export(exported, out, format_name, adapter))


def personalize(
    folder: RunFolder,
    file: Annotated[Path, Argument(help="Labelled examples.")],
    settings: Settings,
) -> None:
    """Adapt a run to a new user's data.

    With site_effect=intercept, only the intercept is refitted, which sets the mean risk right.
    """
    from conf.overrides import parse
    from undrift.inference.personalize import personalize

    out, account = personalize(folder, file, parse(settings)[0])
    print(f"{account}\nTo use it: undrift predict {shlex.quote(str(out))} FILE")


def _open(folder: Path, best: bool, client: str | None, site: str | None) -> "Exported":
    from server_app.storage.models import open_model

    if best + (client is not None) + (site is not None) > 1:
        raise BadInputError("give only one of --client, --site and --best")
    return open_model(folder, best, client, site)
