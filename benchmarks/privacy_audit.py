"""Audit record-level epsilon with planted rows, and against an independent accountant.

    pip install prv-accountant
    python benchmarks/privacy_audit.py [--runs 10]

Each planted row has a feature to itself, and is in the data or blank at the toss of a coin. The
final weight of that feature is the evidence. If a threshold on it finds the share TPR of the
planted rows and FPR of the blank ones, then epsilon >= log((TPR - delta) / FPR). There is one site,
so the model shows all that a server would see of its updates, with no other site's noise.
"""

import argparse
import contextlib
import json
import logging
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from prv_accountant import PoissonSubsampledGaussianMechanism, PRVAccountant
from scipy.stats import beta

import undrift
from task.training.noise import Noise

ROWS, DELTA, DOUBT = 2000, 1e-5, 0.05
SETTINGS = [
    *("task._target_=privacy_audit.planted", "task.validation=0", "model=linear", "partition=iid"),
    *("clients=1", "local.batch_size=400", "local.lr=1", "eval_every=100"),
    *("privacy.unit=record", "privacy.clip=0.01", f"privacy.delta={DELTA}"),
]


def coins(draw: int) -> np.ndarray:
    return np.random.default_rng(draw).random(ROWS) < 0.5


def planted(draw: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The values are large, so that a row's whole clipped gradient falls on its own feature."""
    inputs, labels = np.diag(30 * coins(draw)).astype(np.float32), np.arange(ROWS) % 2
    return {"train": (inputs, labels), "test": (inputs[:2] + 1, labels[:2])}


def evidence(epsilon: float, draw: int, folder: Path) -> tuple[np.ndarray, dict[str, Any]]:
    """Return how far each feature's weight has moved towards its row's label."""
    given = [*SETTINGS, f"+task.draw={draw}", f"privacy.epsilon={epsilon}"]
    start, end = (undrift.run(*given, rounds=n, out=str(folder / str(n))) for n in (0, 6))
    first, second = (
        end.model().state_dict()["weight"] - start.model().state_dict()["weight"]
    ).numpy()
    moved = (second - first) * (2 * (np.arange(ROWS) % 2) - 1)
    return moved, json.loads((end.path / "privacy.json").read_text())["sites"]


def bound(scores: np.ndarray, is_in: np.ndarray, threshold: float) -> float:
    """With Clopper-Pearson limits on both rates."""
    found, mistaken = ((scores[side] > threshold).sum() for side in (is_in, ~is_in))
    least = beta.ppf(DOUBT / 2, found, is_in.sum() - found + 1) if found else 0
    most = beta.ppf(1 - DOUBT / 2, mistaken + 1, max(1, (~is_in).sum() - mistaken))
    return float(np.log(max(least - DELTA, most) / most))


def audit(epsilon: float, runs: int, kept: float) -> tuple[float, dict[str, Any]]:
    """`kept` is the share of the noise that is really added."""
    draw = Noise.draw
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(mock.patch.object(Noise, "draw", lambda *given: kept * draw(*given)))
        each = [evidence(epsilon, n, folder / str(n)) for n in range(runs)]
    scores, is_in = np.concatenate([e[0] for e in each]), np.concatenate([*map(coins, range(runs))])
    # The threshold is chosen on a third of the rows, and judged on the rest.
    cut = len(scores) // 3
    tried = np.quantile(scores[:cut], np.linspace(0.3, 0.999, 200))
    best = max(tried, key=lambda threshold: bound(scores[:cut], is_in[:cut], threshold))
    return bound(scores[cut:], is_in[cut:], best), max(
        each[0][1].values(), key=lambda s: s["epsilon"]
    )


def independent(site: dict[str, Any]) -> tuple[float, float]:
    step = PoissonSubsampledGaussianMechanism(site["sampling_rate"], site["noise"])
    accountant = PRVAccountant([step], 0.005, DELTA / 1000, max_self_compositions=[site["steps"]])
    low, _, high = accountant.compute_epsilon(DELTA, [site["steps"]])
    return low, high


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    count, holds = parser.parse_args().runs, True
    logging.getLogger("undrift").setLevel(logging.ERROR)
    for target in (1, 4):
        (whole, stated), (less, _), (none, _) = (audit(target, count, s) for s in (1, 0.2, 0))
        low, high = independent(stated)
        print(
            f"stated {stated['epsilon']:.4f}, prv-accountant {low:.4f} to {high:.4f}; "
            f"measured at least {whole:.2f}, {less:.2f} with a fifth of the noise, "
            f"and {none:.2f} with none"
        )
        holds &= whole < stated["epsilon"] < none and low <= stated["epsilon"] <= high
    sys.exit(not holds)
