import json
import re
from pathlib import Path

import numpy as np
import pandas
import pytest
import yaml
from guarded import GuardedGrid, audit_of, federation
from helpers import data_for, run_on
from PIL import Image

from conf.compose import compose, compose_jobs
from conf.errors import BadInputError
from conf.overrides import as_arguments
from conf.schema import Config
from conf.validation import validate
from undrift.cli import main
from undrift.engines.local import LocalGrid, simulated_nodes

SCHEMA = """\
columns:
  Dose: {min: -1, max: 2}
  ward: {categories: [B, a, d]}
labels: [well, ill, lost]
"""
TABLE = "task=table task.label=outcome model=linear task.schema=schema.yaml"


def write(rows, schema=SCHEMA, header="dose,ward,outcome,other"):
    Path("schema.yaml").write_text(schema, "utf-8")
    Path("data").mkdir(exist_ok=True)
    others = [re.sub(r"^[\d.-]*", "0.125", row) for row in rows]  # as copies are not scored
    for split, lines in (("train", rows), ("test", others)):
        Path(f"data/{split}.csv").write_text("\n".join([header, *lines]) + "\n", "utf-8")
    return [*TABLE.split(), "task.path=data", "task.validation=0"]


def test_rows_are_fitted_to_the_schema():
    rows = ["0.5,a,ill,x", "9,b,Well,x", "0,a,rare,x", "-9,z,well,x", ",,ill,x"]
    data = data_for(*write(rows))
    end = 3**0.5
    expected = [[0, 0, 1, 0], [end, 1, 0, 0], [-end, *[1 / 3] * 3], [0, *[1 / 3] * 3]]
    np.testing.assert_allclose(data.train.take().inputs, expected, rtol=1e-6)
    assert data.train.labels.tolist() == data.test.labels.tolist() == [1, 0, 0, 1]
    notes = " ".join(data.raw.notes)
    for told in ("2 numbers outside", "such as 'z'", "2 rows whose label", "not used: other"):
        assert told in notes
    assert data.signature == data_for(*write(["1.25,d,lost,y"])).signature


def test_a_numeric_label_is_clipped_only_in_training():
    schema = (
        "columns: {dose: {min: 0, max: 200, unit: '%'}}\nlabels: {min: 0, max: 10, mean: 4, sd: 2}"
    )
    data = data_for(*write(["100%,a,6,x", "50%,a,20,x"], schema), "task.target=number")
    assert data.train.labels.ravel().tolist() == [1, 3]
    assert data.test.labels.ravel().tolist() == [1, 8]
    np.testing.assert_allclose(data.train.inputs.ravel(), [0, -(0.75**0.5)], rtol=1e-6)


def test_label_sets_and_events():
    data = data_for(*write(["0,a,ill;rare,x", "0,a,lost;well,x"]), "task.target=labels")
    assert data.signature.classes == ["well", "ill", "lost"]
    assert data.train.labels.tolist() == [[0, 1, 0], [1, 0, 1]]
    settings = write(["0,a,ill,x", "0,a,rare,x", "0,a,well,x"])
    assert data_for(*settings, "task.positive=[ill,lost]").train.labels.tolist() == [1, 0]
    with pytest.raises(BadInputError, match=r"task\.positive=rare is not among"):
        data_for(*settings, "task.positive=rare")


def test_images_take_their_labels_from_it():
    for label, shade in (("cat", 10), ("dog", 20), ("axolotl", 30)):
        Path("pets", label).mkdir(parents=True)
        for n in range(5):
            Image.new("L", (4, 4), shade).save(f"pets/{label}/{n}.png")
    data = data_for("task=image", "task.path=pets", "task.schema={labels: [dog, cat, fish]}")
    assert data.signature.classes == ["dog", "cat", "fish"]
    assert len(data.train) + len(data.validation) + len(data.test) == 10
    train = data.train.take()
    assert train.inputs[:, 0, 0, 0].tolist() == [(20, 10)[label] for label in train.labels]


def test_texts_take_their_labels_from_it(tokenizer):
    settings = write(["0,a,ill,goal", "0,a,rare,bank bank", "0,a,well,chip orbit robot"])[1:]
    settings = ["task=text", "task.text=other", f"task.tokenizer={tokenizer}", *settings]
    settings.remove("model=linear")
    with pytest.raises(BadInputError, match="columns, which are for task=table"):
        data_for(*settings)
    train = data_for(*settings, "task.schema={labels: [well, ill]}").train
    assert (train.lengths().tolist(), train.labels.tolist()) == ([1, 3], [1, 0])


