"""`deploy allow`: name a site's data in its node.toml, and list the columns that it offers."""

import json
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from client_app.policy import Policy
from client_app.site.rules import learnt_columns, read_columns
from client_app.site.site_config import NODE_CONFIG, SiteConfig, read_text
from conf import schema
from conf.compose import compose_jobs
from conf.errors import BadInputError
from conf.overrides import Overrides, parse
from conf.validation import flatten, listed, printable
from task.data.signature import key
from task.data.spellings import is_number
from task.loading.data import rounded
from task.readers.locations import files_below, find_sources
from task.readers.tables.identifiers import repeating_id, what_identifies
from task.readers.tables.sheet import Reading, Sheet, is_among
from task.readers.tables.sheets import read_sheets

_LISTS = ("features", "labels", "split_by", "person", "columns", "tasks", "rows")
"""The keys that describe one file, and so are all replaced."""


def allow(folder: Path, file: Path, settings: Sequence[str]) -> None:
    if not file.exists():
        raise BadInputError(f"{file} does not exist")
    SiteConfig.read(folder)
    given, file = parse(settings)[0], file.absolute()
    own = {k.removeprefix("policy."): given.pop(k) for k in [*given] if k.startswith("policy.")}
    given = {**({} if "task._target_" in given else {"task": _guess_task(file)}), **given}
    given.pop("task.sites", None)
    task = compose_jobs([given | {"task.path": str(file)}])[0][1].task
    found, left_out = _offer(task, given, own.get("person"))
    values = {f"policy.{k}": v for k, v in (dict.fromkeys(_LISTS) | found | own).items()}
    path = folder / NODE_CONFIG
    text = _with_values(read_text(path), {"data": str(file), **values})
    policy = SiteConfig.parse(text, path).policy
    path.write_text(text, "utf-8")  # in place, which keeps its owner and mode
    print(_account(path, file, policy, left_out))


def identifying(folder: Path, own: SiteConfig) -> dict[str, str]:
    """Return the columns that a site offers though `allow` would not, and what each looks like."""
    policy, data = own.policy, own.node_config(folder).get("data")
    if not (data and policy.labels and _guess_task(Path(str(data))) == "table"):
        return {}
    given: Overrides = {"task": "table", "task.path": str(data), "task.label": policy.labels[-1]}
    titles = dict.fromkeys([*policy.features, *policy.labels])
    try:
        task = compose_jobs([given | {"task.columns": policy.columns}])[0][1].task
        sheet = read_sheets(find_sources(task), Reading.of(task, policy.labels[-1:]))["train"][0]
        kinds = {t: what_identifies(sheet, t) for t in titles if key(t) in sheet.columns}
    except BadInputError:  # it is no plain table, as the check of its data says
        return {}
    # A site of texts has only those to offer.
    has_texts = all(kinds.get(title) == "free text" for title in policy.features)
    return {
        t: kind for t, kind in kinds.items() if kind and not (has_texts and kind == "free text")
    }


def _guess_task(file: Path) -> str:
    suffixes = {path.suffix.lower() for path in files_below(file)} if file.is_dir() else set()
    return "image" if suffixes & Image.registered_extensions().keys() - {".pdf"} else "table"


