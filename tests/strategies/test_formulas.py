"""Each term of the formulas of the strategies with one model, and of the parts, by hand."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from helpers import Q2, Toy, quadratic, regression
from scipy.special import expit, softmax
from torch import nn

from conf.compose import compose
from conf.errors import BadInputError
from conf.schema import Privacy
from strategies.base.replies import Reply, Role
from strategies.families.projectors import Projector, SubspaceSettings
from strategies.parts import crf
from strategies.parts.attacks import Forgery, LabelFlip, draw_attackers
from strategies.parts.chain import Round
from strategies.parts.codecs import Compression, Quantize, TopK, kept_count
from strategies.parts.server_opt import server_step
from strategies.privacy.client_level import Mechanism
from strategies.runtime.lookup import find_aggregator
from strategies.transport.wire import MalformedError
from task.objectives.classes import Classes

EMPTY = quadratic(1, 0, rows=0)


def assert_close(first, second):
    np.testing.assert_allclose(first, second, rtol=2e-6, atol=2e-6, equal_nan=False)


def zeros(inputs, outputs=1):
    model = nn.Linear(inputs, outputs, bias=False)
    nn.init.zeros_(model.weight)
    return model


def test_rising_mu_goes_in_a_line_from_its_start():
    settings = "strategy.schedule=rising strategy.mu_start=1 strategy.mu=4 rounds=4"
    strategy = Toy(f"strategy=fedprox {settings}", Q2).strategy
    assert_close([strategy.instructions(n)["proximal_mu"] for n in range(1, 6)], [1, 2, 3, 4, 4])


def test_a_level_loss_ends_a_run_of_falls():
    strategy = Toy("strategy=fedprox strategy.schedule=adaptive strategy.mu_start=1", Q2).strategy
    for loss in [9, 8, 7, 7, 6, 5, 4]:
        strategy.aggregate([Reply(0, {"update": np.zeros(1), "loss": np.array(loss)}, 1, 1)])
    assert strategy.instructions(1)["proximal_mu"] == 1


def test_fednova_refuses_a_reply_of_no_steps():
    with pytest.raises(MalformedError, match="no steps"):
        Toy("strategy=fednova", Q2).strategy.check({"steps": np.array(0.0)})


@pytest.mark.parametrize("name", ["scaffold", "ssf"])
def test_under_the_median_the_servers_variate_is_the_median_gradient(name):
    h, a = np.array([1, 8, 2]), np.array([-3, 0.5, 1.5])  # the median is client 2's, then 1's
    toy = Toy(f"strategy={name} aggregator=median", map(quadratic, h, a))
    for _ in range(3):
        gradients = h * (toy.strategy.weights.trainable - a)
        toy.run()
        assert_close([toy.variate(client).item() for client in range(3)], gradients)
        assert_close(toy.strategy.state["variate"], np.median(gradients))


@pytest.mark.parametrize(("settings", "cuts"), [("local.epochs=3", [5, 10]), ("", [3])])
def test_after_its_warm_up_fedpa_samples_each_epoch_or_each_half_of_one(settings, cuts):
    common = "strategy=fedpa strategy.warmup=1 strategy.shrinkage=2 local.batch_size=1"
    toy = Toy(f"{common} {settings}", [quadratic(1, 1, rows=5)])
    left = 0.9 ** np.arange(1, 16 if settings else 6)  # of the way to the optimum, after each step
    assert_close(toy.run(), start := 1 - left[-1])
    samples = [iterates.mean() for iterates in np.split(1 - (1 - start) * left, cuts)]
    share = 1 / (1 + len(cuts) * 2)
    covariance = share + (1 - share) * np.var(samples, ddof=1)
    assert_close(toy.run(), start + (np.mean(samples) - start) / covariance)


@pytest.mark.parametrize(("rows", "expected"), [(16, [True]), (17, [])])
def test_fedpa_warns_only_if_no_client_takes_a_second_step(monkeypatch, rows, expected):
    monkeypatch.setattr(logging.getLogger("undrift"), "warning", (warnings := []).append)
    Toy("strategy=fedpa strategy.warmup=0", [quadratic(1, 0, rows), EMPTY])
    assert ["one step a round" in warning for warning in warnings] == expected


def test_fedbe_draws_teachers_around_the_average_and_averages_its_steps_to_their_mean():
    rows = replace(quadratic(1, 0, rows=2), labels=np.zeros(2, int))  # the logits are the weights
    settings = "strategy.draws=200 strategy.epochs=1 strategy.batch_size=1 strategy.lr=0.5"
    toy = Toy(f"strategy=fedbe {settings}", [rows], zeros(1, 2), server_examples=lambda _: rows)
    toy.trainer.objective, teachers = Classes("ab"), []

    def predict(teacher, examples):
        teachers.append(teacher.trainable)
        return np.tile(teacher.trainable, (len(examples), 1))

    toy.trainer.predict = predict
    first, second = np.float32([(9, 1), (1, 2)])
    step = toy.strategy.aggregate(
        [Reply(0, {"update": first}, 0.25, 0.1), Reply(1, {"update": second}, 0.75, 0.3)]
    )
    assert_close(teachers[:3], [average := np.array([3, 1.75]), first, second])
    standard = (teachers[3:] - average) / (np.sqrt(0.25 * 0.75) * np.abs(first - second))
    assert standard.shape == (200, 2)
    assert [*standard.mean(0), *standard.std(0)] == pytest.approx([0, 0, 1, 1], abs=0.2)

    target = softmax(teachers, axis=1).mean(0)
    once = average - 0.5 * (softmax(average) - target)
    twice = once - 0.5 * (softmax(once) - target)
    assert_close(step, (once + twice) / 2)


def projection(kind, server_round=1, period=1):
    """Return P for a layer of 12 inputs."""
    settings = SubspaceSettings(ratio=0.5, projector=kind, period=period)
    space = Projector(settings, [(1, 12)], 0, server_round)
    return np.array([space.down(axis) for axis in np.eye(12)]).T


def test_a_projector_picks_columns_or_a_uniform_rotation_and_lasts_for_its_period():
    assert np.count_nonzero(projection("coordinate")) == 6
    assert projection("orthogonal").all()
    corners = [projection("orthogonal", n)[0, 0] for n in range(1, 11)]
    assert min(corners) < 0 < max(corners)  # a QR's own choice of signs is always the same
    spaces = [projection("coordinate", n, period=3) for n in range(1, 8)]
    changes = [n + 1 for n in range(1, 7) if (spaces[n] != spaces[n - 1]).any()]
    assert changes == [4, 7]


def test_every_local_step_stays_in_the_subspace():
    examples = regression(0, 8, width=4)
    toy = Toy("strategy=ssf strategy.ratio=0.5 local.steps=3", [examples], zeros(4))
    space, weights = toy.strategy.projector(1), np.zeros(4)
    for _ in range(3):
        gradient = examples.inputs.T @ (examples.inputs @ weights - examples.labels) / 8
        weights -= 0.1 * space.up(space.down(gradient))
    assert_close(toy.run(), weights)


@pytest.mark.parametrize("width", [7, 8])
def test_missed_steps_are_kept_and_sent_only_while_they_are_shorter_than_the_model(width):
    clients = [regression(seed, 2, width) for seed in range(3)]
    toy, gaps = Toy("strategy=ssf strategy.ratio=0.25 fraction=0.34", clients, zeros(width)), set()
    for following in range(2, 14):
        toy.run()
        for client, held in toy.strategy.versions.items():
            sections = toy.strategy.download(following, client) or {}
            missed = [f"step {past}" for past in range(held, following)]
            assert [name for name in sections if "step" in name] == missed * (
                2 * len(missed) < width
            )
            gaps.add(len(missed))
        longest = following - min(toy.strategy.versions.values())
        assert sum("step" in name for name in toy.strategy.state) == min(3, longest)
    assert gaps >= {1, 2, 3, 4}


def test_fedsub_in_the_whole_space_is_unweighted_scaffold_with_momentum_too():
    common = "local.steps=3 local.momentum=0.5"
    unequal = [quadratic(1, 0, rows=2), quadratic(3, 1, rows=7), EMPTY]
    fedsub, scaffold = Toy(f"strategy=fedsub {common}", unequal), f"strategy=scaffold {common}"
    assert_close(fedsub.run(3), Toy(scaffold, Q2).run(3))


def test_fedsub_needs_equal_steps_of_those_with_data_and_sends_them_its_last_step():
    with pytest.raises(BadInputError, match="as many steps"):
        Toy("strategy=fedsub", [quadratic(1, 0, rows=16), quadratic(1, 0, rows=17)])
    toy = Toy("strategy=fedsub", [regression(0, 17), regression(1, 0)], zeros(3))
    toy.run()
    assert [name for name, array in toy.strategy.download(2, 0).items() if array.size] == ["step 1"]


def rule(name, *settings):
    return find_aggregator(compose([f"aggregator={name}", *(f"aggregator.{s}" for s in settings)]))


NOISE = np.random.default_rng(0).normal(size=(7, 600))


@pytest.mark.parametrize(
    ("updates", "logits"),
    [
        # 2, 1, 0, 1 and 9 from the median. The last norm is 9 / 1.4826 = 6.0704 deviations out.
        ([1, 2, 3, 4, 12], [2.5 - 0.7, 2.5, 2.5, 2.5, 2.5 - 0.7 * 8 - 0.4 * 4.0704]),
        # Most agree, so the unit of distances and norms is a tenth of the median norm, 1.
        ([10, 10, 10, 13, -10], [2.5, 2.5, 2.5, 2.5 - 0.7 * 2 - 0.4, 0.5 - 2 - 0.7 * 19]),
        # The median is still: no cosine counts, and any move is as far out as a logit goes.
        ([0, 0, 0, 1, 1], [0.5, 0.5, 0.5, -30, -30]),
    ],
)
def test_crfs_scores_by_hand(updates, logits):
    aggregator = rule(
        "crf", "bias=0.5", "cosine_weight=2", "distance_weight=0.7", "norm_weight=0.4"
    )
    aggregator.combine(list(np.float64(updates)[:, None]), np.full(5, 0.2))
    np.testing.assert_allclose(aggregator.notes["score"], expit(logits), rtol=1e-4)


@pytest.mark.parametrize(("neighbours", "edge"), [("null", 0.75 * 0.5 / 3), (1, 0.75 * 0.5 / 2)])
def test_one_step_of_crfs_coupling_by_hand(neighbours, edge):
    """Every score is 3/4. The first update has a cosine of 1/2 with the next two; no other is positive."""
    updates = np.array([[2, 0], [1, 3**0.5], [1, -(3**0.5)], [-2, 0]])
    settings = f"bias={np.log(3)} cosine_weight=0 distance_weight=0 norm_weight=0 labels=[0,1] coupling=2 iterations=1"
    aggregator, shares = (
        rule("crf", *settings.split(), f"neighbours={neighbours}"),
        np.arange(1, 5) / 10,
    )
    aggregator.combine(list(updates), shares)
    reliability = expit(np.log(3) + edge * np.array([2, 1, 1, 0]))  # an edge adds 2 * (3/4 - 1/4)
    assert_close(aggregator.notes["reliability"], reliability)
    assert_close(aggregator.notes["weight"], shares * reliability / (shares @ reliability))


def test_a_lone_update_is_its_own_median_and_has_no_neighbour():
    aggregator, score = rule("crf", "bias=0", "cosine_weight=1"), expit(1)
    for update in NOISE:  # for some, the squared distance to itself rounds to below zero
        aggregator.combine([update], np.ones(1))
        assert_close(aggregator.notes["reliability"], (score + score**2) / 2)


def test_crfs_sketches_keep_inner_products():
    updates = 1 + NOISE
    sketches = np.array(crf._sketches(list(updates)))
    exact = updates @ updates.T
    deviation = np.sqrt((np.outer(exact.diagonal(), exact.diagonal()) + exact**2) / 256)
    assert (np.abs(sketches @ sketches.T - exact) < 4 * deviation).all()


def test_rfa_stops_at_the_fermat_point_and_averages_updates_within_its_smoothing():
    triangle, shares = list(1e3 * np.array([[-1.0, 0], [1, 0], [0, 5]])), np.full(3, 1 / 3)
    found, later = (rule("rfa", f"iterations={n}").combine(triangle, shares) for n in (30, 31))
    assert found == pytest.approx([0, 1e3 / 3**0.5], abs=5)
    assert np.array_equal(found, later)
    close = list(np.array([[0], [1e-6], [5e-6]]))
    assert rule("rfa", "iterations=30").combine(close, shares) == pytest.approx(2e-6)


def test_the_geometric_median_starts_from_the_unweighted_mean():
    # From 2, the distances are 2, 1 and 3.
    updates, shares = list(np.float32([[0], [1], [5]])), np.array([0.7, 0.2, 0.1])
    assert_close(rule("geometric_median", "iterations=1").combine(updates, shares), 16 / 11)


def test_krum_needs_twice_its_attackers_and_three():
    assert rule("krum", "attackers=4").fewest == 11


@pytest.mark.parametrize(("name", "expected"), [("sgd", [6, 6]), ("momentum", [6, 6 * 1.9])])
def test_the_servers_rate_multiplies_its_step(name, expected):
    optimiser, moments = compose([f"server_opt={name}", "server_opt.lr=2"]).server_opt, {}
    assert_close([server_step(optimiser, moments, np.array(3.0)) for _ in range(2)], expected)


def test_a_privacy_budget_may_be_spent_exactly():
    def mechanism(**budget):
        return Mechanism(Privacy(noise=2.0, clip=1.0, **budget), 1.0, range(4), b"k")

    exact = mechanism(max_epsilon=mechanism().epsilon(3))
    assert (exact.allows(3), exact.allows(4)) == (True, False)


@pytest.mark.parametrize(("fraction", "count"), [(0, 0), (0.01, 1), (0.28, 3)])
def test_the_attackers_are_their_fraction_rounded_and_at_least_one(fraction, count):
    attack = compose(["attack=sign_flip", f"attack.fraction={fraction}"]).attack
    assert len(draw_attackers(attack, 0, range(10))) == count


def test_only_attackers_that_are_present_attack():
    flip, round_ = LabelFlip({1}), Round(1, None)
    assert [bool(flip.instruct(round_, client)) for client in range(3)] == [False, True, False]
    replies = [Reply(n, {"update": np.float32([n + 1])}, 0.5, 0.5) for n in range(2)]
    attack = compose(["attack=sign_flip"]).attack
    for attackers, expected in (({1}, [[1], [-10]]), ({2}, [[1], [2]])):
        forged = Forgery(attack, attackers, {"update": Role.UPDATE}, 0).combine(replies, round_)
        assert_close([reply["update"] for reply in forged], expected)


def test_an_empty_section_is_neither_forged_nor_compressed():
    config, roles = compose(["attack=gaussian", "codec=topk"]), {"update": Role.UPDATE}
    report, round_ = {"update": np.float32([])}, Round(1, None)
    [reply] = Forgery(config.attack, {0}, roles, 0).combine([Reply(0, report, 1, 1)], round_)
    sent, _ = Compression(config.codec, roles, 0).encode(report, round_, 0, {})
    assert reply["update"] is sent["update"] is report["update"]


@pytest.mark.parametrize("value", [0, 2.6e-43])  # the second's scale rounds to far too little
def test_quantising_next_to_nothing_keeps_its_sign(value):
    with np.errstate(invalid="raise"):
        [decoded] = Quantize(8).decode(Quantize(8).encode(np.float32([value]), None), 1, None)
    assert value / 2 <= decoded <= value


def test_what_the_codecs_keep_and_the_bytes_that_it_takes():
    assert [kept_count(ratio, 100) for ratio in (1e-9, 0.07, 0.071)] == [1, 7, 8]
    assert TopK(0.01).size(1000) == 10 * 4 + 10 * 4  # places as numbers
    assert TopK(0.1).size(1000) == 100 * 4 + 125  # as a bit mask
    assert [Quantize(8).size(count) for count in (512, 513)] == [4 + 512, 8 + 513]


def test_topk_ranks_by_size_with_divergence_first_and_randk_does_not_rank():
    def decoded(name, vector):
        settings = compose([f"codec={name}", "codec.ratio=0.5"]).codec
        part = Compression(settings, {"update": Role.UPDATE}, 0)
        return part.encode({"update": np.float32(vector)}, Round(1, None), 0, {})[1]["update"]

    np.testing.assert_array_equal(decoded("topk", [2, -3, np.nan, 1]), [0, -3, np.nan, 0])
    rising = np.arange(1, 21)
    assert np.array_equal(decoded("randk", rising) != 0, decoded("randk", rising[::-1]) != 0)


def test_topk_refuses_the_place_just_past_the_end():
    packed = np.concatenate([np.float32([1]).view(np.uint8), np.uint32([100]).view(np.uint8)])
    with pytest.raises(MalformedError, match="impossible places"):
        TopK(0.01).decode(packed, 100, None)
