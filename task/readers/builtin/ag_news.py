"""AG News, from the Hugging Face hub or from the original CSV files."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from conf.schema import AgNews, DataSettings
from task.data.examples import Corpus
from task.data.overview import show_notes
from task.readers.locations import Sources
from task.readers.tables.rows import Row, headerless_rows
from task.readers.tables.sheet import Reading
from task.readers.tables.sheets import read_sheets
from task.readers.text import TextEncoder

CLASSES = ["World", "Sports", "Business", "Sci/Tech"]
_LABELS = {f"{place + 1}{tail}": place for place in range(len(CLASSES)) for tail in ("", ".0")}
_LAYOUT = "class, title, description"

Articles = tuple[list[str], list[int]]


def read_ag_news(task: AgNews, sources: Sources, settings: DataSettings) -> Corpus:
    notes: list[str] = []
    articles = {s: _read_files(p, notes) for s, p in sources.files.items()} or {
        split: (sheet.texts("text").to_pylist(), sheet.column("label").to_pylist())
        for split, (sheet,) in read_sheets(sources, Reading()).items()
    }
    encoder = TextEncoder.for_task(task, settings.revision)
    splits = {
        split: replace(encoder.encode(texts), labels=np.array(labels, np.int64))
        for split, (texts, labels) in articles.items()
    }
    return Corpus(splits, encoder.signature(CLASSES), encoder.description, notes=notes)


def read_new_articles(path: Path) -> list[str]:
    """Read rows of text, or of title and description, with or without a class before them."""
    rows, notes = headerless_rows([path], range(1, 4), _LAYOUT, is_new=True)
    show_notes(notes, path)
    rows = _without_header(rows)
    cells = next(row.cells for row in rows if any(row.cells) or row is rows[-1])
    skip = len(cells) == 3 or (len(cells) == 2 and cells[0] in _LABELS)
    return [" ".join(row.cells[skip:]).strip() for row in rows]


def _read_files(paths: list[Path], notes: list[str] | None = None) -> Articles:
    rows, found = headerless_rows(paths, range(3, 4), _LAYOUT)
    rows = _without_header(rows)
    if notes is not None:
        notes += found
    for row in rows:
        if row.cells[0] not in _LABELS:
            raise row.fault("the class must be 1, 2, 3 or 4", row.cells[0])
    return [" ".join(r.cells[1:]).strip() for r in rows], [_LABELS[r.cells[0]] for r in rows]


def _without_header(rows: list[Row]) -> list[Row]:
    # Copies in circulation often add a header, such as "Class Index,Title,Description".
    has_header = len(rows) > 1 and rows[0].cells[-1].lower() in ("description", "text")
    return rows[has_header:]
