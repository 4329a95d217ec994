"""Codecs, attacks, and which parts go together."""

import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    Q2,
    REPOSITORY,
    UNEQUAL,
    Toy,
    each_strategy,
    metrics_of,
    network_for,
    regression,
    run_on,
    two_layers,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from conf.compose import compose
from conf.errors import BadInputError
from conf.groups import choices
from strategies.base.replies import Reply, Role
from strategies.parts.attacks import forge
from strategies.parts.chain import Round
from strategies.parts.codecs import Compression, Quantize, RandK, TopK
from strategies.runtime.lookup import find_strategy
from strategies.transport.wire import MalformedError
from undrift.engines.local import LocalGrid

SEEDS, SIZES = st.integers(0, 10**6), st.integers(1, 1500)
PARTS = {
    "robust rule": "aggregator=median",
    "server optimiser": "server_opt=adam",
    "codec": "codec=topk",
    "attack": "attack=sign_flip",
    "noise": "privacy.noise=1",
    "masking": "privacy.secure_aggregation=true",
    "sampling": "fraction=0.8",
    "refit": "refit=ridge",
}


def draw():
    return np.random.default_rng(5)


def through(codec, vector):
    packed = codec.encode(vector, draw)
    assert (packed.dtype, len(packed)) == (np.uint8, codec.size(len(vector)))
    return codec.decode(packed, len(vector), draw)


