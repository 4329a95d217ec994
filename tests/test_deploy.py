"""The deployment's files, and real SuperNodes with TLS."""

import shutil
import stat
import tomllib
from pathlib import Path

import pytest
from cryptography import x509
from helpers import run_on, summary_of

from conf.compose import compose
from undrift.deploy import credentials
from undrift.deploy.folder import Deployment
from undrift.deploy.rehearsal import brought_up
from undrift.engines.flower_tools import free_port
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
    assert "--superlink server.example:9092" in Path("fed/site-1/start.sh").read_text()
    assert tomllib.loads(Path("fed/site-1/node.toml").read_text())["partition-id"] == 1
    assert "Restart=always" in Path("fed/site-1/undrift-site-1.service").read_text()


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
    ],
)
def test_bad_input(cli, arguments, message):
    cli("deploy", "init", "fed", "--sites", "1")
    before = sorted(Path().rglob("*"))
    status, printed = cli("deploy", *arguments.split())
    assert (status, sorted(Path().rglob("*"))) == (2, before)
    assert message in printed


@pytest.mark.parametrize(
    "strategy", ["scaffold", pytest.param("fedprism strategy.clusters=2", marks=pytest.mark.slow)]
)
def test_supernodes_give_the_local_engines_weights_and_a_stranger_is_refused(strategy):
    deployment = Deployment.create(Path("my federation"), "127.0.0.1", free_port(), sites=2)
    settings = f"strategy={strategy} clients=2 rounds=2"
    with brought_up(deployment) as (rehearsal, processes):
        shutil.copytree(deployment.site(0), deployment.site(9), ignore=lambda *_: [".flwr"])
        credentials.write_node_key(deployment.site(9) / "node.key")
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
def test_a_users_own_strategy_runs_on_supernodes_under_secure_aggregation(cli):
    cli("new", "strategy", "deployed")
    cli("deploy", "init", "fed", "--port", free_port())
    settings = "strategy=deployed privacy.secure_aggregation=true clients=3 rounds=2"
    assert cli("deploy", "local", "fed", *settings.split(), "out=r")[0] == 0
    assert summary_of("r")["weights_sha256"] == run_on(settings)["weights_sha256"]
