"""The strategies that are one short file each, against hand values, closed forms and FedAvg."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Q2, REPOSITORY, UNEQUAL, Toy, flat, quadratic, run_on, two_layers
from torch import nn
from torch.nn.functional import cross_entropy

import undrift
from conf.groups import shipped
from task.data.examples import Examples

INPUTS = torch.tensor(np.random.default_rng(0).normal(size=(9, 3)), dtype=torch.float32)
LABELS = torch.tensor([0] * 8 + [1])


def assert_close(first, second):
    np.testing.assert_allclose(first, second, rtol=2e-6, atol=2e-6)


def network(weights=None, width=4):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 3))
    if weights is not None:
        nn.utils.vector_to_parameters(torch.tensor(weights), model.parameters())
    return model


def classified(settings, labels=LABELS, width=4):
    rows = Examples(INPUTS.numpy(), labels.numpy())
    toy = Toy(f"local.batch_size=9 {settings}", [rows], network(width=width))
    toy.trainer.objective = undrift.Classes("abc")
    return toy


def stepped(model, loss):
    gradients = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
    return flat(model) - 0.1 * torch.cat([g.ravel() for g in gradients]).numpy()


@pytest.mark.parametrize(
    "settings",
    [
        "fedlc",
        "fedrod",
        "fedntd strategy.beta=0",
        "moon strategy.mu=0",
        "feddecorr strategy.beta=0",
        "fedsam strategy.rho=0",
        "fedacg strategy.momentum=0 strategy.mu=0",
        "fedbn",
        "ditto",
        "qffl strategy.q=0",
    ],
)
def test_with_balanced_labels_or_a_zero_coefficient_the_global_model_is_fedavgs(settings):
    ours, plain = (
        classified(f"strategy={strategy} local.steps=2", torch.arange(9) % 3).run(2)
        for strategy in (settings, "fedavg")
    )
    assert_close(ours, plain)


@pytest.mark.parametrize(("settings", "lacking"), [("", 1), ("strategy.absent=1e-8", 100)])
def test_fedlc_descends_on_the_calibrated_loss(settings, lacking):
    model = network()
    loss = cross_entropy(model(INPUTS) - torch.tensor([8**-0.25, 1, lacking]), LABELS)
    assert_close(classified(f"strategy=fedlc {settings}").run(), stepped(model, loss))


def test_fedntd_distils_the_wrong_classes_alone():
    start = network()
    model = network(stepped(start, cross_entropy(start(INPUTS), LABELS)))
    wrong = torch.tensor([[1, 2]] * 8 + [[0, 2]])
    student, teacher = ((m(INPUTS).gather(1, wrong) / 2).softmax(1) for m in (model, start))
    gap = (teacher.detach() * (teacher.detach() / student).log()).sum() / 9
    toy = classified("strategy=fedntd strategy.beta=30 strategy.temperature=2 local.steps=2")
    assert_close(toy.run(), stepped(model, cross_entropy(model(INPUTS), LABELS) + 30 * 4 * gap))


def test_moon_contrasts_with_the_global_and_the_previous_features():
    toy = classified("strategy=moon server_opt.lr=0.5 strategy.mu=5")
    model, previous = network(toy.run()), network(toy.state(0)["previous"].trainable)
    features = model[:2](INPUTS)
    near, far = (
        torch.cosine_similarity(features, m[:2](INPUTS).detach()) / 0.5 for m in (model, previous)
    )
    contrast = cross_entropy(torch.stack([near, far], 1), torch.zeros(9).long())
    end = stepped(model, cross_entropy(model(INPUTS), LABELS) + 5 * contrast)
    assert_close(toy.run(), (flat(model) + end) / 2)


@pytest.mark.parametrize("width", [4, 12])
def test_feddecorr_penalises_the_mean_squared_correlation(width):
    model = network(width=width)
    squares = torch.corrcoef(model[:2](INPUTS).T)[~torch.eye(width, dtype=bool)].square()
    loss = cross_entropy(model(INPUTS), LABELS) + 0.1 * 8**2 / 9 * squares.mean()
    assert_close(classified("strategy=feddecorr", width=width).run(), stepped(model, loss))
    assert np.isfinite(classified("strategy=feddecorr local.batch_size=1").run()).all()


def test_feddyn_is_short_and_reaches_the_optimum():
    assert (REPOSITORY / "strategies/feddyn.py").read_text().count("\n") < 60
    assert Toy("strategy=feddyn strategy.alpha=1 local.steps=5", Q2).run(60) == pytest.approx(
        0.75, abs=1e-5
    )


def test_feddyns_server_holds_the_weighted_sum_of_the_clients_under_sampling_and_a_codec():
    toy = Toy("strategy=feddyn fraction=0.4 codec=topk codec.ratio=0.5", UNEQUAL, two_layers())
    toy.run(4)
    total = sum(toy.state(client).get("moved", 0) * rows for client, rows in toy.rows.items())
    assert_close(toy.strategy.state["moved"], total / sum(toy.rows.values()))


def test_fedsam_takes_its_gradient_uphill():
    # The first client is at its optimum. The second descends on g + h * rho * sign(g).
    assert_close(Toy("strategy=fedsam strategy.rho=0.2", Q2).run(), 0.1 * (3 + 3 * 0.2) / 2)


def test_fedacg_looks_ahead_and_settles_where_fedprox_does():
    toy = Toy("strategy=fedacg strategy.momentum=0.5", [quadratic(1, 1)])
    assert_close([toy.run(), toy.run()], [[0.1], [0.15 + 0.1 * 0.85]])
    toy = Toy("strategy=fedacg strategy.momentum=0.3 strategy.mu=1 local.steps=5", Q2)
    assert_close(toy.run(25), 0.6729452055)


def test_qffl_by_hand():
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 0.5)
    assert_close(Toy("strategy=qffl strategy.q=1 local.steps=5", Q2, model).run(), 0.5492137256)
    unequal = [quadratic(1, 1, rows=9), quadratic(1, 3)]
    assert_close(Toy("strategy=qffl strategy.q=0", unequal).run(), 0.2)


def test_fedbn_keeps_scale_shift_and_statistics():
    toy = Toy("strategy=fedbn", UNEQUAL[1:3], nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)))
    shared, [own] = toy.run(), toy.predictor(1).models
    assert shared[:6].tolist() == [1, 1, 1, 0, 0, 0]
    assert (own.trainable != shared).tolist() == [True] * 6 + [False] * 4
    assert own.buffers[:3].all() > toy.strategy.weights.buffers[:3].any()


def test_fedrep_trains_the_head_and_then_the_body():
    toy, weights = classified("strategy=fedrep strategy.head_epochs=2"), flat(network())
    for part in (slice(16, None), slice(16, None), slice(16)):
        model = network(weights)
        weights[part] = stepped(model, cross_entropy(model(INPUTS), LABELS))[part]
    assert_close(toy.run()[:16], weights[:16])
    assert_close(toy.predictor(0).models[0].trainable, weights)
    assert_close(
        *(classified(f"strategy={s}").run(2) for s in ("fedrep strategy.head_epochs=0", "fedbabu"))
    )


def test_fedrod_shares_a_balanced_model_and_keeps_a_plain_head():
    toy, model, own = classified("strategy=fedrod"), network(), np.zeros(31, np.float32)
    for _ in range(2):
        prior = torch.tensor([math.log(8), 0, -math.inf])
        shared = stepped(model, cross_entropy(model(INPUTS) + prior, LABELS))
        model, personal = network(shared), network(shared + own)
        own[16:] = (stepped(personal, cross_entropy(personal(INPUTS), LABELS)) - shared)[16:]
    assert_close(toy.run(2), shared)
    assert_close(toy.predictor(0).models[0].trainable, shared + own)


def test_dittos_own_models_settle_between_their_optimum_and_the_global_model():
    toy = Toy("strategy=ditto strategy.strength=2 local.steps=5 server_opt.lr=1e-12", Q2)
    toy.run(9)
    assert_close([toy.predictor(client).models[0].trainable for client in (0, 1)], [[0], [3 / 5]])


def test_scaffold_applies_part_of_its_correction_and_its_variate_is_still_the_gradient():
    toy, plain = (
        Toy(f"strategy={settings} local.batch_size=40", UNEQUAL[:2], two_layers())
        for settings in (
            "scaffold strategy.damping=0.25 strategy.layers=head",
            "scaffold strategy.option=1",
        )
    )
    assert_close(toy.run(), plain.run())
    offset = toy.strategy.state["variate"] - toy.variate(0)
    client = toy.make_client(0)
    client.state = toy.state(0)
    applied = client.correction(toy.strategy.instructions(2)).offset
    assert_close(applied, np.r_[np.zeros(16), 0.25 * offset[16:]])
    toy.run(), plain.run()
    assert_close(toy.variate(0), plain.variate(0))


def test_scaffold_without_its_correction_is_fedavg_and_a_divergence_names_that_remedy():
    undamped, plain = (
        Toy(f"strategy={s} local.steps=5", Q2).run(3)
        for s in ("scaffold strategy.damping=0", "fedavg")
    )
    assert_close(undamped, plain)
    with pytest.raises(
        undrift.RunFailedError, match=r"strategy.damping=0.5, or set strategy.layers"
    ):
        run_on("strategy=scaffold clients=2 local.lr=1e6")


@pytest.mark.parametrize(
    ("settings", "status", "words"),
    [
        ("strategy=fedlc task=regression", 2, "needs one class for each row"),
        ("strategy=fedrep", 2, "trains only its head"),
        ("strategy=scaffold strategy.layers=haed", 2, "matches none"),
        ("strategy=scaffold strategy.layers=body", 2, "has no trainable weights"),
        ("strategy=moon", 0, "so it is FedAvg"),
        ("strategy=fedntd task._target_=own_code.two_classes", 0, "with two classes it is FedAvg"),
    ],
)
def test_a_method_that_cannot_act_says_so(cli, settings, status, words):
    found, printed = cli("run", "rounds=0", "clients=2", *settings.split())
    assert (found, words in printed) == (status, True)


def test_a_users_strategy_wins_over_a_later_one_of_its_name_and_resumes(cli):
    sys.path.append(str(Path.cwd()))
    for name in ("feddyn", "fedavg"):
        Path(f"{name}.yaml").write_text(
            "# @package strategy\n_target_: own_strategies.Smoothing\ndecay: 0.9\n"
        )
    whole = run_on("strategy=feddyn strategy.decay=0.5 clients=2 rounds=2")
    printed = cli("run", "strategy=feddyn", "strategy.decay=0.5", "clients=2", "rounds=1", "out=r")[
        1
    ]
    assert "your own own_strategies.Smoothing, and not the built-in feddyn" in printed
    assert undrift.run(rounds=0).config["strategy"]["_target_"] == "strategies.fedavg.FedAvg"
    Path("feddyn.yaml").unlink()
    assert run_on("resume=r rounds=2")["weights_sha256"] == whole["weights_sha256"]
    assert cli("new", "strategy", "ditto")[0] == 0


def test_the_list_files_every_strategy_under_one_problem(cli):
    words = cli("list")[1].partition("by the problem that they address:")[2].split()
    assert {words.count(name) for name in shipped("strategy")} == {1}
