"""Show how a user's data were read, so that no guess about a file is silent."""

import logging
from collections.abc import Iterable

from conf import schema
from conf.validation import counted
from task.data.signature import Column, Signature, key
from task.data.spellings import Spellings, is_number, same_number

LISTED_COLUMNS, LISTED_NAMES, LISTED_WARNINGS = 40, 4, 20
FEW_FRACTIONS, FEW_WHOLE_NUMBERS = 10, 20

log = logging.getLogger("undrift")


def show_reading(
    settings: schema.DataSettings, signature: Signature, rows: int, notes: Iterable[str] = ()
) -> None:
    """Log a table of the columns, and the warnings. `rows` are those that `signature` counts.

    All but the `notes` follows from the signature, which a server may know.
    """
    warnings = list(notes)
    if isinstance(task := settings.task, schema.UsersData):
        if isinstance(task, schema.Table):
            log.info("%s", _table(task, settings.site_column, signature, rows))
        warnings += _doubts_of_labels(task, signature.classes) + _doubts_of_columns(signature)
    elif isinstance(task, schema.Series):
        kinds = (f"{_short(c.title or c.name)} ({_kind(c)})" for c in signature.columns)
        log.info(
            "Forecasting %d steps of %s from the last %d of: %s",
            *(task.horizon, task.label, task.window, ", ".join(kinds)),
        )
    show_notes(warnings)


def show_notes(notes: Iterable[str], where: object = "") -> None:
    notes, start = list(notes), f"{where}: " if where else ""
    for note in notes[:LISTED_WARNINGS]:
        log.warning("%s%s", start, note)
    if len(notes) > LISTED_WARNINGS:
        log.warning("%s... and %d more warnings", start, len(notes) - LISTED_WARNINGS)


def _table(task: schema.Table, site: str | None, signature: Signature, rows: int) -> str:
    columns = signature.columns
    is_counted = any(column.count for column in columns)  # under privacy, sites tell no counts
    lines = [("column", "missing" if is_counted else "", "read as")]
    for column in columns[:LISTED_COLUMNS]:
        missing = _share(rows - column.count, rows) if is_counted else ""
        lines.append((column.title or column.name, missing, _kind(column)))
    if rest := columns[LISTED_COLUMNS:]:
        numeric = sum(column.categories is None for column in rest)
        missing = _share(sum(rows - c.count for c in rest), rows * len(rest)) if is_counted else ""
        kinds = f"{numeric:,} of numbers, {len(rest) - numeric:,} of categories"
        lines.append((f"{len(rest):,} more", missing, kinds))
    label = f"label, {_listed(signature.classes)}" if signature.classes else "label, a number"
    roles = {key(title): (title, "ignored") for title in task.ignore[:LISTED_COLUMNS]}
    roles |= {key(title): (title, "row number, not a feature") for title in signature.row_numbers}
    roles |= {key(title): (title, "date, not a feature") for title in signature.dates}
    roles |= {key(title): (title, "unreadable, not a feature") for title in signature.unreadable}
    for title, role in (
        (task.id, "id"),
        (task.time, "time"),
        (task.group, "group"),
        (site, "site"),
    ):
        if title:
            roles[key(title)] = (title, f"{role}, not a feature")
    if task.duration:
        event = " or ".join(task.positive) if task.positive else "1, yes or dead"
        roles = {
            "": (task.labels[0], f"label, the event where it is {_short(event, 40)}"),
            key(task.duration): (task.duration, "duration, to the event or to censoring"),
        } | roles
    else:
        roles = {"": (", ".join(task.labels), label)} | roles
    if task.time and not task.duration and signature.has_numeric_time:
        advice = "for a time to an event, use task.target=survival and task.duration"
        roles[key(task.time)] = (task.time, f"a number that only orders the split; {advice}")
    lines += [(title, "", role) for title, role in roles.values()]
    lines = [(_short(title, 30), missing, kind) for title, missing, kind in lines]
    first, second = (max(len(line[n]) for line in lines) for n in (0, 1))
    return "\n".join(f"{title:{first}}  {share:>{second}}  {kind}" for title, share, kind in lines)


def _kind(column: Column) -> str:
    if column.categories is not None:
        kind = "category with an indicator" if column.has_indicator else "category"
        return f"{kind}, {_listed(column.categories)}"
    words = ["number" + (" from {:g} to {:g}".format(*column.bounds) if column.bounds else "")]
    if (notation := column.notation) and notation.unit:
        words.append(f"in {_short(notation.unit)}")
    if notation and notation.marks and (notation.decimal == "comma" or "," in notation.marks):
        words.append(f"decimal {notation.decimal}")
    return ", ".join([*words, "with an indicator"] if column.has_indicator else words)


def _listed(names: list[str]) -> str:
    shown = [*map(_short, names[:LISTED_NAMES])]
    if len(names) > LISTED_NAMES:
        shown.append("...")
    return f"{counted(len(names), 'value')}: {' / '.join(shown)}".rstrip(": ")


def _short(text: str, most: int = 20) -> str:
    """Control characters would act on the terminal."""
    text = "".join(c if c.isprintable() else " " for c in text)
    return text if len(text) <= most else f"{text[: most - 3]}..."


def _share(part: int, whole: int) -> str:
    text = f"{part / max(1, whole):.0%}"
    return {"0%": "<1%", "100%": ">99%"}.get(text, text) if 0 < part < whole else text


def _doubts_of_labels(task: schema.UsersData, classes: list[str]) -> list[str]:
    known = set(classes)
    parts = {name: {part.strip() for part in name.split(",")} for name in classes if "," in name}
    lists = [name for name in parts if parts[name] <= known]
    if lists and 2 * len(lists) > len(parts):
        return [
            f"Labels such as {lists[0][:40]!r} are each one class, not a list of several; for "
            "that, set task.target=labels"
        ]
    doubts = []
    if twins := Spellings(classes).twins():
        doubts.append(
            f"The labels {twins[0][:40]!r} and {twins[1][:40]!r} are two classes; "
            "if they are one, spell them alike"
        )
    if all(map(is_number, classes)):
        values = {float(same_number(name)) for name in classes}
        is_whole = all(value.is_integer() for value in values)
        is_numbered = values in ({*range(len(values))}, {*range(1, len(values) + 1)})
        if not is_numbered and len(values) > (FEW_WHOLE_NUMBERS if is_whole else FEW_FRACTIONS):
            doubts.append(
                f"Column '{task.label}' looks like a measurement, and is read as {len(classes):,} "
                "classes; to predict a number, set task.target=number"
            )
    return doubts


def _doubts_of_columns(signature: Signature) -> list[str]:
    doubts = [
        f"Column '{_short(title, 40)}' looks like a row number or an id, so it is left out; if it "
        "is a feature, name it in task.accept"
        for title in signature.row_numbers
    ]
    doubts += [
        f"Column '{_short(title, 40)}' holds dates, so it is left out; to test on the latest rows, "
        "name it in task.time"
        for title in signature.dates
    ]
    return doubts + [
        f"In column '{column.name}', {twins[0][:40]!r} and {twins[1][:40]!r} are two categories; "
        "if they are one, spell them alike"
        for column in signature.columns
        if (twins := Spellings(column.categories or []).twins())
    ]
