"""`task=series`: a table's rows in the order of time, with its gaps marked."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from conf import schema
from conf.errors import BadInputError
from conf.validation import counted
from task.data import features
from task.data.examples import Corpus, Examples, NewRows, unlabelled
from task.data.parts import Parts
from task.data.signature import Signature, key
from task.data.windows import Windows
from task.readers.locations import Sources
from task.readers.tables import table
from task.readers.tables.cautions import in_words, table_marks
from task.readers.tables.classes import read_names
from task.readers.tables.preparing import read_prepared
from task.readers.tables.sheet import Sheet
from task.readers.tables.sheets import every, notes_of
from task.readers.tables.times import read_times

GAP = 1.5
"""Times the usual step, which leaves room for months of unequal length."""


def read_series(
    task: schema.Series,
    sources: Sources,
    settings: schema.DataSettings,
    trained: Signature | None = None,
) -> Corpus:
    sheets = read_prepared(sources, settings, [task.label])
    plain = _as_table(task)
    titles = list(dict.fromkeys(map(key, [task.label, *task.features])))
    corpus = table.from_sheets(plain, sheets, replace(settings, task=plain), trained, titles)
    splits = {}
    for split, rows in corpus.splits.items():
        order, _, stretches = _in_order(task, sheets[split], np.asarray(rows.times), rows.sites)
        rows = replace(rows.select(order), inputs=rows.inputs[order], rows=None)
        splits[split] = replace(rows, stretches=stretches)
    times = {split: np.asarray(rows.times) for split, rows in splits.items()}
    if "test" in times and times["test"].min() <= times["train"].max():
        _refuse_repeats(task, splits["train"], splits["test"])
        every(sheets)[0].notes.append("Some test rows are no later than the last training row")
    signature = corpus.signature.model_copy(update={"steps": task.window})
    return replace(corpus, splits=splits, signature=signature, notes=notes_of(sheets))


def _refuse_repeats(task: schema.Series, train: Examples, test: Examples) -> None:
    """A test series may begin with a window of training rows, as none of those is forecast."""
    known = {*zip(np.asarray(train.times).tolist(), train.labels[:, 0].tolist(), strict=True)}
    pairs = zip(np.asarray(test.times).tolist(), test.labels[:, 0].tolist(), strict=True)
    is_known = np.array([pair in known for pair in pairs])
    for rows in Parts(np.asarray(test.stretches)):
        # Another series may have the same value at the same time, but not for so long.
        start = rows[: task.window + 1]
        if len(start) > task.window and is_known[start].all() and np.ptp(test.labels[start]):
            raise BadInputError(
                "the test data repeat training rows, which the model would be asked to forecast; "
                f"let them begin at most {task.window} rows before the training rows end"
            )


def read_latest(task: schema.Series, sheet: Sheet, signature: Signature) -> NewRows:
    """Return the last window of each series, and its name and last time as they are typed."""
    sheet.column(task.label)
    order, series, stretches = _in_order(task, [sheet], read_times([sheet], task.time)[0], None)
    ends = np.flatnonzero(np.diff(series, append=-1))
    for end in ends:
        if (known := np.sum(stretches == stretches[end])) < task.window:
            problem = f"a forecast needs {task.window} rows with no gap up to here, not {known}"
            raise sheet.fault(order[end], problem)
    cells, used = table.read_new_cells(sheet, signature), ends[:, None] - np.arange(task.window)
    marks = table_marks(sheet, cells, signature.columns)
    cautions = in_words(((text, holds[order[used]].any(1)) for text, holds in marks), len(ends))
    cells = cells[order]
    for place in used[np.isnan(cells[used, 0])]:
        raise sheet.fault(order[place], f"column '{task.label}' is empty")
    rows = features.encode(cells, signature.columns, signature.columns, task.standardize)
    titles = [title for title in (task.group, task.time) if title]
    windows = Windows(np.asarray(rows), ends + 1 - task.window, task.window)
    copied = {title: sheet.texts(title).take(order[ends]).to_pylist() for title in titles}
    return NewRows(unlabelled(windows[:]), copied, cautions)


def _as_table(task: schema.Series) -> schema.Table:
    shared = task.model_dump(include={*schema.Table.model_fields} - {"name", "group", "accept"})
    return schema.Table(
        name="table",
        target="number",
        group=None,
        ignore=[],
        categories=[],
        accept=["all"],
        **shared,
    )


def _in_order(
    task: schema.Series, sheets: Sequence[Sheet], times: np.ndarray, sites: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows by series and time, and for those their series and unbroken stretches."""
    series = np.zeros(len(times), np.int64)
    if task.group:
        series = np.concatenate(read_names(sheets, task.group)[1])
    if sites is not None:
        series = series + sites * (series.max() + 1)
    order = np.lexsort((times, series))
    steps, goes_on = np.diff(times[order]), np.diff(series[order]) == 0
    for place in order[1:][goes_on & (steps == 0)]:
        advice = "" if task.group else "; if the file has several series, name them with task.group"
        sheet, row = _located(sheets, place)
        problem = f"the time in '{task.time}' is also another row's{advice}"
        raise sheet.fault(row, problem, sheet.texts(task.time)[row].as_py())
    usual = np.quantile(steps[goes_on], 0.5, method="lower") if goes_on.any() else np.inf
    is_gap = goes_on & (steps > GAP * usual)
    for kind, places, result in (
        ("gap", order[1:][is_gap], "No window spans one"),
        ("short step", order[1:][goes_on & (steps * GAP < usual)], "Each counts as a whole one"),
    ):
        if len(places):
            sheet, row = _located(sheets, places[0])
            sheet.notes.append(
                f"Column '{task.time}' has {counted(len(places), kind)}, the first before row "
                f"{sheet.numbers[row]}. {result}"
            )
    return order, series[order], np.cumsum([0, *(is_gap | ~goes_on)])


def _located(sheets: Sequence[Sheet], place: int) -> tuple[Sheet, int]:
    for sheet in sheets[:-1]:
        if place < len(sheet):
            return sheet, int(place)
        place -= len(sheet)
    return sheets[-1], int(place)
