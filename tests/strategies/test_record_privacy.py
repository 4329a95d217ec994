"""Record-level runs: what leaves a site, what its ledger counts, and what is refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
from flwr.app import Error, Message, MessageType
from flwr.compat.common import recorddict_compat as compat
from guarded import SECRET, TABLE, GuardedGrid, add_lines, audit_of, federation
from helpers import metrics_of, run_on
from test_policy import SCORES, Server, config_of
from test_privacy import Listening

import undrift
from conf.errors import BadInputError, RunFailedError
from server_app.observers.console import describe_summary
from strategies.fedavg import FedAvg
from strategies.privacy.accountant import Releases, epsilon_of
from strategies.privacy.intervals import noised_scores
from strategies.privacy.ledger import Entry, Ledger, SpentError
from strategies.queries import answers as queries
from strategies.queries.statistics import Statistics
from strategies.transport import keys
from strategies.transport.wire import from_parameters, to_parameters
from task.objectives.classes import Classes
from task.objectives.scoring import scores_of, tally_of
from undrift.engines.local import FIRST_NODE_ID, LocalGrid, simulated_nodes

RECORD = "privacy.unit=record privacy.noise=2"
DIGITS = f"{RECORD} clients=3 partition=iid local.batch_size=256"
SITES = f"{TABLE} task.schema=schema.yaml {RECORD} rounds=2"


@pytest.fixture(autouse=True)
def _schema():
    columns = "{dose: {min: -4, max: 6}, ward: {categories: [a, b, c]}}"
    Path("schema.yaml").write_text(f"columns: {columns}\nlabels: [well, ill]\n")


def statement(folder):
    return json.loads(Path(folder, "privacy.json").read_text())


def ledger_of(site):
    return Ledger(site / "ledger.jsonl")


def test_a_target_is_met_at_every_site_and_a_resume_cannot_pass_it(cli):
    given = "privacy.unit=record privacy.epsilon=4 clients=2 local.batch_size=256 local.lr=3"
    status, printed = cli("run", *given.split(), "partition=quantity", "rounds=4", "out=r")
    assert (status, "scores outside epsilon" in printed) == (0, True)
    sites = statement("r")["sites"]
    assert len({site["noise"] for site in sites.values()}) == 2
    for name, site in sites.items():
        assert 3.96 < site["epsilon"] <= 4 < site["epsilon_if_replaced"]
        assert site["epsilon"] == ledger_of(Path("r/clients", name)).epsilon()
    summary = run_on("resume=r rounds=9")
    assert (summary["rounds"], summary["epsilon"]) == (4, max(s["epsilon"] for s in sites.values()))
    assert "privacy.epsilon" in summary["reason"]
    assert summary["test_accuracy"] > 0.7
    assert (summary["best"], summary["scores_outside_epsilon"]) == (None, True)


@pytest.mark.parametrize(
    "strategy", ["fedavg", "fedprox", "scaffold", "fednova", "fedacg", "feddyn"]
)
def test_with_little_noise_and_every_row_it_is_the_plain_algorithm(strategy):
    given = f"strategy={strategy} clients=2 local.batch_size=2000 local.steps=3 rounds=2"
    private = f"{given} privacy.unit=record privacy.noise=0.01 privacy.clip=8 out=r"
    Path("r").mkdir()
    Path("r/privacy.key").write_bytes(bytes(32))  # a new key would draw other noise each time
    first, second = (undrift.run(*each.split()).model().weight.data for each in (given, private))
    assert 0 < (first - second).abs().max() < 2e-4


def test_a_client_sends_what_follows_from_its_noisy_steps_and_nothing_else():
    run_on(f"{DIGITS} strategy=scaffold rounds=1 out=r", grid := Listening(simulated_nodes(3)))
    results = [compat.recorddict_to_fitres(c, True) for c in grid.heard if "fitres.parameters" in c]
    assert [result.metrics for result in results] == [{"saved": True, keys.STEPS: 2}] * 3
    assert {*from_parameters(results[0].parameters)} == {"update", "variate_change", "withdrew"}
    assert metrics_of("r")[0]["train_loss"] is None


@pytest.mark.parametrize(
    "part",
    [
        "aggregator=median codec=topk",
        "privacy.secure_aggregation=true",
        "local.optimizer=adamw",
        "strategy=fedbuff clock.spread=1",
    ],
)
def test_parts_that_work_on_the_noisy_update_cost_nothing(part):
    summary = run_on(f"{DIGITS} {part} rounds=1")
    assert summary["epsilon"] == epsilon_of([Releases(0.5, 2, 2)], 1e-5)


def test_a_simulations_noise_comes_from_its_key_and_an_exact_repeat_is_free():
    run_on(f"{DIGITS} rounds=1 out=r")
    shutil.copy("r/checkpoint.safetensors", "early")
    shutil.copytree("r", "rekeyed", ignore=shutil.ignore_patterns("privacy.key"))
    first = run_on("resume=r rounds=2")
    assert run_on("resume=rekeyed rounds=2")["weights_sha256"] != first["weights_sha256"]
    shutil.copy("early", "r/checkpoint.safetensors")
    again = run_on("resume=r rounds=2")
    assert [again[k] for k in ("weights_sha256", "epsilon")] == [
        first[k] for k in ("weights_sha256", "epsilon")
    ]
    shutil.copy("early", "r/checkpoint.safetensors")
    Path("r/privacy.key").unlink()
    assert run_on("resume=r rounds=2")["epsilon"] == epsilon_of([Releases(0.5, 2, 6)], 1e-5)


@pytest.mark.slow
def test_workers_give_the_same_bits_from_the_same_key():
    first = run_on(f"{DIGITS} strategy=scaffold rounds=2 out=a")
    Path("b").mkdir()
    shutil.copy("a/privacy.key", "b")
    second = run_on(f"{DIGITS} strategy=scaffold rounds=2 workers=2 out=b")
    assert first["weights_sha256"] == second["weights_sha256"]


def test_a_lost_reply_is_counted():
    run_on(f"{DIGITS} rounds=2 faults.dropout=0.34 out=r")
    assert all(line["dropped"] for line in metrics_of("r"))
    assert [site["steps"] for site in statement("r")["sites"].values()] == [4] * 3


class Peeking(undrift.Client):
    def report(self, start, trained, instructions):
        return {"update": trained.update * float(self.label_counts[0])}


class Lying(Peeking):
    only_trains = True


class Peeker(FedAvg):
    client = Peeking


class Liar(FedAvg):
    client = Lying


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("strategy=newton", "queries"),
        ("strategy=fedlc", "loss of its own"),
        ("strategy=qffl", "outside the noisy steps"),
        ("strategy=fedsam", "outside the noisy steps"),
        (f"strategy._target_={__name__}.Peeker", "only_trains"),
        ("strategy=fedper model=mlp", "own models"),
        ("strategy=scaffold strategy.option=1", "exact gradient"),
        ("strategy=fedprox strategy.schedule=adaptive", "follows the loss"),
        ("refit=ridge", "exact sums"),
        ("local.class_weights=balanced", "exact counts"),
        ("early_stopping.patience=2", "exact scores"),
        ("personal.finetune=true", "no noise"),
        ("model._target_=own_code.Awkward local.own_buffers=true", "BatchNorm"),
        ("task=series task.path=a.csv task.label=y task.time=t", "overlapping windows"),
        ("task=table task.path=a.csv task.label=y", r"(?s)task\.schema=FILE.*columns:.*labels: \["),
        ("privacy.epsilon=1", "one or the other"),
        ("privacy.noise=null", "needs a target"),
        ("privacy.max_epsilon=0.1", "one round costs"),
    ],
)
def test_what_the_noise_cannot_cover_is_refused_with_the_reason(given, words):
    with pytest.raises(BadInputError, match=words):
        undrift.run(*DIGITS.split(), *given.split(), out="r")
    assert not Path("r").exists()


def test_a_broken_promise_is_caught_before_anything_leaves():
    with pytest.raises(RunFailedError, match="Lying uses label_counts"):
        run_on(f"{DIGITS} strategy._target_={__name__}.Liar")


def test_real_sites_count_every_run_and_round_and_keep_their_noise_to_themselves():
    deployment = federation(["a_b_c", "east"])
    add_lines(deployment.site(1), "policy.noised_scores = false")
    summary = run_on(f"{SITES} out=r", GuardedGrid(deployment))
    assert (summary["test_accuracy"], "accuracy" in summary["test_withheld"]) == (None, True)
    assert "scores_outside_epsilon" not in summary
    asked = [entry["asked"] for entry in audit_of(deployment.site(0))]
    assert asked == ["hello", "join", "findings", "update", "update", "noised scores", "close"]
    scoring, silent = statement("r")["sites"].values()
    assert (scoring["score_releases"], silent["score_releases"]) == (1, 0)
    assert summary["epsilon"] == scoring["epsilon"] == ledger_of(deployment.site(0)).epsilon()
    assert scoring["epsilon"] > silent["epsilon"] == epsilon_of([Releases(1 / 3, 2, 6)], 1e-5)
    assert r"| a\_b\_c | 43 |" in Path("r/privacy.md").read_text()
    assert run_on("resume=r", GuardedGrid(deployment))["epsilon"] == summary["epsilon"]

    shutil.copytree("r", "copy")
    ends = [run_on(f"resume={n} rounds=3", GuardedGrid(deployment)) for n in ("r", "copy")]
    assert ends[0]["weights_sha256"] != ends[1]["weights_sha256"]
    assert [statement(n)["sites"]["east"]["steps"] for n in ("r", "copy")] == [9, 12]
    shutil.rmtree(deployment.site(1) / "state")
    run_on(f"{SITES} seed=1", GuardedGrid(deployment))
    assert ledger_of(deployment.site(1)).epsilon() == epsilon_of([Releases(1 / 3, 2, 18)], 1e-5)


class KilledError(BaseException):
    pass


def killed_after(grid, replies):
    """Stop the server once this many sites' updates or scores have been computed."""
    pull = grid.pull_messages

    def dying(message_ids):
        nonlocal replies
        for each in message_ids:
            [reply] = pull([each])
            replies -= any(name.startswith(("fitres", "evaluateres")) for name in reply.content)
            if not replies:
                raise KilledError
            yield reply

    grid.pull_messages = dying
    return grid


