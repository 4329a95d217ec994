"""`undrift regress` on sites' files, against statsmodels on the pooled table.

python benchmarks/regression.py [--rows 1000000] [--sites 10]

The model is logistic, with 50 terms and an intercept for each site. Undrift starts from Parquet
files and an empty cache, under the default policy, and also fits each site alone and writes its
page. statsmodels starts from the pooled table in memory. Neither time includes imports.
"""

import argparse
import importlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas
import statsmodels.formula.api as smf
from threadpoolctl import threadpool_limits

import undrift
from undrift.studies.backend import Backend

NUMBERS, FLAGS, WARDS = 40, 5, "abcdef"


def make_table(rows: int, sites: int) -> pandas.DataFrame:
    random = np.random.default_rng(0)
    site, ward = np.arange(rows) * sites // rows, random.integers(len(WARDS), size=rows)
    numbers = random.normal(size=(rows, NUMBERS))
    flags = (random.random((rows, FLAGS)) < 0.3).astype(np.int8)
    signal = numbers @ random.normal(0, 0.15, NUMBERS) + 0.2 * (flags.sum(1) + ward) - 1
    columns = {f"x{n}": values for n, values in enumerate([*numbers.T, *flags.T])}
    columns["ward"] = pandas.Categorical.from_codes(ward, [*WARDS])
    columns["y"] = (signal + site / sites + random.logistic(size=rows) > 0).astype(np.int8)
    return pandas.DataFrame(columns | {"site": site})


def timed(name: str, work: Callable[[], Any]) -> tuple[Any, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{name}: {wall:.1f} s, and {cpu:.1f} s of CPU", flush=True)
    return result, cpu


def timed_survey(*arguments: Any, survey: Any = Backend.survey) -> Any:
    return timed("Undrift reads and checks the files", lambda: survey(*arguments))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**6)
    parser.add_argument("--sites", type=int, default=10)
    given = parser.parse_args()
    table = make_table(given.rows, given.sites)
    formula = f"y ~ {' + '.join(table.columns[:-2])}"
    importlib.import_module("undrift.studies.regress.study")
    with tempfile.TemporaryDirectory() as scratch, threadpool_limits(1):
        os.environ["UNDRIFT_CACHE"] = f"{scratch}/cache"
        (folder := Path(scratch, "sites")).mkdir()
        for site, rows in table.groupby("site"):
            rows.drop(columns="site").to_parquet(folder / f"{site}.parquet", index=False)
        settings = f"task.sites={folder}", f"out={scratch}/fit"
        with mock.patch.object(Backend, "survey", timed_survey):
            found, ours = timed(
                "undrift regress in all", lambda: undrift.regress(formula, *settings)
            )
        model, building = timed(
            "statsmodels' formula", lambda: smf.logit(f"{formula} + C(site)", table)
        )
        oracle, fitting = timed("statsmodels' fit", lambda: model.fit(disp=0))
    ours_by_term = found.coefficients.set_index("term")
    names = [term.replace("=", "[T.") + "]" if "=" in term else term for term in ours_by_term.index]
    expected = np.column_stack([oracle.params[names], oracle.bse[names]])
    gap = np.abs(ours_by_term[["coefficient", "std_error"]].to_numpy() - expected).max()
    print(f"{len(names)} terms; coefficients and errors differ by at most {gap:.1e}")
    print(f"Undrift takes {ours / (building + fitting):.2f} times statsmodels' CPU time")


if __name__ == "__main__":
    main()
