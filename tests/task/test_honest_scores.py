"""What would flatter a score: an id or a copy on both sides, a leaked label, a row number."""

import shutil
import struct
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import openpyxl
import pandas
import pytest
from guarded import GuardedGrid, audit_of, federation, offer
from helpers import data_for, run_on, summary_of
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import undrift
from conf import schema
from conf.compose import compose
from conf.errors import BadInputError
from task.data.copies import with_copies
from task.data.examples import Corpus, Examples
from task.data.partitions import split_alike, split_rows
from task.data.signature import Signature
from task.loading.data import load_data
from task.loading.pooling import load_all
from task.readers.tables.sheet import Reading
from task.readers.tables.sheets import read_sheet
from undrift.studies.choose.held_out import HeldOut

BASE = compose(["task=table", "task.path=t.csv", "task.standardize=false"]).data


def patients(count=200, seed=0):
    random = np.random.default_rng(seed)
    age, crp = random.normal(62, 11, count).round(), random.lognormal(1.2, 0.9, count).round(1)
    label = (age / 20 + crp / 10 + random.logistic(size=count) > 3.6).astype(int)
    sex, glucose = random.choice(["F", "M"], count), random.normal(110, 25, count).round()
    return pandas.DataFrame({"age": age, "sex": sex, "crp": crp, "sugar": glucose, "label": label})


def visits(count=40, each=4, seed=0):
    """Similar rows for each patient, whose label is a coin toss."""
    random = np.random.default_rng(seed)
    who = random.permutation(np.arange(count).repeat(each))
    cells = random.normal(size=(count, 6))[who] + random.normal(0, 0.05, (len(who), 6))
    table = pandas.DataFrame(cells.round(3), columns=[*"abcdef"])
    return table.assign(who=1000 + who, label=random.integers(2, size=count)[who])


def save(table, name="t.csv"):
    Path(name).parent.mkdir(exist_ok=True)
    table.to_csv(name, index=False)


def load(table, test=None, data=None, **task):
    """Composing a config for each case would take longer than reading its file."""
    save(table, "t.csv" if test is None else "d/train.csv")
    if test is not None:
        save(test, "d/test.csv")
    task["path"] = str(Path("t.csv" if test is None else "d").resolve())
    return load_data(replace(BASE, task=BASE.task.model_copy(update=task), **(data or {})))


def sides(data):
    return data.train, data.validation, data.test


def stored_rows(table, **options):
    """Without a table's features, which `conform` writes out, the rows keep their numbers."""
    return load(table, **options).raw.splits["train"].rows


def assert_apart(*sets):
    assert all(sets)
    assert sum(map(len, sets)) == len(set().union(*sets))


def inputs_of(data):
    return [{row.tobytes() for row in side.take().inputs} for side in sides(data)]


# Ids


@pytest.mark.parametrize("fold", range(5))
def test_an_id_is_held_out_as_a_group_is(fold):
    table = visits()
    trained = stored_rows(table, id="who", data={"fold": fold})
    assert (table.who[trained].value_counts() == 4).all()
    data = load(table, id="who", data={"fold": fold})
    assert [len(side) for side in sides(data)] == [116, 12, 32]
    assert_apart(*({*side.groups} for side in sides(data)))


