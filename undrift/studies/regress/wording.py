"""A regression's results in a clinician's words. All of it follows from summary.json."""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from conf.validation import counted, listed
from task.regression.life_table import round_step
from undrift.studies.regress.fitting import INTERCEPT

Summary = Mapping[str, Any]
Rows = list[list[str]]

MEASURES = {
    "logistic": "odds ratio",
    "linear": "difference",
    "poisson": "rate ratio",
    "cox": "hazard ratio",
}
WITHHELD, MINUS, TIMES = "withheld", "\N{MINUS SIGN}", "\N{MULTIPLICATION SIGN}"
SHOWN_TIMES = 9


def title(summary: Summary) -> str:
    names = {
        "linear": "Linear regression",
        "poisson": "Poisson regression",
        "cox": "Cox regression",
    }
    of_classes = (
        "Multinomial logistic regression" if summary["outcomes"][1:] else "Logistic regression"
    )
    return f"{names.get(summary['family'], of_classes)} of {summary['outcome']}"


def headline(summary: Summary) -> str:
    counts = [counted(summary["rows"], "row")]
    if summary["patients"] < summary["rows"]:
        counts[0] += f" of {counted(summary['patients'], 'patient')}"
    if len(summary["sites"]) > 1:
        counts[0] += f" at {len(summary['sites']):,} sites"
    if summary["events"] is not None:
        counts.append(f"with {counted(summary['events'], 'event')}")
    return f"{title(summary)}: {', '.join(counts)}. {_left_out(summary)}"


def _left_out(summary: Summary) -> str:
    words = "No row was left out."
    if count := summary["left_out"]:
        verb = "was" if count == 1 else "were"
        words = f"{counted(count, 'row')} with a missing value {verb} left out."
    if small := summary["too_small"]:
        words += (
            f" {counted(len(small), 'site')} had too few patients to take part ({listed(small)})."
        )
    return words


def measured(summary: Summary, value: float | None) -> float:
    """Return a coefficient as the measure of effect."""
    with np.errstate(over="ignore"):
        number = np.nan if value is None else value
        return number if summary["family"] == "linear" else float(np.exp(number))


def effect(summary: Summary, row: Mapping[str, Any], ends: Sequence[str] = ("low", "high")) -> str:
    """With enough digits to tell the interval's ends from the estimate."""
    value, low, high = (measured(summary, row[name]) for name in ("coefficient", *ends))
    if np.isnan(value):
        return "no estimate"
    if np.isnan(low):
        return f"{value:.3g}"
    with np.errstate(all="ignore"):
        digits = 1 - np.floor(np.log10(min(value - low, high - value)))
    digits = max(digits, 0 if summary["family"] == "linear" else 2)
    is_plain = digits <= 6 and max(abs(low), abs(high)) < 1e9
    form = f",.{int(digits)}f" if is_plain else ".4g"
    return f"{value:{form}} ({low:{form}} to {high:{form}})"


def p_value(value: float | None) -> str:
    if value is None or np.isnan(value):
        return "-"
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def label(summary: Summary, row: Mapping[str, Any]) -> str:
    return f"{row['outcome']}: {row['term']}" if summary["outcomes"][1:] else str(row["term"])


def effects_table(summary: Summary) -> Rows:
    remarks = ("penalised", summary["errors"])
    rows = [
        [
            label(summary, row),
            effect(summary, row),
            p_value(row["p_value"]),
            "; ".join(note for note in row["note"].split("; ") if note not in remarks),
        ]
        for row in summary["coefficients"]
    ]
    rows.insert(0, ["term", f"{MEASURES[summary['family']]} (95% CI)", "p", "note"])
    return _without_empty_columns(rows)


def inclusion_table(summary: Summary) -> Rows:
    def row(name: str, facts: Mapping[str, Any]) -> list[str]:
        if "fitted" not in facts:
            return [name, _count(facts["rows"]), "", "", "", ""]
        if facts["fitted"] is None:
            counts = [WITHHELD, "most"] if facts["fits_most"] else ["most", WITHHELD]
        else:
            counts = [_count(facts["rows"] - facts["fitted"]), _count(facts["fitted"])]
        reasons = [name if n is None else f"{name} ({n:,})" for name, n in facts["missing"].items()]
        events = "" if summary["events"] is None else _count(facts["events"])
        return [name, _count(facts["rows"]), *counts, events, ", ".join(reasons)]

    whole = {**summary, "rows": summary["rows"] + summary["left_out"], "fitted": summary["rows"]}
    each = [row(*site) for site in summary["sites"].items()] if len(summary["sites"]) > 1 else []
    header = ["site", "rows", "left out", "included", "events", "missing values"]
    return _without_empty_columns([header, *each, row("all", whole)])


def agreement_table(summary: Summary) -> Rows:
    rows = []
    for each in summary["agreement"]:
        if meta := each.get("random_effects"):
            cells = [effect(summary, meta), f"{meta['i_squared']:.0%}", p_value(meta["p_value"])]
            rows.append([label(summary, each), str(len(each["sites"])), *cells])
    measure = f"random-effects {MEASURES[summary['family']]} (95% CI)"
    return [["term", "sites", measure, "I²", "p for difference"], *rows] if rows else []


def tests_table(tests: Sequence[Mapping[str, Any]]) -> Rows:
    rows = [
        [t["term"], f"{t['chi_squared']:.2f}", str(t["freedom"]), p_value(t["p_value"])]
        for t in tests
    ]
    return [["term", "χ²", "degrees of freedom", "p"], *rows] if rows else []


