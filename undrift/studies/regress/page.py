"""Write a regression's files, and show its tables."""

import logging
from pathlib import Path

from server_app.storage.tables import as_csv
from task.cells import aligned
from task.files import as_json
from undrift.report.latex import plain_latex
from undrift.report.page import write_page
from undrift.studies.regress import plots, wording
from undrift.studies.regress.wording import Summary

log = logging.getLogger("undrift")

SUMMARY, COEFFICIENTS = "summary.json", "coefficients"
SIGNIFICANT = 0.05


def write_results(folder: Path, summary: Summary) -> None:
    rows = summary["coefficients"]
    table = {name: [row[name] for row in rows] for name in summary["columns"]}
    summary = as_json({name: value for name, value in summary.items() if name != "columns"})
    effects, curves = wording.effects_table(summary), summary.get("curves", {})
    downloads: dict[str, str | bytes] = {f"{COEFFICIENTS}.csv": as_csv(table)}
    if rows:
        downloads[f"{COEFFICIENTS}.tex"] = plain_latex(wording.headline(summary), effects)
    page = write_page(
        folder,
        "regression.html",
        downloads=downloads,
        documents={SUMMARY: summary},
        summary=summary,
        words=wording,
        measure=wording.MEASURES[summary["family"]],
        doubts=doubts(summary),
        effect_plots=plots.effect_plots(summary),
        site_plots=plots.site_plots(summary),
        curves=[
            (plots.survival_plot(name, curves[kind]), wording.at_risk_table(curves[kind]))
            for kind, name in (("groups", "All sites together"), ("sites", "By site"))
            if curves.get(kind)
        ],
    )
    log.info("%s\n\nWrote %s", as_text(summary), page)


def doubts(summary: Summary) -> list[str]:
    """Return what a reader should know before trusting the table."""
    found = []
    tests = [
        test for test in summary.get("proportional_hazards", ()) if test["p_value"] < SIGNIFICANT
    ]
    if names := [test["term"] for test in tests if test["term"] != "(all terms)"]:
        found.append(
            f"The hazard ratio changes with time for {', '.join(names)} (p < {SIGNIFICANT}), so "
            "the table gives its average over the follow-up."
        )
    differing = [
        wording.label(summary, each)
        for each in summary["agreement"]
        if each.get("random_effects", {}).get("p_value", 1) < SIGNIFICANT
    ]
    if differing:
        found.append(
            f"The sites' own estimates differ for {', '.join(differing)} (p < {SIGNIFICANT})."
        )
    return found


def as_text(summary: Summary) -> str:
    tables = [wording.effects_table(summary)]
    if summary["left_out"]:
        tables.insert(0, wording.inclusion_table(summary))
    parts = [wording.headline(summary), *(aligned(rows) for rows in tables if rows)]
    return "\n\n".join([*parts, *filter(None, ["\n".join(doubts(summary))])])
