"""Cells, headers and files that could be misread: each gives its right value, or a message."""

import csv
import io
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import openpyxl
import pandas
import pytest
from helpers import run_on
from hypothesis import given
from hypothesis import strategies as st

import undrift
from conf.compose import compose
from conf.errors import BadInputError
from task.data import features
from task.data.overview import show_reading
from task.data.signature import Column, Notation, Signature
from task.loading.cache import load_corpus
from task.loading.data import load_data
from task.loading.pooling import load_all
from task.readers import read_corpus, read_labelled, read_new
from task.readers.tables import delimited
from task.readers.tables.sheet import Reading
from undrift.engines.local import LocalGrid

NAN = float("nan")
BASE = compose(
    ["task=table", "task.path=t.csv", "task.standardize=false", "task.validation=0"]
).data


def save(content, name="t.csv"):
    """`content` is text, bytes, or a workbook's rows by sheet."""
    if isinstance(content, dict):
        book, name = openpyxl.Workbook(), Path(name).with_suffix(".xlsx")
        for title, rows in content.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        book.save(name)
    else:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name).resolve()


def settings_for(content, **task):
    """Composing a config for each case would take longer than reading its file."""
    return replace(BASE, task=BASE.task.model_copy(update={"path": str(save(content))} | task))


def read(content, **task):
    return read_corpus(settings_for(content, **task))


def column_of(cells):
    return "x\tlabel\n" + "".join(f"{cell}\t{'ab'[n % 2]}\n" for n, cell in enumerate(cells))


def same(values, expected):
    np.testing.assert_array_equal(np.ravel(values), np.asarray(expected, values.dtype).ravel())


@pytest.fixture
def logged(caplog, monkeypatch):
    log = logging.getLogger("undrift")
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    caplog.set_level(logging.INFO, "undrift")
    return caplog


def predictor(content, **task):
    """Return a function from new rows to the inputs of a model that was trained on `content`."""
    settings = settings_for(content, **task)
    signature = read_corpus(settings).signature

    def inputs(new, **changes):
        source = new if isinstance(new, pandas.DataFrame | Path) else save(new, "new.csv")
        return read_new(
            settings.task.model_copy(update=changes), source, signature, None
        ).examples.inputs

    return inputs


KILOS = [f"{n} kg" for n in range(80, 86)]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["N.A.", "—", "\\N", "NULL", "<NA>", "#N/A", "7"], [NAN] * 6 + [7]),
        (["missing"] * 3 + ["1.5", "2"], [NAN] * 3 + [1.5, 2]),
        (["?", "?"], [NAN, NAN]),
        (["(1,200.50)", "3"], [-1200.5, 3]),
        (["84.2%", "-3 %", "0"], [84.2, -3, 0]),
        (["\u22121,5", "2\u00a0000", "1,5e\u22122"], [-1.5, 2000, 0.015]),
        ([*KILOS, "86.5KG", ""], [*range(80, 86), 86.5, NAN]),
        ([*(f"${n}.50" for n in range(6)), "-$1,200"], [*np.arange(6) + 0.5, -1200]),
    ],
)
def test_cells_are_read_as_the_numbers_that_they_mean(cells, values):
    same(read(column_of(cells)).splits["train"].inputs, values)


def test_missing_marks_can_be_set():
    corpus = read("x,k,label\n-9.0,NA,NA\n2,-9,none\nn.d.,?,none\n", missing=["-9", "N.D."])
    same(corpus.splits["train"].inputs, [[NAN, 1], [2, NAN], [NAN, 0]])
    assert corpus.signature.classes == ["NA", "none"]


@pytest.mark.parametrize(
    ("cells", "listed", "categories"),
    [
        (["EU", "NA", "NULL", "None", "?"], [], ["eu", "na", "none"]),
        (["3.0", "3", "NA", "?", "7"], ["x"], ["3", "7"]),
        (["1st", "2nd", "3rd"], [], ["1st", "2nd", "3rd"]),
    ],
)
def test_a_word_that_may_be_a_name_is_missing_only_among_numbers(cells, listed, categories):
    corpus = read(column_of(cells), categories=listed)
    assert (corpus.signature.columns[0].categories, corpus.notes) == (categories, [])


ROWS = [f"{n % 7},{['Lyon', 'Bern'][n % 2]},{'ab'[n % 3 > 0]}" for n in range(80)]


def with_stray_quotes():
    rows = ["x,city,label", *ROWS]
    rows[4], rows[44] = rows[4].replace("Bern", '"Bern'), rows[44].replace("Bern", 'Bern"')
    return "\n".join(rows)


