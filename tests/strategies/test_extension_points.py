"""A client's own loss, parameter groups, queries and Objectives, through the public API."""

import csv
import json
import math
import sys
from pathlib import Path

import numpy as np
import own_strategies
import pytest
import torch
from flwr.compat.common import recorddict_compat as compat
from helpers import REPOSITORY, Toy, data_for, flat, metrics_of, odd_and_even_sites, run_on
from hypothesis import given
from hypothesis import strategies as st
from own_code import Awkward
from safetensors.numpy import load_file
from sklearn.linear_model import PoissonRegressor
from test_privacy import Listening
from test_trainer import SCORING, TURN, text_setup, texts
from torch import nn

import undrift
from conf.compose import compose
from conf.errors import BadInputError
from strategies.transport import fixed_point
from strategies.transport.wire import from_parameters
from task.data.examples import Examples
from task.models.groups import Group, Groups
from task.models.weights import Layout
from task.training.sgd import Correction
from task.training.trainer import Trainer
from undrift.engines.local import LocalGrid, simulated_nodes

AWKWARD = "model._target_=own_code.Awkward clients=3 rounds=2"


@pytest.fixture(autouse=True)
def _examples():
    sys.path.append(str(REPOSITORY / "examples"))


def classified(settings, model):
    inputs = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32)
    rows = Examples(inputs, np.array([0] * 8 + [1]))
    toy = Toy(f"{settings} local.batch_size=9", [rows], model)
    toy.trainer.objective = undrift.Classes("abc")
    return toy, torch.tensor(inputs), torch.tensor(rows.labels)


def stepped(model, loss):
    return (
        flat(model)
        - 0.1
        * torch.cat([g.ravel() for g in torch.autograd.grad(loss, [*model.parameters()])]).numpy()
    )


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))


def test_a_loss_of_ones_own_takes_few_lines():
    files = {"examples/fedrs.py": 15, "strategies/fedlc.py": 25, "strategies/moon.py": 40}
    for name, most in files.items():
        assert sum(map(bool, (REPOSITORY / name).read_text().split("\n"))) <= most


def test_the_example_descends_on_its_restricted_loss():
    toy, inputs, labels = classified("strategy=fedrs", network())
    model = network()
    loss = nn.functional.cross_entropy(model(inputs) * torch.tensor([1, 1, 0.5]), labels)
    np.testing.assert_allclose(toy.run(), stepped(model, loss), atol=1e-6)


@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_a_loss_is_not_bypassed_by_written_gradients(model):
    plain, neutral, calibrated = (
        run_on(f"model={model} clients=3 rounds=1 {settings}")["test_loss"]
        for settings in ("", "strategy=fedlc strategy.tau=0", "strategy=fedlc")
    )
    assert plain == pytest.approx(neutral, abs=1e-6) != pytest.approx(calibrated, abs=1e-3)


def test_a_pytorch_hook_and_a_subclassed_loss_are_not_bypassed_either():
    class Doubled(undrift.Classes):
        def loss(self, outputs, labels):
            return 2 * super().loss(outputs, labels)

    config, data, calls = compose(["model=mlp", "local.steps=1"]), data_for(), []
    trainer = Trainer.for_run(config.training, data.signature, "cpu")
    plain = trainer.train(trainer.initial, data.train, TURN, Correction()).update
    trainer.objective = Doubled(data.signature.classes)
    np.testing.assert_allclose(
        trainer.train(trainer.initial, data.train, TURN, Correction()).update, 2 * plain, atol=1e-6
    )
    trainer.model[2].register_forward_hook(lambda *_: calls.append(1))
    trainer.train(trainer.initial, data.train, TURN, Correction())
    assert calls == [1]


