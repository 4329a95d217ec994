"""Sites whose Undrift is of another release than the server's."""

import json
import shutil
from pathlib import Path

import pytest
from guarded import GuardedGrid, numbered
from helpers import run_on

from conf.compose import compose
from conf.errors import BadInputError
from conf.groups import GROUPS, shipped
from server_app.nodes.used_code import used_code
from strategies.transport import versions
from strategies.transport.protocol import PROTOCOL, Hello

RUN = "strategy=scaffold model=mlp partition=iid rounds=1"


class OtherRelease(GuardedGrid):
    """Its sites find their source in release/, and `edit` has its way with each hello."""

    def __init__(self, monkeypatch, edit=lambda hello: None):
        super().__init__(numbered())
        self.monkeypatch, self.edit = monkeypatch, edit
        for package in ("strategies", "task"):
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(versions.ROOT / package, f"release/{package}", ignore=ignored)

    def deliver(self, message):
        if hello := message.content.config_records.get("Hello"):
            self.edit(hello)
        with self.monkeypatch.context() as patch:
            patch.setattr(versions, "ROOT", Path("release").resolve())
            patch.setattr(versions, "code_digest", lambda: "other")
            return super().deliver(message)


def append(path, text):
    assert Path("release", path).is_file()
    with Path("release", path).open("a") as file:
        file.write(text)


def test_other_comments_and_code_that_the_run_does_not_use_are_no_obstacle(monkeypatch):
    grid = OtherRelease(monkeypatch)
    append("strategies/scaffold.py", '\n# A comment.\n"""And a docstring."""\n')
    for unused in ("strategies/fedprox.py", "task/models/vision.py", "strategies/parts/codecs.py"):
        append(unused, "CHANGED = 1\n")
    assert run_on(RUN, grid)["weights_sha256"] == run_on(f"{RUN} clients=2")["weights_sha256"]


@pytest.mark.parametrize(
    ("module", "settings"),
    [
        ("strategies.scaffold", ""),
        ("strategies.fedavg", ""),
        ("strategies.families.safeguard", ""),
        ("task.models.dense", ""),
        ("task.objectives.classes", ""),
        ("task.training.sgd", ""),
        ("strategies.parts.codecs", "codec=topk"),
    ],
)
def test_other_code_that_the_run_uses_is_named(monkeypatch, module, settings):
    grid = OtherRelease(monkeypatch)
    append(f"{module.replace('.', '/')}.py", "CHANGED = 1\n")
    with pytest.raises(BadInputError, match=f"in code that this run uses: {module}; install"):
        run_on(f"{RUN} {settings}", grid)


@pytest.mark.parametrize(("theirs", "older"), [(PROTOCOL + 1, "site"), (0, "server")])
def test_another_protocol_is_refused_and_the_older_side_is_named(monkeypatch, theirs, older):
    grid = OtherRelease(monkeypatch, lambda hello: hello.update(protocol=theirs))
    with pytest.raises(BadInputError, match=f"the server {theirs}; upgrade Undrift at the {older}"):
        run_on(RUN, grid)


def test_a_setting_that_the_site_does_not_know_is_named(monkeypatch):
    def add_setting(hello):
        note = json.loads(hello["json"])
        note["config"]["local"]["warmup"] = 3
        hello["json"] = json.dumps(note)

    with pytest.raises(BadInputError, match="as the run has them: warmup"):
        run_on(RUN, OtherRelease(monkeypatch, add_setting))


def test_a_setting_that_means_what_older_releases_did_is_not_sent():
    def faults_sent(*settings):
        record = Hello(config=compose(settings)).to_record()
        return json.loads(record["Hello"]["json"])["config"]["faults"]

    assert "rejoin_timeout" not in faults_sent()
    assert faults_sent("faults.rejoin_timeout=5")["rejoin_timeout"] == 5


@pytest.mark.parametrize("group", sorted({*GROUPS} - {"strategy"}))
def test_every_shipped_choice_reaches_a_site_as_it_is(group):
    arrived = 0
    for choice in shipped(group):
        try:
            config = compose([f"{group}={choice}"])
        except BadInputError:  # it needs more settings
            continue
        assert Hello.from_record(Hello(config=config).to_record()).config == config
        arrived += 1
    assert arrived


@pytest.mark.parametrize("name", ["../../etc/passwd", "os", "undrift.api", "task.", "task.none"])
def test_a_server_learns_nothing_of_other_files(name):
    assert versions.module_digest(name) is None


def test_the_privacy_code_counts_only_in_a_private_run():
    private = used_code(compose(["privacy.unit=record", "privacy.epsilon=3"]))
    masked = used_code(compose(["privacy.secure_aggregation=true"]))
    plain = used_code(compose([]))
    assert private.keys() - plain == {"strategies.privacy.terms", "strategies.privacy.accountant"}
    assert masked.keys() - plain == {"strategies.parts.masking", "strategies.privacy.masking"}