def sheet_with(cell):
    return {"Data": [["x", "y", "label"], [1, 2, "a"], [3, cell, "b"]]}


@pytest.mark.parametrize(
    ("content", "task", "message"),
    [
        (with_stray_quotes(), {}, 'row 5: a stray " joins it and the next 40 lines'),
        ('x,city,label\n1,"Bern,a\n2,Lyon,b"\n', {}, 'row 2: .* a stray "'),
        ('x,city,label\n1,a,a\n1,"Bern,a\n2,"Lyon,b\n', {}, "row 3: its quotes are broken"),
        (column_of([*range(40), *["pending"] * 60]), {}, "40 different numbers, and text"),
        (column_of([f"{n} {'kg' if n % 2 else 'lb'}" for n in range(40)] * 2), {}, "the units"),
        (column_of(["84%", "0.84"]), {}, "row 3: column 'x' is in %"),
        (column_of(["1.5", "2.5", "3,5"]), {}, "row 4: .* decimal point"),
        (sheet_with("#DIV/0!"), {}, "row 3: column 'y' has the error #DIV/0!"),
        (sheet_with("=A3*2"), {}, "row 3: column 'y' has a formula with no stored value"),
        ("x,label\nred,a\n#REF!,b\n", {}, "row 3: column 'x' has the error #REF!"),
        ("x,label\n1,a\n(1 row)\n2,b\n", {}, "row 3: it has 1 cell.* a note"),
        ("63,145,3\n67,160,1\n41,130,0\n", {"label": "3"}, "row 1: .* task.columns"),
        ("63,1,1\n67,3,3\n41,130,0\n", {"label": "3"}, "row 2: .* task.columns"),
        ("5.1,3.5,1.4,a\n4.9,3,1.3,a\n", {"label": "a"}, "row 1: .* task.columns"),
        ("63,145,3\n67,160,1\n", {}, "no column 'label'. If it has no header.* task.columns"),
        ("1,2,a\n", {"columns": ["x", "label"]}, "3 cells, but task.columns names 2"),
        ("p,q\n1,a\n", {"columns": ["x", "label"]}, "row 1: this looks like a header"),
        ("x,label\n1,a\n".encode("utf-16-le"), {}, "task.encoding"),
        ({"A": [["x", "label"], [1, "a"]], "B": [["x", "label"], [2, "b"]]}, {}, "sheets A and B"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_in_doubt_gets_a_message(content, task, message):
    with pytest.raises(BadInputError, match=message):
        read(content, **task)


@pytest.mark.parametrize("name", ["t.xls", "t.xlsx", "t.ods"])
def test_a_web_page_named_as_a_workbook_gets_advice(name):
    with pytest.raises(BadInputError, match=r"text or HTML.* save it as \.xlsx"):
        undrift.run("task=table", f"task.path={save('<table><tr><td>1</td></tr></table>', name)}")


@pytest.mark.parametrize(
    ("header", "label"),
    [("2019,2021,2020", "2020"), ("0,1,2", "2"), ("400,410,420", "420"), ("age,7,3", "3")],
)
def test_numbers_may_name_the_columns(header, label):
    assert len(read(f"{header}\n5,7,2\n6,2,0\n", label=label).splits["train"]) == 2


@pytest.mark.parametrize(
    "content",
    [
        "1.5,?,a\n2,3,b\n",
        "1,5;?;a\n2;3;b\n",
        "sep=;\n1,5;?;a\n2;3;b\n",
        "1.5  ? a\n2 3 b\n",
        "Survey\n1.5,?,a,\n2,3,b,\n",
        "Label,X,Y\na,1.5,?\nb,2,3\n",
        {
            "Codebook": [["x", "cm"], ["y", "kg"], ["label", ""]],
            "D": [[1.5, "?", "a"], [2, 3, "b"]],
        },
    ],
)
def test_the_columns_of_a_file_with_no_header_can_be_named(content):
    corpus = read(content, columns=["x", "y", "label"])
    same(corpus.splits["train"].inputs, [[1.5, NAN], [2, 3]])
    assert corpus.signature.classes == ["a", "b"]


def test_new_rows_with_no_header_may_lack_the_label():
    inputs = predictor("1,a,2\n3,b,4\n", columns=["x", "label", "y"])
    for new in ("5,a,6\n", "5,,6\n", "5,6\n", "y,x\n6,5\n"):
        same(inputs(new), [5, 6])
    with pytest.raises(BadInputError, match="may lack the label or its last cell"):
        inputs("5,6,\n")


@pytest.mark.parametrize(
    ("name", "encoding", "setting"),
    [
        ("zürich €", "cp1252", None),
        ("zürich €", "utf-16", None),
        ("київ", "cp1251", "cp1251"),
        ("київ", "utf-8", "cp1251"),
        ("東京", "shift_jis", "shift_jis"),
        ("bern", "utf-16-le", "utf-16-le"),
    ],
)
def test_text_is_decoded_and_only_a_guess_is_noted(name, encoding, setting):
    corpus = read(f"x,label\n{name},a\n".encode(encoding), encoding=setting)
    assert corpus.signature.columns[0].categories == [name]
    assert len(corpus.notes) == (encoding == "cp1252")


def test_a_workbook_is_read_beside_its_codebook_and_its_stored_numbers_have_no_decimal_mark():
    book = {
        "Codebook": [["Variable", "Label"], ["x", "cm"], ["y", "kg"], ["label", "the outcome"]],
        "Data": [["x", "y", "label", "spare"], [60.125, "#N/A", "a", "#REF!"], ["1,5", 2, "b"]],
    }
    corpus = read(book, decimal="comma", ignore=["spare"])
    same(corpus.splits["train"].inputs, [[60.125, NAN], [1.5, 2]])
    assert corpus.notes == ["Of the workbook's sheets, only 'Data' is read"]


TEXT = st.text(st.sampled_from('ab ,;"\n\t'), max_size=4)


@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4), st.sampled_from([",", ";"]))
def test_both_parsers_give_the_cells_that_were_written(monkeypatch, rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("p", "q", "k"), *((*r, "z") for r in rows)])
    path, reading = save(text.getvalue()), Reading(["p", "q", "k"])
    with monkeypatch.context() as patch:
        patch.setattr(delimited.Grid, "of_rows", None)
        quick = delimited.read_delimited(path, reading)
    with monkeypatch.context() as patch:
        patch.setattr(delimited, "_parse", lambda *_: None)
        slow = delimited.read_delimited(path, reading)
    for sheet in (quick, slow):
        cells = zip(sheet.texts("p").to_pylist(), sheet.texts("q").to_pylist(), strict=True)
        assert list(cells) == [(p.strip(), q.strip()) for p, q in rows]
        assert sheet.numbers.tolist() == list(range(2, len(rows) + 2))


