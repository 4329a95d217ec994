"""Write a validation's folder, and word it for the terminal."""

from dataclasses import dataclass
from pathlib import Path

from task.cells import aligned, as_text
from undrift.report.gathering import VALIDATION_FILE
from undrift.report.latex import plain_latex
from undrift.report.page import PAGE, write_page
from undrift.report.tables import as_csv
from undrift.studies.validate import wording
from undrift.studies.validate.plots import plots
from undrift.studies.validate.results import Document

SCORES_IN_A_TABLE = 5


@dataclass(frozen=True)
class Written:
    folder: Path
    document: Document

    def __str__(self) -> str:
        document = self.document
        table = aligned(wording.table(document, wording.main_scores(document)))
        lines = [table, "", *wording.answer(document), *document["notes"]]
        lines.append(f"Every score, and the plots: {self.folder / PAGE}")
        if "next" in document:
            lines.append(f"To train on every site: {document['next']}")
        return "\n".join(lines)


def write(folder: Path, document: Document) -> Written:
    main = wording.main_scores(document)
    rest, step = [name for name in document["scores"] if name not in main], SCORES_IN_A_TABLE
    groups = [main, *(rest[start : start + step] for start in range(0, len(rest), step))]
    tables = [wording.table(document, names) for names in groups]
    sites = [*document["sites"].items()]
    if wording.has_summary(document):
        sites.append((wording.AVERAGE, document["overall"]))
    rows = [
        {"site": as_text(name)} | {key: value for key, value in own.items() if key != "calibration"}
        for name, own in sites
    ]
    caption = f"Validation of {document['method']} ({document['design']}), with 95% intervals."
    write_page(
        folder,
        "validation.html",
        downloads={
            "validation.csv": as_csv(rows),
            "validation.tex": plain_latex(caption, tables[0]),
        },
        documents={VALIDATION_FILE: document},
        document=document,
        answer=wording.answer(document),
        has_summary=wording.has_summary(document),
        tables=tables,
        plots=plots(document),
    )
    return Written(folder, document)
