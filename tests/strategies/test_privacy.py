import json
import shutil
from pathlib import Path

import dp_accounting
import numpy as np
import pytest
from flwr.compat.common.recorddict_compat import recorddict_to_fitres
from guarded import TABLE, write_table
from helpers import UNEQUAL, Toy, metrics_of, run_on, two_layers, write_digits
from safetensors.numpy import load_file

from conf.errors import BadInputError, RunFailedError
from conf.schema import Privacy
from strategies.base.replies import Reply
from strategies.parts.chain import Round
from strategies.parts.masking import Masking
from strategies.parts.noise import ClippedAndNoised
from strategies.privacy import masking
from strategies.privacy.accountant import Releases, epsilon_of
from strategies.privacy.client_level import Mechanism
from strategies.transport.wire import from_parameters
from task.models.weights import Weights
from undrift.engines.local import LocalGrid, simulated_nodes

ANYWAY = "privacy.min_signal=0"
PRIVATE = f"{ANYWAY} privacy.noise=1 fraction=0.5 clients=4"


class Listening(LocalGrid):
    def __init__(self, nodes):
        super().__init__(nodes)
        self.heard = []

    def send_and_receive(self, messages, *, timeout=None):
        replies = list(super().send_and_receive(messages))
        self.heard += [reply.content for reply in replies]
        return replies


def mechanism(fraction=0.25, key=b"k", **settings):
    return Mechanism(Privacy(**{"noise": 2.0, "clip": 0.5} | settings), fraction, range(40), key)


def test_cohorts_are_independent_draws_from_the_key():
    sizes = [len(mechanism().cohort(n)) for n in range(2000)]
    assert np.mean(sizes) == pytest.approx(10, abs=0.2)
    assert np.var(sizes) == pytest.approx(7.5, abs=0.8)
    assert mechanism().cohort(1) == mechanism().cohort(1) != mechanism(key=b"other").cohort(1)


def test_a_release_is_a_clipped_sum_and_noise_over_the_expected_cohort():
    noise = mechanism().release([], 50_000, 1)
    assert noise.std() == pytest.approx(2 * 0.5 / 10, rel=0.02)
    updates = [np.float32([30, 40]), np.float32([0.1, 0])]
    signal = mechanism().release(updates, 2, 1) - noise[:2]
    np.testing.assert_allclose(signal, [0.04, 0.04], rtol=1e-6)


@pytest.mark.parametrize("fraction", [0.25, 1.0])
def test_epsilon_bounds_a_tighter_accountants_closely(fraction):
    event = dp_accounting.PoissonSampledDpEvent(fraction, dp_accounting.GaussianDpEvent(2.0))
    tight = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3).compose(event, 30)
    assert 1 < mechanism(fraction).epsilon(30) / tight.get_epsilon(1e-5) < 1.15


@pytest.mark.parametrize(
    ("deviation", "steps", "delta"),
    [
        (0.4, 10**6, 1e-10),
        (1, 2 * 10**6, 1e-12),
        (0.4, 10**4, 1e-14),
        (1, 10**4, 5e-11),
        (5, 1, 1e-5),
    ],
)
def test_epsilon_is_never_below_the_exact_one(deviation, steps, delta):
    """With no sampling, the steps together are one Gaussian release."""
    found = epsilon_of([Releases(1.0, deviation * steps**0.5, steps)], delta)
    assert 1 <= found / dp_accounting.get_epsilon_gaussian(deviation, delta) < 1.1


def test_with_little_noise_and_a_wide_clip_it_is_unweighted_fedavg():
    clients = [examples.select(np.arange(5)) for examples in UNEQUAL]
    private = Toy("privacy.noise=0.01 privacy.clip=2", clients, two_layers()).run()
    np.testing.assert_allclose(private, Toy("", clients, two_layers()).run(), atol=0.02)


def test_a_client_sends_a_clipped_update_and_nothing_else():
    run_on(
        f"{ANYWAY} privacy.noise=1 privacy.clip=0.1 rounds=1 out=r",
        grid := Listening(simulated_nodes(3)),
    )
    results = [recorddict_to_fitres(c, True) for c in grid.heard if "fitres.parameters" in c]
    assert [result.metrics for result in results] == [{"saved": False}] * 3
    for sections in (from_parameters(result.parameters) for result in results):
        assert list(sections) == ["update"]
        assert np.linalg.norm(sections["update"]) == pytest.approx(0.1)


