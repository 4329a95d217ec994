"""The `undrift` command.

A command is a function in one of the two tables below. Its docstring is its help, and it returns
its exit status, or None for 0. It imports its own code, so that `--help` answers at once.
"""

from collections.abc import Callable, Sequence

import typer

from undrift.cli import deploy, models, starting, studies, training
from undrift.cli.invoking import Command

COMMANDS = (
    training.run,
    training.resume,
    training.sweep,
    training.report,
    studies.describe,
    studies.choose,
    studies.validate,
    studies.regress,
    studies.partition,
    studies.schema,
    models.predict,
    models.score,
    models.export,
    models.personalize,
    starting.new,
    starting.list_,
)
DEPLOY_COMMANDS = (
    deploy.init,
    deploy.allow,
    deploy.check,
    deploy.local,
    deploy.describe,
    deploy.run,
    deploy.choose,
    deploy.regress,
    deploy.validate,
    deploy.score,
    deploy.status,
    deploy.stop,
    deploy.logs,
    deploy.add,
    deploy.revoke,
    deploy.register,
    deploy.serve,
    deploy.node,
)


def _group(purpose: str, commands: Sequence[Callable[..., int | None]]) -> typer.Typer:
    # Without markup, a user's text in an error is printed as it was typed.
    group = typer.Typer(
        help=purpose,
        rich_markup_mode=None,
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for command in commands:
        group.command(command.__name__.rstrip("_"), cls=Command)(command)
    return group


app = _group("Federated learning on Flower for clients whose data differ.", COMMANDS)
app.add_typer(_group("Set up and run a real federation.", DEPLOY_COMMANDS), name="deploy")


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status. Without `argv` the process is taken to be the command's own."""
    try:
        typer.main.get_command(app).main(argv, "undrift", obj={"is_own_process": argv is None})
    except SystemExit as ending:
        return int(ending.code or 0)
