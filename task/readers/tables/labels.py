"""Give the examples of a task's sheets their labels, sites, groups and times."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from conf import schema
from conf.errors import BadInputError
from conf.validation import counted
from task.data import public
from task.data.examples import UNLABELLED, Corpus, Examples
from task.data.people import count_people
from task.data.signature import Column, Signature, key, name_sites
from task.data.splitting import linked
from task.objectives.lookup import objective_kind
from task.readers.tables.categories import commonest
from task.readers.tables.classes import Coded, as_event, read_classes, read_names
from task.readers.tables.events import check_durations, read_events
from task.readers.tables.ids import read_ids, refuse_named_ids
from task.readers.tables.kinds import find_numerals
from task.readers.tables.label_sets import read_label_sets
from task.readers.tables.numbers import read_numbers
from task.readers.tables.offering import read_people
from task.readers.tables.quality_checks import note_outside
from task.readers.tables.sheet import Sheet
from task.readers.tables.sheets import Sheets, every, notes_of
from task.readers.tables.times import holds_numbers, read_times


def labelled(
    inputs: Mapping[str, Examples],
    sheets: Sheets,
    signature: Signature,
    settings: schema.DataSettings,
    labels: Sequence[str],
    targets: Mapping[str, Sequence[np.ndarray]] | None = None,
) -> Corpus:
    """Join each split's `inputs` to its columns. `targets` are label columns already read."""
    task, parts, site_names = settings.task, every(sheets), list[str]()
    absent, fields = list(signature.absent), dict[str, Sequence[np.ndarray]]()
    kind, label = objective_kind(task), labels[0] if labels else ""
    declared = task if isinstance(task, schema.UsersData) and task.public else None
    is_listed = None
    if len(labels) > 1 and kind.reads_text and not kind.reads_lists:
        raise BadInputError(
            "task.label lists several columns, which needs task.target=labels, or numbers"
        )
    if not labels:
        fields["labels"] = [np.zeros(len(sheet), np.int64) for sheet in parts]
        signature = signature.model_copy(update={"classes": [UNLABELLED]})
    elif kind.reads_lists:
        cells, fields["labels"] = read_label_sets(parts, labels)
        if declared:
            cells, others = public.listed_sets(cells, public.label_names(declared))
            if others:
                parts[0].notes.append(
                    f"Leaving out {counted(len(others), 'label')} that task.schema does not list, "
                    f"such as {others[0][:40]!r}"
                )
        signature = signature.model_copy(update={"classes": cells})
    elif not kind.reads_text:
        read, duration = dict(targets or {}), getattr(task, "duration", None)
        if isinstance(task, schema.UsersData) and duration:
            read[key(label)], lacking = read_events(parts, task, settings.is_site)
            absent += [] if declared else [f"task.positive={name}" for name in lacking]
        each = [_targets(parts, title, read.get(key(title), ())) for title in labels]
        fields["labels"] = [np.column_stack(columns) for columns in zip(*each, strict=True)]
        named = [
            Column(name=key(title), title=title if len(labels) > 1 else "") for title in labels
        ]
        signature = signature.model_copy(update={"targets": named})
        if duration:
            check_durations(parts, duration, each[1])
        for target, values in zip(
            public.with_schema(signature, settings).targets, each, strict=True
        ):
            if target.bounds and not duration:
                note_outside(parts[0], target.title, np.concatenate(values), target.bounds)
    else:
        positive = getattr(task, "positive", None)
        classes, fields["labels"] = read_classes(parts, label, is_event=bool(positive or declared))
        if positive or declared:
            found = np.bincount(np.concatenate(fields["labels"]), minlength=len(classes))
            parts[0].as_written[key(label)] = commonest(classes, found)
        if declared and (declared.label_facts or not positive):
            classes, fields["labels"] = _as_listed(parts, declared, classes, fields["labels"])
            is_listed = [codes >= 0 for codes in fields["labels"]]
        if positive:
            is_event, lacking = as_event(parts[0], classes, positive, settings.is_site)
            if declared:  # which labels a site has is then its secret
                parts[0].notes.extend(f"No row has task.positive={name}" for name in lacking)
            elif settings.min_rows > 1:
                rare = _rare_events(parts, classes, np.concatenate(fields["labels"]), settings)
                absent += [f"task.positive={name}" for name in rare]
            else:
                absent += [f"task.positive={name}" for name in lacking]
            fields["labels"] = [is_event[codes] for codes in fields["labels"]]
            classes = public.event_names(positive)
        signature = signature.model_copy(update={"classes": classes})
    if site := settings.site_column:
        spellings, codes = read_names(parts, site)
        rows = dict(zip(spellings, np.bincount(np.concatenate(codes)).tolist(), strict=True))
        site_names, sites = name_sites(rows)
        fields["sites"] = [np.array(sites)[own] for own in codes]
    row_sites = np.concatenate(fields["sites"]) if site else None
    ids = _ids(sheets, task, row_sites, groups := _groups(sheets, task))
    if (groups := linked(groups, ids)) is not None:
        fields["groups"] = np.split(groups, np.cumsum([*map(len, parts)])[:-1])
    if (people := read_people(parts, settings.person) if settings.person else ids) is not None:
        fields["people"] = np.split(people, np.cumsum([*map(len, parts)])[:-1])
    refuse_named_ids(parts, signature, settings, row_sites, groups)
    if time := getattr(task, "time", None):
        fields["times"] = read_times(parts, time)
        if isinstance(task, schema.Table) and holds_numbers(parts, time):
            signature = signature.model_copy(update={"has_numeric_time": True})
    if (title := getattr(task, "id", None)) and key(title) not in parts[0].columns:
        if not settings.is_site:
            parts[0].column(title)
        absent.append(f"task.id={title}")

    if settings.secret:
        flags = [np.isin(s.numbers, () if s.unlabelled is None else s.unlabelled) for s in parts]
        if is_listed:
            flags = [own | ~is_in for own, is_in in zip(flags, is_listed, strict=True)]
            fields["labels"], is_listed = [codes.clip(0) for codes in fields["labels"]], None
        if any(own.any() for own in flags):
            fields["is_unlabelled"] = flags

    splits, start = {}, 0
    for split, own in sheets.items():
        joined = {f: np.concatenate(a[start : start + len(own)]) for f, a in fields.items()}
        splits[split] = replace(inputs[split], **joined)
        if is_listed and not (kept := np.concatenate(is_listed[start : start + len(own)])).all():
            splits[split] = splits[split].select(np.flatnonzero(kept))
        start += len(own)
    signature = signature.model_copy(update={"absent": absent})
    return Corpus(
        splits,
        signature,
        site_names=site_names,
        notes=notes_of(sheets),
        has_repeated_ids=ids is not None,
        lengths={
            s: sum(len(n) + sum(n.no_outcome.values()) for n in own) for s, own in sheets.items()
        },
        as_written={} if site else parts[0].as_written,
        no_outcome=dict(sum((Counter(sheet.no_outcome) for sheet in parts), Counter[str]())),
    )


