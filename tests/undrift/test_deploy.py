"""The deployment's files, and real nodes with TLS."""

import contextlib
import json
import shlex
import shutil
import ssl
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from cryptography import x509
from flwr.common.config import parse_config_args
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES
from guarded import SECRET, TABLE, add_lines, federation, numbered, use_stock_nodes
from helpers import rounds_logged, run_on, summary_of, wait_for

from client_app.site.site_config import SiteConfig
from conf.compose import compose
from conf.overrides import parse
from undrift.deploy import credentials, operating
from undrift.deploy.flower.connecting import CLAIM_RUN
from undrift.deploy.flower.registry import stop_runs
from undrift.deploy.folder import Deployment
from undrift.deploy.rehearsal import brought_up
from undrift.deploy.server.training import deployed_config, train
from undrift.engines.flower_tools import flower_environment, free_port, is_listening
from undrift.engines.processes import supervised
from undrift.engines.submission import submit


def test_init_writes_private_keys_and_a_certificate_for_the_host(cli):
    assert cli("deploy", "init", "fed", "--host", "server.example", "--sites", "2")[0] == 0
    keys = list(Path("fed").rglob("*.key"))
    assert [stat.S_IMODE(key.stat().st_mode) for key in keys] == [0o600] * 4
    ca, server = (
        x509.load_pem_x509_certificate(Path("fed", name).read_bytes())
        for name in ("site-1/ca.crt", "server/server.pem")
    )
    server.verify_directly_issued_by(ca)
    names = server.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert "server.example" in names.get_values_for_type(x509.DNSName)
    own = SiteConfig.read(Path("fed/site-1"))
    assert (own.server, own.client) == ("server.example:9092", 1)
    assert "Restart=always" in Path("fed/site-1/undrift-site-1.service").read_text()


def test_names_are_numbered_in_order(cli):
    assert cli("deploy", "init", "fed", "--sites", "west.2024, St Mary,Köln")[0] == 0
    for client, name in enumerate(["Köln", "St Mary", "west.2024"]):
        own = SiteConfig.read(site := Path(f"fed/site-{name}"))
        assert (own.client, own.name, own.server) == (client, name, "127.0.0.1:9092")
        assert "undrift deploy node" in (site / "start.sh").read_text()
        assert parse_config_args([str(site / "node.toml")])["name"] == name  # as a stock node would
    assert "undrift deploy serve" in Path("fed/server/start.sh").read_text()
    assert "127.0.0.1:9093" in Path("fed/flwr/config.toml").read_text()


def test_named_sites_are_added_given_their_own_key_and_revoked(cli):
    cli("deploy", "init", "fed", "--sites", "b,c", "--port", free_port())
    own = credentials.write_node_key(Path("own.key"))
    credentials.write_public_key(Path("own.pub"), own)
    assert "give the site a name" in cli("deploy", "add", "fed")[1]
    for words in ("add fed a", "add fed b --public-key own.pub", "revoke fed c"):
        assert cli("deploy", *words.split())[0] == 0
    deployment = Deployment.open(Path("fed"))
    assert ([*map(deployment.name, deployment.clients())], deployment.keys()[0]) == (
        ["b", "a"],
        own,
    )
    assert not Path("fed/site-b/node.key").exists()
    assert sorted(path.name for path in Path("fed/site-a/peers").iterdir()) == ["a.pub", "b.pub"]
    assert "is taken" in cli("deploy", "add", "fed", "c")[1]


def test_check_shows_what_would_leave_and_which_rule_would_refuse(cli, monkeypatch):
    monkeypatch.setattr("undrift.deploy.flower.fleet.FleetConnection.try_key", lambda _: None)
    site = federation(["east"]).site(0)
    status, printed = cli("deploy", "check", site)
    assert (status, "read as task=table task.label=outcome" in printed) == (0, True)
    for settings in ([], TABLE.split()):
        status, printed = cli("deploy", "check", site, *settings)
        assert (status, SECRET.lower() in printed) == (0, False)
        assert "Rows: 43 for training, 5 for validation, 12 for test" in printed
        assert "Labels: ill, well" in printed
    status, printed = cli("deploy", "check", site, "task=table", "task.label=patient")
    assert (status, "FAILED: refused by its rule policy.labels" in printed) == (2, True)
    assert not (site / "audit.jsonl").exists()
    add_lines(site, "policy.secure_aggregation = true")
    assert "needs the public keys of 3 or more sites" in cli("deploy", "check", site)[1]


def assert_closed_to_strangers(deployment, address):
    """Every path that Flower has, and a few more, on the sites' port and without a key."""
    trust = ssl.create_default_context(cafile=deployment.server / "ca.crt")
    with httpx.Client(base_url=f"https://{address}", verify=trust, trust_env=False) as client:
        for method, path in [*PROTOBUF_REQUEST_TYPES, ("POST", CLAIM_RUN), ("GET", "/docs")]:
            for spelling in (path, f"/v1/fleet/%2e%2e/%2e%2e{path}"):
                status = client.request(method, spelling, content=b"").status_code
                assert status in ((401, 404) if path.startswith("/v1/fleet/") else (404,))
        assert client.post("/v1/fleet/push-object", content=bytes(9999)).status_code == 401