def test_a_cell_of_several_lines_is_no_stray_quote():
    text = 'note,label\n"Dear Ann,\nthanks, and\nsee you, soon\nBob",a\nhello,b\n'
    assert len(read(text).splits["train"]) == 2


GERMAN = "weight\tpay\tlabel\n84,2\t80.000\ta\n80\t1.250.000\tb\n"
ENGLISH = "weight,pay,label\n84.2,80000,a\n80,1250000,b\n"


@pytest.mark.parametrize(
    ("trained", "decimal", "new", "expected"),
    [
        (GERMAN, "auto", "weight\tpay\n80\t80.000\n", [80, 80000]),
        (GERMAN, "auto", "weight\tpay\n1,250\t5\n", [1.25, 5]),
        (GERMAN, "auto", "weight,pay\n60.125,5000\n", [60.125, 5000]),
        (GERMAN, "auto", "weight,pay\n80,80.000\n", None),
        (GERMAN, "comma", "weight,pay\n60.125,5000\n", None),
        (GERMAN, "comma", pandas.DataFrame({"weight": [60.125], "pay": [5]}), [60.125, 5]),
        (ENGLISH, "auto", "weight;pay\n84,2;80.000\n", [84.2, 80000]),
        (ENGLISH, "auto", "weight;pay\n80;80.000\n", None),
        (ENGLISH, "point", "weight;pay\n1,250;5\n", None),
    ],
)
def test_new_numbers_are_read_as_in_training_or_get_a_message(trained, decimal, new, expected):
    inputs = predictor(trained, decimal=decimal)
    if expected:
        same(inputs(new), expected)
    else:
        with pytest.raises(BadInputError, match=r"row 2: .* set task\.decimal"):
            inputs(new)


@pytest.mark.parametrize("trained", [GERMAN, ENGLISH, ENGLISH.replace(",", "\t")])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_rows_answer_never_depends_on_other_rows(trained, delimiter):
    inputs = predictor(trained)

    def first_answer(*cells):
        lines = [("weight", "pay"), *cells]
        try:
            return inputs("".join(f'"{a}"{delimiter}"{b}"\n' for a, b in lines))[0].tolist()
        except BadInputError:
            return None

    for row in [("1.250", "7"), ("1,250", "7"), ("7", "1.250"), ("7", "1,250")]:
        if alone := first_answer(row):
            for other in [("2.5", "1"), ("2,5", "1"), ("1", "1.000.000"), ("1", "1,000,000")]:
                assert first_answer(row, other) in (alone, None)


