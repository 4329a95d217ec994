"""The subcommands of `undrift deploy` that run a federation. Each imports what it needs."""

import contextlib
import json
import os
import shlex
import signal
import time
from collections.abc import Callable
from pathlib import Path

from client_app.site import audit
from conf.errors import BadInputError, RunFailedError
from conf.groups import import_from_here
from undrift.deploy.flower.registry import stop_runs
from undrift.deploy.folder import LOOPBACK, Deployment, is_site, names_in
from undrift.deploy.scripts import NODE_COMMAND
from undrift.deploy.server.history import POLL_SECONDS, RunHistory
from undrift.engines.flower_tools import is_listening, last_lines

REHEARSAL = ["rounds=2"]
STOP_SECONDS = 120


def serve(directory: Path, host: str | None, port: int | None, control_port: int | None) -> None:
    from undrift.deploy.flower.superlink import serve

    deployment = Deployment.open(directory)
    port, control = port or deployment.port, control_port or deployment.control_port
    if port == control:
        raise BadInputError("the server needs two ports; see `undrift deploy upgrade`")
    host = host or ("127.0.0.1" if deployment.host in LOOPBACK else "0.0.0.0")
    with contextlib.suppress(KeyboardInterrupt):
        serve(deployment, host, port, control)


def node(directory: Path, superlink: str | None) -> None:
    from undrift.deploy.site.node import run_node

    with contextlib.suppress(KeyboardInterrupt):
        run_node(_enter_site(directory), superlink)


def check(directory: Path, settings: list[str]) -> int:
    from client_app.site.site_config import read_text
    from undrift.deploy.site.check import check_site

    if NODE_COMMAND not in read_text(_site(directory) / "start.sh"):
        raise BadInputError(
            "this site runs a stock SuperNode, which trusts the server and has no policy to "
            f"check; see `undrift deploy upgrade {directory}`"
        )
    return check_site(_site(directory), settings)


def local(directory: Path, settings: list[str], serve: bool) -> None:
    from conf.overrides import parse
    from server_app.observers.console import describe_summary
    from undrift.deploy.rehearsal import brought_up, rehearse
    from undrift.deploy.server.training import deployed_config

    deployment = Deployment.open(directory)
    if not serve:
        config = deployed_config(parse(settings or REHEARSAL)[0], is_patient=False)
        print(describe_summary(rehearse(deployment, config)))
        return
    if settings:
        raise BadInputError("--serve takes no settings; give them to `flwr run`")
    with contextlib.suppress(KeyboardInterrupt), brought_up(deployment) as (rehearsal, processes):
        command = deployment.run_command(rehearsal.scratch / "flwr")
        print(f"Up until Ctrl-C. To train:\n{command}", flush=True)
        while all(process.poll() is None for process in processes):
            time.sleep(0.5)
        raise RunFailedError(f"Flower stopped:\n{last_lines(rehearsal.scratch / 'flower.log')}")


def run(
    directory: Path, settings: list[str], sites: str | None, fixed: dict[str, object] | None = None
) -> None:
    deployment = Deployment.open(directory)
    wanted = {*map(deployment.find, names_in(sites))} if sites else None

    from conf.overrides import parse
    from server_app.observers.console import describe_summary
    from task.objectives.lookup import objective_kind
    from undrift.deploy.server.training import deployed_config, train

    overrides = parse(settings)[0]
    for key in overrides.keys() & {*(fixed or ()), *["resume"] * bool(fixed)}:
        raise BadInputError(f"scoring takes no {key}; to train, use `undrift deploy run`")
    config = deployed_config(overrides | (fixed or {}))
    if wanted and config.resume:
        raise BadInputError("a resumed run keeps its sites, so it takes no --sites")
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # a closed terminal, without nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    metric = config.metric or objective_kind(config.task).headline
    facts = {"folder": config.out, "rounds": config.rounds, "metric": metric}
    with RunHistory(deployment.path).recording(facts) as note:
        summary = describe_summary(train(deployment, deployment.control_port, config, wanted))
        note(summary)
    print(summary)


def score(directory: Path, model: Path, settings: list[str], sites: str | None) -> None:
    from task.export import described

    fixed: dict[str, object] = {"init": str(model), "rounds": 0}
    if (model / "model.json").is_file():
        settings = [f"metric={described(model)[0].metric or 'null'}", *settings]
    run(directory, settings, sites, fixed)


def status(directory: Path, as_json: bool) -> None:
    from undrift.deploy.server.status import describe, status_of

    found = status_of(Deployment.open(directory))
    print(json.dumps(found, indent=1) if as_json else describe(found))


def stop(directory: Path) -> None:
    deployment = Deployment.open(directory)
    history, port = RunHistory(deployment.path), deployment.control_port
    if not history.is_running():
        stopped = is_listening(port) and stop_runs(deployment, port)
        print("Stopped the run that `flwr run` began." if stopped else "No run is going.")
        return
    history.ask_to_stop()
    deadline = time.monotonic() + STOP_SECONDS
    while history.is_running():
        if time.monotonic() > deadline:
            raise RunFailedError(f"the run has not stopped within {STOP_SECONDS} s")
        time.sleep(POLL_SECONDS)
    folder = Path((history.last() or {})["folder"])
    resume = shlex.join(["undrift", "deploy", "run", str(directory), f"resume={folder}"])
    has_begun = (folder / "config.yaml").exists()
    print(f"Interrupted. To go on: {resume}" if has_begun else "Stopped before it had begun.")


def logs(directory: Path, follow: bool) -> None:
    if is_site(directory):
        _show(directory / audit.AUDIT_LOG, audit.describe, lambda: follow)
        return
    history = RunHistory(Deployment.open(directory).path)
    if last := history.last():
        _show(Path(last["log"]), str.rstrip, lambda: follow and history.is_running())
    else:
        print("No run yet.")


def _show(path: Path, worded: Callable[[str], str], goes_on: Callable[[], bool]) -> None:
    if not path.exists():
        print("Nothing is logged yet.")
        return
    with path.open(encoding="utf-8", errors="replace") as file:
        while True:
            is_last = not goes_on()
            for line in file:
                print(worded(line), flush=True)
            if is_last:
                return
            time.sleep(POLL_SECONDS)


def _site(folder: Path) -> Path:
    if not is_site(folder):
        raise BadInputError(f"{folder} is no site's folder: it has no node.toml")
    return folder.resolve()


def _enter_site(folder: Path) -> Path:
    """A site's own modules may lie in its folder."""
    os.chdir(folder := _site(folder))
    import_from_here()
    return folder