def test_a_federation_of_our_own_nodes_is_run_stopped_resumed_and_scored(cli):
    deployment = federation(["west", "east"], folder="my federation")
    folder, settings = deployment.path, [*TABLE.split(), "strategy=scaffold"]
    env, log = flower_environment(Path("flwr").resolve()), Path("flower.log").resolve()

    def status():
        return json.loads(cli("deploy", "status", folder, "--json")[1])

    def stop_in_round_3():
        wait_for(lambda: rounds_logged("r") >= 2)
        operating.stop(folder)

    assert (status()["server"]["running"], status()["run"]) == (False, None)
    with contextlib.ExitStack() as running, ThreadPoolExecutor() as pool:
        for part in (deployment.server, deployment.site(0), deployment.site(1)):
            running.enter_context(supervised([str(part / "start.sh")], log, env))
        wait_for(lambda: is_listening(deployment.control_port))
        assert_closed_to_strangers(deployment, deployment.address)

        stopping = pool.submit(stop_in_round_3)
        exit_status, printed = cli("deploy", "run", folder, *settings, "rounds=999", "out=r")
        assert exit_status == 130
        resume = shlex.split(
            printed.partition("Interrupted. To go on: undrift ")[2].splitlines()[0]
        )
        stopping.result()
        assert summary_of("r")["status"] == status()["run"]["status"] == "interrupted"
        rounds = summary_of("r")["rounds"] + 1
        assert cli(*resume, f"rounds={rounds}")[0] == 0
        simulated = run_on(f"{' '.join(settings)} task.sites=data clients=2 rounds={rounds}")
        assert summary_of("r")["weights_sha256"] == simulated["weights_sha256"]
        assert f"round {rounds}/{rounds}" in cli("deploy", "logs", folder)[1]
        found, score = status(), simulated["sites"]["west"]["test_accuracy"]
        assert [site["connected"] for site in found["sites"].values()] == [True, True]
        assert (found["run"]["round"], found["run"]["status"]) == (rounds, "completed")
        assert f"west  connected  test accuracy {score:.4f}" in cli("deploy", "status", folder)[1]

        assert cli("deploy", "score", folder, "r", "--sites", "west", "out=s")[0] == 0
        assert summary_of("s")["sites"] == {"west": simulated["sites"]["west"]}
        assert cli("deploy", "check", deployment.site(0), *settings)[0] == 0
        add_lines(deployment.site(0), 'policy.labels = "ward"')
        refused, printed = cli("deploy", "run", folder, *settings)
        assert (refused, "error: site east: refused by its rule policy.labels" in printed) == (
            2,
            True,
        )
        cli("deploy", "revoke", folder, "east")
        assert "does not accept this site's key" in cli("deploy", "check", deployment.site(0))[1]
    assert "Traceback" not in log.read_text()