def test_the_seed_does_not_repeat_a_private_run_and_no_file_tells_the_key_or_cohorts():
    first, second = (run_on(f"{PRIVATE} rounds=2 out={name}") for name in "ab")
    assert first["weights_sha256"] != second["weights_sha256"]
    key = Path("a/privacy.key")
    assert key.stat().st_mode & 0o077 == 0
    for path in set(Path("a").iterdir()) - {key}:
        assert key.read_bytes() not in path.read_bytes()
        assert key.read_bytes().hex().encode() not in path.read_bytes()
    assert {(line["clients"], line["train_loss"]) for line in metrics_of("a")} == {(None, None)}


def test_a_resumed_run_keeps_counting_and_stops_at_its_budget():
    spent = run_on(f"{PRIVATE} rounds=2 out=r")["epsilon"]
    shutil.copytree("r", "lost")
    Path("lost/privacy.key").unlink()
    expected = mechanism(0.5, noise=1.0)
    for name in ("r", "lost"):
        summary = run_on(
            f"resume={name} rounds=50 privacy.max_epsilon={expected.epsilon(4) + 0.01}"
        )
        assert (summary["rounds"], summary["epsilon"]) == (4, expected.epsilon(4))
        assert "max_epsilon" in summary["reason"]
    assert spent == expected.epsilon(2)


def test_two_copies_of_a_run_share_no_noise_unless_they_share_every_update():
    """Or their difference would be the update of the site that one lacks."""
    part = ClippedAndNoised(0.5, lambda: 1000, mechanism(1.0))
    start = Weights.from_sections({"trainable": np.zeros(1000, np.float32)})
    replies = [Reply(n, {"update": np.full(1000, 0.01, np.float32)}, 0.5, 0.5) for n in range(2)]
    both, again, one = (part.combine(replies[:n], Round(3, start))[0]["update"] for n in (2, 2, 1))
    assert (both == again).all()
    assert (both - one).std() == pytest.approx(2**0.5 * 2 * 0.5 / 40, rel=0.1)


def test_a_target_decides_the_noise_and_the_statement_gives_both_relations():
    summary = run_on(f"{ANYWAY} privacy.epsilon=2 fraction=0.5 clients=4 rounds=3 out=r")
    [stated] = json.loads(Path("r/privacy.json").read_text())["sites"].values()
    assert 1.98 < summary["epsilon"] == stated["epsilon"] <= 2 < stated["epsilon_if_replaced"]
    assert stated["epsilon"] == mechanism(0.5, noise=stated["noise"]).epsilon(3)
    assert "Add or remove" in Path("r/privacy.md").read_text()
    assert run_on("resume=r rounds=5")["rounds"] == 3
    roomy = run_on(
        f"{ANYWAY} privacy.epsilon=2 privacy.planned_rounds=3 fraction=0.5 clients=4 rounds=1"
    )
    assert roomy["epsilon"] == metrics_of("r")[0]["epsilon"]


def test_the_signal_is_all_updates_in_a_line_over_the_walk_of_the_noise():
    assert mechanism().signal(9, 100) == pytest.approx(9 * 10 / (2 * (9 * 100) ** 0.5))
    assert mechanism().signal(9, 10**6) == mechanism().signal(9, 400)
    short = mechanism(max_epsilon=mechanism().epsilon(4))
    assert short.signal(9, 100) == mechanism().signal(4, 100)


@pytest.mark.parametrize("given", ["privacy.epsilon=1", "privacy.noise=3 privacy.clip=0.01"])
def test_noise_that_must_drown_the_updates_is_refused(cli, given):
    status, printed = cli("run", "clients=4", *given.split(), "out=r")
    assert (status, "privacy.unit=record" in printed, Path("r").exists()) == (2, True, False)


def test_real_sites_see_no_model_before_its_round_is_committed():
    """Or a kill and a resume could show them two models for one round's epsilon."""
    sites = [
        {"partition-id": n, "state": f"s{n}", "data": str(write_digits(f"{n}.csv"))}
        for n in range(2)
    ]
    grid, committed = LocalGrid(sites), []
    push = grid.push_messages

    def watching(messages):
        if any("evaluateins.config" in message.content for message in messages):
            committed.append(len(metrics_of("r")))
        return push(messages)

    grid.push_messages = watching
    run_on("privacy.noise=0.1 personal.finetune=true personal.every=1 rounds=2 out=r", grid)
    assert committed == [2]


def test_an_empty_cohort_still_gets_its_noise():
    run_on("privacy.noise=1 fraction=1e-9 clients=2 rounds=0 out=start")
    summary = run_on(f"{ANYWAY} privacy.noise=1 fraction=1e-9 clients=2 rounds=1 out=r")
    assert summary["bytes_up"] == 0
    assert not np.allclose(*(load_file(f"{n}/model.safetensors")["bias"] for n in ("start", "r")))


