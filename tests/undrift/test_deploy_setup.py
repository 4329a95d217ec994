"""No way of setting up a federation leaves it open."""

import json
import os
import shlex
import shutil
import ssl
import stat
import subprocess
from pathlib import Path

import httpx
import pytest
from flwr.supercore.credential_store.file_credential_store import FileCredentialStore
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES
from guarded import TABLE, GuardedGrid, add_lines, federation, numbered, older_federation
from helpers import run_on, summary_of, wait_for
from loopback import serving

from client_app.site.site_config import SiteConfig
from conf.errors import BadInputError
from undrift.deploy import permissions, rehearsal
from undrift.deploy.flower.connecting import CLAIM_RUN
from undrift.deploy.flower.registry import nodes_by_client
from undrift.deploy.folder import Deployment, names_in
from undrift.engines.flower_tools import flower_environment, is_listening
from undrift.engines.processes import supervised
from undrift.report.commands import _as_cell

PRIVATE = "privacy.unit=record privacy.epsilon=2.5 rounds=2"


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize("options", [[], ["--sites", "2"], ["--sites", "a,b"]])
def test_every_new_site_keeps_a_policy_and_runs_no_code_of_the_servers(cli, options):
    assert cli("deploy", "init", "fed", *options)[0] == 0
    deployment = Deployment.open(Path("fed"))
    for site in map(deployment.site, deployment.clients()):
        assert (site / "start.sh").read_text().endswith('exec undrift deploy node . "$@"\n')
        assert mode(site) == 0o700
    with pytest.raises(BadInputError, match=r"refused by its rule policy\.modules"):
        run_on("model._target_=own_code.Awkward rounds=1", GuardedGrid(deployment))


def test_the_printed_commands_work_whatever_the_sites_are_called(cli):
    names = ["100% $HOME", "Hospital (north)", 'St Mary\'s, "A" & co', "Ünï;code*"]
    given = ",".join(map(_as_cell, names))
    status, printed = cli("deploy", "init", "my fed", "--sites", given)
    deployment = Deployment.open(Path("my fed"))
    assert (status, names_in(given), [*deployment.names.values()]) == (0, names, names)
    commands = [line[17:] for line in printed.split("\n\n")[1].splitlines()]
    assert shlex.split(commands[0]) == ["undrift", "deploy", "local", "my fed"]
    assert shlex.split(commands[-1]) == ["undrift", "deploy", "run", "my fed"]
    for command, folder in zip(
        commands[1:-1], [deployment.server, *map(deployment.site, range(4))], strict=True
    ):
        (folder / "start.sh").write_text('#!/bin/sh\ncd "$(dirname "$0")" && pwd\n')
        assert subprocess.check_output(command, shell=True, text=True) == f"{folder}\n"
    assert run_on("rounds=1 partition=iid", GuardedGrid(deployment))["status"] == "completed"
    unit = next(deployment.site(0).glob("*.service"))
    assert unit.name == "undrift-site-100___HOME.service"
    assert "\nWorkingDirectory=/opt/undrift/site-100%% $HOME\n" in unit.read_text()


def statuses(deployment, token=None):
    """Return what each of Flower's calls and ours answers on the control port."""
    trust = ssl.create_default_context(cafile=deployment.server / "ca.crt")
    headers = {"content-type": "application/protobuf"}
    headers |= {"authorization": f"Bearer {token}"} if token else {}
    base = f"https://{deployment.control_address}"
    with httpx.Client(base_url=base, verify=trust, trust_env=False, headers=headers) as client:
        calls = [*PROTOBUF_REQUEST_TYPES, ("POST", CLAIM_RUN), ("GET", "/docs")]
        return {
            path: client.request(method, path, content=b"").status_code for method, path in calls
        }


def test_the_control_port_answers_nothing_without_the_token():
    deployment = numbered()
    token = Path("fed/control.token").read_text()
    assert (mode("fed/control.token"), mode("fed/flwr/credentials.yaml")) == (0o600, 0o600)
    login = FileCredentialStore(Path("fed/flwr/credentials.yaml"))
    key = f"flower.account-auth.127.0.0.1:{deployment.control_port}.oidc-access-token"
    assert login.get(key) == token.encode()
    with serving(deployment):
        for wrong in (None, "0" * 64, Path("fed/control.sha256").read_text()):
            assert set(statuses(deployment, wrong).values()) == {401}
        assert [*nodes_by_client(deployment)] == [0, 1]

        Path("fed/control.token").chmod(0o644)  # so another account may know it
        assert [*nodes_by_client(deployment)] == [0, 1]
        assert set(statuses(deployment, token).values()) == {401}
        assert mode("fed/control.token") == 0o600


def test_a_server_without_a_token_admits_nobody():
    deployment = numbered()
    Path("fed/control.sha256").unlink()
    with serving(deployment):
        assert set(statuses(deployment).values()) == {401}