@pytest.mark.parametrize(
    "new",
    [
        "x,y\n,\n1,2\n\n,\n3,4\n,\n\n",
        "x\n\n1\n\n3\n\n",
        {"S": [["x", "y"], [], [1, 2], [], [3, 4], []]},
        pandas.DataFrame({"x": [None, 1, None, "3"]}),
    ],
)
def test_answers_line_up_with_rows(new, logged):
    same(predictor("x,y,label\n5,5,a\n")(new)[:, 0], [0, 1, 0, 3])
    assert "row" in logged.text


def test_a_model_that_recorded_no_notation_shows_its_guess(logged):
    signature = Signature(classes=[], shape=[1], columns=[Column(name="x")])
    same(read_new(BASE.task, save("x\ty\n80.000\t1\n"), signature, None).examples.inputs, [80])
    assert "'80.000' is read with the point as the decimal mark" in logged.text


def test_a_category_is_found_in_another_spelling_or_counted(logged):
    trained = "flag,zip,sex,bit,label\nTRUE,06000,F,1,a\nFALSE,75001,M,0,b\n"
    inputs = predictor(trained, categories=["zip"])
    same(inputs("flag,zip,sex,bit\n1,6000,f,TRUE\n0.0,75001.0,M,no\n"), inputs(trained))
    assert not logged.text
    same(inputs("flag,zip,sex,bit\n1,6000,0,1\n1,6000,0,1\n1,6000,NA,1\n")[:, 4:6], [0] * 6)
    assert "'sex' has 2 cells with a value that training did not see" in logged.text


def shown(logged, content, **task):
    settings = settings_for(content, **task)
    data = load_data(settings)
    show_reading(settings, data.signature, len(data.train), data.raw.notes)
    return data.signature.classes, logged.text


def labels_of(labels):
    return "x;label\n" + "".join(f"{n % 2};{label}\n" for n, label in enumerate(labels))


@pytest.mark.parametrize(
    ("labels", "warning"),
    [
        (["250", "250.0", "250.00"], "'250' and '250.0' are two classes"),
        (["0", "0,1", "1", "1,0"], "'0,1' are each one class"),
        (["ill", "well", "well."], "'well' and 'well.' are two classes"),
        (["APAC", "EU", "NA"], "'NA' is read as a class"),
        ([f"{36 + n / 10:.1f}" for n in range(12)], "looks like a measurement"),
    ],
)
def test_labels_stay_as_typed_with_a_warning(logged, labels, warning):
    classes, text = shown(logged, labels_of(labels))
    assert (classes, warning in text) == (labels, True)


def test_a_label_that_another_file_writes_as_a_decimal_is_the_same_one():
    signature = read(labels_of(["0", "1"])).signature
    settings = settings_for(labels_of(["1.0", "0.0"]))
    assert read_labelled(settings, Path("t.csv"), signature, None)[1].classes == ["0", "1"]
    assert read_corpus(settings).signature.classes == ["0.0", "1.0"]
    same(read(labels_of(["1.0", "0.0"]), positive=["1"]).splits["train"].labels, [1, 0])


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (column_of([3, 1, 4, 1, 5, 14]), "Not using row 7, which sums up the others"),
        (column_of(["Bern", "Lyon", "Bern", "Total"]), "Row 5 looks like a row of totals"),
        (column_of(["5 mg", "10 mg"]), "'x' is read as categories"),
        (column_of([*range(8), *["pending"] * 12]), "8 numbers beside 'pending'"),
    ],
)
def test_what_is_seldom_meant_gets_a_warning(content, warning):
    [note] = read(content).notes
    assert warning in note


def test_every_run_shows_how_each_column_was_read(cli):
    Path("d").mkdir()
    rows = "".join(f"{n};{'' if n % 4 else '1,5'};{'pq'[n % 2]};x;{n % 2}\n" for n in range(12))
    (
        save("No;Dose;Ward;who;label\n" + rows, "d/train.csv"),
        save("No;Dose;Ward;who;label\n" + rows, "d/test.csv"),
    )
    words = ["task=table", "task.path=d", "task.ignore=who", "task.validation=0", "clients=2"]
    for command in (["run", "rounds=0"], ["partition"]):
        assert (
            "column  missing  read as\n"
            "Dose        75%  number, decimal comma\n"
            "Ward         0%  category, 2 values: p / q\n"
            "label            label, 2 values: 0 / 1\n"
            "who              ignored\n"
            "No               row number, not a feature\n"
        ) in cli(*command, *words)[1]


