"""Names, statistics and scores under secure aggregation, and sites that fall silent in it."""

import json
from pathlib import Path

import numpy as np
import pytest
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from guarded import TABLE, GuardedGrid, add_lines, audit_of, federation, write_table
from helpers import metrics_of, run_on
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from conf.errors import BadInputError, RunFailedError
from conf.schema import Faults
from server_app.nodes.simulated_faults import draw_faults
from strategies.transport import fixed_point, sketch
from task.data.agreement import agree
from task.data.names import entries_of, with_names, without_names
from task.data.signature import Column, Signature, sort_classes
from undrift.engines.local import FIRST_NODE_ID, LocalGrid, simulated_nodes

MASKED = "privacy.secure_aggregation=true"


def union_of(sets):
    width = sketch.LEAST_WIDTH
    while True:
        sums = np.sum([sketch.sketch_of(texts, width) for texts in sets], 0)
        if (holders := sketch.read_sketch(sums)) is not None:
            return holders, width
        width = sketch.next_width(sums)


@given(
    st.lists(
        st.sets(st.text("aé ", max_size=30).map("{}.".format), max_size=9), min_size=1, max_size=5
    )
)
def test_the_sum_of_sketches_gives_the_union_and_how_many_have_each(sets):
    assert union_of(sets)[0] == {t: sum(t in s for s in sets) for t in set().union(*sets)}


def test_the_sum_is_the_same_whoever_has_what_and_a_full_table_is_widened():
    names = [f"name {n}" for n in range(900)]
    first, second = (
        sum(sketch.sketch_of(part, 128) for part in parts)
        for parts in ([names[:1], names[1:]], [names[::2], names[1::2]])
    )
    assert (first == second).all()
    assert sketch.read_sketch(first) is None
    assert union_of([names, names[:5]]) == ({n: 1 + (n in names[:5]) for n in names}, 452)


SPELLINGS = st.sets(st.sampled_from(["1", "01", "1.0", "yes", "no", "0", "2", "a"]), min_size=1)


@given(st.lists(st.tuples(SPELLINGS, SPELLINGS), min_size=1, max_size=4), st.booleans())
def test_the_union_gives_the_names_that_the_sites_would_agree_in_the_clear(held, has_event):
    sites = {
        str(n): Signature(
            classes=["not x", "m"] if has_event else sort_classes(labels), shape=[]
        ).with_columns([Column(name="c", count=1, categories=sorted(names))])
        for n, (labels, names) in enumerate(held)
    }
    bare = agree({who: without_names(site) for who, site in sites.items()})
    holders = union_of([entries_of(site) for site in sites.values()])[0]
    assert with_names(bare, holders, len(sites)) == agree(sites)


@pytest.mark.parametrize("clients", [3, 9, 5000])
def test_squares_of_any_size_and_counts_are_summed_without_loss(clients):
    spans = {"n": fixed_point.COUNTS, "x": fixed_point.SQUARES}
    packing = fixed_point.Packing(fixed_point.limb_range(clients), spans.get)
    answer = {"n": np.array([[0, 2.0**28 - 1]]), "x": np.array([1e-80, -0.1, 1e85])}
    vector = packing.vector(answer)
    assert np.abs(vector).max() < packing.base
    total = packing.arrays(2 * vector, {"n": (1, 2), "x": (3,)})
    assert all((total[name] == 2 * answer[name]).all() for name in answer)


def test_guarded_sites_scale_weigh_score_and_stop_as_in_the_clear():
    deployment = federation([*"abc"], "policy.secure_aggregation = true")
    with Path("data/b.csv").open("a") as file:
        file.write("nobody,,attic,gone\n" * 8)
    settings = f"{TABLE} local.class_weights=balanced early_stopping.patience=1 local.lr=2 rounds=9"
    masked = run_on(f"{settings} {MASKED} out=masked", GuardedGrid(deployment))
    plain = run_on(f"{settings} task.sites=data out=plain", LocalGrid(simulated_nodes(3)))
    assert (masked["reason"], masked["rounds"]) == (plain["reason"], plain["rounds"])
    assert "stalled" in masked["reason"]
    for key in ("val_loss", "test_loss", "test_auroc", "test_f1", "personal_accuracy"):
        assert masked[key] == pytest.approx(plain[key], abs=1e-4)
    assert masked["constant"]["test_f1"] == pytest.approx(plain["constant"]["test_f1"])
    assert (masked["left_out"]["auroc"], plain["left_out"]["auroc"]) == (["?"], ["b"])
    hidden, clear = (json.loads(Path(f, "partition.json").read_text()) for f in ("masked", "plain"))
    assert hidden["signature"]["classes"] == ["gone", "ill", "well"]
    for first, second in zip(*(r["signature"]["columns"] for r in (hidden, clear)), strict=True):
        assert first == second | {k: pytest.approx(second[k], rel=1e-14) for k in ("mean", "sd")}
    assert hidden["label_counts"] == [[sum(own)] for own in clear["label_counts"]]
    assert hidden["pooled_counts"] == clear["pooled_counts"]

    assert masked["sites"] == {}
    [own] = deployment.site(1).glob("state/*/clients/1/scores.json")
    kept = json.loads(own.read_text())["test_brier"]
    assert kept == pytest.approx(plain["sites"]["b"]["test_brier"], abs=1e-4)
    kinds = ("names", "statistics", "update", "scores")
    assert {entry["sent"] for entry in audit_of(deployment.site(1))} == {
        *("columns and row counts", "nothing", "masking keys", "findings"),
        *(f"{kind}, masked" for kind in kinds),
    }
    add_lines(deployment.site(1), "policy.min_rows = 70")  # so it sits out, and two cannot mask
    with pytest.raises(BadInputError, match="needs 3 replies"):
        run_on(f"{settings} {MASKED}", GuardedGrid(deployment))


