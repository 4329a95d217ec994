"""How often a run would stop on sites that only have other patients, and on a change of unit.

    python benchmarks/findings.py [--draws 200]

Each draw has three sites, of which the last differs. They are checked by the code that a run uses,
under the default policy: by the server, and by each site against the total, as under masking.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from conf.compose import compose
from conf.schema.policy import MIN_ROWS
from strategies.queries.columns import Columns
from strategies.queries.summaries import Summaries, exact_profile
from task.cells import aligned
from task.data.examples import Corpus, Examples
from task.data.profile import Profile
from task.data.signature import Column, Signature
from task.findings.comparing import compare
from task.findings.finding import Finding
from task.findings.self_check import against_total

Table = dict[str, np.ndarray]
Draw = Callable[[np.random.Generator, int], Table]
TASK = compose(["task=table", "task.label=outcome", "task.path=none.csv"]).task


def patients(**changes: tuple[float, float]) -> Draw:
    """Each column has a mean and a deviation: of its logarithm, if it is skewed."""
    normal = {"age": (62, 11), "weight": (78, 15), "height": (170, 9), "sbp": (140, 22)}
    normal |= {"pulse": (78, 13), "glucose": (110, 25)}
    skewed = {"crp": (1.2, 0.9), "creatinine": (4.4, 0.3), "lactate": (0.3, 0.35)}

    def draw(random: np.random.Generator, rows: int) -> Table:
        table = {
            n: random.normal(*changes.get(n, usual), rows).round().clip(0)
            for n, usual in normal.items()
        }
        for name, usual in skewed.items():
            table[name] = random.lognormal(*changes.get(name, usual), rows).round(1)
        table["temperature"] = random.normal(*changes.get("temperature", (37, 0.5)), rows).round(1)
        table["diabetes"] = (random.random(rows) < changes.get("diabetes", (0.2, 0))[0]) * 1.0
        return table

    return draw


def converted(name: str, times: float, plus: float = 0, base: Draw | None = None) -> Draw:
    def draw(random: np.random.Generator, rows: int) -> Table:
        table = (base or patients())(random, rows)
        return table | {name: (table[name] * times + plus).round(1)}

    return draw


_SICK = {"sbp": (100, 22), "pulse": (112, 20), "temperature": (38.6, 0.9), "glucose": (170, 55)}
_SICK |= {"crp": (4.4, 0.7), "creatinine": (5.2, 0.5), "lactate": (1.4, 0.5)}
OTHER_PATIENTS = {
    "the same": patients(),
    "older (84 years)": patients(age=(84, 5), weight=(66, 13), sbp=(155, 24)),
    "younger (40 years)": patients(age=(40, 9), sbp=(122, 14), diabetes=(0.03, 0)),
    "young (28 years)": patients(age=(28, 5), sbp=(115, 12), diabetes=(0, 0)),
    "children (9 years)": patients(
        age=(9, 3), weight=(33, 9), height=(133, 18), sbp=(103, 10), diabetes=(0, 0)
    ),
    "sicker (sepsis)": patients(**_SICK),
    "diabetes ward": patients(glucose=(240, 55), weight=(92, 18), diabetes=(1, 0)),
    "obesity clinic": patients(weight=(125, 22), age=(45, 10)),
    "dialysis": patients(creatinine=(6.5, 0.3)),
}
FAULTS = {
    "months for years": ("age", 12, 0),
    "pounds for kilograms": ("weight", 2.20462, 0),
    "kPa for mmHg": ("sbp", 1 / 7.50062, 0),
    "°F for °C": ("temperature", 1.8, 32),
}


def columns_of(table: Table, titles: Mapping[str, str]) -> Columns:
    cells = np.column_stack([*table.values()])
    signature = Signature(
        classes=[], shape=[len(table)], columns=[Column(name=titles[n]) for n in table]
    )
    rows = Examples(cells, np.zeros(len(cells), np.int64))
    return Columns(rows, Corpus({"train": rows}, signature), signature, TASK)


def told(columns: Columns) -> Profile:
    return Summaries.covering([columns.signature], TASK).told_profile(columns, MIN_ROWS)


def findings(tables: Sequence[Table], titles: Mapping[str, str]) -> tuple[list[Finding], ...]:
    sites = {str(n): columns_of(table, titles) for n, table in enumerate(tables)}
    pooled = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    total = exact_profile(columns_of(pooled, titles)).variables
    masked = [
        finding.model_copy(update={"site": site})
        for site, columns in sites.items()
        for finding in against_total(exact_profile(columns), total)
    ]
    return compare({site: told(columns) for site, columns in sites.items()}), masked


def stops(draw: Draw, draws: int, rows: int, column: str = "") -> list[str]:
    """Count the draws with any finding; or for a `column`, with just that one at the last site."""
    random, counts = np.random.default_rng(0), np.zeros((2, 2), int)
    for _ in range(draws):
        tables = [each(random, rows) for each in (patients(), patients(), draw)]
        plain = {name: name for name in tables[0]}
        for place, titles in enumerate([plain, {name: f"x{n}" for n, name in enumerate(plain)}]):
            for way, found in enumerate(findings(tables, titles)):
                seen = [(finding.site, finding.column) for finding in found]
                counts[place, way] += seen == [("2", titles[column])] if column else bool(seen)
    return [*map(str, counts.ravel())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--rows", type=int, default=72, help="what a site of 100 trains on")
    given = parser.parse_args()
    size, header = (given.draws, given.rows), ["named", "masked", "unnamed", "masked"]
    rows = [[name, *stops(draw, *size)] for name, draw in OTHER_PATIENTS.items()]
    print(aligned([[f"False stops of {given.draws}", *header], *rows]), end="\n\n", flush=True)
    rows = [
        [f"{name}{words}", *stops(converted(*fault, base), *size, fault[0])]
        for words, base in (("", None), (", older", OTHER_PATIENTS["older (84 years)"]))
        for name, fault in FAULTS.items()
    ]
    print(aligned([[f"Caught of {given.draws}", *header], *rows]))


if __name__ == "__main__":
    main()
