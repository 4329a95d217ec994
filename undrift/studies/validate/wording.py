"""A validation's sentences and tables, from the contents of validation.json."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from task.validation.scales import Scale
from undrift.report.units import listed, title
from undrift.studies.validate.results import Document

CALIBRATION = ("observed", "expected", "observed_to_expected", "slope")
MOST_DECIMALS = 6
AVERAGE, NEW_SITE = "(average)", "(a new site)"
_TITLES = {
    "observed_to_expected": "observed / expected",
    "brier": "Brier score",
    "mae": "MAE",
    "r2": "R²",
}


def factor(document: Document, name: str) -> int:
    return 100 if document["scores"][name] == Scale.LOG_ODDS.value else 1


def called(name: str) -> str:
    return _TITLES.get(name) or title(name)


def heading(document: Document, name: str) -> str:
    return f"{called(name)} (%)" if factor(document, name) > 1 else called(name)


def lead(document: Document) -> str:
    """Return the score to lead with. Of a risk, accuracy would judge only one threshold."""
    is_risk = document["metric"] == "accuracy" and "observed" in document["scores"]
    name = "auroc" if is_risk and document["overall"].get("auroc") else document["metric"]
    return name if name in document["scores"] else next(iter(document["scores"]))


def number(document: Document, name: str, value: float | None) -> str:
    if value is None:
        return "-"
    if factor(document, name) > 1:
        return f"{100 * value:.1f}"
    return format(value, f"z,.{2 if name in CALIBRATION[2:] else _decimals(document, name)}f")


def _decimals(document: Document, name: str) -> int:
    """Enough for two digits of the narrowest interval."""
    each = document["overall"], *document["sites"].values()
    widths = [(own[f"{name}_high"] or 0) - (own[f"{name}_low"] or 0) for own in each]
    narrowest = min((width for width in widths if width > 0), default=0.01)
    return min(MOST_DECIMALS, max(0, 1 - math.floor(math.log10(narrowest))))


def span(document: Document, name: str, scores: Mapping[str, Any], kind: str = "") -> str:
    ends = [scores.get(f"{name}{kind}_{end}") for end in ("low", "high")]
    return "" if None in ends else " to ".join(number(document, name, end) for end in ends)


def cell(document: Document, name: str, scores: Mapping[str, Any]) -> str:
    value, interval = number(document, name, scores[name]), span(document, name, scores)
    return f"{value} ({interval})" if interval else value


def has_summary(document: Document) -> bool:
    return len(document["sites"]) != 1


def table(document: Document, names: Sequence[str]) -> list[list[str]]:
    """Return a header and a row for each site, and two rows of their summary."""
    overall, sites = document["overall"], [*document["sites"].items()]
    if has_summary(document):
        sites.append((AVERAGE, overall))
    rows = [["site", "rows", *(heading(document, name) for name in names)]]
    rows += [[s, f"{own['rows']:,}", *(cell(document, n, own) for n in names)] for s, own in sites]
    if any(ranges := [span(document, name, overall, "_new") for name in names]):
        rows.append([NEW_SITE, "", *(text or "-" for text in ranges)])
    return rows


def main_scores(document: Document) -> list[str]:
    calibration = [name for name in ("observed", "expected", "slope") if name in document["scores"]]
    return [*dict.fromkeys([lead(document), *calibration])]


def answer(document: Document) -> list[str]:
    name, overall = lead(document), document["overall"]
    unit = "%" if factor(document, name) > 1 else ""
    if overall[name] is None:
        return [f"Too few sites have a {called(name)} to summarise it.", *_calibration(document)]
    where = f"On {overall['rows']:,} rows"
    if document["design"] == "leave one site out":
        where = "At a site that it was not trained on"
    score = f"{called(name)} {number(document, name, overall[name])}{unit}"
    if has_summary(document):
        score += " on average"
    if interval := span(document, name, overall):
        score += f" (95% interval {interval})"
    sentences = [f"{where}, {document['method']} has {score}."]
    if expected := span(document, name, overall, "_new"):
        sentences.append(f"At a new site, expect {expected}{unit}.")
    return [*sentences, *_calibration(document)]


def _calibration(document: Document) -> list[str]:
    """Name the sites where the expected lies outside the interval of the observed."""
    sites = {n: s for n, s in document["sites"].items() if s.get("observed_low") is not None}
    if not sites:
        return []
    unit, clauses = "%" if factor(document, "observed") > 1 else "", list[str]()

    def gap(site: str) -> float:
        return abs(sites[site]["expected"] - sites[site]["observed"])

    for verb, names in (
        ("overstates", [n for n, s in sites.items() if s["expected"] > s["observed_high"]]),
        ("understates", [n for n, s in sites.items() if s["expected"] < s["observed_low"]]),
    ):
        if names := sorted(names, key=gap, reverse=True):
            own = {k: number(document, k, sites[names[0]][k]) for k in ("expected", "observed")}
            names[0] += f" ({own['expected']}{unit} expected, {own['observed']}{unit} observed)"
            clauses.append(f"{verb} {'it' if clauses else document['outcome']} at {listed(names)}")
    if clauses:
        return [f"It {', and '.join(clauses)}."]
    where = " at every site that tells it" if has_summary(document) else ""
    return [f"For {document['outcome']}, the expected is within chance of the observed{where}."]