def test_a_setting_that_the_file_leaves_idle_is_named():
    notes = read({"S": [["k", "label"], ["p", "a"]]}, indicators=["label"], encoding="cp1251").notes
    assert [note.split(" has no effect")[0] for note in notes] == [
        "task.encoding",
        "task.indicators",
    ]


def test_a_missing_number_can_get_an_indicator():
    inputs = predictor("x,k,y,label\n1,p,2,a\n", indicators=["X"])
    same(inputs("x,k,y\n3,p,\n,p,4\n"), [[3, 0, 1, 0], [0, 1, 1, 4]])


def test_a_site_with_empty_columns_and_labels_as_decimals_agrees_with_the_others():
    cells = [lambda n: f"{n % 3},{'pq'[n % 2]}", lambda n: "?,?"]
    paths = [
        save(
            "".join(f"{n % 5},{cell(n)},{n % 2}{'.0' * site}\n" for n in range(30)), f"{site}.data"
        )
        for site, cell in enumerate(cells)
    ]
    sites = [{"partition-id": n, "state": f"s{n}", "data": str(p)} for n, p in enumerate(paths)]
    words = "task=table task.path=x.csv task.columns=[a,b,c,label] task.indicators=true"
    run_on(f"{words} model=linear rounds=1 out=r", LocalGrid(sites))
    assert '"classes":["0","1"],"shape":[7]' in Path("r/partition.json").read_text()


def test_sites_must_share_a_unit_but_not_a_decimal_mark():
    def column(**notation):
        return Column(name="x", count=1, notation=Notation(**notation))

    merged = features.merged(
        [column(decimal="comma", marks=".,", delimiter=";"), column(marks=".")]
    )
    assert merged.notation == Notation(decimal="comma")
    with pytest.raises(BadInputError, match="as kg and as lb"):
        features.merged([column(unit="kg"), column(unit="lb")])


def test_sites_spellings_of_one_category_are_one():
    sites = [Column(name="x", count=1, categories=c) for c in (["06000", "7"], ["5", "6000"])]
    agreed = features.merged(sites)
    assert agreed.categories == ["5", "6000", "7"]
    same(features.encode(np.array([[0.0], [1]]), sites[:1], [agreed], False), [0, 1, 0, 0, 0, 1])


def test_a_wide_one_hot_table_is_written_out_a_batch_at_a_time(monkeypatch):
    rows = "".join(f"{n / 7},c{n % 20 if n % 9 else ''},{n % 2}\n" for n in range(100))
    save(f"x,k,label\n{rows}", "a.csv"), save(f"x,k,label\n{rows}", "b.csv")
    words = "task=table task.sites=*.csv clients=2 rounds=1 policy.min_rows=1"
    dense = run_on(words)["weights_sha256"]
    monkeypatch.setattr(features, "DENSE_WIDTH", 0)
    assert isinstance(load_all(compose(words.split()).data).train.inputs, features.SparseRows)
    assert run_on(words)["weights_sha256"] == dense


def test_predicting_a_part_at_a_time_gives_the_same_answers(cli, monkeypatch):
    run_on(f"task=table task.path={save(labels_of('abc' * 4))} clients=1 rounds=0 out=r")
    whole = cli("predict", "r", "t.csv", "--probabilities")
    monkeypatch.setattr("undrift.inference.predict.OUTPUTS_AT_ONCE", 15)
    assert cli("predict", "r", "t.csv", "--probabilities") == whole
    assert whole[1].count("\n") == 13


def test_too_many_classes_for_the_rows_are_refused(monkeypatch):
    monkeypatch.setattr("task.readers.tables.classes.MAX_ROWS_BY_CLASSES", 8)
    with pytest.raises(BadInputError, match="3 values in 3 rows, and the limit"):
        read(labels_of("abc"))


@pytest.mark.parametrize(
    ("content", "digest"),
    [
        (GERMAN, "fa9b84a1f1dcc50c"),
        ("x,k,label\nNA,NA,a\n2,-,b\n-,EU,b\n3,None,a\n", "2adebcb6a3679a3b"),
    ],
    ids=range(2),
)
def test_a_file_has_the_digest_that_stored_runs_hold(content, digest):
    assert load_corpus(settings_for(content)).digest.startswith(digest)