def test_an_id_and_a_group_both_hold():
    table = visits().assign(ward=lambda t: t.who // 2)
    table.loc[table.index[table.who == 1000][0], "ward"] = 519  # one patient is in two wards
    for fold in range(5):
        is_trained = table.index.isin(
            stored_rows(table, id="who", group="ward", data={"fold": fold})
        )
        for column in ("who", "ward"):
            assert_apart({*table[column][is_trained]}, {*table[column][~is_trained]})


def test_an_id_counts_at_its_last_time_and_a_panel_must_be_accepted():
    table = visits().sort_values("who", ignore_index=True)
    trained = stored_rows(
        table.assign(day=table.index + 6 * (table.index % 4)), id="who", time="day"
    )
    assert sorted(trained) == [*range(116)]
    panel = table.assign(day=table.index % 4)
    with pytest.raises(BadInputError, match=r"go on until the last task\.time"):
        load(panel, id="who", time="day")
    assert len(load(panel, id="who", time="day", accept=["who"]).test) == 40


def test_blank_ids_and_each_files_or_sites_own_numbers_join_no_rows():
    table = patients()
    plain = load(table).fingerprint
    assert load(table.assign(no=[None, "NA", 7, *[None] * 197]), id="no").fingerprint == plain
    assert load(table.assign(no="one site"), id="no").fingerprint == plain
    numbered = table.assign(no=table.index // 2 + 1, site=table.index % 2)
    assert load(numbered, id="no", data={"site_column": "site"}).train.groups is None
    parts = table[:150].assign(no=range(150)), table[150:].assign(no=range(50))
    assert load(*parts, id="no").train.groups is None
    with pytest.raises(BadInputError, match="values of 'who' are in both train and test"):
        load(visits()[:100], visits()[100:], id="who")


@pytest.mark.parametrize("is_ignored", [False, True])
@pytest.mark.parametrize("form", ["{}", "p{}"])
def test_an_undeclared_id_stops_the_run(form, is_ignored):
    table = visits().assign(who=lambda t: t.who.map(form.format))
    ignore = ["who"] * is_ignored
    with pytest.raises(BadInputError, match=r"'who' looks like an id that repeats.*task\.id='who'"):
        load(table, ignore=ignore)
    assert load(table, ignore=ignore, accept=["who"]).train.groups is None


def test_its_name_is_enough(tokenizer):
    table = patients().assign(text="goal", **{"Patient No": lambda t: t.index // 2})
    with pytest.raises(BadInputError, match="'Patient No' looks like an id"):
        load(table)
    with pytest.raises(BadInputError, match="'Patient No' looks like an id"):
        data_for("task=text", "task.path=t.csv", f"task.tokenizer={tokenizer}")


def test_wards_ages_and_a_patients_own_traits_are_no_ids():
    table = patients(1000)
    ward = np.random.default_rng(0).integers(50, size=1000)
    born = {"born": 2024 - table.age, "months": 12 * table.age, "band": table.age // 10}
    assert load(table.assign(ward=ward, bed=[f"b{n}" for n in ward], **born)).train.groups is None
    assert len(load(visits().assign(height=lambda t: t.who * 7 % 41), id="who").train) == 116


PARTITIONS = [
    schema.Iid(name="iid"),
    schema.Dirichlet(name="dirichlet", alpha=0.5, balanced=True),
    schema.Quantity(name="quantity", alpha=1),
    schema.Classes(name="classes", per_client=1),
    schema.Shards(name="shards", per_client=2),
    schema.Natural(name="natural", column=None),
]


@given(st.sampled_from(PARTITIONS), st.integers(3, 7), st.integers(0, 99))
def test_a_client_gets_whole_groups_and_lone_rows_as_ever(partition, clients, seed):
    random = np.random.default_rng(seed)
    groups = random.integers(40, size=200)
    labels = (groups + (random.random(200) < 0.1)) % 3
    rows = Examples(np.zeros((200, 1)), labels, sites=groups % 2, groups=groups)
    parts = split_rows(partition, rows, clients, seed)
    for owners in (parts.owners, split_alike(partition, rows, parts, rows, seed).owners):
        assert len({*zip(groups, owners, strict=True)}) == len({*groups})
    lone = [replace(rows, groups=own) for own in (None, random.permutation(200))]
    assert np.array_equal(*(split_rows(partition, own, clients, seed).owners for own in lone))


def test_a_choices_interval_counts_patients_and_not_rows():
    save(visits(), "s/a.csv"), save(visits(160, 1).assign(who=range(160)), "s/b.csv")
    held_out = HeldOut(
        compose(["task=table", "task.sites=s", "task.id=who", "clients=2", "policy.min_rows=1"])
    )
    test = held_out.data.test
    is_right = np.random.default_rng(0).random(len(test)) < 0.5
    is_right = is_right[np.unique(test.groups, return_inverse=True)[1]]
    scored = held_out.tested(np.eye(2)[test.labels ^ ~is_right].astype(np.float32), False).each
    assert scored.rows.tolist() == [8, 32]
    right = 8 * scored.scores[0]  # a block takes all of a patient's rows, or none
    assert {*scored.without[0].round(6)} == {*np.round([right / 8, right / 7, (right - 1) / 7], 6)}


@pytest.mark.parametrize("masking", ["false", pytest.param("true", marks=pytest.mark.slow)])
def test_a_coefficients_interval_counts_patients_too(masking):
    table = visits(60)[["a", "b", "who", "label"]]
    save(table, "d.csv")
    run_on(
        "task=table task.path=d.csv task.id=who model=linear strategy=newton "
        f"partition=iid clients=3 privacy.secure_aggregation={masking} out=r"
    )
    fit = pandas.read_csv("r/coefficients.csv")
    design = np.column_stack([np.ones(len(table)), table.a, table.b])
    risks = 1 / (1 + np.exp(-design @ fit.coefficient.to_numpy()))
    bread = np.linalg.inv(design.T * (risks * (1 - risks)) @ design)
    sums = pandas.DataFrame(design).mul(table.label - risks, axis=0).groupby(table.who).sum().values
    expected = np.sqrt(np.diag(bread @ sums.T @ sums @ bread) * 60 / 59)
    np.testing.assert_allclose(fit.std_error, expected, rtol=1e-4)
    assert (expected > 1.8 * np.sqrt(np.diag(bread))).all()


@pytest.mark.parametrize(
    ("name", "moved"), [("by_id", "task.sites=sites"), ("by_group", "task.path=sites/a.csv")]
)
def test_a_stored_run_whose_ids_were_split_predicts_and_says_why_it_cannot_resume(cli, name, moved):
    shutil.copytree(Path(__file__).parents[1] / "stored/format-2-visits", ".", dirs_exist_ok=True)
    status, told = cli("run", f"resume={name}", "rounds=2", moved)
    assert status == 2
    assert "let a copy or an id cross a split" in told
    assert len(undrift.load_run(name).predict("sites/a.csv")) == 30
    assert summary_of(name)["status"] == "completed"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["by_id", "by_group"])
def test_a_stored_run_whose_ids_were_split_exports_and_reports(cli, name):
    shutil.copytree(Path(__file__).parents[1] / "stored/format-2-visits", ".", dirs_exist_ok=True)
    table = pandas.read_csv("sites/a.csv")
    assert cli("export", name, "model.onnx")[0] == 0
    session = onnxruntime.InferenceSession("model.onnx")
    rows = {given.name: np.float32(table[given.name]) for given in session.get_inputs()}
    risks = undrift.load_run(name).predict("sites/a.csv")["risk"]
    np.testing.assert_allclose(session.run(None, rows)[0][:, 1], risks, atol=1e-6)
    assert cli("report", name)[0] == 0
    assert f"{100 * summary_of(name)['test_accuracy']:.1f}" in Path(name, "report.html").read_text()


# Copies


@pytest.mark.parametrize("secret", [b"", b"key"])
def test_copies_stay_on_one_side(secret):
    table = patients(100)
    table.loc[::7, "crp"] = None
    for fold in range(5):
        data = load(pandas.concat([table] * 3), data={"fold": fold, "secret": secret})
        assert_apart(*inputs_of(data))
    assert "200 repeated rows" in data.raw.notes[0]


def test_by_time_copies_go_with_the_earliest():
    table = visits(100, 1).drop(columns="who")
    table = pandas.concat([table, table[:10]], ignore_index=True).assign(day=range(110))
    assert sorted(stored_rows(table, time="day", validation=0)) == [*range(88), *range(100, 110)]


def test_under_a_secret_a_new_copy_moves_no_other_row():
    table, data = visits(200, 1).drop(columns="who"), {"secret": b"key"}
    before = {*stored_rows(table, data=data)}
    moved = min({*range(200)} - before - {*range(min(before))})
    table.iloc[moved] = table.iloc[min(before)]
    assert {*stored_rows(table, data=data)} == before | {moved}


@settings(max_examples=25)
@given(st.lists(st.integers(2, 12), min_size=1, max_size=5), st.integers(30, 900), st.booleans())
def test_people_who_are_alike_by_chance_are_no_copies(levels, rows, is_one_hot):
    random = np.random.default_rng(rows)
    codes = [random.choice(n, rows, p=random.dirichlet(np.full(n, 2))) for n in levels]
    cells = np.column_stack([np.eye(12)[own] if is_one_hot else own for own in codes])
    labels = (codes[0] + (random.random(rows) < 0.1)) % 2
    corpus = Corpus(
        {"train": Examples(cells.astype(float), labels)}, Signature(classes=[], shape=[])
    )
    assert with_copies(corpus).splits["train"].copies is None


def test_two_rows_that_repeat_still_give_test_rows():
    assert len(load(pandas.concat([visits(2, 1).drop(columns="who")] * 15)).test) == 6


def test_sound_data_are_split_as_the_release_split_them():
    few = patients(400)[["sex", "label"]].assign(band=lambda t: t.index % 7)
    found = [load(table).fingerprint[:16] for table in (patients(2000), few)]
    assert found == ["7ad7ab6d9f12a69c", "b45c864128efd714"]


def test_equal_texts_and_images_stay_on_one_side(tokenizer):
    words = ["goal", "bank", "chip", "orbit", "coach", "robot"]
    texts = [f"{a} {b}" for a in words for b in words] * 3 + ["the"] * 40
    save(pandas.DataFrame({"text": texts, "label": np.arange(len(texts)) % 2}))
    data = data_for("task=text", "task.path=t.csv", f"task.tokenizer={tokenizer}")
    found = [{texts[row] for row in side.rows} for side in sides(data)]
    assert all("the" in own for own in found)  # which is so usual that new data have it too
    assert_apart(*(own - {"the"} for own in found))
    for n in range(90):
        Path(f"p/{n % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), n % 30).save(f"p/{n % 2}/{n}.png")
    assert_apart(*inputs_of(data_for("task=image", "task.path=p", "task.size=4")))


@pytest.mark.parametrize("columns", [["age", "sex", "crp", "sugar"], ["age", "sex", "band"]])
def test_training_does_without_the_rows_that_a_test_file_repeats(columns):
    table = patients(400).assign(band=lambda t: t.sugar // 10)[[*columns, "label"]]
    data = load(table, table[300:], validation=0)
    assert (len(data.train), len(data.test)) == (300, 100)
    assert data.raw.notes[0] == "Leaving out 100 training rows that the test data repeat"
    assert len(load(table[:300], table[300:], validation=0).train) == 300
    for rows in (400, 20, 3):
        data = load(table[:rows], table[:rows], validation=0)
        assert (len(data.train), len(data.test)) == (rows, 0)


def test_a_series_is_not_tested_on_its_training_rows():
    table = pandas.DataFrame({"t": range(60), "y": np.sin(np.arange(60))})
    words = [
        "task=series",
        "task.path=d",
        "task.label=y",
        "task.time=t",
        "task.window=4",
        "task.horizon=1",
    ]
    save(table[:50], "d/train.csv"), save(table[46:], "d/test.csv")
    assert len(data_for(*words).test) == 10
    save(table[45:], "d/test.csv")
    with pytest.raises(BadInputError, match="the test data repeat training rows"):
        data_for(*words)


# Leaks


LEAKS = {
    "renamed": lambda y, _: np.where(y, "complication", "routine"),
    "mistyped once": lambda y, _: y ^ (np.arange(len(y)) == 9),
    "finer": lambda y, random: 10 * y + random.integers(4, size=len(y)),
    "with noise": lambda y, random: y + random.normal(0, 0.05, len(y)),
    "filled for events": lambda y, random: np.where(y, random.random(len(y)), np.nan),
    "what it was cut from": lambda y, random: y + random.random(len(y)),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_column_that_gives_the_label_away_stops_the_run(leak):
    table = patients(300)
    table["Billed as"] = LEAKS[leak](table.label.to_numpy(), np.random.default_rng(0))
    with pytest.raises(BadInputError, match="'Billed as' gives the label away"):
        load(table)
    for accept in ("billed AS", "all"):
        assert load(table, accept=[accept]).signature.columns[-1].title == "Billed as"


def test_so_does_one_for_a_number_for_one_of_several_labels_or_at_one_site():
    table = patients(300)
    cases = [
        (table.assign(x=np.log(table.crp)), {"label": "crp", "target": "number"}),
        (table.assign(x=table.label, old=table.age > 60), {"label": ["label", "old"], "target": "labels", "ignore": ["age"]}),
        (table.assign(x=table.label * (table.sex == "F")), {"data": {"site_column": "sex"}}),
    ]  # fmt: skip
    for leaky, options in cases:
        with pytest.raises(BadInputError, match="'x' gives the label away"):
            load(leaky, **options)
    with pytest.raises(BadInputError, match="no column 'typo'"):
        load(table, accept=["typo"])


@pytest.mark.parametrize("rows", [30, 100, 2000])
def test_a_strong_predictor_is_no_leak(rows):
    table, random = patients(rows), np.random.default_rng(rows)
    table["marker"] = 3 * table.label + random.normal(size=rows)  # its AUROC is 0.98
    table["test"] = table.label ^ (random.random(rows) < 0.05)
    assert len(load(table).signature.columns) == 6


def test_a_real_site_refuses_as_a_simulated_one_and_guards_its_ids():
    deployment = federation(["a", "b"])
    words = "task=table model=linear rounds=1"
    save(patients().assign(x=lambda t: t.label), "data/a.csv"), save(patients(), "data/b.csv")
    with pytest.raises(BadInputError, match="site a: column 'x' gives the label away"):
        run_on(words, GuardedGrid(offer(deployment)))
    save(visits(), "data/a.csv"), save(pandas.concat([visits(seed=1, each=1)] * 3), "data/b.csv")
    real = run_on(f"{words} task.id=who", GuardedGrid(offer(deployment, "task.id=who")))
    simulated = undrift.run(*f"{words} task.id=who task.sites=data".split())
    assert real["weights_sha256"] == simulated.summary["weights_sha256"]
    offer(deployment, "task.ignore=[who]")
    with pytest.raises(BadInputError, match=r"policy\.split_by: task\.id=who repeats"):
        run_on(f"{words} task.id=who", GuardedGrid(deployment))
    assert audit_of(deployment.site(0))[-1]["rule"] == "policy.split_by"


# Row numbers, units, totals and merged cells


@pytest.mark.parametrize(
    ("title", "numbers"),
    [
        ("Record ID", np.arange(200) ** 2 % 40009),
        ("n", np.arange(200)),
        ("n", np.arange(200) * 77 % 200),
        ("mrn2", 700_000 + 37 * np.arange(200)),
    ],
)
def test_a_row_number_is_left_out(title, numbers):
    table = patients().assign(**{title: numbers})
    data = load(table, accept=["all"])
    assert (data.fingerprint, data.signature.row_numbers) == (load(patients()).fingerprint, [title])
    assert load(table, accept=[title]).signature.columns[-1].title == title


def test_distinct_measurements_stay_and_one_site_may_tell_for_all():
    incomes = np.sort(np.random.default_rng(0).lognormal(12, 1, 200).round())
    assert not load(patients().assign(income=incomes)).signature.row_numbers
    ages = patients(12).assign(age=np.arange(12) * 5 % 12 + 60)
    assert not load(ages).signature.row_numbers
    save(patients().assign(n=range(200)), "s/a.csv"), save(ages.assign(n=ages.age), "s/b.csv")
    signature = load_all(compose(["task=table", "task.sites=s"]).data).signature
    assert [column.name for column in signature.columns] == ["age", "sex", "crp", "sugar"]


@pytest.mark.parametrize(
    "row",
    [
        "years,,mg/L,mg/dL,-",
        "years,F,mg/L,,",
        "-,,-,-,-",
        "(y),F/M,,10^9/L,0/1",
        "Age,Sex,C-reactive protein,Glucose,",
    ],
)
def test_a_row_of_units_is_passed_over(row):
    clean = load(patients())
    header, rows = Path("t.csv").read_text().split("\n", 1)
    Path("t.csv").write_text(f"{header}\n{row}\n{rows}")
    data = load_data(replace(BASE, task=schema.with_path(BASE.task, str(Path("t.csv").resolve()))))
    assert data.fingerprint == clean.fingerprint
    assert data.raw.notes[0].startswith("Not using row 2, which has units")
    answers = len(read_sheet(Path("t.csv"), Reading(["age"], is_new=True)))
    assert answers == 200 + row.startswith("-")  # which may be a patient with no values


@pytest.mark.parametrize("row", ["?,F,NA,,1", "old,M,high,,", "<50,,<1,,", "-,F,-,-,"])
def test_a_patient_with_no_numbers_is_no_row_of_units(row):
    Path("t.csv").write_text(f"age,sex,crp,sugar,label\n{row}\n" + patients().to_csv(None, header=False, index=False))  # fmt: skip
    assert len(read_sheet(Path("t.csv"), Reading(["label"]))) == 201


@pytest.mark.parametrize("how", ["sum", "mean"])
def test_a_row_of_totals_is_passed_over(how):
    table = patients()
    last = table.drop(columns="sex").agg([how]).round(2).assign(sex=how.title())
    data = load(pandas.concat([table.astype({"label": object}), last]))
    assert data.fingerprint == load(table).fingerprint


MERGED = [
    ["Ward survey"],
    ["ward", "pressure", None, "label", None],
    [None, "high", "low", None, None],
    ["east", 120, 80, 1, None],
    [None, 130, 85, None, None],
    [None, 100, None, 0, None],
    ["west", None, 70, 1, None],
]
RANGES = ["A1:E1", "A2:A3", "B2:C2", "D2:E3", "A4:A6", "D4:E5", "B6:C6"]


def save_ods(path):
    spans = {}
    for cells in map(openpyxl.worksheet.cell_range.CellRange, RANGES):
        spans[cells.min_row - 1, cells.min_col - 1] = (
            'table:number-rows-spanned="{rows}" table:number-columns-spanned="{columns}"'
        ).format(**cells.size)
    rows = "".join(
        "<table:table-row>"
        + "".join(
            f"<table:table-cell {spans.get((r, c), '')}"
            + (f' office:value-type="string"><text:p>{v}</text:p></table:table-cell>' if v is not None else "/>")
            for c, v in enumerate(line)
        )
        + "</table:table-row>"
        for r, line in enumerate(MERGED)
    )  # fmt: skip
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr(
            "content.xml",
            f"<office:document-content {spaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="S">{rows}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )


def save_xlsb(path):
    def record(kind, content=b""):
        return bytes([kind % 128 + 128, kind // 128] if kind > 127 else [kind]) + bytes([len(content)]) + content  # fmt: skip

    def text(value):
        return struct.pack("<I", len(value)) + value.encode("utf-16-le")

    sheet = record(0x81) + record(0x94, struct.pack("<4I", 0, 6, 0, 4)) + record(0x91)
    for row, line in enumerate(MERGED):
        sheet += record(0, struct.pack("<I21x", row))
        for column, value in enumerate(line):
            place = struct.pack("<I4x", column)
            if isinstance(value, str):
                sheet += record(6, place + text(value))
            elif value is not None:
                sheet += record(5, place + struct.pack("<d", value))
    sheet += record(0x92) + record(0xB1, struct.pack("<I", len(RANGES)))
    for left, top, right, bottom in map(openpyxl.utils.range_boundaries, RANGES):
        sheet += record(0xB0, struct.pack("<4I", top - 1, bottom - 1, left - 1, right - 1))
    index = record(0x9C, bytes(8) + text("rId1") + text("Übersicht")) + record(0x90) + record(0x84)
    link = '<Relationship Id="rId1" Target="worksheets/sheet1.bin"/>'
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("xl/workbook.bin", index)
        book.writestr("xl/_rels/workbook.bin.rels", f"<Relationships>{link}</Relationships>")
        book.writestr("xl/worksheets/sheet1.bin", sheet + record(0xB2) + record(0x82))


@pytest.mark.parametrize("name", ["t.xlsx", "t.ods", "t.xlsb"])
def test_merged_cells_hold_the_value_that_they_show(name):
    book = openpyxl.Workbook()
    for line in MERGED:
        book.active.append(line)
    for cells in RANGES:
        book.active.merge_cells(cells)
    book.save("t.xlsx"), save_ods("t.ods"), save_xlsb("t.xlsb")
    sheet = read_sheet(Path(name), Reading(["label"]))
    assert {title: column.to_pylist() for title, column in sheet.columns.items()} == {
        "ward": ["east", "east", "east", "west"],
        "pressure high": ["120", "130", "100", ""],
        "pressure low": ["80", "85", "100", "70"],
        "label": ["1", "1", "0", "1"],
    }
