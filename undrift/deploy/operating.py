"""The subcommands of `undrift deploy` that run a federation. Each imports what it needs."""

import contextlib
import json
import os
import shlex
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from client_app.site import audit
from conf.errors import BadInputError, RunFailedError
from conf.groups import import_from_here
from undrift.deploy.flower.registry import stop_runs
from undrift.deploy.folder import LOOPBACK, Deployment, is_site, names_in
from undrift.deploy.migration import migrate_site
from undrift.deploy.permissions import private_files, warn_of_linked_unit
from undrift.deploy.server.history import POLL_SECONDS, RunHistory
from undrift.engines.flower_tools import is_listening, last_lines

REHEARSAL = ["rounds=2"]
STOP_SECONDS = 120


def serve(directory: Path, host: str | None, port: int | None, control_port: int | None) -> None:
    from undrift.deploy.flower.superlink import serve

    deployment = Deployment.open(directory)
    port, control = port or deployment.port, control_port or deployment.control_port
    if port == control:
        raise BadInputError("--control-port must differ from --port")
    warn_of_linked_unit(deployment.server)
    host = host or ("127.0.0.1" if deployment.host in LOOPBACK else "0.0.0.0")
    with contextlib.suppress(KeyboardInterrupt):
        serve(replace(deployment, port=port, control_port=control), host)


def node(directory: Path, superlink: str | None) -> None:
    from undrift.deploy.site.node import run_node

    with contextlib.suppress(KeyboardInterrupt), _as_site(directory) as folder:
        os.chdir(folder)  # where the site's own modules may lie
        import_from_here()
        run_node(folder, superlink)


def check(directory: Path, settings: list[str]) -> int:
    from undrift.deploy.site.check import check_site

    with _as_site(directory) as folder:
        return check_site(folder, settings)


def local(directory: Path, settings: list[str], serve: bool, may_spend: bool) -> None:
    from conf.overrides import parse
    from server_app.observers.console import describe_summary
    from undrift.deploy.rehearsal import brought_up, refuse_spending, rehearse
    from undrift.deploy.server.training import deployed_config

    deployment = Deployment.open(directory)
    if not serve:
        config = deployed_config(parse(settings or REHEARSAL)[0], is_patient=False)
        print(describe_summary(rehearse(deployment, config, may_spend)))
        return
    if settings:
        raise BadInputError("--serve takes no settings; give them to `flwr run`")
    if not may_spend:
        refuse_spending(deployment, None)
    with contextlib.suppress(KeyboardInterrupt), brought_up(deployment) as (rehearsal, processes):
        command = deployment.run_command(rehearsal.scratch / "flwr")
        print(f"Up until Ctrl-C. To train:\n{command}", flush=True)
        while all(process.poll() is None for process in processes):
            time.sleep(0.5)
        raise RunFailedError(f"Flower stopped:\n{last_lines(rehearsal.scratch / 'flower.log')}")


def run(directory: Path, settings: list[str], sites: str | None) -> None:
    deployment = Deployment.open(directory)
    wanted = {*map(deployment.find, names_in(sites))} if sites else None

    from conf.overrides import parse
    from server_app.observers.console import describe_summary
    from undrift.deploy.server.training import deployed_config, facts_of, train

    config = deployed_config(parse(settings)[0])
    if wanted and config.resume:
        raise BadInputError("a resumed run keeps its sites, so it takes no --sites")
    with RunHistory(deployment.path).recording(facts_of(config)) as note:
        summary = describe_summary(train(deployment, config, wanted))
        note(summary)
    print(summary)


def status(directory: Path, as_json: bool) -> None:
    from undrift.deploy.server.status import describe, status_of

    found = status_of(Deployment.open(directory))
    print(json.dumps(found, indent=1) if as_json else describe(found))


def stop(directory: Path) -> None:
    from conf.overrides import Overrides, as_arguments

    deployment = Deployment.open(directory)
    history, port = RunHistory(deployment.path), deployment.control_port
    if not history.is_running():
        stopped = is_listening(port) and stop_runs(deployment)
        print("Stopped the run that `flwr run` began." if stopped else "No run is going.")
        return
    history.ask_to_stop()
    deadline = time.monotonic() + STOP_SECONDS
    while history.is_running():
        if time.monotonic() > deadline:
            raise RunFailedError(f"the run has not stopped within {STOP_SECONDS} s")
        time.sleep(POLL_SECONDS)
    if (last := history.last() or {}).get("is_study"):
        print("Interrupted. To go on, repeat the study's command.")
        return
    folder = Path(last["folder"])
    setting: Overrides = {"resume": str(folder)}
    resume = shlex.join(["undrift", "deploy", "run", str(directory), *as_arguments(setting)])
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


def site_folder(directory: Path) -> Path:
    """Return a site's folder, migrated if it is of an older format."""
    if not is_site(directory):
        raise BadInputError(
            f"{directory} is no site's folder: it has no node.toml that this account can read"
        )
    migrate_site(directory)
    return directory.resolve()


@contextlib.contextmanager
def _as_site(directory: Path) -> Iterator[Path]:
    from client_app.site.site_config import SiteConfig

    folder = site_folder(directory)
    warn_of_linked_unit(folder)
    with private_files(folder, folder / Path(SiteConfig.read(folder).state).expanduser()):
        yield folder