def test_a_site_can_bring_its_own_key_and_a_revoked_id_is_not_reused(cli):
    cli("deploy", "init", "fed", "--sites", "2", "--port", free_port())
    credentials.write_public_key(Path("own.pub"), credentials.write_node_key(Path("own.key")))
    assert cli("deploy", "revoke", "fed", "1")[0] == 0
    assert cli("deploy", "add", "fed", "--public-key", "own.pub")[0] == 0
    assert list(Deployment.open(Path("fed")).keys()) == [0, 2]
    assert not Path("fed/site-2/node.key").exists()
    assert "nodes = 2" in Path("fed/app/pyproject.toml").read_text()
    assert "already has the key" in cli("deploy", "add", "fed", "--public-key", "own.pub")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("init fed", "not empty"),
        ("init new --host a;b", "should be a host name"),
        ("init new --port 0", "between 1 and 65535"),
        ("add fed --public-key fed/site-0/node.key", "not an ECDSA public key"),
        ("add fed --public-key none.pub", "cannot read"),
        ("revoke fed 7", "there is no site 7"),
        ("local new", "holds no deployment"),
        ("local fed clients=5", "there are 1 sites"),
        ("local fed round=5", "did you mean rounds?"),
        ("init new --sites a,A", "is taken"),
        ("init new --sites a,../b", "cannot name a site"),
        ("init new --sites a,,b", "cannot name a site"),
        ("init new --sites -1", "between 0 and 1000"),
        ("init new --control-port 9092", "must differ"),
        ("add fed 0", "is taken"),
        ('init new --sites "a,b', "as names between commas"),
        ("run fed round=5", "did you mean rounds?"),
        ("run fed --sites east", "there is no site east"),
        ("score fed none rounds=3", "scoring takes no rounds"),
        ("status new", "holds no deployment"),
        ("check fed", "is no site's folder"),
    ],
)
def test_bad_input(cli, arguments, message):
    cli("deploy", "init", "fed", "--sites", "1")
    before = sorted(Path().rglob("*"))
    status, printed = cli("deploy", *arguments.split())
    assert (status, sorted(Path().rglob("*"))) == (2, before)
    assert message in printed


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["scaffold", "fedprism strategy.clusters=2"])
def test_supernodes_give_the_local_engines_weights_and_a_stranger_is_refused(strategy):
    deployment = use_stock_nodes(numbered("my federation"))
    settings = f"strategy={strategy} clients=2 rounds=2"
    with brought_up(deployment) as (rehearsal, processes):
        shutil.copytree(deployment.site(0), deployment.site(9), ignore=lambda *_: [".flwr"])
        credentials.write_node_key(deployment.site(9) / "node.key")
        use_stock_nodes(deployment, 9)  # on a port of its own
        with rehearsal.site(9) as stranger:
            assert stranger.wait(timeout=90) != 0
        assert "No SuperNode found with the given" in (rehearsal.scratch / "flower.log").read_text()
        submit(compose([*settings.split(), "out=r"]), rehearsal.scratch, rehearsal.env, processes)

    assert summary_of("r")["weights_sha256"] == run_on(f"{settings} out=here")["weights_sha256"]
    assert summary_of("r")["personal_by_client"] == summary_of("here")["personal_by_client"]
    own = list(deployment.site(1).glob("state/*/model/predictor.safetensors"))
    assert len(own) == (strategy != "scaffold")
    (copy,) = deployment.site(1).glob("state/*/model/model.safetensors")
    assert copy.read_bytes() == Path("r/model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_users_own_strategy_runs_on_numbered_sites_that_allow_it_under_secure_aggregation(cli):
    cli("new", "strategy", "deployed")
    cli("deploy", "init", "fed", "--port", free_port())
    settings = "strategy=deployed privacy.secure_aggregation=true clients=3 rounds=2"
    for site in Path("fed").glob("site-*"):
        shutil.copy("deployed.py", site)
        add_lines(site, 'policy.modules = ["deployed"]')
    assert cli("deploy", "local", "fed", *settings.split(), "out=r")[0] == 0
    assert summary_of("r")["weights_sha256"] == run_on(settings)["weights_sha256"]


@pytest.mark.slow
def test_a_stock_supernode_works_beside_our_own_under_flwr_run_too(cli):
    deployment = use_stock_nodes(federation(["a", "b"]), 0)
    settings = f"{TABLE} strategy=scaffold clients=2 rounds=2"
    status, printed = cli("deploy", "local", "fed", *settings.split(), "out=local")
    assert status == 0, printed
    with brought_up(deployment) as (rehearsal, processes):
        submit(compose([*settings.split(), "out=r"]), rehearsal.scratch, rehearsal.env, processes)
    expected = run_on(f"{settings} task.sites=data")["weights_sha256"]
    assert summary_of("r")["weights_sha256"] == summary_of("local")["weights_sha256"] == expected
    assert [(deployment.site(n) / "audit.jsonl").exists() for n in range(2)] == [False, True]
    assert not [*deployment.site(1).rglob("*.fab"), *deployment.site(1).rglob("pyproject.toml")]


@pytest.mark.slow
def test_our_nodes_mask_under_their_floor_and_tokenise_with_their_own_files(cli, news, tokenizer):
    own = f'tokenizer = "{tokenizer}"\npolicy.secure_aggregation = true'
    deployment = Deployment.create(Path("fed"), "127.0.0.1", free_port(), ["a", "b", "c"])
    for client in range(3):
        shutil.copytree(news, f"data/{client}")
        add_lines(deployment.site(client), f'data = "{news}"', 'policy.tasks = "ag_news"', own)
    settings = "task=ag_news model=bag privacy.secure_aggregation=true clients=3 rounds=2"
    assert cli("deploy", "local", "fed", *settings.split(), "out=r")[0] == 0
    simulated = run_on(f"{settings} task.sites=data task.tokenizer={tokenizer}")
    assert summary_of("r")["weights_sha256"] == simulated["weights_sha256"]


@pytest.mark.slow
def test_a_stop_through_flower_interrupts_the_run_too():
    deployment = federation(["a"])
    config = deployed_config(parse([*TABLE.split(), "rounds=9999", "out=r"])[0])
    with brought_up(deployment) as (rehearsal, _), ThreadPoolExecutor() as pool:
        run = pool.submit(train, rehearsal.deployment, config)
        wait_for(lambda: rounds_logged("r"))
        assert stop_runs(rehearsal.deployment) == 1
        assert isinstance(run.exception(timeout=60), KeyboardInterrupt)
    assert summary_of("r")["status"] == "interrupted"