@pytest.mark.parametrize(
    ("budget", "kills", "rounds"),
    [
        ("privacy.epsilon=1", [3], 1),
        ("privacy.epsilon=1", [5], 2),
        ("privacy.epsilon=1", [1, 1], 0),
        ("privacy.noise=9 privacy.max_epsilon=1", [4], 1),
    ],
)
def test_no_kill_takes_real_sites_past_the_budget(budget, kills, rounds):
    deployment = federation(["a", "b"])
    given = f"{SITES.replace('privacy.noise=2', budget)} local.batch_size=64 local.epochs=2 out=r"
    given += " task.accept=all"  # or the sites' answers to their own checks would be counted
    for count in kills:
        with pytest.raises(KilledError):
            run_on(given, killed_after(GuardedGrid(deployment), count))
        given = "resume=r"
    summary = run_on(given, GuardedGrid(deployment))
    spent = [ledger_of(deployment.site(n)).epsilon() for n in range(2)]
    assert spent == [site["epsilon"] for site in statement("r")["sites"].values()]
    assert (summary["status"], summary["rounds"]) == ("completed", rounds)
    assert 0.8 < summary["epsilon"] == max(spent) <= 1


def test_a_site_that_restarts_in_the_last_round_refuses_to_repeat_it():
    grid = GuardedGrid(deployment := federation(["a", "b"]))
    site, answer = grid.sites[FIRST_NODE_ID], grid.sites[FIRST_NODE_ID].handle

    def restarting(message):
        reply = answer(message)
        if "fitins.config" in message.content and reply.has_content():
            site._sessions.clear()
            return answer(message)
        return reply

    site.handle = restarting
    summary = run_on(f"{SITES} privacy.noise=null privacy.epsilon=1 rounds=1 out=r", grid)
    assert "would pass privacy.epsilon" in metrics_of("r")[0]["dropped"]["0"]
    assert summary["epsilon"] == ledger_of(deployment.site(0)).epsilon() <= 1


