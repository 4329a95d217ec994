"""Data that are read in blocks, through mapped files, are those that are read at once."""

import gzip
import mmap
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from PIL import Image

from conf.compose import compose
from task import mapped
from task.data import features
from task.loading.pooling import load_all
from task.readers.tables import decoding, delimited, grids


def patients(rows=300):
    random = np.random.default_rng(0)
    table = pandas.DataFrame(
        {
            "age": random.integers(20, 90, rows),
            "dose": np.where(random.random(rows) < 0.1, np.nan, random.normal(size=rows).round(3)),
            "crp": [
                f"{value} mg" if value else "<1 mg" for value in random.integers(30, size=rows)
            ],
            "ward": random.choice(
                ["Zürich, east", "west", None, *"abcdefghijklmnopqrstuvwxyz"], rows
            ),
            "label": random.choice(["ill", "well", None], rows, p=[0.5, 0.45, 0.05]),
        }
    )
    return pandas.concat([table, table[:40]])  # with copies


def write_images(_):
    for number in range(60):
        (folder := Path("t", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (number % 50, 0, 0)).save(folder / f"{number}.png")


def write_sites(table):
    Path("t").mkdir()
    table[::2].to_csv("t/a.csv", index=False)
    table[1::2].to_csv("t/b.csv", index=False)


def write_padded(table):
    text = table.to_csv(index=False, sep=";", decimal=",").replace("\n", ";\n", 9) + "(340 rows)"
    Path("t.csv.gz").write_bytes(gzip.compress(text.encode("utf-16")))


CASES = {
    "task=table task.path=t.csv": lambda table: table.to_csv("t.csv", index=False),
    "task=table task.path=t.csv.gz": write_padded,
    "task=table task.path=t.parquet": lambda table: table.to_parquet("t.parquet", index=False),
    "task=table task.sites=t": write_sites,
    "task=image task.path=t task.size=8": write_images,
}


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(getattr(array, "obj", array), mmap.mmap)


@pytest.mark.parametrize("words", CASES)
@pytest.mark.parametrize("dense_cells", [10**6, 100])
def test_blocks_give_the_same_data(words, dense_cells, monkeypatch):
    CASES[words](patients())
    monkeypatch.setattr(features, "DENSE_CELLS", dense_cells)
    settings = compose(words.split()).data
    whole = load_all(settings)
    monkeypatch.setenv("UNDRIFT_CACHE", "another")
    for module, name, size in [
        (mapped, "BLOCK_BYTES", 500),
        (mapped, "LARGE_BYTES", 1000),
        (delimited, "BLOCK_BYTES", 400),
        (decoding, "PIECE_BYTES", 301),
        (grids, "CHUNK_CELLS", 100),
    ]:
        monkeypatch.setattr(module, name, size)
    parted = load_all(settings)
    assert is_mapped(getattr(parted.train.inputs, "values", parted.train.inputs))
    assert (parted.fingerprint, parted.raw.notes) == (whole.fingerprint, whole.raw.notes)
    for one, other in ((parted.train, whole.train), (parted.test, whole.test)):
        np.testing.assert_allclose(one.take().inputs, other.take().inputs, atol=1e-6)
        np.testing.assert_array_equal(one.labels, other.labels)


@pytest.mark.parametrize(
    ("target", "allocate"),
    [
        ("task.loading.data.load_corpus", lambda *_: np.ones(2**58, np.uint8)),
        ("task.training.trainer.Trainer.train", lambda *_, **__: torch.ones(2**58)),
    ],
)
def test_running_out_of_memory_gives_one_message(cli, monkeypatch, target, allocate):
    monkeypatch.setattr(target, allocate)
    status, printed = cli("run", "rounds=1", "clients=1")
    assert (status, "out of memory" in printed, "Traceback" in printed) == (1, True, False)
