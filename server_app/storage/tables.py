"""Write and show the tables that a strategy leaves."""

import csv
import io
import logging
import math
from pathlib import Path

from task.cells import Table, aligned, as_text
from task.files import write_atomically

log = logging.getLogger("undrift")

SHOWN_ROWS, SHOWN_WIDTH = 40, 30


def as_csv(table: Table) -> bytes:
    rows, text = [[*table], *zip(*table.values(), strict=True)], io.StringIO()
    cells = ([_cell(value, ".10g") for value in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue().encode("utf-8-sig")  # or Excel garbles accents


def write_table(path: Path, table: Table) -> None:
    rows = [*zip(*table.values(), strict=True)]
    write_atomically(path, as_csv(table))
    if len(rows) <= SHOWN_ROWS:
        shown = ([_cell(value, ".3g")[:SHOWN_WIDTH] for value in [t, *table[t]]] for t in table)
        varied = [column for column in shown if len({*column[1:]}) > 1 or len(rows) == 1]
        log.info("%s", aligned([*zip(*varied, strict=True)]) if varied else "")
    log.info("Wrote %s", path)


def _cell(value: str | float, form: str) -> str:
    if isinstance(value, str):
        return as_text(value)
    return "" if math.isnan(value) else format(value, form)