@pytest.mark.parametrize("name", ["bag", "gru"])
def test_a_loss_that_reads_a_whole_embedding_table_meets_no_lazy_rows(name):
    local, model = text_setup(name, "local.momentum=0.5")
    trainer = Trainer(model, local, SCORING)

    def with_decay(batch):
        assert torch.equal(model.head(batch.features), batch.outputs)
        assert not batch.frozen(trainer.initial).outputs.requires_grad
        return batch.loss + 0.05 * sum(weight.square().sum() for weight in model.parameters())

    hooked = trainer.train(trainer.initial, texts(), TURN, Correction(), loss=with_decay)
    decayed = local.model_copy(update={"weight_decay": 0.1})
    expected = trainer.train(trainer.initial, texts(), TURN, Correction(), decayed)
    np.testing.assert_allclose(hooked.update, expected.update, atol=1e-5)
    assert hooked.loss == pytest.approx(expected.loss)


def test_scaffolds_extra_pass_uses_the_clients_loss(monkeypatch):
    monkeypatch.setattr("strategies.scaffold.ScaffoldClient.loss", lambda _, batch: 2 * batch.loss)
    toy, inputs, labels = classified("strategy=scaffold strategy.option=1", network())
    toy.run()
    model = network()
    step = stepped(model, nn.functional.cross_entropy(model(inputs), labels)) - flat(model)
    np.testing.assert_allclose(toy.variate(0), -20 * step, atol=1e-5)


def test_the_example_conforms():
    assert undrift.check_conformance("fedrs") is None


def test_groups_by_kind_and_by_pattern():
    layout = Layout(Awkward(4, 3))
    found = {
        name: Group.named(layout, name).names for name in ("head", "norm", "buffers", "6", "*.bias")
    }
    statistics = {"0.running_mean", "0.running_var", "0.num_batches_tracked"}
    assert found == {
        "head": {"7.weight", "7.bias"},
        "norm": {"0.weight", "0.bias", *statistics},
        "buffers": statistics,
        "6": {"4.weight", "6.bias"},  # tied
        "*.bias": {f"{n}.bias" for n in (0, 1, 4, 6, 7)},
    }
    assert (
        Groups.of(layout, {"body": "kept", "0": "shared"}).shared.names
        == found["head"] | found["norm"]
    )
    with pytest.raises(undrift.BadInputError, match="matches none"):
        Group.named(layout, "haed")


@pytest.mark.parametrize(
    ("settings", "up", "down"),
    [
        ("local.own_buffers=true", 0, 0),
        ("strategy._target_=own_strategies.KeptNorms", 128 + 10, 128),
    ],
)
def test_a_kept_group_never_travels(settings, up, down):
    class Overhearing(Listening):
        def push_messages(self, messages):
            sent.extend(
                compat.recorddict_to_fitins(m.content, True)
                for m in messages
                if "fitins.config" in m.content
            )
            return super().push_messages(messages)

    sent, size = [], len(Layout(Awkward(64, 10)).read().trainable)
    summary = run_on(f"{AWKWARD} {settings} out=r", grid := Overhearing(simulated_nodes(3)))
    replies = [compat.recorddict_to_fitres(c, True) for c in grid.heard if "fitres.parameters" in c]
    for messages, name, fewer in ((replies, "update", up), (sent, "trainable", down)):
        shapes = [
            {n: a.size for n, a in from_parameters(m.parameters).items() if a.size > 1}
            for m in messages
        ]
        assert shapes == [{name: size - fewer}] * 6
    assert not load_file("r/model.safetensors")["0.running_mean"].any()
    assert summary["test_accuracy"] > 0.3  # each client's rows, under its own statistics


def test_a_client_picks_its_cluster_with_its_own_buffers(monkeypatch):
    seen, mean_loss = set(), Trainer.mean_loss

    def recorded(trainer, weights, examples):
        seen.add(np.array_equal(weights.buffers, trainer.initial.buffers))
        return mean_loss(trainer, weights, examples)

    monkeypatch.setattr(Trainer, "mean_loss", recorded)
    run_on(f"{AWKWARD} local.own_buffers=true local.steps=2 strategy=ifca")
    assert seen == {True, False}  # the initial ones only until it has trained


