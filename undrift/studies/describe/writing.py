"""A description as files, and as text for a terminal."""

from collections.abc import Mapping
from pathlib import Path

from conf.validation import counted, listed, printable
from task.cells import aligned
from task.findings.finding import as_text
from undrift.report.drawing import MOST_CLIENTS
from undrift.report.latex import plain_latex
from undrift.report.page import write_page
from undrift.studies.describe import plots
from undrift.studies.describe.description import Description
from undrift.studies.describe.table1 import CAPTION, Rows, table1, table1_csv

DOCUMENT, RULES = "description.json", "harmonize.yaml"
PRINTED_SITES, PRINTED_ROWS, PRINTED_WIDTH = 6, 60, 40
LEFT_OUT = {
    "dates": "Not described, as dates: {}.",
    "row_numbers": "Not described, as row numbers or ids: {}.",
    "unreadable": "Not described, as free text, ids, or numbers mixed with text at some site: {}. "
    "Name one in task.use to see why.",
    "coding": "No total until the sites code them alike: {}.",
}


def write_description(description: Description, folder: Path, more: Mapping[str, str]) -> Path:
    """`more` are files by name."""
    rows = table1(description)
    return write_page(
        folder,
        "description.html",
        downloads={
            "table1.csv": table1_csv(rows),
            "table1.tex": plain_latex(CAPTION, rows),
            **more,
        },
        documents={DOCUMENT: description.document()},
        description=description,
        summary=summary(description),
        rows=_with_sites(rows, MOST_CLIENTS),
        caption=CAPTION,
        plots=plots,
        most_sites=MOST_CLIENTS,
    )


def summary(description: Description) -> list[str]:
    size = f"{counted(description.site_count, 'site')} with {description.total.rows:,.0f} rows."
    sentences = [size]
    if names := description.sitting_out:
        sentences.append(f"Too small to be described: {printable(listed(names))}.")
    for reason, words in LEFT_OUT.items():
        if titles := [each.column for each in description.left_out if each.reason == reason]:
            sentences.append(words.format(printable(listed(titles, 20))))
    if not description.sites:
        sentences.append("Under secure aggregation, only their total is known.")
    if shape := description.image_shape:
        sentences.append(f"The images are read as {' x '.join(map(str, shape))}.")
    if constant := description.constant:
        sentences.append(f"One value only, which may be real: {printable(listed(constant, 8))}.")
    if (skew := description.label_skew) is not None:
        sentences.append(f"{skew_in_words(skew)}.")
    return sentences


def skew_in_words(skew: float) -> str:
    return f"Label skew {skew:.3f} (0: every client has the same mix; near 1: none shares a label)"


def as_printed(description: Description) -> str:
    rows = _with_sites(table1(description), PRINTED_SITES)
    shown = [[_short(cell) for cell in row] for row in rows[: PRINTED_ROWS + 1]]
    lines = [line.rstrip() for line in aligned(shown).splitlines()]
    if len(description.sites) > PRINTED_SITES or len(rows) > len(shown):
        lines.append("... and more in table1.csv")
    if any("*" in cell or "≥" in cell for row in shown[1:] for cell in row[1:]):
        lines.append("* is withheld, and ≥ is a total without such cells.")
    lines += ["", " ".join(summary(description))]
    if found := description.findings:
        lines += [f"{counted(len(found), 'finding')}, on which a run would stop:", as_text(found)]
    elif description.is_checked:
        lines.append("No findings: nothing looks like a difference in how the files are written.")
    return "\n".join(lines)


def _with_sites(rows: Rows, most: int) -> Rows:
    return [[*row[: 2 + most], row[-1]] for row in rows] if len(rows[0]) > most + 3 else rows


def _short(cell: str) -> str:
    half = PRINTED_WIDTH // 2
    return printable(cell if len(cell) <= PRINTED_WIDTH else f"{cell[: half - 3]}...{cell[-half:]}")