def _offer(
    task: schema.Task, given: Overrides, person: Any
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the policy's keys, and why each other column is left out."""
    if not isinstance(task, schema.OwnFiles):
        return {} if isinstance(task, schema.CustomTask) else {"tasks": [task.name]}, {}
    is_open = isinstance(task, schema.Table) and "task.label" not in given
    labels, features = [] if is_open else learnt_columns(task), read_columns(task)
    found: dict[str, Any] = {"labels": labels, "features": features}
    found["split_by"] = [*filter(None, [task.group, task.time])]
    found["columns"] = getattr(task, "columns", None)
    if not (labels or is_open):
        raise BadInputError("name the columns, with task.text, task.response or task.messages")
    if isinstance(task, schema.Generate | schema.Image):  # whose files need not be tables
        return found | {"person": person or task.id}, {}
    sheets = read_sheets(find_sources(task), Reading.of(task, labels))["train"]
    sheet = sheets[0]
    if is_open and sheet.delimiter and not found["columns"] and _lacks_header(sheet):
        raise BadInputError(
            f"the first row of {sheet.source} looks like data, which would leave as the columns' "
            "names. Give task.label, and if there is no header, task.columns=[NAME,NAME,...]"
        )
    person = str(person or getattr(task, "id", None) or repeating_id(sheet) or "") or None
    for title in filter(None, [*labels, *features, *found["split_by"], person]):
        sheet.column(title)
    accepted = {*map(key, getattr(task, "accept", ()))}
    for title in (title for title in labels if key(title) not in accepted):
        if kind := what_identifies(sheet, title):
            raise BadInputError(
                f"task.label={title} looks like {kind}; if it is not, add task.accept=[{title}]"
            )
    roles = {*map(key, [*labels, *features, *found["split_by"], person or ""])}
    others = [title for name, title in sheet.titles.items() if name not in roles]
    left_out = {t: why for t in others if (why := _why_not(task, sheet, t, key(t) in accepted))}
    if isinstance(task, schema.Table):
        if not (features := [title for title in others if title not in left_out]):
            raise BadInputError(f"{sheet.source} has no column that could be offered as a feature")
        found |= {"features": features, "labels": labels or features}
    return found | {"person": person, "rows": rounded(sum(map(len, sheets)))}, left_out


def _lacks_header(sheet: Sheet) -> bool:
    """With a label to look for, the reader tells this itself."""
    return any(
        is_number(title) or is_among(sheet.texts(title), [title]).true_count
        for title in sheet.titles.values()
    )


def _why_not(task: schema.Task, sheet: Sheet, title: str, is_accepted: bool) -> str | None:
    if not isinstance(task, schema.Table):
        return "no setting names it"
    if key(title) in map(key, task.ignore) or not task.uses(title):
        return "task.ignore or task.use leaves it out"
    if key(title).startswith(("unnamed_", "unnamed: ")):
        return "it has no name"
    kind = None if is_accepted else what_identifies(sheet, title)
    return kind and f"it looks like {kind}"


def _with_values(text: str, values: Mapping[str, Any]) -> str:
    """Replace these keys, and keep every other line and comment. An empty value removes its key."""
    top, tables, table = list[str](), list[str](), ""
    for statement in _statements(text):
        if statement.lstrip().startswith("["):
            table = f"{next(iter(tomllib.loads(statement)))}."
        elif any(table + name in values for name in flatten(tomllib.loads(statement))):
            continue
        (tables if table else top).append(statement)
    for name, value in values.items():
        if value or value is False:
            is_in_table = table == "policy." and name.startswith(table)
            line = f"{name.removeprefix(table) if is_in_table else name} = "
            (tables if is_in_table else top).append(
                line + json.dumps(value, ensure_ascii=False) + "\n"
            )
    return "".join(top + tables)


def _statements(text: str) -> Iterator[str]:
    """Yield each line, joined with those that its value runs on to."""
    statement = ""
    for line in text.removesuffix("\n").split("\n"):
        try:
            tomllib.loads(statement := f"{statement}{line}\n")
        except tomllib.TOMLDecodeError:
            continue
        yield statement
        statement = ""


def _account(path: Path, file: Path, policy: Policy, left_out: Mapping[str, str]) -> str:
    offered = {
        "Features": policy.features,
        "Labels": policy.labels,
        "Only to split the rows": policy.split_by,
        "Only to count people": [policy.person] if policy.person else [],
        "Tasks": policy.tasks,
    }
    lines = [f"Wrote {path}. The site's data are {file}, of which a run may use:", ""]
    for role, titles in offered.items():
        if role == "Labels" and len(titles) > 1 and titles == policy.features:
            lines.append("  Labels: any of those. To allow only one, add task.label=COLUMN")
        elif titles:
            lines.append(f"  {role}: {printable(listed(titles, len(titles)))}")
    if left_out:
        width = max(map(len, left_out))
        lines += ["", "These do not exist for a run:", ""]
        lines += [f"  {printable(title):{width}}  {why}" for title, why in left_out.items()]
        if any(why.startswith("it looks") for why in left_out.values()):
            lines += ["", "To offer one that is harmless, add task.accept=[COLUMN]."]
    unit = "people" if policy.person else "rows"
    lines += ["", f"A value that fewer than {policy.min_rows} {unit} stand behind is withheld."]
    return "\n".join([*lines, "Read the list, since a name or an id can look like any column."])
