"""A made trial at several hospitals, and regressions of it."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd

import undrift

_FOLDERS = itertools.count()


def trial(sizes=(150, 130, 120), seed=0):
    """Each outcome depends on age, the arm and the site. Days are tied, and some are 0."""
    random, rows = np.random.default_rng(seed), sum(sizes)
    site = np.repeat(np.arange(len(sizes)), sizes)
    age, arm = (
        random.normal(65 + 2 * (site % 3), 10).round(),
        random.choice(["Drug", "Placebo"], rows),
    )
    signal = 0.04 * (age - 65) - 0.5 * (arm == "Drug") + 0.4 * (site % 3 - 1)
    years, days = random.uniform(0.5, 3, rows).round(2), random.exponential(20 * np.exp(-signal))
    followed = random.uniform(5, 60, rows)
    return pd.DataFrame(
        {
            "site": [f"h{n:02}" for n in site],
            "age": age,
            "arm": arm,
            "stage": random.choice(["I", "II", "III"], rows),
            "crp": random.lognormal(2, 0.6, rows).round(2),
            "years": years,
            "ill": 1 * (signal + random.logistic(size=rows) > 0),
            "state": np.array(["Home", "Ward", "care"])[
                np.digitize(signal + random.logistic(size=rows), [-0.7, 0.7])
            ],
            "score": (50 + 5 * signal + random.normal(0, 4, rows)).round(1),
            "falls": random.poisson(years * np.exp(signal)),
            "days": np.minimum(days, followed).astype(int),
            "died": 1 * (days <= followed),
        }
    )


def write_sites(table, folder="data"):
    Path(folder).mkdir(exist_ok=True)
    for name, rows in table.groupby("site"):
        rows.drop(columns="site").to_csv(f"{folder}/{name}.csv", index=False)
    return table


def regress(formula, *settings, min_rows=1, **more):
    """Masking takes time, so only the tests that are about it have a threshold."""
    settings += () if "federation" in more else (f"policy.min_rows={min_rows}",)
    where = [] if "federation" in more or "task.path" in str(settings) else ["task.sites=data"]
    return undrift.regress(formula, *where, *settings, out=f"r{next(_FOLDERS)}", **more)


def assert_matches(found, values, errors, terms=None):
    """`terms` are the oracle's names for ours, in our order. Without them the order is the same."""
    table = found.coefficients
    if terms:
        values, errors = values[terms], errors[terms]
    np.testing.assert_allclose(table.coefficient, np.ravel(values), atol=1e-7, rtol=0)
    np.testing.assert_allclose(table.std_error, np.ravel(errors), atol=1e-7, rtol=0)