def test_the_config_holds_the_content_as_it_is_typed():
    names = ["no", "007", "${oc.env:HOME}", "é \\ 😀"]
    text = "columns: {2024: {categories: [no, 007, '${oc.env:HOME}', é \\ 😀]}}\n"
    Path("schema.yaml").write_text(text, "utf-16")
    config = compose(TABLE.split())
    assert config.task.public.columns["2024"].categories == names
    again = as_arguments({"task": "table", "task.schema": config.model_dump()["task"]["schema"]})
    assert compose(again).task.public == config.task.public
    given = {"task": "table", "task.schema": {"labels": [0, 1]}}
    assert compose_jobs([given])[0][1].task.label_facts.categories == ["0", "1"]
    sent = config.model_dump()
    sent["task"]["schema"] = "schema.yaml"
    with pytest.raises(BadInputError, match="not a path"):
        validate(Config, sent)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("", "should hold keys and values"),
        ("columns: [a", "is not YAML"),
        ("colums: {}", "colums is not a known key"),
        ("columns: {dose: [a, b]}", "columns.dose should hold keys and values"),
        ("columns: {dose: {min: 1}}", "columns.dose needs both min and max"),
        ("columns: {dose: {min: 1, max: 1}}", "below its max"),
        ("columns: {dose: {min: 0, max: nan}}", "columns.dose.max should be"),
        ("columns: {dose: {min: 0, max: 1, mean: 2}}", "mean outside"),
        ("columns: {dose: {min: 0, categories: [a]}}", "takes no min"),
        ("columns: {ward: {categories: [a, A]}}", "has 'A' twice"),
        ("labels: [a]\nlabels: [b]", "has 'labels' twice"),
        ("labels: [ill, well]", "lists no feature"),
        ("columns: {dose: {min: 0, max: 1}}", "needs the values of 'outcome'"),
        ("columns: {dose: {min: 0, max: 1}}\nlabels: [x, y]", "no row has any"),
        ("columns: {does: {min: 0, max: 1}}\nlabels: [ill]", "no column 'does'"),
    ],
)
def test_a_faulty_schema_is_named(schema, message):
    with pytest.raises(BadInputError, match=message):
        data_for(*write(["0,a,ill,x"], schema))


def test_sites_need_no_file_and_train_as_their_simulation():
    deployment = federation(["a", "b", "c"])
    Path("schema.yaml").write_text(SCHEMA)
    settings = f"{TABLE} rounds=1 local.class_weights=balanced"
    deployed = run_on(f"{settings} out=real", GuardedGrid(deployment))
    run_on(f"{settings} task.sites=data out=sim", LocalGrid(simulated_nodes(3)))
    Path("schema.yaml").unlink()
    signatures = [
        json.loads(Path(f, "model.json").read_text())["signature"] for f in ("real", "sim")
    ]
    assert signatures[0] == signatures[1]
    assert [(c["mean"], c["count"]) for c in signatures[0]["columns"]] == [(0.5, 0), (0, 0)]
    assert (
        deployed["weights_sha256"]
        == run_on("resume=sim", LocalGrid(simulated_nodes(3)))["weights_sha256"]
    )
    assert "lost" in audit_of(deployment.site(0))[0]["settings"]["task"]["schema"]


def test_onnx_clips_as_predict_does(capsys):
    runtime = pytest.importorskip("onnxruntime")
    rows = [f"{n / 10},{'ab'[n % 2]},{('ill', 'well')[n > 8]},x" for n in range(20)]
    run_on(" ".join([*write(rows), "rounds=1 clients=2 partition=iid out=run"]))
    Path("schema.yaml").unlink()
    new = pandas.DataFrame({"Dose": [2, 50, -7, np.nan], "ward": ["a", "A", "z", "b"]})
    new.to_csv("new.csv", index=False)
    assert main(["export", "run", "model.onnx"]) == 0
    capsys.readouterr()
    assert main(["predict", "run", "new.csv", "--probabilities"]) == 0
    lines = capsys.readouterr().out.splitlines()[1:]
    chances = [[*map(float, line.split(",")[2:-1])] for line in lines]
    inputs = {"Dose": new.Dose.to_numpy(np.float32), "ward": new.ward.to_numpy(object)}
    [exported] = runtime.InferenceSession("model.onnx").run(None, inputs)
    assert chances[0] == chances[1]
    np.testing.assert_allclose(exported, chances, atol=2e-6)


@pytest.mark.parametrize("seed", range(4))
def test_a_draft_covers_its_file(seed, capsys):
    random = np.random.default_rng(seed)
    doses = random.normal(random.normal(0, 10.0**seed), 10.0 ** random.integers(-4, 5), 30)
    rows = [f"{dose},{('no', 'on')[n % 2]},{n % 3},7" for n, dose in enumerate(doses)]
    settings = write(rows)
    Path("data/test.csv").write_text(f"dose,ward,outcome,other\n{doses.mean()},no,0,7\n")
    assert main(["schema", *(s for s in settings if "schema" not in s)]) == 0
    Path("schema.yaml").write_text(drafted := capsys.readouterr().out)
    data = data_for(*settings)
    assert not data.raw.notes
    assert yaml.safe_load(drafted)["labels"] == data.signature.classes == ["0", "1", "2"]
    scaled = data.train.inputs[:, 0]
    assert (scaled.mean(), scaled.std()) == pytest.approx((0, 1), abs=0.02)