@pytest.mark.parametrize("strategy", ["ssf", "fedsub", "fedclust", "fedhb_mixture"])
def test_kept_buffers_go_with_updates_of_another_size(strategy):
    summary = run_on(f"{AWKWARD} local.own_buffers=true local.steps=2 strategy={strategy}")
    assert (summary["status"], summary["rounds"]) == ("completed", 2)


def test_kept_buffers_go_with_privacy_and_the_global_model_says_what_it_lacks(cli):
    run_on(f"{AWKWARD} local.own_buffers=true privacy.noise=0.1 out=r")
    np.savetxt("new.csv", np.zeros((1, 64)), "%d", ",")
    for command in (["predict", "r", "new.csv"], ["export", "r", "m.onnx"]):
        status, printed = cli(*command)
        assert (status, "the clients kept 0.num_batches_tracked" in printed) == (2, True)
    assert "kept" not in cli("predict", "r", "new.csv", "--client", 1)[1]


@pytest.mark.parametrize("own_step", [None, lambda step: step.descend(step.gradient() + 1)])
@pytest.mark.parametrize("optimiser", ["local.momentum=0.5", "local.optimizer=adamw"])
def test_a_frozen_group_stays_as_it_is_with_its_statistics(optimiser, own_step):
    local, data = compose([optimiser, "local.weight_decay=0.1", "local.steps=2"]).local, data_for()
    trainer = Trainer(Awkward(64, 10), local, undrift.Classes(data.signature.classes))
    body, head = (Group.named(trainer.layout, name) for name in ("body", "head"))
    end = trainer.train(
        trainer.initial, data.train, TURN, Correction(step=own_step), frozen=body
    ).weights
    assert body.of(end).sha256() == body.of(trainer.initial).sha256()
    assert (head.take(end.trainable) != head.take(trainer.initial.trainable)).all()


@pytest.mark.slow
def test_groups_conform_with_a_codec():
    settings = {"model._target_": "own_code.Awkward", "codec": "topk"}
    assert undrift.check_conformance(own_strategies.KeptNorms, settings) is None


def class_means():
    train = data_for().train.take()
    return np.array([train.inputs[train.labels == label].mean(0) for label in range(10)])


@pytest.mark.parametrize(
    "settings", ["clients=7 fraction=0.3", "clients=3 privacy.secure_aggregation=true"]
)
def test_a_query_gives_the_pooled_sums_however_the_rows_are_split(settings):
    summary = run_on(f"strategy._target_=own_strategies.MeansBefore rounds=0 {settings} out=r")
    np.testing.assert_allclose(load_file("r/model.safetensors")["weight"], class_means(), atol=1e-6)
    assert summary["test_accuracy"] > 0.85
    assert summary["bytes_up"] > 3 * 650  # of 650 sums from each client, compressed


def test_a_masked_answer_shows_the_server_nothing_and_noise_refuses_queries():
    settings = "strategy._target_=own_strategies.MeansBefore rounds=0 clients=3"
    run_on(f"{settings} privacy.secure_aggregation=true", grid := Listening(simulated_nodes(3)))
    assert not any(
        "evaluateres.metrics" in c or any(map(len, c.array_records.values())) for c in grid.heard
    )
    with pytest.raises(undrift.BadInputError, match="does not cover the answers"):
        run_on(f"{settings} privacy.noise=1")


def test_a_query_after_the_rounds_changes_the_final_model_and_not_what_resumes():
    settings = "strategy._target_=own_strategies.MeansAfter clients=3"
    whole = run_on(f"{settings} rounds=3 out=whole")
    run_on(f"{settings} rounds=2 out=r")
    assert run_on("resume=r rounds=3") | {"seconds": 0} == whole | {"seconds": 0}
    np.testing.assert_allclose(load_file("r/model.safetensors")["weight"], class_means(), atol=1e-6)
    assert (
        metrics_of("r")[-1]["test_loss"]
        == run_on("clients=3 rounds=3")["test_loss"]
        != whole["test_loss"]
    )


def test_a_query_between_rounds_conforms_and_is_logged():
    run_on("strategy._target_=own_strategies.MeansBetween rounds=2 fraction=0.2 out=r")
    assert [line["rows"] for line in metrics_of("r")] == [len(data_for().train)] * 2
    with pytest.warns(UserWarning, match="equal FedAvg's"):
        undrift.check_conformance(own_strategies.MeansBetween, {"model": "linear"})


