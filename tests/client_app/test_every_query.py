"""For every query that ships, one person's row changes, and none of it is in what leaves."""

import importlib
import inspect
import pkgutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from federated import without_network
from test_default_policy import installed, patients

import strategies
from client_app import door
from strategies.queries.base import Query

TABLE = "task=table task.label=ill task.accept=all task.ignore=[days,died]"
RUN = f"{TABLE} model=linear rounds=1"
MASKED = "privacy.secure_aggregation=true"
COMMANDS = {
    f"run {RUN}": "Statistics FoldedRows Scores",
    f"run {RUN} {MASKED} task.accept=[]": "Names SelfCheck",
    f"run {RUN} strategy=newton": "Derivatives",
    f"run {RUN} refit=ridge": "RidgeSums CalibrationLosses",
    f"run {RUN} task.schema=schema.yaml privacy.unit=record privacy.epsilon=3": "NoisedScores",
    f"describe {TABLE}": "Summaries",
    f"describe {TABLE} {MASKED}": "Ranks",
    f"choose {RUN} strategy=fedavg --budget 0.01 --trials 1": "SplitFacts ComparedScores",
    f"validate {RUN}": "Validation",
    "regress ill~ns(dose,3)+lead task.accept=all": (
        "Kinds Distribution PooledSums Inclusion OwnEstimates"
    ),
    "regress Surv(days,died)~dose task.accept=all": "CoarseLifeTables",
    f"regress Surv(days,died)~dose task.accept=all {MASKED}": "FineLifeTables",
}
"""What follows `undrift deploy`, and the queries for whose sake it is here."""
OF_USERS = {"StrategySums"}
"""Its answer comes from a user's code."""
OF_THE_MODEL = {
    "Scores",
    "Validation",
    "CalibrationLosses",
    "NoisedScores",
    "ComparedScores",
    "OwnEstimates",
}
"""These may change, since an exact fit, a score or noise is over many people's true rows."""
COMMON, LONE = 3.8125, (88.25, 41.75)


def shipped(kind=Query):
    for each in kind.__subclasses__():
        if each.__module__.startswith("strategies.") and not inspect.isabstract(each):
            yield each.__name__
        yield from shipped(each)


def test_no_query_is_forgotten():
    for module in pkgutil.walk_packages(strategies.__path__, "strategies."):
        importlib.import_module(module.name)
    assert {*shipped()} == {*" ".join(COMMANDS.values()).split()} | OF_USERS


def sites(lone):
    """At the first site, a training row has the highest dose, and the only `crp` and `lead`."""
    tables = []
    for seed in range(3):
        random = np.random.default_rng(seed + 10)
        crp, lead, days = random.normal(50, 20, (3, 150)).round(1).clip(1)
        died = random.integers(0, 2, 150)
        tables.append(patients(seed, 150).assign(crp=crp, lead=lead, days=days, died=died))
    tables[0] = tables[0].assign(crp=np.nan, lead=0.0)
    tables[0].loc[2, ["dose", "crp", "lead", "job"]] = COMMON, lone, lone, f"mayor {lone}"
    return installed(*tables, settings=())


@pytest.mark.parametrize(("command", "queries"), COMMANDS.items(), ids=COMMANDS.values())
def test_no_answer_holds_a_persons_values(cli, monkeypatch, command, queries):
    monkeypatch.setattr("undrift.report.writing.write_report", lambda *_: None)  # takes seconds
    Path("schema.yaml").write_text("{columns: {lead: {min: 0, max: 99}}, labels: ['no', 'yes']}")
    asked, heard, release = set(), [], door.release

    def listened(query, site, orders):
        answer = release(query, site, orders)
        asked.add(name := type(query).__name__)
        if site.name == "a" and not site.is_masked:
            heard[-1][name].append(answer)
        return answer

    monkeypatch.setattr(door, "release", listened)
    study, *words = command.split()
    for lone in LONE:
        heard.append(defaultdict(list))
        with without_network(sites(lone)):
            status, printed = cli("deploy", study, "fed", *words, "out=r")
        assert status == 0, printed
        assert "mayor" not in printed
        for answers in heard[-1].values():
            told = np.concatenate([np.ravel(a) for answer in answers for a in answer.values()])
            assert not np.isin(told, [COMMON, COMMON**2, lone, lone**2]).any()
    assert {*queries.split()} <= asked
    for name in heard[0].keys() - OF_THE_MODEL:
        np.testing.assert_equal(heard[0][name], heard[1][name], name)