@pytest.mark.parametrize(("has_key", "rounds"), [(True, 2), (False, 1)])
def test_a_killed_simulation_repeats_its_round_only_if_that_is_free(has_key, rounds):
    given = f"{DIGITS} privacy.noise=null privacy.epsilon=1 rounds=2 out=r"
    with pytest.raises(KilledError):
        run_on(given, killed_after(LocalGrid(simulated_nodes(3)), 5))
    if not has_key:
        Path("r/privacy.key").unlink()
    summary = run_on("resume=r")
    spent = max(ledger_of(folder).epsilon() for folder in Path("r/clients").iterdir())
    assert (summary["status"], summary["rounds"]) == ("completed", rounds)
    assert 0.99 < summary["epsilon"] == spent <= 1


def test_noised_scores_are_printed_with_an_interval():
    given = f"{SITES} privacy.noise=0.5 privacy.score_share=0.9 local.steps=40"
    summary = run_on(given, GuardedGrid(federation(["a", "b"])))
    low, high = summary["test_accuracy_interval"]
    assert low < summary["test_accuracy"] <= high
    assert f"(95% interval {low:.3f} to {high:.3f})" in describe_summary(summary)


@pytest.mark.parametrize(("rows", "given"), [(24, 0), (1500, 20)])
def test_an_interval_holds_the_exact_score_and_none_is_given_that_says_nothing(rows, given):
    random, objective = np.random.default_rng(0), Classes("ab", has_event=True)
    labels = random.integers(2, size=rows)
    cells = objective.cells(labels, random.normal(size=(rows, 2)) + np.eye(2)[labels])
    exact, noisy = objective.cell_scores(cells), cells + random.normal(0, 12, (20, *cells.shape))
    found = [noised_scores(objective, counts, rows, 12) for counts in noisy]
    for name in ("accuracy", "auroc"):
        intervals = [each[f"{name}_interval"] for each in found if name in each]
        assert len(intervals) == given
        assert sum(low <= exact[name] <= high for low, high in intervals) >= 0.9 * given