@given(st.lists(st.floats(-1e30, 1e30), min_size=3, max_size=40))
def test_limbs_add_without_loss(values):
    base = fixed_point.limb_range(len(values))
    each = np.array([fixed_point.to_limbs(np.array([value]), base) for value in values])
    assert np.abs(each).max() < base
    assert fixed_point.from_limbs(each.sum(0), base) == pytest.approx(
        math.fsum(values), rel=1e-14, abs=1e-17 + 1e-15 * max(map(abs, values))
    )


def visits(path, seed):
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(150, 2))
    counts = random.poisson(np.exp(0.5 + inputs @ [0.6, -0.3]))
    Path(path).mkdir()
    for split in ("train", "test"):
        np.savetxt(
            f"{path}/{split}.csv",
            np.c_[inputs + 1e-9 * (split == "test"), counts],  # as copies are not scored
            delimiter=",",
            header="a,b,label",
            comments="",
        )
    return inputs, counts


def test_a_users_objective_trains_pools_its_scores_is_ranked_and_predicts(cli):
    inputs, counts = map(np.concatenate, zip(visits("0", 0), visits("1", 1), strict=True))
    sites = [{"partition-id": n, "state": f"s{n}", "data": str(n)} for n in range(2)]
    settings = "task=table task.path=0 task.target=counts.Poisson task.validation=0 model=linear local.batch_size=150"
    summary = run_on(
        f"{settings} rounds=50 local.lr=0.3 eval_every=50 out=d/good", LocalGrid(sites)
    )
    expected = PoissonRegressor(alpha=0).fit(inputs, counts).predict(inputs)
    assert summary["test_mae"] == pytest.approx(np.abs(expected - counts).mean(), rel=1e-3)
    rows = csv.DictReader(cli("predict", "d/good", "0/test.csv")[1].splitlines())
    np.testing.assert_allclose(
        [float(row["expected_count"]) for row in rows], expected[:150], rtol=1e-2
    )
    run_on(f"{settings} rounds=1 out=d/bad", LocalGrid(sites))
    assert "rounds=50 local.lr=0.3 scored best, with test mae" in undrift.compare("d").answer


def test_a_users_objective_is_tuned_and_personalised_and_told_what_it_lacks(cli):
    visits("0", 0)
    settings = ["task=table", "task.path=0", "task.target=counts.Poisson", "clients=3", "rounds=2"]
    cli(
        "sweep",
        *settings,
        "strategy=fedper",
        "local.lr=1e-6,0.03",
        "--trials=2",
        "--seeds=1",
        "out=s",
    )
    [best] = Path("s/best").glob("*/config.yaml")
    run = undrift.load_run(best.parent)
    trials = json.loads(Path("s/sweep.json").read_text())["trials"]
    assert (
        run.config["local"]["lr"] == min(trials, key=lambda t: t["value"])["settings"]["local.lr"]
    )
    assert run.summary["personal_worst_tenth"] == max(run.summary["personal_by_client"].values())
    assert "Objective.soft_labels" in cli("run", *settings, "strategy=fedbe")[1]


def test_a_kind_of_row_that_the_objective_does_not_name_is_refused(monkeypatch):
    visits("0", 0)
    monkeypatch.setattr("counts.Poisson.strata_names", lambda _: ["few", "many"])
    with pytest.raises(BadInputError, match=r"strata_names\(\) names only 0 to 1"):
        run_on("task=table task.path=0 task.target=counts.Poisson")


def test_a_starting_point_that_reads_its_instructions_is_scored_at_sites():
    settings = "strategy._target_=own_strategies.Careless rounds=1 personal.finetune=true"
    summary = run_on(settings, LocalGrid(odd_and_even_sites()))
    assert summary["evaluated"] == [0, 1]
    assert summary["personal_accuracy"] > summary["test_accuracy"] > 0.3
