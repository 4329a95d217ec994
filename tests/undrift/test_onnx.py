"""ONNX Runtime alone gives what `undrift predict` gives."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from helpers import run_on
from PIL import Image
from torch import nn

import undrift
from task.data.spellings import Spellings
from task.readers.tables.categories import names
from undrift.export import onnx_inputs

TRAINED = {
    "Age (y)": [20, 35, "", 50, 61],
    "dose": [1.5, 2.25, 3, -9],
    "ward": ["a, east", "Zürich", "b (old)"],
    "flag": ["TRUE", "FALSE"],
    "zip": ["06000", "75001", "2.5"],
}
NEW = {
    "Age (y)": np.float32([30, np.nan, 90, 20]),
    "dose": np.float32([-9, 2, np.nan, 0.5]),
    "ward": np.array([" A,  EAST", "ZU\u0308RICH", "b (old)", "new"], object),
    "flag": np.array(["1", "false", "", "No"], object),
    "zip": np.array(["6000", "75001.0", "2,5", "?"], object),
}
TABLE = (
    "task=table task.path=t.csv task.categories=zip task.missing=[-9,?] task.indicators=dose "
    "clients=2 rounds=1 model.hidden=8 personal.epochs=1 out=r"
)


def write(name, columns):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


@pytest.fixture
def tables():
    columns = {name: [cells[n % len(cells)] for n in range(60)] for name, cells in TRAINED.items()}
    write("t.csv", columns | {"label": [10 * (n % 7 % 3) for n in range(60)]})
    write("new.csv", {name: ["" if c != c else c for c in cells] for name, cells in NEW.items()})


def exported(cli, *flags):
    assert cli("export", "r", "m.onnx", "--format", "onnx", *flags)[0] == 0
    return onnxruntime.InferenceSession("m.onnx")


def predicted(cli, source, *flags):
    cli("predict", "r", source, *flags)
    return list(csv.DictReader(io.StringIO(cli.out)))


def assert_same_classes(session, inputs, rows, tolerance=1e-5):
    [chances] = session.run(["probabilities"], inputs)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert [classes[best] for best in chances.argmax(1)] == [row["label"] for row in rows]
    assert chances.max(1) == pytest.approx(
        [float(row["probability"]) for row in rows], abs=tolerance
    )
    assert chances.sum(1) == pytest.approx(1)


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ("", []),
        ("strategy=fedhb_mixture", []),
        ("strategy=fedprism strategy.clusters=2", ["--client", "1"]),
        ("strategy=fedprism strategy.clusters=2 strategy.mix=logits", ["--client", "1"]),
    ],
)
def test_raw_columns_give_the_same_probabilities(cli, tables, settings, flags):
    run_on(f"{TABLE} {settings}")
    session = exported(cli, *flags)
    kinds = {given.name: (given.type, given.shape) for given in session.get_inputs()}
    assert kinds == {
        name: ("tensor(string)" if cells.dtype == object else "tensor(float)", ["rows"])
        for name, cells in NEW.items()
    }
    assert_same_classes(session, NEW, predicted(cli, "new.csv", *flags))


def test_a_number_is_predicted_in_the_datas_units_and_no_file_is_overwritten(cli, tables):
    run_on(f"{TABLE} task.target=number")
    [numbers] = exported(cli).run(["prediction"], NEW)
    expected = [float(row["prediction"]) for row in predicted(cli, "new.csv")]
    assert numbers.tolist() == pytest.approx(expected, rel=1e-5)
    assert "already exists" in cli("export", "r", "m.onnx", "--format", "onnx")[1]


@pytest.mark.parametrize(
    "categories", [["06000", "6000", "-0.5"], ["0", "1"], ["f", "m", "a b", "a  b", "maße"]]
)
def test_a_cell_finds_the_category_that_a_reader_finds(categories):

    cells = ["6000", "06000.0", "006000", "-0,50", "Yes", "F", "0", "A B", "a   b", "MASSE", ""]
    known = Spellings(categories)
    found = [known.find(name.lower()) for name in names(pa.array(cells)).to_pylist()]
    for code, pattern in enumerate(onnx_inputs._patterns(categories)):
        matches = pc.match_substring_regex(pa.array(cells), f"^(?:{pattern})$").to_pylist()
        assert matches == [place == code for place in found]


@pytest.mark.parametrize("settings", ["model=lenet model.norm=batch", "model=mlp task.channels=1"])
def test_pictures_of_any_size_give_the_same_probabilities(cli, pictures, settings):
    run_on(f"task=image task.path={pictures} task.size=20 {settings} clients=1 rounds=1 out=r")
    session, files = exported(cli), sorted((pictures / "red").iterdir())[:12:4]
    Image.open(files[0]).convert("L").resize((9, 50)).save("grey.png")
    for file in (*files, Path("grey.png")):
        pixels = np.atleast_3d(np.asarray(Image.open(file)))[None]
        assert_same_classes(session, {"image": pixels}, predicted(cli, file), 1e-3)


class Branching(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs if len(inputs) == 2 else -inputs)


def test_a_users_model_is_exported_unless_tracing_changes_it(cli):
    own = "task._target_=own_code.two_classes clients=1 rounds=1"
    run_on(f"{own} model._target_=own_code.Shaped +model.style=one_logit out=r")
    np.save("new.npy", inputs := np.float32([[1, 2, 3], [0, -4, 1], [0, 0, 0]]))
    assert_same_classes(exported(cli), {"inputs": inputs}, predicted(cli, "new.npy"))

    run_on(f"{own} model._target_=test_onnx.Branching out=odd")
    status, printed = cli("export", "odd", "odd.onnx", "--format", "onnx")
    assert (status, "answers another wrongly" in printed) == (2, True)
    assert not Path("odd.onnx").exists()


def test_texts_and_a_target_with_no_answer_are_refused(cli, news, tokenizer, tables):
    run_on(f"task=ag_news task.path={news} task.tokenizer={tokenizer} model=bag rounds=0 out=text")
    assert "has no tokenizer" in cli("export", "text", "m.onnx", "--format", "onnx")[1]
    run_on(f"{TABLE} task.target=test_onnx.Doubled")
    status, printed = cli("export", "r", "m.onnx", "--format", "onnx")
    assert (status, "Objective.answer" in printed) == (2, True)


class Doubled(undrift.Numbers):
    def columns(self, outputs):
        return {"twice": 2 * outputs[:, 0]}