def test_a_site_counts_a_reply_that_never_arrives():
    grid = GuardedGrid(deployment := federation(["a", "b"]))
    answer = grid.sites[FIRST_NODE_ID].handle

    def losing(message):
        reply = answer(message)
        is_fit = "fitins.config" in message.content
        return Message(Error(0, "lost"), reply_to=message) if is_fit else reply

    grid.sites[FIRST_NODE_ID].handle = losing
    run_on(f"{SITES} privacy.score_share=0 out=r", grid)
    assert statement("r")["sites"]["a"]["epsilon"] == ledger_of(deployment.site(0)).epsilon() > 0


def test_a_site_holds_to_its_lifetime_budget_which_a_target_may_use_up():
    deployment = federation(["a", "b", "c"], "policy.max_epsilon = 3")
    target = f"{TABLE} task.schema=schema.yaml privacy.unit=record privacy.epsilon=3 rounds=2"
    with pytest.raises(BadInputError, match=r"must set privacy\.unit=record"):
        run_on(TABLE, GuardedGrid(deployment))
    summary = run_on(f"{target} privacy.secure_aggregation=true", GuardedGrid(deployment))
    assert 2.97 < summary["epsilon"] == ledger_of(deployment.site(0)).epsilon() <= 3
    assert "accuracy" in summary["test_withheld"]
    with pytest.raises(BadInputError, match=r"the run would take its epsilon from (2\.9|3 )"):
        run_on(target, GuardedGrid(deployment))


def test_a_server_gets_no_more_by_asking_again_or_in_other_words():
    deployment = federation(["east"], "policy.max_epsilon = 3")
    server = Server(deployment, lambda: GuardedGrid(deployment))
    server.send(server.invitation(config_of(SITES)))
    assert "past its lifetime budget" in server.fit({keys.WORK: 100.0}).reason
    first, second, *_, last = (server.fit() for _ in range(5))
    assert first["fitres.parameters"]["0"].data != second["fitres.parameters"]["0"].data
    server.assert_refused(last, "policy.max_epsilon", "another round would take")
    assert 2 < ledger_of(server.site).epsilon() <= 3

    def ask(query):
        ins = queries.instruction(query, to_parameters({"trainable": np.ones(10, np.float32)}))
        return server.send(compat.evaluateins_to_recorddict(ins, True), MessageType.EVALUATE)

    assert "forbid" in ask(Statistics(sizes={}, centres=np.zeros(2))).reason
    scores = queries.sections_of(compat.recorddict_to_evaluateres(ask(SCORES)))
    assert [name for name, sums in scores.items() if sums.any()] == ["rows"]


