"""`undrift deploy choose` and `deploy run -m`, against the same files simulated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
from federated import StudyGrid, without_network
from guarded import add_lines, audit_of, federation, offer
from helpers import summary_of

import undrift
from client_app.site.handler import Site
from conf.errors import BadInputError, RunFailedError
from strategies.privacy.ledger import LEDGER, Ledger
from task.data.blocks import blocks_of

TABLE = ["task=table", "task.label=y", "model=linear", "rounds=2", "local.batch_size=64"]
SHORT = {"budget": 0.01, "trials": 2}
PRIVATE = [*TABLE, "privacy.unit=record", "task.schema=public.yaml", "privacy.score_share=0.5"]


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    monkeypatch.setattr("undrift.report.writing.write_report", lambda *_: None)  # takes seconds


def sites(policy="", rows=200, small=False):
    """The label follows `a`, and at the site `odd` it mostly goes the other way.

    Of the `small` sites, one has a rare outcome and the other too few people to take part.
    """
    sizes = dict.fromkeys(["north", "odd", "south"], rows) | (
        {"rare": 40, "few": 4} if small else {}
    )
    deployment, random = federation(sorted(sizes), policy), np.random.default_rng(0)
    for name, size in sizes.items():
        a, b = random.normal(size=(2, size)).round(3)
        y = np.where((a + random.normal(size=size) > 0) != (name == "odd"), "yes", "no")
        y = np.where(np.arange(size) < 4, "yes", "no") if name == "rare" else y
        pandas.DataFrame({"a": a, "b": b, "y": y}).to_csv(f"data/{name}.csv", index=False)
    Path("public.yaml").write_text(
        "{columns: {a: {min: -3, max: 3}, b: {min: -3, max: 3}}, labels: ['no', 'yes']}"
    )
    return offer(deployment)


def comparable(value, key=""):
    """Leave out the clock, the paths, and the references that need pooled rows."""
    if not isinstance(value, dict):
        return pytest.approx(value, abs=1e-9) if isinstance(value, float) else value
    skipped = (
        "pooled",
        "pooled_trees",
        "seconds",
        "answer",
        "command",
        "commands",
        "run",
        "overrides",
    )
    return {k: comparable(v, k) for k, v in value.items() if k not in (*skipped, "checksum")}


def updates(deployment):
    return sum(entry["asked"] == "update" for entry in audit_of(deployment.site(0)))


@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_gives_the_simulations_choice_and_leaves_only_the_winner_at_the_sites(is_whole, request):
    if not is_whole:
        request.getfixturevalue("one_split")
    deployment = sites(small=True)
    Path("few.yaml").write_text(
        "{arguments: ['local.lr*=1,10'], trees: [{max_iter: 2}], candidates: {"
        "fedavg: {arguments: [strategy=fedavg]}, "
        "tuned: {arguments: [strategy=fedavg, personal.finetune=true], follows: fedavg}}}"
    )
    arguments, options = (
        [*TABLE, "metric=auroc", "candidates=few.yaml"],
        {"margin": 0.1, "budget": "1h"},
    )
    files = ["task.sites=data", "workers=1"]
    simulated = undrift.choose(*arguments, *files, out="s", **options)
    with without_network(deployment):
        real = undrift.choose(*arguments, federation="fed", out="r", **options)
    assert (real["winner"]["name"], real["is_decided"]) == ("tuned", is_whole)
    assert simulated["scores"].keys() - real["scores"].keys() == {"pooled", "pooled_trees"}
    assert comparable(real) == comparable(simulated)
    assert (real["sites"]["rare"]["winner"], "few" in real["sites"]) == (None, False)
    assert "over the sites, without rare," in real["answer"][0]
    assert real.run.summary["weights_sha256"] == simulated.run.summary["weights_sha256"]
    assert len([*(deployment.site(1) / "state").glob("*/model")]) == 1
    assert len([*(deployment.site(1) / "state").iterdir()]) == 1


@pytest.mark.parametrize(("people", "fewest", "blocks"), [(4, 5, 1), (23, 5, 4), (400, 5, 30)])
def test_no_block_is_smaller_than_the_policy_allows(people, fewest, blocks):
    units = np.arange(people).repeat(2)
    found = blocks_of(np.zeros(2 * people, int), units, np.sin(units), fewest)
    sizes = np.unique(found[::2], return_counts=True)[1]
    assert (len(sizes), sizes.min() >= min(fewest, people)) == (blocks, True)


class Failing(StudyGrid):
    """At the 90th message a site restarts, or goes for good."""

    count, is_gone = 0, False

    def deliver(self, message):
        self.count += 1
        if self.count == 90:
            node = message.metadata.dst_node_id
            self.sites[node] = Site(self.folders[node])
            self.gone = [node] if self.is_gone else []
        return super().deliver(message)

    def get_node_ids(self):
        return [node for node in super().get_node_ids() if node not in getattr(self, "gone", ())]


@pytest.mark.parametrize("masking", ["false", pytest.param("true", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_site_that_restarts_or_leaves_changes_nothing(masking, monkeypatch):
    deployment = sites()
    arguments = [*TABLE, "strategy=scaffold", f"privacy.secure_aggregation={masking}"]
    arguments += ["faults.rejoin_timeout=0.01", "faults.connect_timeout=0.01"]

    def scores(out, kind):
        with without_network(deployment, kind):
            choice = undrift.choose(*arguments, federation="fed", out=out, budget=0.01, trials=1)
        assert not choice["left_out"].keys() & {"scaffold", "fedavg"}
        return choice["scores"]

    calm = scores("calm", StudyGrid)
    assert scores("restarted", Failing) == pytest.approx(calm, abs=1e-4)
    monkeypatch.setattr(Failing, "is_gone", True)
    with pytest.raises(RunFailedError, match="not connect"):
        scores("left", Failing)
    assert scores("left", StudyGrid) == pytest.approx(calm, abs=1e-4)


@pytest.mark.slow
def test_masked_sites_give_the_mean_of_their_scores_and_no_own_ones():
    deployment, arguments = sites(), [*TABLE, "strategy=fedavg", "task.standardize=false"]
    with without_network(deployment):
        plain = undrift.choose(*arguments, federation="fed", **SHORT)
        for client in deployment.clients():
            add_lines(deployment.site(client), "policy.secure_aggregation = true")
        masked = undrift.choose(
            *arguments, "privacy.secure_aggregation=true", federation="fed", **SHORT
        )
    assert masked["scores"]["fedavg"] == pytest.approx(plain["scores"]["fedavg"], abs=0.01)
    assert (len(plain["sites"]), masked["sites"]) == (3, {})


@pytest.mark.slow
def test_a_private_study_stays_within_its_budget_and_is_charged_once():
    deployment = sites("policy.max_epsilon = 9.0", rows=1000)
    ledger = Ledger(deployment.site(0) / LEDGER)
    arguments = [*PRIVATE, "strategy=fedavg,fedprox", "privacy.epsilon=8", "out=c"]
    with without_network(deployment):
        choice = undrift.choose(*arguments, federation="fed")
        spent, plan = ledger.epsilon(), choice["privacy"]
        assert len({entry.run for entry in ledger.entries()}) == plan["runs"] == 4
        assert spent == pytest.approx(plan["epsilon"], 1e-3)
        assert 6 < spent <= 8
        assert f"spends up to ε = {spent:.3g} at a site, in 4 runs" in str(choice)
        assert choice["winner"]["score"] == choice.run.summary["test_accuracy"]

        shutil.rmtree("c/winner")
        Path("c/splits/0-0.npz").unlink()
        assert undrift.choose(*arguments, federation="fed")["scores"] == choice["scores"]
        with pytest.raises(BadInputError, match=r"not begun.*lifetime budget of 9"):
            undrift.choose(*arguments[:-1], "seed=1", federation="fed")
    assert ledger.epsilon() == spent


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([*PRIVATE, "privacy.epsilon=0.5"], "would hide the scores"),
        ([*PRIVATE, "privacy.noise=1"], "needs privacy.epsilon"),
        ([*TABLE, "privacy.noise=1"], "send no scores"),
        ([*TABLE, "hydra/launcher=ray"], "no launcher"),
    ],
)
def test_what_cannot_give_an_answer_is_refused_before_any_training(cli, arguments, words):
    with without_network(deployment := sites()):
        status, printed = cli("deploy", "choose", "fed", "strategy=fedavg", *arguments)
    assert (status, words in printed) == (2, True), printed
    assert not (deployment.site(0) / LEDGER).exists()


def test_a_multirun_equals_the_simulated_one_and_skips_what_is_done(cli):
    deployment, jobs = sites(), ["-m", *TABLE, "strategy=fedavg,scaffold"]
    cli("run", *jobs, "task.sites=data", "out=s")
    with without_network(deployment):
        assert cli("deploy", "run", "fed", *jobs, "out=r")[0] == 0
        status, printed = cli("deploy", "run", "fed", *jobs, "out=r")
        assert (status, printed.count("done before"), updates(deployment)) == (0, 2, 4)
        status, printed = cli("deploy", "run", "fed", "-m", *TABLE, "attack=none,label_flip")
        assert (status, "no attacks" in printed, updates(deployment)) == (2, True, 4)
    asked = [entry["asked"] for entry in audit_of(deployment.site(0))]
    assert asked.count("statistics") == 2 * 3  # two passes for each command, and not for each job
    for job in ("0-strategy=fedavg", "1-strategy=scaffold"):
        assert summary_of(f"r/{job}")["weights_sha256"] == summary_of(f"s/{job}")["weights_sha256"]
    assert json.loads(max(Path("fed/logs").glob("*.json")).read_text())["status"] == "failed"