def three_files():
    for seed, name in enumerate("abc"):
        write_table(f"data/{name}.csv", seed)
    return LocalGrid(simulated_nodes(3))


def test_simulated_sites_give_their_own_models_mean_and_list_their_scores():
    settings = f"{TABLE} task.sites=data task.label=dose task.target=number rounds=1"
    settings += " personal.finetune=true"
    plain, masked = (run_on(f"{settings} {more}", three_files()) for more in ("", MASKED))
    assert masked["personal_rmse"] == pytest.approx(plain["personal_rmse"], abs=1e-4)
    assert masked["sites"] == {n: pytest.approx(s, abs=1e-4) for n, s in plain["sites"].items()}
    assert "personal_worst_tenth" not in masked


def test_an_event_that_no_site_has_and_too_few_sites_are_refused():
    settings = f"{TABLE} {MASKED} task.sites=data"
    with pytest.raises(BadInputError, match=r"task\.positive=sick occurs in no site"):
        run_on(f"{settings} task.positive=[ill,sick]", three_files())
    Path("data/c.csv").unlink()
    with pytest.raises(BadInputError, match="needs 3 replies"):
        run_on(settings, LocalGrid(simulated_nodes(2)))


class Silencing(LocalGrid):
    """Its first node answers nothing of an exchange from `stage` on, after `spared` exchanges."""

    def __init__(self, clients, stage, spared=0):
        super().__init__(simulated_nodes(clients))
        self.stage, self.spared, self.is_silent, self.seen = stage, spared, False, []

    def send_and_receive(self, messages, *, timeout=None):
        stage = messages[0].content.config_records.get(RECORD_KEY_CONFIGS, {}).get(Key.STAGE)
        self.seen += [stage] if stage else []
        self.is_silent |= self.seen.count(self.stage) > self.spared
        heard = [m for m in messages if m.metadata.dst_node_id != FIRST_NODE_ID]
        return super().send_and_receive(heard if self.is_silent and stage else messages)


def test_a_round_goes_on_without_a_site_that_falls_silent_at_any_stage():
    weights = []
    for stage in Stage.all():
        settings = f"task=regression task.sites=4 rounds=1 {MASKED} out={stage}"
        run_on(settings, Silencing(4, stage))
        assert metrics_of(stage)[0]["clients"] == [0, 1, 2, 3][stage != Stage.UNMASK :]
        weights.append(load_file(f"{stage}/model.safetensors")["weight"].tolist())
    assert weights[0] == weights[1] == weights[2] != weights[3]


@pytest.mark.parametrize("stage", Stage.all()[:3])
def test_a_sum_of_two_is_never_unmasked(stage):
    with pytest.raises(RunFailedError, match=r"too few clients stayed.*client 0: no reply"):
        run_on(f"task=regression task.sites=3 rounds=1 {MASKED}", grid := Silencing(3, stage))
    assert Stage.UNMASK not in grid.seen


def test_scores_that_lack_a_site_are_never_unmasked(caplog):
    write_table("data/d.csv", 3), three_files()
    grid = Silencing(4, Stage.COLLECT_MASKED_VECTORS, spared=4)  # names, statistics twice, update
    summary = run_on(f"{TABLE} task.sites=data rounds=1 {MASKED}", grid)
    assert (summary["status"], summary["test_accuracy"]) == ("completed", None)
    assert grid.seen.count(Stage.UNMASK) == 4
    assert "Round 1 has no scores" in caplog.text


def test_simulated_dropouts_strike_in_every_stage_before_the_sum_is_fixed():
    faults = Faults.model_construct(dropout=0.5, stragglers=0.0, keep_stragglers=False)
    trouble = draw_faults(faults, 0, 1, range(40))
    assert (trouble.stages.keys(), {*trouble.stages.values()}) == (trouble.lost.keys(), {0, 1, 2})