@pytest.mark.parametrize(
    "settings",
    [
        "strategy=scaffold model._target_=own_code.Awkward clients=5 fraction=0.8 faults.dropout=0.25",
        "strategy=fednova clients=3",
        "strategy=fedsub clients=3 partition=iid local.steps=50 local.batch_size=500",
    ],
)
def test_a_masked_run_equals_the_plain_one(settings):
    for name, flag in (("plain", "false"), ("masked", "true")):
        run_on(f"{settings} local.lr=0.02 rounds=3 privacy.secure_aggregation={flag} out={name}")
    plain, masked = (load_file(f"{name}/checkpoint.safetensors") for name in ("plain", "masked"))
    for name in plain.keys() - {"counters"}:
        np.testing.assert_allclose(
            masked[name], plain[name], atol=2e-3 if "variate" in name else 3e-4
        )
    for first, second in zip(metrics_of("plain"), metrics_of("masked"), strict=True):
        assert (first["clients"], first["examples"]) == (second["clients"], second["examples"])
        assert first["train_loss"] == pytest.approx(second["train_loss"], abs=1e-3)


def test_flower_draws_every_mask_from_the_whole_secret(monkeypatch):
    secret, shapes = bytes(range(32)), [(), (2, 5000)]
    swapped = secret[4:] + secret[:4]  # which Flower folds to the same 32 bits
    first, second = (masking.draw_masks(each, 2**32, shapes) for each in (secret, swapped))
    assert [mask.shape for mask in first] == shapes
    assert (first[1] != second[1]).all()
    assert first[1].mean() == pytest.approx(2**31, rel=0.03)

    draw, calls = masking.draw_masks, []
    monkeypatch.setattr(masking, "draw_masks", lambda *given: calls.append(1) or draw(*given))
    run_on("privacy.secure_aggregation=true clients=3 rounds=1")
    assert len(calls) == 3 * 3 + 3  # each client's own and two shared, and the server's removals


@pytest.mark.parametrize("given", ["", "local.class_weights=balanced", "early_stopping.patience=2"])
def test_a_simulation_puts_no_exact_figure_in_a_private_model(given):
    table = f"{TABLE} task.path={write_table('data/a.csv')} privacy.noise=0.1"
    with pytest.raises(BadInputError, match=f"{given.partition('=')[0]} needs statistics"):
        run_on(f"{table} task.standardize={not given} {given}")


def test_a_masked_mean_is_unpacked_once_for_the_whole_cohort(monkeypatch):
    restore, calls = Masking._restore, []
    monkeypatch.setattr(Masking, "_restore", lambda *given: calls.append(1) or restore(*given))
    run_on("privacy.secure_aggregation=true clients=3 rounds=2")
    assert len(calls) == 2


def test_a_value_out_of_range_stops_the_run_instead_of_being_clipped():
    settings = "privacy.secure_aggregation=true clients=3 rounds=1 local.lr=30 max_loss=null out=r"
    with pytest.raises(RunFailedError, match=r"privacy\.secure_range"):
        run_on(f"{settings} privacy.secure_range=1")
    assert run_on("resume=r privacy.secure_range=1e4")["status"] == "completed"


@pytest.mark.parametrize(
    "switch", ["privacy.noise=0.1", "privacy.noise=0.1 privacy.secure_aggregation=true"]
)
def test_sites_under_noise_send_no_counts_or_scores(switch):
    sites = [
        {
            "partition-id": n,
            "state": f"s{n}",
            "data": str(write_digits(f"{n}.csv", lambda r, _, n=n: r % 3 == n)),
        }
        for n in range(3)
    ]
    summary = run_on(f"{switch} strategy=fedper model=mlp rounds=1 out=r", grid := Listening(sites))
    assert (summary["personal_accuracy"], summary["personal_by_client"]) == (None, {})
    # 599 rows, less 120 for testing and 45 for validation: a site holds rows out in fives.
    assert json.loads(Path("r/partition.json").read_text())["label_counts"] == [[434]] * 3
    assert len(list(Path().glob("s?/*/model/predictor.safetensors"))) == 3
    if "secure" in switch:
        assert not any(len(record) for c in grid.heard for record in c.array_records.values())
    with pytest.raises(BadInputError, match="withholds"):
        run_on(f"{switch} local.class_weights=balanced out=other", LocalGrid(sites))
