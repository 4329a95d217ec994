"""Columns that are not features: the event, the id, the time and the site."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
import pyarrow as pa
import pytest
from helpers import data_for

from conf.compose import compose
from conf.errors import BadInputError
from task.data import features
from task.data.signature import Column, refuse_absent
from task.loading.cache import load_corpus
from task.readers import read_labelled, read_new


def settings_for(text, *more):
    Path("t.csv").write_text(text)
    return compose(["task=table", "task.path=t.csv", *more]).data


def times_of(cells):
    text = "x;label;when\n" + "".join(f"1;a;{cell}\n" for cell in cells)
    corpus = load_corpus(settings_for(text, "task.time=When"))
    assert [column.name for column in corpus.signature.columns] == ["x"]
    return corpus.splits["train"].select(np.arange(len(cells))).times


@pytest.mark.parametrize(
    "cells",
    [
        ["-1", "9,5", "10"],
        ["1999-12-31", "2024-01-02 09:00", "2024-01-02T09:30:00Z"],
        ["31/12/99", "2/1/24", "01/02/2024"],
        ["12/31/2023 9:00 AM", "1/2/2024 11:00 AM", "1/2/2024 1:00 PM"],
        ["03.01.2024", "02.02.2024", "01.03.2024 10:00"],
        ["31-Dec-23", "2 Jan 2024", "February 1, 2024"],
        ["12.2023", "01.2024", "02.2024"],
        ["2023/12/31", "2024/1/2", "2024/02/01"],
    ],
)
def test_times_sort_as_they_are_meant(cells):
    assert (np.diff(times_of(cells)) > 0).all()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024", "02/01/2024"], "row 2: .* the day or the month first"),
        (["13/01/2024", "01/14/2024"], "row 3: .* needs a date"),
        (["2024-01-01", ""], "row 3: .* needs a date"),
        (["10:30", "11:30"], "row 2: .* needs a date"),
    ],
)
def test_a_doubtful_time_is_named(cells, message):
    with pytest.raises(BadInputError, match=message):
        times_of(cells)


def named_sites():
    return {"train": (np.ones((4, 1)), [0, 1, 0, 1], ["Lyon", "Bern", "LYON ", "Lyon"])}


@pytest.mark.parametrize("task", ["table", "custom"])
def test_case_and_spacing_make_no_new_site(task):
    text = "x,label,site\n1,a,Lyon\n2,b,Bern\n3,a,LYON \n4,b,Lyon\n"
    settings = settings_for(text, "partition=natural", "partition.column=site")
    if task == "custom":
        settings = compose(["task._target_=test_column_roles.named_sites"]).data
    corpus = load_corpus(settings)
    assert (corpus.site_names, corpus.splits["train"].sites.tolist()) == (
        ["Bern", "Lyon"],
        [1, 0, 1, 1],
    )


def test_the_event_is_the_second_class_and_only_a_site_may_lack_it():
    settings = settings_for("x,label\n1,0\n2,2\n3,1\n", "task.positive=[1,2]")
    corpus = load_corpus(settings)
    assert corpus.signature.classes == ["not 1|2", "1|2"]
    assert corpus.splits["train"].labels.tolist() == [0, 1, 1]

    Path("t.csv").write_text("x,label\n1,0\n2,1\n")
    with pytest.raises(BadInputError, match=r"task\.positive=2 occurs nowhere"):
        load_corpus(settings)
    site = load_corpus(replace(settings, is_site=True)).signature
    assert site.classes == corpus.signature.classes
    refuse_absent([site, corpus.signature])
    with pytest.raises(BadInputError, match=r"task\.positive=2 occurs in no site"):
        refuse_absent([site, site])
    examples, own = read_labelled(settings, Path("t.csv"), corpus.signature, None)
    assert (examples.labels.tolist(), own.classes) == ([0, 1], site.classes)


def test_a_column_that_a_site_lacks_is_missing_there():
    agreed = [Column(name="a", mean=3.0), Column(name="b", categories=["p"]), Column(name="c")]
    assert features.encode(np.array([[5.0]]), agreed[2:], agreed, False).tolist() == [[3, 0, 5]]


@pytest.mark.parametrize("kind", [Path, pandas.DataFrame, pa.table])
def test_new_rows_keep_their_id_and_may_lack_a_column(kind):
    words = ["task.id=Who", "task.standardize=false", "task.validation=0"]
    task = settings_for("who,x,y,label\n1,1,4,a\n2,2,4,b\n", *words).task
    signature = data_for("task=table", "task.path=t.csv", *words).signature
    Path("new.csv").write_text("who,x\n007,1.5\n")
    source = Path("new.csv") if kind is Path else kind({"who": ["007"], "x": [1.5]})
    new = read_new(task, source, signature, None)
    assert (new.examples.inputs.tolist(), new.copied) == ([[1.5, 4]], {"Who": ["007"]})
    with pytest.raises(BadInputError, match="has no column 'x'"):
        read_new(task, pa.table({"z": [1]}), signature, None)