def _rare_events(
    sheets: Sequence[Sheet], classes: list[str], codes: np.ndarray, settings: schema.DataSettings
) -> list[str]:
    """A site says that it lacks a label that too few people have, or it would tell of them."""
    task = settings.task
    if not isinstance(task, schema.UsersData) or task.accepts(task.labels[0], by_name=True):
        return []
    people = read_people(sheets, settings.person) if settings.person else None
    return [
        name
        for name in task.positive or ()
        if count_people(people, as_event(sheets[0], classes, [name], True)[0][codes] > 0)
        < settings.min_rows
    ]


def _groups(sheets: Sheets, task: schema.Task) -> np.ndarray | None:
    if not (title := getattr(task, "group", None)):
        return None
    groups = np.concatenate(read_names(every(sheets), title)[1])
    if shared := _in_both(sheets, groups):
        raise BadInputError(f"{shared} values of '{title}' are in both train and test")
    return groups


def _ids(
    sheets: Sheets, task: schema.Task, sites: np.ndarray | None, groups: np.ndarray | None
) -> np.ndarray | None:
    """Return a code for each row's `task.id`, if that keeps together rows that `groups` do not."""
    if not isinstance(task, schema.UsersData | schema.Generate) or not (title := task.id):
        return None
    ids = None if task.accepts(title, by_name=True) else read_ids(every(sheets), title, sites)
    if ids is None or (groups is not None and _is_within(ids, groups)):
        return None
    if _in_both(sheets, ids):
        raise BadInputError(
            f"some values of '{title}' are in both train and test. Keep each one's rows in one "
            f"file; or if they are different people, add \"task.accept=['{title}']\""
        )
    sheets["train"][0].notes.append(
        f"Column '{title}' has {counted(len(np.unique(ids)), 'id')} in {len(ids):,} rows. The "
        "rows of each stay together when rows are held out"
    )
    return ids


def _in_both(sheets: Sheets, codes: np.ndarray) -> int:
    trained = sum(map(len, sheets["train"]))
    return len(np.intersect1d(codes[:trained], codes[trained:]))


def _is_within(ids: np.ndarray, groups: np.ndarray) -> bool:
    _, first, kinds = np.unique(ids, return_index=True, return_inverse=True)
    return bool((groups == groups[first][kinds]).all())


def _as_listed(
    sheets: Sequence[Sheet], task: schema.UsersData, found: list[str], codes: Sequence[np.ndarray]
) -> Coded:
    """Return the schema's labels, and each row's place among them or else -1."""
    names = public.label_names(task)
    for label in task.positive or ():
        if public.listed_labels([label], names) < 0:
            raise BadInputError(f"task.positive={label} is not among task.schema's labels")
    places, rows = public.listed_labels(found, names), np.bincount(np.concatenate(codes))
    example = f"such as {found[places.argmin()][:40]!r}"
    if (places < 0).all():
        error = BadInputError(
            f"no row has any of task.schema's labels in column '{task.labels[0]}'"
        )
        error.add_note(f"it has others, {example}")
        raise error
    if count := int(rows[places < 0].sum()):
        sheets[0].notes.append(
            f"Leaving out {counted(count, 'row')} whose label task.schema does not list, {example}"
        )
    return names, [places[own] for own in codes]


def _targets(sheets: Sequence[Sheet], title: str, read: Sequence[np.ndarray]) -> list[np.ndarray]:
    if not read:
        read = [read_numbers([c])[c.title].values for c in find_numerals(sheets, key(title), True)]
    for sheet, values in zip(sheets, read, strict=True):
        for place in np.flatnonzero(np.isnan(values)):
            cell = sheet.texts(title)[place].as_py() or None
            raise sheet.fault(int(place), f"column '{title}' is empty", cell)
    return list(read)
