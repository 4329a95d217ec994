"""`task.harmonize`, `task.use`, and rows with no outcome."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
import pytest
from guarded import GuardedGrid
from helpers import run_on

import undrift
from conf.compose import compose
from conf.errors import BadInputError
from server_app.storage.models import open_model
from task.loading.cache import load_corpus
from task.loading.pooling import load_all
from task.readers import read_corpus
from undrift.deploy.folder import Deployment
from undrift.deploy.site.allow import allow
from undrift.inference.predict import predict

NAN = float("nan")
TABLE = "task=table task.label=outcome"
SITES = f"{TABLE} task.sites=sites"


def patients(site, rows=60):
    random = np.random.default_rng(ord(site))
    glucose = random.integers(40, 90, rows) * 2.0
    glucose[::6] = NAN
    columns = {"age": random.integers(30, 90, rows), "sex": random.choice([*"FM"], rows)}
    return pandas.DataFrame(
        columns | {"glucose": glucose, "outcome": random.integers(2, size=rows)}
    )


def write_sites(change=lambda rows: rows):
    Path("sites").mkdir(exist_ok=True)
    for site in "abc":
        rows = change(patients(site)) if site == "c" else patients(site)
        rows.to_csv(f"sites/{site}.csv", index=False)


def with_rules(words, rules):
    Path("rules.yaml").write_text(rules)
    return [*words.split(), "task.harmonize=rules.yaml"]


def read(content, rules="{}", words=""):
    Path("t.csv").write_text(content)
    return read_corpus(compose(with_rules(f"{TABLE} task.path=t.csv {words}", rules)).data)


def halved(rows):
    return rows.assign(glucose=(rows.glucose / 2).fillna(-999)).rename(columns={"glucose": "glc"})


HALVED = "c: {rename: {glc: glucose}, scale: {glucose: 2}, missing: {glucose: [-999]}}"
FAULTS = {
    HALVED: halved,
    "c: {recode: {outcome: {1: 0, 2: 1}}}": lambda r: r.assign(outcome=r.outcome + 1),
    "all: {recode: {sex: {Female: F, male: M}}}": lambda r: r.replace({"F": "female", "M": "MALE"}),
    "C: {recode: {sex: {2: F, 1: M}}}": lambda r: r.assign(sex=1.0 + (r.sex == "F")),
    "c: {rename: {died: outcome}}": lambda r: r.rename(columns={"outcome": "died"}),
    "c: {scale: {age: {times: 0.5, plus: -8}}}": lambda r: r.assign(age=2 * r.age + 16),
}


@pytest.mark.parametrize("rules", FAULTS)
def test_the_right_rules_give_the_clean_data(rules):
    write_sites()
    clean = load_all(compose(SITES.split()).data)
    write_sites(FAULTS[rules])
    mended = load_all(compose(with_rules(SITES, rules)).data)
    assert mended.signature.identity() == clean.signature.identity()
    for one, other in ((mended.train, clean.train), (mended.test, clean.test)):
        np.testing.assert_array_equal(one.take().inputs, other.take().inputs)
        np.testing.assert_array_equal(one.labels, other.labels)


def test_in_one_file_a_sites_rules_apply_to_its_rows():
    parts = [patients(site).assign(site=site) for site in "abc"]
    words = "partition=natural partition.column=site"
    clean = read(pandas.concat(parts).to_csv(index=False), words=words)
    mended = read(pandas.concat([*parts[:2], halved(parts[2])]).to_csv(index=False), HALVED, words)
    np.testing.assert_array_equal(mended.splits["train"].inputs, clean.splits["train"].inputs)


def test_a_model_keeps_its_rules_and_applies_a_sites_when_it_predicts():
    write_sites(halved)
    undrift.run(*with_rules(f"{SITES} rounds=1 out=run", HALVED))
    Path("rules.yaml").unlink()
    run = undrift.load_run("run")
    expected = run.predict(patients("c"), probabilities=True)
    for best in (False, True):
        found = run.predict("sites/c.csv", client="c", probabilities=True, best=best)
        pandas.testing.assert_frame_equal(found, expected)


@pytest.mark.parametrize(
    ("cells", "rules", "values"),
    [
        (["1", "2", "3"], "recode: {x: {1: 2, 2: 1}}", [2, 1, 3]),
        (["-9.0", "-9.00E+00", "-90"], "missing: {x: -9}", [NAN, NAN, -90]),
        (
            ["1,5", "trace", "-9,00"],
            "missing: {x: [-9]}, recode: {x: {trace: 0.25}}",
            [1.5, 0.25, NAN],
        ),
        (["1.000", "1", "2,5"], "missing: {x: [1]}", [1000, NAN, 2.5]),
        (["0,50", "10", "100"], "recode: {x: {0.5: 7, 10.0: ''}}", [7, NAN, 100]),
        (["32", "212", ""], "scale: {x: {times: 0.5, plus: -16}}", [0, 90, NAN]),
    ],
)
def test_a_rule_finds_a_value_however_the_file_spells_it(cells, rules, values):
    content = "x;outcome\n" + "".join(f"{cell};{n % 2}\n" for n, cell in enumerate(cells))
    found = read(content, f"all: {{{rules}}}").splits["train"].inputs.ravel()
    np.testing.assert_array_equal(found, values)


@pytest.mark.parametrize(
    ("rules", "words", "message"),
    [
        ("d: {scale: {age: 2}}", "", "the site 'd', but the sites are a, b, c"),
        ("c: {scale: {weight: 2}}", "", "no column 'weight', which task.harmonize names"),
        ("all: {scale: {weight: 2}}", "", "column weight occurs in no site's data"),
        ("c: {scale: {sex: 2}}", "", "scales 'sex', which holds names"),
        ("c: {scale: {age: 0}}", "", "c.scale.age multiplies by 0"),
        ("c: {scale: {age: twice}}", "", "c.scale.age.times should be a valid number"),
        ("c: {rename: {age: sex}}", "", "already has a column 'sex'"),
        ("c: {rename: {age: x, sex: X}}", "", "has 'X' twice"),
        ("scale: {age: 2}", "", "scale.age is not known"),
        ("c: {}\nc: {}", "", "has 'c' twice"),
        ("[c]", "", "task.harmonize should hold keys and values"),
        ("c: {recode: {age: {40: 41}}}", "task.id=age", "may rename task.id, but not change it"),
    ],
)
def test_a_faulty_rule_is_refused(cli, rules, words, message):
    write_sites()
    status, printed = cli("run", *with_rules(f"{SITES} {words}", rules))
    assert (status, message in printed) == (2, True), printed


def at_a_site(table, *words):
    table.to_csv("t.csv", index=False)
    settings = compose([*TABLE.split(), "task.path=t.csv", *words]).data
    return load_corpus(replace(settings, is_site=True, min_rows=5))


@pytest.mark.parametrize(
    ("column", "value", "setting"),
    [
        ("age", 103, "task.harmonize={all: {recode: {age: {103: 1000000}}}}"),
        ("age", 103, "task.harmonize={all: {missing: {age: [103]}}}"),
        ("age", 99, "task.missing=[99]"),
        ("sex", "X", "task.harmonize={all: {recode: {sex: {X: F}}}}"),
        ("sex", "X", "task.missing=[X]"),
        ("outcome", 2, "task.missing=[2]"),
    ],
)
def test_a_rule_changes_a_value_only_if_enough_people_have_it(column, value, setting):
    for people, is_applied in ((1, False), (4, False), (5, True)):
        table = patients("a").assign(patient=np.arange(60) // 2)
        table.loc[: 2 * people - 1, column] = value
        plain, ruled = (at_a_site(table, "task.id=patient", *given) for given in ([], [setting]))
        is_same = np.array_equal(
            *(c.splits["train"].inputs for c in (plain, ruled)), equal_nan=True
        )
        is_noted = any("no rule changes" in note for note in ruled.notes)
        assert (is_same, is_noted) == (not is_applied, not is_applied)


@pytest.mark.parametrize(
    ("column", "value", "rules", "left"),
    [
        ("age", -999, "missing: {age: [-999]}", 60),
        ("age", "pending", "recode: {age: {pending: 50}}", 60),
        ("outcome", 9, "missing: {outcome: [9]}", 59),
        ("outcome", 2, "recode: {outcome: {2: relapse}}", 60),
    ],
)
def test_a_usual_code_or_a_new_name_needs_no_more_than_one_person(column, value, rules, left):
    table = patients("a").astype({column: object})
    table.loc[0, column] = value
    corpus = at_a_site(table, f"task.harmonize={{all: {{{rules}}}}}")
    assert len(rows := corpus.splits["train"]) == left
    assert np.nanmin(rows.inputs) > -999
    assert str(value) not in corpus.signature.classes


@pytest.mark.parametrize(
    "words",
    [
        ["task.harmonize={'': {recode: {age: {50: 103}}}, all: {recode: {age: {103: 1000}}}}"],
        ["task.harmonize={all: {recode: {age: {50: 103}}}}", "task.missing=[103]"],
        ["task.harmonize={all: {recode: {sex: {X: lost}}}}", "task.missing=[lost]"],
        ["task.harmonize={all: {recode: {sex: {X: Y}}}}", "task.missing=[Y]"],
        ["task.harmonize={all: {recode: {sex: {F: X}}}}"],
    ],
)
def test_no_chain_of_rules_reaches_a_rare_value(words):
    table = patients("a").assign(age=np.resize([50, 60, 70], 60))
    table.loc[0, ["age", "sex"]] = 103, "X"
    cells = at_a_site(table, *words).splits["train"].inputs
    assert (cells[0, 0], np.sum(cells[:, 1] == cells[0, 1])) == (103, 1)


def test_a_sites_digest_does_not_show_whether_a_rule_found_a_cell():
    rule = "task.harmonize={all: {recode: {sex: {X: Y}}}}"
    assert at_a_site(patients("a"), rule).digest != at_a_site(patients("a")).digest


def test_deployed_sites_apply_their_rules_log_them_and_count_rows_with_no_outcome():
    write_sites(halved)
    deployment = Deployment.create(Path("fed"), "127.0.0.1", 1, [*"abc"])
    for client, (site, unknown) in enumerate({"a": 7, "b": 2, "c": 0}.items()):
        table = pandas.read_csv(path := Path(f"sites/{site}.csv"))
        table.assign(outcome=table.outcome.where(table.index >= unknown)).to_csv(path, index=False)
        allow(deployment.site(client), path, ["task.label=outcome"])
    words = with_rules(f"{TABLE} rounds=1", HALVED)
    summary = run_on(" ".join([*words, "out=run"]), GuardedGrid(deployment))
    simulated = undrift.run(*words, "task.sites=sites")
    assert summary["weights_sha256"] == simulated.summary["weights_sha256"]
    assert json.loads(Path("run/partition.json").read_text())["no_outcome"] == {"a": 7}
    assert "glc" in (deployment.site(2) / "audit.jsonl").read_text().splitlines()[0]
    expected = simulated.predict(patients("c"))
    [kept] = deployment.site(2).glob("state/*/model")
    pandas.testing.assert_frame_equal(
        undrift.load_run("run").predict("sites/c.csv", client="c"), expected
    )
    found = predict(open_model(kept), Path("sites/c.csv"), {}).columns
    np.testing.assert_array_equal(found["probability"], expected["probability"])


def test_using_some_columns_is_ignoring_the_others():
    write_sites()
    used, ignored = (
        load_all(compose([*SITES.split(), words]).data)
        for words in ("task.use=[Glucose,age]", "task.ignore=sex")
    )
    assert [column.name for column in used.signature.columns] == ["age", "glucose"]
    assert used.fingerprint == ignored.fingerprint
    for words, message in (("[age,agee]", "agee occurs in no site"), ("outcome", "is no feature")):
        with pytest.raises(BadInputError, match=message):
            load_all(compose([*SITES.split(), f"task.use={words}"]).data)


@pytest.mark.parametrize(
    ("cells", "words"),
    [(["\\N", "NA"], ""), (["?", "."], "task.target=number"), (["9", "9.0"], "task.missing=9")],
)
def test_rows_with_no_outcome_are_left_out_and_counted_by_site(cells, words):
    content = "x,site,outcome\n1,a,0\n2,b,{}\n3,b,1\n4,B,{}\n5,a,\n6,a,1\n".format(*cells)
    corpus = read(content, words=f"{words} partition=natural partition.column=site")
    assert corpus.splits["train"].inputs.ravel().tolist() == [1, 3, 6]
    assert {site.lower(): rows for site, rows in corpus.no_outcome.items()} == {"a": 1, "b": 2}
    assert "Leaving out 3 of 6 rows with no outcome" in corpus.notes[0]


def test_a_row_of_totals_is_not_counted_as_a_row_with_no_outcome():
    corpus = read("x,outcome\n1,a\n2,b\nTotal,\n")
    assert (corpus.no_outcome, corpus.notes) == ({}, ["Not using row 4, which sums up the others"])


def test_a_file_with_no_outcome_at_all_is_refused():
    with pytest.raises(BadInputError, match="no row has an outcome in column 'outcome'"):
        read("x,outcome\n1,\n2,?\n")
