"""The ServerApp that `flwr run` starts."""

import logging
import shlex
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from conf.errors import BadInputError, UndriftError
from conf.overrides import parse
from conf.schema import Config
from server_app.loop import run_federation
from server_app.observers.console import Relay, describe_summary, show_log
from server_app.observers.observer import log_round
from server_app.startup.resuming import config_for

log = logging.getLogger("undrift")

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run config: `overrides` from users, `nodes` from a deployment, the rest from the launcher."""
    show_log()

    given = context.run_config
    if "relay" in given:
        log.addHandler(Relay(Path(str(given["relay"]))))
    try:
        nodes = int(given.get("nodes", 0)) or None
        summary = run_federation(grid, _read_config(context), [log_round], nodes)
    except UndriftError as error:
        log.error(error.with_notes(), extra={"exit_status": error.exit_status})
        # Flower marks a run as failed only if the app raises.
        raise error.with_traceback(None) from None
    log.info(describe_summary(summary), extra={"exit_status": 0})


def _read_config(context: Context) -> Config:
    if "config" in context.run_config:
        return Config.model_validate_json(str(context.run_config["config"]))
    try:
        arguments = shlex.split(str(context.run_config.get("overrides", "")))
    except ValueError as error:
        raise BadInputError(f"cannot read the overrides: {error}") from None
    overrides = parse(arguments)[0]
    if overrides.get("engine", "flower") != "flower":
        log.warning("engine has no effect under `flwr run`")
    return config_for(overrides | {"engine": "flower"})
