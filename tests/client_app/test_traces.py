"""Plant values in one row, and search every message and every file that others get for them."""

import json
import zlib
from pathlib import Path

import numpy as np
import pandas
import pytest
from flwr.common.serde import message_to_proto
from guarded import TABLE, GuardedGrid, federation, write_table
from helpers import run_on
from safetensors.numpy import load_file

from conf.errors import BadInputError
from task.data.signature import Signature
from task.loading.suppression import without_moments
from undrift.engines.local import LocalGrid, simulated_nodes

NAMES = ["rare_disease", "leper_colony"]
SCHEMA = "columns: {dose: {min: -3, max: 5}, ward: {categories: [a, b, c]}}\nlabels: [ill, well]"
NOISE, MASKED = "privacy.noise=1 privacy.min_signal=0", "privacy.secure_aggregation=true"
SLOW = pytest.mark.slow


class Tapped(GuardedGrid):
    def __init__(self, deployment):
        super().__init__(deployment)
        self.down, self.up = [], []

    def deliver(self, message):
        self.down.append(message_to_proto(message).SerializeToString())
        reply = super().deliver(message)
        self.up.append(message_to_proto(reply).SerializeToString())
        for record in reply.content.config_records.values() if reply.has_content() else ():
            self.up += [zlib.decompress(v) for k, v in record.items() if k == "undrift.answer"]
        return reply


def plant(path):
    """Put a rare label and a rare category in a training row. Return the figures of its column."""
    Path("schema.yaml").write_text(SCHEMA)
    folder, table = Path(path).with_suffix(""), pandas.read_csv(path)
    folder.mkdir()
    table[:20].to_csv(folder / "test.csv", index=False)
    table.loc[30, ["outcome", "ward"]], table.loc[31, "dose"] = NAMES, 7654.321
    table[20:].to_csv(folder / "train.csv", index=False)
    Path(path).unlink()
    doses = table.dose[20:]
    return [7654.321, doses.sum(), doses.mean(), doses.std(ddof=0), (doses**2).sum()]


def traces(contents, figures):
    """A figure may be text, or the leading six bytes of a float64."""
    marks = {name: name.encode() for name in NAMES}
    marks |= {f"{x} as text": str(x)[:7].encode() for x in figures}
    marks |= {f"{x} as bytes": np.float64(x).tobytes()[2:] for x in figures}
    return {what for what, mark in marks.items() for content in contents if mark in content}


def files_in(*folders):
    return [path.read_bytes() for f in folders for path in Path(f).rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("settings", "in_replies", "elsewhere"),
    [
        ("", True, True),  # so the search does find them
        (f"{NOISE} task.schema=schema.yaml", False, False),
        ("privacy.unit=record privacy.noise=1 task.schema=schema.yaml", False, False),
        ("privacy.epsilon=8 privacy.min_signal=0 task.standardize=false", False, False),
        pytest.param(f"{NOISE} {MASKED} task.standardize=false", False, False, marks=SLOW),
        pytest.param(f"{MASKED} task.schema=schema.yaml", False, False, marks=SLOW),
        (MASKED, False, True),  # the names are in the model, but not whose they are
    ],
)
def test_what_of_a_planted_row_leaves_a_site_that_withholds_nothing(
    settings, in_replies, elsewhere
):
    deployment = federation([*"abc"], "policy.min_rows = 1")
    figures, config = plant("data/a.csv"), deployment.site(0) / "node.toml"
    config.write_text(config.read_text().replace("a.csv", "a"))
    grid = Tapped(deployment)
    summary = run_on(f"{TABLE} {settings} task.validation=0 rounds=1 out=r", grid)
    assert summary["status"] == "completed"
    assert "dropped" not in Path("r/metrics.jsonl").read_text()
    found = traces(grid.up, figures)
    assert (found > {*NAMES}) if in_replies else not found
    shared = [*grid.down, *files_in("r", deployment.site(1), deployment.site(2))]
    assert traces(shared, figures) == ({*NAMES} if elsewhere else set())


@pytest.mark.parametrize("settings", ["task.standardize=false", "task.schema=schema.yaml"])
def test_a_simulations_model_holds_no_figure_and_no_lone_name(settings, caplog):
    figures = plant(write_table("data/a.csv"))
    settings += f" {TABLE} {NOISE} task.path=data/a task.validation=0 clients=2 partition=iid"
    run_on(f"{settings} rounds=1 out=r")
    assert not traces([path.read_bytes() for path in Path("r").glob("model.*")], figures)
    signature = Signature(**json.loads(Path("r/model.json").read_text())["signature"])
    is_unscaled = "standardize" in settings
    assert (signature == without_moments(signature)) == is_unscaled
    for told in ("the labels and the categories of ward", "the model may learn nothing"):
        assert (told in caplog.text) == is_unscaled
    Path("whole").mkdir()
    Path("whole/privacy.key").write_bytes(Path("r/privacy.key").read_bytes())
    run_on("resume=r rounds=2"), run_on(f"{settings} rounds=2 out=whole")
    np.testing.assert_equal(*(load_file(f"{name}/model.safetensors") for name in ("r", "whole")))


def test_a_lone_label_among_several_is_left_out_and_one_that_another_site_names_is_kept():
    for name, labels in (("a", ["x;y", "x;lone", "x"]), ("b", ["x", "y", "y;x"])):
        rows = ["dose,outcome", *(f"1,{label}" for label in labels), *["2,x"] * 5]
        Path("data").mkdir(exist_ok=True)
        Path(f"data/{name}.csv").write_text("\n".join(rows))
    settings = f"task=table task.label=outcome task.target=labels task.sites=data {NOISE} rounds=1"
    settings += " policy.min_rows=1"
    with pytest.raises(BadInputError, match=r"withholds; give public ranges in task\.schema"):
        run_on(settings, LocalGrid(simulated_nodes(2)))
    run_on(f"{settings} task.standardize=false out=r", LocalGrid(simulated_nodes(2)))
    assert json.loads(Path("r/model.json").read_text())["signature"]["classes"] == ["x", "y"]


def test_large_unscaled_numbers_are_named(caplog):
    plant(write_table("data/a.csv"))
    run_on(f"{TABLE} task.path=data/a task.standardize=false rounds=0 clients=2 partition=iid")
    assert "may learn nothing from numbers as large as those of dose" in caplog.text