@given(SEEDS, SIZES, st.integers(2, 16))
def test_quantising_errs_by_half_a_level_at_most(seed, size, bits):
    vector = np.random.default_rng(seed).normal(size=size).astype(np.float32)
    vector[: size // 2] *= seed % 2
    level = np.abs(vector).max() / (2 ** (bits - 1) - 1)
    assert np.abs(through(Quantize(bits), vector) - vector).max() <= 0.51 * level


@given(SEEDS, SIZES, st.sampled_from([0.01, 0.1, 0.5, 1.0]))
def test_sparse_codecs_keep_true_values_and_topk_the_largest(seed, size, ratio):
    vector = np.random.default_rng(seed).integers(1, 9, size).astype(np.float32)
    for codec in (RandK(ratio), TopK(ratio)):
        kept = (decoded := through(codec, vector)) != 0
        assert kept.sum() == codec.kept(size)
        assert np.array_equal(decoded[kept], vector[kept])
    assert vector[kept].min() >= vector[~kept].max(initial=0)


@given(SEEDS, st.sampled_from([Quantize(5), TopK(0.01), TopK(0.5), RandK(0.1)]))
def test_any_bytes_decode_or_are_refused(seed, codec):
    noise = np.random.default_rng(seed).integers(256, size=codec.size(300), dtype=np.uint8)
    try:
        with np.errstate(all="ignore"):
            assert codec.decode(noise, 300, draw).shape == (300,)
    except MalformedError:
        assert isinstance(codec, TopK)


@pytest.mark.parametrize("name", ["topk", "randk"])
def test_keeping_every_coordinate_is_no_codec(name):
    plain = Toy("strategy=scaffold", UNEQUAL, two_layers()).run(3)
    coded = Toy(f"strategy=scaffold codec={name} codec.ratio=1", UNEQUAL, two_layers()).run(3)
    assert np.array_equal(coded, plain)


def test_error_feedback_sends_later_what_was_dropped():
    config, state = compose(["codec=topk", "codec.ratio=0.5"]), {}
    part = Compression(config.codec, {"update": Role.UPDATE}, 0)
    sent = [
        part.encode({"update": np.float32([3, 2])}, Round(1, None), 0, state)[1]["update"]
        for _ in range(3)
    ]
    assert np.array_equal(sent, [[3, 0], [0, 4], [6, 0]])


@pytest.mark.parametrize("name", ["quantize codec.bits=3", "topk", "randk"])
def test_compressed_variates_still_sum_to_the_servers(name):
    toy = Toy(f"strategy=scaffold fraction=0.6 local.lr=0.02 codec={name}", UNEQUAL, two_layers())
    toy.run(6)
    expected = np.average([toy.variate(n) for n in toy.rows], 0, list(toy.rows.values()))
    assert np.abs(expected).max() > 1e-2
    np.testing.assert_allclose(toy.strategy.state["variate"], expected, atol=1e-6)


def test_eight_bits_cost_about_a_quarter():
    plain, coded = (run_on(f"model=mlp rounds=1 codec={c} out={c}") for c in ("none", "quantize"))
    assert 0.25 < coded["bytes_up"] / plain["bytes_up"] < 0.27


@pytest.mark.parametrize("codec", ["none", "topk"])
def test_the_means_working_memory_does_not_grow_with_the_cohort(codec):
    def peak(clients):
        model = nn.Sequential(nn.Linear(3, 20_000), nn.Linear(20_000, 1))
        toy = Toy(f"codec={codec} local.lr=1e-5", [regression(n, 2) for n in range(clients)], model)
        orders = toy.strategy.configure_fit(1, toy.server.parameters, toy.server.client_manager())
        tracemalloc.start()
        results = [(proxy, proxy.fit(order, None, 1)) for proxy, order in orders]
        replies = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        toy.strategy.aggregate_fit(1, results, [])
        used = tracemalloc.get_traced_memory()[1] - replies
        tracemalloc.stop()
        return used

    assert peak(30) < 1.1 * peak(3)


def test_forgeries_by_hand():
    rows = np.float32([[1, 2], [3, 6], [7, 7]])
    replies = [Reply(n, {"update": row}, 1 / 3, 1 / 3) for n, row in enumerate(rows)]

    def forged(name):
        attack = compose([f"attack={name}", "attack.scale=2"]).attack
        return np.array(
            [r["update"] for r in forge(attack, {0: draw(), 1: draw()}, replies, ["update"])]
        )

    assert np.array_equal(forged("sign_flip"), [[-2, -4], [-6, -12], [7, 7]])
    assert np.array_equal(forged("lie"), [[0, 0], [0, 0], [7, 7]])
    norms = np.linalg.norm(forged("gaussian"), axis=1)
    np.testing.assert_allclose(norms, np.linalg.norm(rows, axis=1) * [2, 2, 1], rtol=1e-6)


def test_an_attacker_poisons_its_variate_too():
    toy = Toy("strategy=scaffold local.steps=2 attack=sign_flip attack.fraction=0.9", Q2)
    assert toy.run() == pytest.approx(-5 * 0.255)
    assert toy.strategy.state["variate"] == pytest.approx(-5 * -1.275)


def test_clients_that_flip_labels_teach_the_flipped_ones():
    run_on("attack=label_flip attack.fraction=0.9 clients=2 rounds=3 out=r")
    assert metrics_of("r")[-1]["test_accuracy"] < 0.05 < 1 / metrics_of("r")[-1]["train_loss"]


@pytest.mark.slow
def test_crf_withstands_the_sign_flips_that_wreck_the_mean():
    settings = "model=mlp clients=15 rounds=25 local.lr=0.3 eval_every=25"
    clean = run_on(f"{settings} out=clean")["test_accuracy"]
    assert run_on(f"{settings} attack=sign_flip out=mean")["test_accuracy"] < 0.5
    guarded = run_on(f"{settings} attack=sign_flip aggregator=crf out=crf")["test_accuracy"]
    assert guarded > clean - 0.08
    line = metrics_of("crf")[-1]
    least = sorted(line["reliability"], key=line["reliability"].get)[:3]
    assert sorted(map(int, least)) == line["attackers"]


def is_allowed(*settings):
    try:
        find_strategy(compose(settings))
    except BadInputError as error:
        if " cannot go with " not in str(error):
            raise
        return False
    return True


def documented():
    """Return the table of docs/reference/parts.md as {(row, column): whether they go together}."""
    lines = re.findall(
        r"^\|.*\|$",
        (REPOSITORY / "docs/reference/parts.md")
        .read_text()
        .split("## What goes")[1]
        .split("\n## ")[0],
        re.M,
    )
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {
        (name, column): cell == "yes"
        for first, *cells in rows
        for name in re.findall(r"`(\w+)`", first) or [first]
        for column, cell in zip(header[1:], cells, strict=True)
        if cell
    }


def test_the_table_of_what_goes_with_what_is_true():
    table = documented()
    assert {(name, part) for name in choices("strategy") for part in PARTS} <= table.keys()
    found = {
        (row, part): is_allowed(PARTS.get(row, f"strategy={row}"), PARTS[part])
        for row, part in table
    }
    assert found == table


@pytest.mark.parametrize("row", [*each_strategy(), *PARTS])
def test_what_the_table_allows_runs(row):
    small = (
        network_for(row, "model=mlp model.hidden=4")
        + " clients=6 rounds=1 local.steps=1 personal.epochs=1"
    )
    for (name, part), is_sound in documented().items():
        if name == row and is_sound and part != "sampling":
            fewer = "clients=3" * ("masking" in (row, part))
            settings = f"{small} {PARTS.get(row, f'strategy={row}')} {PARTS[part]} {fewer}"
            settings += " privacy.min_signal=0"
            assert run_on(f"{settings} out={part.replace(' ', '')}")["status"] == "completed"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("aggregator=krum clients=4", "needs 5 replies"),
        ("aggregator=krum clients=5 faults.dropout=0.1", "only 4"),
        ("privacy.secure_aggregation=true fraction=0.2", "needs 3 replies"),
        ("privacy.secure_aggregation=true privacy.noise=1 fraction=0.5", "too small to mask"),
        ("privacy.noise=1 model._target_=own_code.Awkward", "buffers"),
        ("privacy.noise=1 strategy=fedprox strategy.schedule=adaptive", "follows the loss"),
        ("privacy.noise=1 privacy.max_epsilon=0.1", "one round costs"),
        ("privacy.clip=2", "need privacy.noise"),
        ("strategy=scaffold aggregator=median codec=topk", "whole variates"),
        ("strategy=fedsub", "set local.steps"),
        ("task=regression attack=label_flip", "needs classes"),
        ("strategy._target_=own_strategies.Forgetful aggregator=crf", "is_linear"),
        ("aggregator._target_=pathlib.Path", "not a subclass of undrift.Aggregator"),
    ],
)
def test_the_unsound_is_refused_before_round_one(cli, settings, reason):
    status, printed = cli("run", *settings.split(), "out=r")
    assert (status, printed.count("\n"), reason in printed) == (2, 1, True)
    assert not Path("r").exists()


def test_real_sites_are_never_attacked():
    sites = [{"partition-id": n, "state": f"site-{n}"} for n in range(2)]
    with pytest.raises(BadInputError, match="for simulation"):
        run_on("attack=sign_flip out=r", LocalGrid(sites))