def test_what_a_site_has_written_and_will_write_is_its_owners_alone(cli, monkeypatch):
    deployment = federation(["a"])
    site, shared = deployment.site(0), Path("shared").resolve()
    text = (site / "node.toml").read_text()
    (site / "node.toml").write_text(text.replace('state = "state"', f'state = "{shared}"'))
    for folder in (site, shared, shared / "0123456789abcdef", shared / "other"):
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
    (site / "audit.jsonl").touch(0o644)
    monkeypatch.setattr(
        "undrift.deploy.site.node.run_node",
        lambda *_: run_on(f"{TABLE} rounds=1 out={shared.parent / 'r'}", GuardedGrid(deployment)),
    )
    assert cli("deploy", "node", site)[0] == 0
    written = [site, site / "audit.jsonl", *shared.glob("[0-9a-f]*"), *shared.glob("*/**/*")]
    assert "joined.json" in [path.name for path in written]
    assert {mode(path) & 0o077 for path in written} == {0}
    assert (mode(shared), mode(shared / "other")) == (0o755, 0o755)


def test_a_unit_that_is_linked_from_the_services_own_folder_is_named(caplog, monkeypatch):
    site = numbered().site(0)
    unit, system = site / "undrift-site-0.service", Path("system")
    monkeypatch.setattr(permissions, "SYSTEM_UNITS", system)
    monkeypatch.setattr(permissions.log, "handlers", [caplog.handler])
    system.mkdir()
    shutil.copy(unit, system)
    permissions.warn_of_linked_unit(site)
    assert not caplog.text
    (system / unit.name).unlink()
    (system / unit.name).symlink_to(unit)
    permissions.warn_of_linked_unit(site)
    assert f"sudo install -o root -m 644 {unit} system/" in caplog.text
    assert "\nUMask=0077\n" in unit.read_text()


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_federation_migrates_and_keeps_its_keys_ids_and_edits(cli, monkeypatch, version):
    monkeypatch.setattr("undrift.deploy.site.node.run_node", lambda *_: None)
    old = older_federation(version, "fl.example.org")
    add_lines(old.site(0), 'data = "own.csv"')
    far = Path(shutil.move(old.site(1), "far")).resolve()
    keys = {p.resolve(): p.read_bytes() for p in Path().rglob("*") if p.suffix in (".key", ".pub")}
    keys = {path: content for path, content in keys.items() if path.parent.name != "peers"}
    for is_first in (True, False):
        assert ("Migrated" in cli("deploy", "logs", old.path)[1]) == is_first
        assert ("Migrated" in cli("deploy", "node", far)[1]) == is_first
    assert all(path.read_bytes() == content for path, content in keys.items())
    new = Deployment.open(old.path)
    assert (new.port, new.clients()) == (old.port, [0, 1])
    assert new.control_port == (old.port + 1 if version == 1 else old.control_port)
    assert json.loads((new.path / "deployment.json").read_text())["format_version"] == 3
    assert "exec undrift deploy serve" in (new.server / "start.sh").read_text()
    assert mode(new.path / "control.token") == 0o600
    for client, site in enumerate([new.site(0), far]):
        own = SiteConfig.read(site)
        assert (own.client, own.server, mode(site)) == (client, old.address, 0o700)
        assert own.data == (None if client else "own.csv")
        assert "exec undrift deploy node" in (site / "start.sh").read_text()
        assert "flower-supernode" in (site / "start-before-upgrade.sh").read_text()
        assert not mode(site / "start-before-upgrade.sh") & 0o111


def test_an_open_server_is_closed_even_where_only_its_own_folder_can_be_written(monkeypatch):
    def read_only(*_):
        raise OSError(30, os.strerror(30))

    old = older_federation(1)
    monkeypatch.setattr(Deployment, "save", read_only)
    assert Deployment.open(old.path).control_port == old.port + 1
    assert "flower-superlink" not in (old.server / "start.sh").read_text()


@pytest.mark.slow
def test_the_first_formats_own_script_never_opens_its_port_and_then_starts_ours(cli):
    old = older_federation(1)
    env, log = flower_environment(Path("flwr").resolve()), Path("flower.log").resolve()
    with supervised([str(old.server / "start.sh")], log, env) as server:
        wait_for(lambda: server.poll() is not None or is_listening(old.port))
        assert not is_listening(old.port)
    assert "Start it again" in log.read_text()
    assert cli("deploy", "local", "fed", "rounds=1", "out=r")[0] == 0
    assert summary_of("r")["weights_sha256"] == run_on("clients=2 rounds=1")["weights_sha256"]


@pytest.mark.parametrize(
    ("policy", "words", "is_refused"),
    [
        ("policy.max_epsilon = 3.0", PRIVATE, True),
        ("", PRIVATE, True),  # a budget that is set later counts it
        ("policy.max_epsilon = 3.0", "--serve", True),
        ("policy.max_epsilon = 3.0", f"{PRIVATE} --spend-budget", False),
        ("policy.max_epsilon = 3.0", "--serve --spend-budget", False),
        ("", "rounds=2", False),
        ("", "--serve", False),
    ],
)
def test_a_rehearsal_spends_no_budget_unless_asked_to(cli, monkeypatch, policy, words, is_refused):
    def brought_up(_):
        raise BadInputError("the sites were started")

    monkeypatch.setattr(rehearsal, "brought_up", brought_up)
    federation(["east", "west"], policy)
    status, printed = cli("deploy", "local", "fed", *words.split())
    expected = "budget of the sites east, west" if is_refused else "the sites were started"
    assert (status, expected in printed) == (2, True)
