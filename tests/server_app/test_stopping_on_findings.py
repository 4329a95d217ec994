from pathlib import Path

import pandas
import pytest
from guarded import GuardedGrid, add_lines, federation, offer
from helpers import run_on
from hospitals import ARGUMENTS, FAULTS, write_sites

import undrift

MASKED = ["privacy.secure_aggregation=true"]
PRIVATE = ["task.schema=schema.yaml", "privacy.unit=record", "privacy.epsilon=8"]
SCHEMA = """\
columns: {age: {min: 0, max: 110}, sex: {categories: [F, M]}, glucose: {min: 20, max: 400}}
labels: [0, 1]
"""


@pytest.mark.parametrize("privacy", [[], MASKED, PRIVATE], ids=["plain", "masked", "private"])
@pytest.mark.parametrize("kind", FAULTS)
def test_a_run_stops_before_round_1_with_the_site_the_column_and_the_fix(cli, kind, privacy):
    change, column, rule = FAULTS[kind]
    write_sites(change)
    Path("schema.yaml").write_text(SCHEMA)
    status, text = cli("run", *ARGUMENTS, *privacy, "rounds=1", "out=run")
    assert status == 2
    assert f"site c: column '{column}'" in text
    assert f"c: {rule}" in text.lower()
    assert "site a: column" not in text
    assert not Path("run/metrics.jsonl").exists()
    if privacy:
        assert "median" not in text
        assert "% of its values" not in text


@pytest.mark.parametrize("privacy", [[], MASKED, PRIVATE], ids=["plain", "masked", "private"])
def test_older_patients_and_spellings_that_are_read_alike_run(privacy):
    write_sites(lambda t: t.assign(age=t.age + 20, outcome=t.outcome * 1.0, sex=t.sex.str.lower()))
    Path("schema.yaml").write_text(SCHEMA)
    assert undrift.run(*ARGUMENTS, *privacy, rounds=1).summary["status"] == "completed"


@pytest.mark.parametrize("kind", ["units", "label_coding", "spelling", "coding", "renamed"])
def test_the_fix_gives_the_model_of_the_clean_files(kind):
    write_sites()
    clean = undrift.run(*ARGUMENTS, rounds=1, out="clean").model().state_dict()
    write_sites(FAULTS[kind][0])
    undrift.describe(*ARGUMENTS, out="seen")
    mended = undrift.run(*ARGUMENTS, "task.harmonize=seen/harmonize.yaml", rounds=1, out="mended")
    for name, weights in mended.model().state_dict().items():
        assert weights.numpy() == pytest.approx(clean[name].numpy(), abs=1e-6)


@pytest.mark.parametrize("privacy", [[], MASKED], ids=["plain", "masked"])
def test_an_accepted_difference_runs_and_a_begun_run_resumes_unchecked(privacy):
    write_sites(FAULTS["units"][0])
    undrift.run(*ARGUMENTS, *privacy, "task.accept=[Glucose]", rounds=1, out="run")
    assert len(undrift.run("task.accept=[]", resume="run", rounds=2).metrics) > 1


def test_a_site_with_a_privacy_budget_keeps_its_findings_and_shows_them_to_its_operator(
    cli, caplog
):
    deployment = federation([*"abc"])
    write_sites(FAULTS["units"][0])
    offer(deployment, "task.label=outcome")
    Path("schema.yaml").write_text(SCHEMA)
    settings = ["task=table", "task.label=outcome", *PRIVATE, "rounds=1"]
    with pytest.raises(undrift.BadInputError, match="site c: column 'glucose'"):
        run_on(" ".join(settings) + " out=stopped", GuardedGrid(deployment))
    add_lines(deployment.site(2), "policy.max_epsilon = 20")
    assert run_on(" ".join(settings) + " out=r", GuardedGrid(deployment))["status"] == "completed"
    assert "c: {scale: {glucose: 18}}" in caplog.text
    assert "c: {scale: {glucose: 18}}" in cli("deploy", "check", deployment.site(2), *settings)[1]


def test_an_event_that_one_site_codes_the_other_way_stops():
    write_sites(FAULTS["label_coding"][0])
    with pytest.raises(undrift.BadInputError, match=r"c: \{recode: \{outcome: \{1: 0, 2: 1"):
        undrift.run(*ARGUMENTS, "task.positive=1")


def test_a_code_in_few_rows_is_named_without_their_number():
    write_sites(lambda table: table.assign(age=table.age.mask(table.index < 3, -999)))
    with pytest.raises(undrift.BadInputError, match=r"c: \{missing: \{age: \[-999\]") as stop:
        undrift.run(*ARGUMENTS)
    assert "% of its values" not in str(stop.value)
    undrift.run(*ARGUMENTS, "task.harmonize={c: {missing: {age: [-999]}}}", rounds=1)


@pytest.mark.parametrize(
    "command",
    [
        ["choose", *ARGUMENTS],
        ["run", *ARGUMENTS, "clients=1"],
        [
            "run",
            "task=table",
            "task.label=outcome",
            "task.path=all.csv",
            "partition=natural",
            "partition.column=site",
        ],
    ],
    ids=["choose", "pooled", "one file"],
)
def test_every_way_to_train_on_sites_stops(cli, command):
    tables = write_sites(FAULTS["units"][0])
    pandas.concat(t.assign(site=name) for name, t in tables.items()).to_csv("all.csv", index=False)
    status, text = cli(*command)
    assert (status, "c: {scale: {glucose: 18}}" in text) == (2, True)