def at_risk_table(curves: Mapping[str, Mapping[str, Any]]) -> Rows:
    """At round times, or else at the last time before each that a curve has."""
    if not curves:
        return []
    last = max(curve["times"][-1] for curve in curves.values())
    step = round_step(last, SHOWN_TIMES)
    times = [float(f"{step * n:.12g}") for n in range(math.ceil(last / step - 1e-9) + 1)]

    def cell(curve: Mapping[str, Any], time: float) -> str:
        place = bisect.bisect(curve["times"], time) - 1
        count, told = _count(curve["at_risk"][place]), curve["times"][place]
        if told == time:
            return count
        return f"{count} at {told:g}" if told > time - step else "-"

    rows = [[name, *(cell(curve, time) for time in times)] for name, curve in curves.items()]
    return [["at risk after", "start", *(f"{time:g}" for time in times[1:])], *rows]


def intercepts_table(summary: Summary) -> Rows:
    each = {name: f["intercepts"] for name, f in summary["sites"].items() if f.get("intercepts")}
    names = summary["outcomes"] if summary["outcomes"][1:] else ["intercept"]
    rows = [[name, *(f"{value:.6g}" for value in values)] for name, values in each.items()]
    return [["site", *names], *rows] if rows else []


def equations(summary: Summary) -> list[str]:
    family, found = summary["family"], []
    whose = "stratum" if summary["strata"] else "site"
    for outcome in summary["outcomes"]:
        own = f"baseline log hazard({whose}, time)" if family == "cox" else f"intercept({whose})"
        parts = [f"+ {own}"] if summary["site_effect"] == "intercept" else []
        for row in (row for row in summary["coefficients"] if row["outcome"] == outcome):
            name = "" if row["term"] == INTERCEPT else f" {TIMES} [{row['term']}]"
            if (value := row["coefficient"]) is not None:
                parts.append(f"{MINUS if value < 0 else '+'} {abs(value):.6g}{name}")
            elif row["note"].startswith("separated"):
                parts.append(f"± ∞{name}")
        parts += [f"+ {offset}" for offset in summary["offsets"]]
        left = {
            "logistic": f"log odds({outcome})",
            "linear": f"mean {outcome}",
            "cox": "log hazard",
        }
        found.append(
            f"{left.get(family, f'log(mean {outcome})')} = {' '.join(parts).removeprefix('+ ')}"
        )
    return found


def methods(summary: Summary) -> str:
    sentences = [*_model_methods(summary), *_row_methods(summary), *_inference_methods(summary)]
    return " ".join([*sentences, "The analysis used Undrift."])


def _model_methods(summary: Summary) -> Iterator[str]:
    model, family = title(summary), summary["family"]
    model = model if family in ("cox", "poisson") else model[0].lower() + model[1:]
    yield f"We fitted a {model}, with the formula {summary['formula']}."
    levels = ["site"] if len(summary["sites"]) > 1 else []
    levels += [f"level of {name.removeprefix('strata(')[:-1]}" for name in summary["strata"]]
    if levels and summary["site_effect"] == "intercept":
        own = "baseline hazard" if family == "cox" else "intercept"
        yield f"The model had a separate {own} for each {' and '.join(levels)}."
    if family == "cox":
        yield "Tied times were handled by Efron's method."
    notes = {row["term"].removesuffix("[1]"): row["note"] for row in summary["coefficients"]}
    for name, note in notes.items():
        if note.startswith("knots") and name.endswith(")") and ":" not in name:
            yield f"The spline {name} had {note.partition(';')[0]}."
    if penalty := summary["penalty"]:
        yield f"The standardised coefficients had a ridge penalty of {penalty:g}."


def _row_methods(summary: Summary) -> Iterator[str]:
    if (sites := len(summary["sites"])) > 1:
        masked = ", under secure aggregation" if summary["is_masked"] else ""
        yield (
            f"The records stayed at the {sites:,} sites, which sent only sums over their "
            f"patients{masked}; the estimates are those that pooling the records would give."
        )
    rows = summary["rows"]
    yield f"The analysis included {rows:,} of {rows + summary['left_out']:,} rows."
    yield _left_out(summary)
    if any(row["term"].endswith(" missing") for row in summary["coefficients"]):
        yield "Where a variable has a term for being missing, the rows that lack it were kept."


def _inference_methods(summary: Summary) -> Iterator[str]:
    errors, freedom = f"{summary['errors']} standard errors", summary["freedom"]
    if summary["errors"] == "cluster-robust":
        errors += f", by patient ({summary['patients']:,} clusters)"
    if freedom:
        errors += f", on Student's t with {freedom:,.0f} degrees of freedom"
    yield f"We report Wald 95% confidence intervals and two-sided p-values from {errors}."
    if agreement_table(summary):
        yield (
            "To assess heterogeneity, each site that had enough patients fitted the model alone. "
            "We report I² and a random-effects estimate, with the Paule-Mandel variance and the "
            "Hartung-Knapp interval."
        )
    if summary.get("proportional_hazards"):
        yield (
            "Proportional hazards were tested by the Grambsch-Therneau score test, on the "
            "Kaplan-Meier time scale of each stratum."
        )
    if any(summary.get("curves", {}).values()):
        combined = ", from life tables summed over the sites" if len(summary["sites"]) > 1 else ""
        yield (
            f"Survival was estimated by the Kaplan-Meier method at a grid of times{combined}, with "
            "Greenwood's log-log intervals."
        )


def _count(value: float | None) -> str:
    return WITHHELD if value is None else f"{value:,.0f}"


def _without_empty_columns(rows: Rows) -> Rows:
    columns = [cells for cells in zip(*rows, strict=True) if any(cells[1:])]
    return [[*row] for row in zip(*columns, strict=True)]
