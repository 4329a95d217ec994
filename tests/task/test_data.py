"""Readers, the cache and partitions."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import data_for, write_digits
from hypothesis import given
from hypothesis import strategies as st

from conf.compose import compose
from conf.errors import BadInputError
from task.data.examples import Examples
from task.data.signature import sort_classes
from task.loading import cache
from task.loading.data import load_data
from task.readers import locations
from task.readers.builtin import ag_news
from task.readers.tables import rows as row_reader


@given(st.lists(st.lists(st.integers(0, 99), min_size=1), min_size=1), st.data())
def test_taking_texts_keeps_their_tokens(texts, data):
    offsets = np.cumsum([0, *map(len, texts)])
    rows = data.draw(st.lists(st.integers(0, len(texts) - 1), min_size=1))
    taken = Examples(np.concatenate(texts), np.arange(len(texts)), offsets).take(np.array(rows))
    assert [t.tolist() for t in np.split(taken.inputs, taken.offsets[1:-1])] == [
        texts[r] for r in rows
    ]


def test_numbers_sort_as_numbers():
    assert sort_classes({"10", "9", "2"}) == ["2", "9", "10"]
    assert sort_classes({"10", "b", "9"}) == ["10", "9", "b"]


def test_digits_are_scaled_and_a_fifth_is_held_out():
    data = load_data(compose(["task.validation=0"]).data)
    assert (len(data.train), len(data.validation), len(data.test)) == (1438, 0, 359)
    assert (data.train.take().inputs.min(), data.train.take().inputs.max()) == (0, 1)


def test_a_digits_file_equals_the_bundled_copy():
    assert data_for(f"task.path={write_digits('digits.csv')}").fingerprint == data_for().fingerprint


def load_news(path, tokenizer, *more):
    return data_for("task=ag_news", f"task.path={path}", f"task.tokenizer={tokenizer}", *more)


def test_title_and_description_are_joined_and_cut(tokenizer):
    Path("n").mkdir()
    Path("n/train.csv").write_text('"3","the bank","a of today new says"\n"1","","of"\n')
    Path("n/test.csv").write_text("2,NA,null\n")
    data = load_news("n", tokenizer, "task.max_tokens=4")
    assert data.train.inputs.tolist() == [1, 20, 2, 3, 3]
    assert (data.train.labels.tolist(), data.test.inputs.tolist()) == ([2, 0], [0, 0])


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\n\n,,\n"),
        lambda text: text.replace('"', "").rstrip(),
        lambda text: text.replace("\n", ",\n"),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: "Class Index,Title,Description\n" + text,
    ],
)
def test_a_resaved_file_gives_the_same_data(news, tokenizer, resave):
    Path("saved.csv").write_bytes(resave((news / "test.csv").read_text()).encode())
    clean = load_news(news / "test.csv", tokenizer)
    assert load_news("saved.csv", tokenizer).fingerprint == clean.fingerprint


def test_commas_in_the_text_do_not_pass_for_the_separator():
    Path("n.csv").write_text('1;"one, two, three";four\n2;five;six\n')
    assert ag_news._read_files([Path("n.csv")]) == (["one, two, three four", "five six"], [0, 1])
    assert ag_news.read_new_articles(Path("n.csv")) == ["one, two, three four", "five six"]


CELL = st.text(
    st.characters(codec="utf-8", exclude_categories=["Cc", "Cf"]) | st.sampled_from('",\n')
)


@given(
    st.lists(
        st.tuples(st.sampled_from("1234"), CELL, CELL.filter(str.strip)), min_size=1, max_size=4
    )
)
def test_any_text_survives_the_reader(rows):
    with Path("any.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    read, _ = row_reader.headerless_rows([Path("any.csv")], range(3, 4), "")
    assert [row.cells for row in read] == [[cell.strip() for cell in row] for row in rows]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1,a,b\n7,a,b\n", "row 2: the class must be 1, 2, 3 or 4"),
        (b"1,a,b\n\n,a,b\n", "row 3: the class must be"),
        (b"1,a,b\n2,a,b,c\n", "row 2: expected 3 columns"),
        (b"1,a,b,,d\n2,a,b\n", "3 columns"),
        (b"1,a\n", "row 1: expected 3 columns"),
        (b"1,caf\x81\xe9,b\n", "not text in UTF-8"),
        (b'1,a,"b\n2,c,d\n', "quotes are broken"),
        (b"", "no rows"),
        (b"\n\n", "no rows"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tokenizer, content, message):
    Path("bad.csv").write_bytes(content)
    with pytest.raises(BadInputError, match=f"bad.csv.*{message}"):
        load_news("bad.csv", tokenizer)


def test_an_oversized_file_is_refused_unread(tokenizer):
    with Path("huge.csv").open("wb") as file:
        file.truncate(locations.MAX_FILE_BYTES + 1)
    with pytest.raises(BadInputError, match="limit of 2 GiB"):
        load_news("huge.csv", tokenizer)


def test_texts_are_tokenised_once_and_again_after_an_edit(news, tokenizer, monkeypatch):
    first = load_news(news, tokenizer)
    shutil.copytree(news, "moved")
    with monkeypatch.context() as patch:
        patch.setattr(cache, "read_corpus", None)
        assert load_news("moved", tokenizer).fingerprint == first.fingerprint
    with Path("moved/test.csv").open("a") as file:
        file.write("1,the,treaty\n")
    assert len(load_news("moved", tokenizer).test) == len(first.test) + 1


def test_the_hubs_columns_give_the_same_data_as_the_files(news, tokenizer, monkeypatch):
    import datasets

    def hub(name, subset):
        assert name == "fancyzhx/ag_news"
        files = {split: ag_news._read_files([news / f"{split}.csv"]) for split in ("train", "test")}
        return {
            s: datasets.Dataset.from_dict({"text": t, "label": y}) for s, (t, y) in files.items()
        }

    monkeypatch.setattr(datasets, "load_dataset", hub)
    assert load_news("null", tokenizer).fingerprint == load_news(news, tokenizer).fingerprint
