"""Three sites' files of the same kind of patients, of which the last can be written differently."""

from pathlib import Path

import numpy as np
import pandas

ARGUMENTS = ["task=table", "task.sites=data", "task.label=outcome"]


def patients(seed, rows=100):
    random = np.random.default_rng(seed)
    return pandas.DataFrame(
        {
            "age": random.normal(62, 11, rows).round(),
            "sex": random.choice(["F", "M"], rows),
            "glucose": random.normal(110, 25, rows).round(),
            "outcome": random.integers(2, size=rows),
        }
    )


def write_sites(change=lambda table: table, rows=100, names="abc"):
    Path("data").mkdir(exist_ok=True)
    tables = {name: patients(seed, rows) for seed, name in enumerate(names)}
    tables[names[-1]] = change(tables[names[-1]])
    for name, table in tables.items():
        table.to_csv(f"data/{name}.csv", index=False)
    return tables


def every_fifth(table, column, value):
    return table.assign(**{column: table[column].mask(table.index % 5 == 0, value)})


FAULTS = {
    "units": (lambda t: t.assign(glucose=t.glucose / 18), "glucose", "{scale: {glucose: 18}}"),
    "missing_code": (
        lambda t: every_fifth(t, "glucose", -999),
        "glucose",
        "{missing: {glucose: [-999]}}",
    ),
    "constant": (lambda t: t.assign(glucose=0), "glucose", "{missing: {glucose: [0]}}"),
    "label_coding": (
        lambda t: t.assign(outcome=t.outcome + 1),
        "outcome",
        "{recode: {outcome: {1: 0, 2: 1}}}",
    ),
    "spelling": (
        lambda t: t.assign(sex=t.sex.map({"F": "female", "M": "male"})),
        "sex",
        "{recode: {sex: {female: f, male: m}}}",
    ),
    "coding": (
        lambda t: t.assign(sex=t.sex.map({"F": 2, "M": 1})),
        "sex",
        "{recode: {sex: {1: m, 2: f}}}",
    ),
    "renamed": (
        lambda t: t.rename(columns={"glucose": "glucose_mgdl"}),
        "glucose",
        "{rename: {glucose_mgdl: glucose}}",
    ),
}