def test_one_changed_row_changes_neither_the_split_nor_what_a_site_first_tells():
    def introduced(deployment):
        server = Server(deployment, lambda: GuardedGrid(deployment))
        told = json.loads(server.hello(config_of(SITES))["Introduction"]["json"])["data"]
        [session] = server.grid.sites[server.node]._sessions.values()
        [data] = (value for (slot, _), (_, value) in session.data.items() if slot == "data")
        return {told.pop("source"), told.pop("fingerprint")}, told, data.raw.splits["train"].rows

    deployment = federation(["east"])
    digests, told, split = introduced(deployment)
    assert introduced(deployment)[0] == digests
    assert not introduced(federation(["east"], folder="other"))[0] & digests
    table = pandas.read_csv("data/east.csv")
    table.loc[0, ["dose", "ward", "outcome"]] = (
        99.5,
        SECRET,
        {"ill": "well"}.get(table.outcome[0], "ill"),
    )
    table.to_csv("data/east.csv", index=False)
    _, told_after, split_after = introduced(deployment)
    assert (told, split.tolist()) == (told_after, split_after.tolist())


def test_a_ledger_survives_a_torn_line_and_refuses_a_damaged_one():
    ledger = Ledger(Path("ledger.jsonl"), max_epsilon=3)
    entry = Entry(run="a", round=1, kind="steps", rate=1.0, noise=3.0, times=1, id="0")
    ledger.charge(entry)
    whole, length = ledger.path.read_bytes(), Path("ledger.length.json").read_bytes()
    for cut in (whole + whole[:30], whole.strip(), whole.replace(b"\n", b"\r\n\r\n")):
        ledger.path.write_bytes(cut), Path("ledger.length.json").write_bytes(length)
        ledger.charge(entry.model_copy(update={"id": "1"}))
        assert [entry.id for entry in ledger.entries()] == ["0", "1"]
    with pytest.raises(SpentError):
        ledger.charge(entry.model_copy(update={"id": "2", "times": 9}))
    assert len(ledger.entries()) == 2
    ledger.path.write_bytes(whole[:30] + b"\n" + whole)
    with pytest.raises(BadInputError, match=r"line 1 .* damaged"):
        ledger.charge(entry.model_copy(update={"id": "3"}))


@pytest.mark.parametrize("classes", ["ab", "abc"])
def test_scores_from_cells_are_the_exact_ones_but_for_the_width_of_a_cell(classes):
    random, objective = np.random.default_rng(0), Classes(classes, has_event=len(classes) == 2)
    labels = random.integers(len(classes), size=3000)
    outputs = (random.normal(size=(3000, len(classes))) + np.eye(len(classes))[labels]).astype("f")
    cells = objective.cells(labels, outputs)
    assert cells.sum() == 3000
    exact = scores_of(objective, tally_of(objective, labels, outputs))
    for name, score in objective.cell_scores(cells).items():
        assert score == pytest.approx(exact[name], abs=0.01 if name == "auroc" else 1e-9)


@pytest.mark.parametrize("is_masked", ["false", "true"])
def test_simulated_sites_are_scored_and_a_group_is_told_not_to_be_the_unit(cli, is_masked):
    federation(["a", "b", "c"])
    given = f"{SITES} task.sites=data task.group=dose privacy.secure_aggregation={is_masked}"
    given = given.replace("rounds=2", "rounds=1 out=r")
    status, printed = cli("run", *given.split())
    assert (status, "one row, not one dose" in printed) == (0, True)
    assert "It is not one dose" in statement("r")["unit"]
    assert metrics_of("r")[-1]["test_auroc"] is not None
