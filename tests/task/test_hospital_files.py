"""Statistics packages' files, limits of detection, footers, dates and folders of parts."""

import datetime
from pathlib import Path

import numpy as np
import pandas
import pyreadstat
import pytest
from test_reading import NAN, column_of, predictor, read, same, save

from conf.errors import BadInputError

ROWS = pandas.DataFrame(
    {
        "crp": [1.5, -9, 3.25, 4],
        "sex": [1, 2, 2, 1],
        "pain": [0, 5, 10, 5],
        "seen": [datetime.date(2024, 1, day) for day in range(1, 5)],
        "label": [0, 1, 1, 0],
    }
)
LABELS = {"sex": {1: "Male", 2: "Female"}, "pain": {0: "none", 10: "worst"}}
LABELS["label"] = {0: "well", 1: "ill"}
TABLE = "x,k,label\n1,p,a\n2,q,b\n3,p,a\n"


def read_path(path, **task):
    return read("", path=str(Path(path).resolve()), **task)


@pytest.mark.parametrize("name", ["t.sav", "t.zsav", "t.dta"])
def test_value_labels_and_declared_missing_values_are_used(name):
    if name == "t.dta":
        rows = ROWS.assign(crp=[1.5, "a", 3.25, 4.0])
        pyreadstat.write_dta(
            rows, name, variable_value_labels=LABELS, missing_user_values={"crp": ["a"]}
        )
    else:
        options = {"missing_ranges": {"crp": [-9]}, "compress": name == "t.zsav"}
        pyreadstat.write_sav(ROWS, name, variable_value_labels=LABELS, **options)
    corpus = read_path(name)
    same(corpus.splits["train"].inputs, [[1.5, 1, 0], [NAN, 0, 5], [3.25, 0, 10], [4, 1, 5]])
    signature = corpus.signature
    assert (signature.classes, signature.dates) == (["ill", "well"], ["seen"])
    assert signature.columns[1].categories == ["female", "male"]
    assert "pain (0 is 'none')" in corpus.notes[0]


def test_a_sas_file_is_read():
    pyreadstat.write_xport(ROWS, "t.xpt")
    same(read_path("t.xpt").splits["train"].inputs, ROWS[["crp", "sex", "pain"]].to_numpy())


def test_a_new_row_whose_number_has_a_label_is_still_a_number():
    pyreadstat.write_sav(ROWS[:1], "new.sav", variable_value_labels=LABELS)
    inputs = predictor("pain,sex,label\n3,female,a\n7,male,b\n")
    same(inputs(Path("new.sav")), [0, 0, 1])


@pytest.mark.parametrize("name", ["t.sav", "t.dta", "t.sas7bdat", "t.rds"])
def test_a_file_that_cannot_be_read_is_refused_without_its_bytes(name):
    with pytest.raises(BadInputError, match=r"is not (a readable|text)") as caught:
        read_path(save(b"A header of some twenty letters" + bytes(range(256)), name))
    assert caught.value.with_notes().isprintable()


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["<1.0", "2.5", "3", "> 90"], [1, 2.5, 3, 90]),
        (["≤0,5", "2,5", "", "4"], [0.5, 2.5, NAN, 4]),
        ([*["<0.01"] * 20, *"123456"], [*[0.01] * 20, 1, 2, 3, 4, 5, 6]),
        (["<1 mg/L", *(f"{n} mg/L" for n in range(2, 9))], range(1, 9)),
    ],
)
def test_a_value_beyond_a_limit_is_the_limit(cells, values):
    corpus = read(column_of(cells))
    same(corpus.splits["train"].inputs, values)
    assert f"has {sum(cell[:1] in ('<', '>', '≤') for cell in cells)} value" in corpus.notes[0]


@pytest.mark.parametrize("cells", [["<50", "50-70", ">70", "50-70"], ["<5", ">=5"]])
def test_the_names_of_ranges_stay_categories(cells):
    assert read(column_of(cells)).signature.columns[0].categories == sorted(set(cells))


@pytest.mark.parametrize(
    "footer",
    [
        "\n(3 rows)",
        "Source: the registry, 2024",
        ",,\nExported by the laboratory,,\n* k is the kind,,",
        '\n"Printed on 1 May, 2024"\n\n',
    ],
)
def test_a_footer_is_passed_over(footer):
    corpus = read(TABLE + footer)
    same(corpus.splits["train"].inputs, read(TABLE).splits["train"].inputs)
    assert "below the table" in corpus.notes[0]
    assert len(predictor(TABLE)(TABLE + footer)) == 3


def test_a_workbooks_footer_is_passed_over():
    corpus = read({"A": [["x", "label"], [1, "a"], [2, "b"], [], ["Data of the ward"]]})
    assert corpus.notes == ["Not using 1 row below the table, from 'Data of the ward'"]


@pytest.mark.parametrize("last", ["4", "4,q", "Ann Lee,q"])
def test_a_row_that_is_cut_short_is_no_footer(last):
    with pytest.raises(BadInputError, match=r"row 5: it has \d cell"):
        read(TABLE + last)


def test_a_last_row_to_predict_is_no_footer():
    inputs = predictor("k,x,label\nward one,1,a\nward two,2,b\n")
    assert len(inputs("k,x,label\nward one,1,\nward two,,\n")) == 2


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y", "%d%b%Y", "%b %d, %Y", "%Y-%m-%dT%H:%M:%S"]
)
def test_a_column_of_dates_is_left_out_unless_a_setting_names_it(form):
    dates = [datetime.datetime(2024, 3, day).strftime(form) for day in (13, 14)]
    content = f"x\tseen\tlabel\n1\t{dates[0]}\ta\n2\t{dates[1]}\tb\n3\t?\ta\n"
    signature = read(content).signature
    assert ([column.name for column in signature.columns], signature.dates) == (["x"], ["seen"])
    assert len(read(content, categories=["seen"]).signature.columns) == 2
    assert not read(content.replace("?", dates[0]), time="seen").signature.dates


@pytest.mark.parametrize(
    "cells", [["120/80", "130/85"], ["1,250,000", "2,000,000"], ["may", "june"]]
)
def test_other_cells_with_marks_are_no_dates(cells):
    assert not read(column_of(cells)).signature.dates


def test_a_folder_of_parts_is_one_table():
    Path("out").mkdir()
    rows = pandas.DataFrame({"x": np.arange(12) / 2, "label": ["a", "b"] * 6})
    for part in range(13):  # the last has no rows
        rows[part : part + 1].to_parquet(f"out/part-{part}.snappy.parquet")
    Path("out/_SUCCESS").touch()
    same(read_path("out").splits["train"].inputs, rows.x)
