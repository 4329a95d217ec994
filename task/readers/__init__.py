"""Readers that turn each task's files into a `Corpus`, and new files into a model's inputs."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf import schema
from conf.errors import BadInputError
from task.data.copies import with_copies
from task.data.examples import Corpus, Examples, NewRows
from task.data.overview import show_notes
from task.data.signature import Signature, key
from task.data.spellings import spelt_as
from task.readers.locations import checked, find_sources

# The readers are imported on use: a process that finds the cache filled needs none of them.


def read_corpus(settings: schema.DataSettings) -> Corpus:
    match task := settings.task:
        case schema.Regression():
            from task.readers.builtin import regression

            return regression.make_regression(task, settings.seed)
        case schema.CustomTask():
            from task.readers import custom

            return custom.read_custom(task)
    from task.readers import conversations, images, text
    from task.readers.builtin import ag_news, digits
    from task.readers.tables import series, table

    sources = find_sources(task)
    match task:
        case schema.Digits():
            return digits.read_digits(sources)
        case schema.AgNews():
            return ag_news.read_ag_news(task, sources, settings)
        case schema.Text():
            return text.read_text(task, sources, settings)
        case schema.Table():
            return table.read_features(task, sources, settings)
        case schema.Series():
            return series.read_series(task, sources, settings)
        case schema.Generate():
            return conversations.read_conversations(task, sources, settings)
        case _:
            return images.read_images(task, sources, settings)


def read_new(
    task: schema.Task,
    source: Any,
    signature: Signature,
    tokenizer: str | None,
    site_column: str | None = None,
) -> NewRows:
    """Return an example for each row of a path, a pandas DataFrame or a pyarrow Table."""
    if not isinstance(source, str | os.PathLike):
        return _read_new_sheet(task, source, signature, tokenizer, site_column)
    path = Path(source)
    try:
        return _read_new_file(task, checked(path), signature, tokenizer, site_column)
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None


def read_labelled(
    settings: schema.DataSettings, path: Path, signature: Signature, tokenizer: str | None
) -> tuple[Examples, Signature]:
    """Return a new user's examples as their source gives them, for the model of `signature`."""
    from task.readers import conversations
    from task.readers.tables import series, table

    task = settings.task
    if isinstance(task, schema.Regression):
        raise BadInputError("task=regression makes up its data, and reads no file")
    changes = dict[str, Any](subset=None, accept=[*getattr(task, "accept", ()), "all"])
    if not isinstance(task, schema.Series):  # elsewhere the file may lack them, as it may an id
        group = getattr(task, "group", None)
        changes |= {"group": None, "time": None, "id": getattr(task, "id", None) or group}
    try:
        with tempfile.TemporaryDirectory() as folder:
            if tokenizer:  # the run's own, which needs no hub
                Path(folder, "tokenizer.json").write_text(tokenizer, "utf-8")
                changes["tokenizer"] = folder
            task = schema.with_path(task, str(path.resolve()))
            task = task.model_copy(update={k: v for k, v in changes.items() if hasattr(task, k)})
            own = replace(settings, task=task, site_column=None, is_site=True)
            if isinstance(task, schema.Table):
                corpus = table.read_features(task, find_sources(task), own, signature)
            elif isinstance(task, schema.Series):
                corpus = series.read_series(task, find_sources(task), own, signature)
            elif isinstance(task, schema.Generate):
                corpus = conversations.read_conversations(task, find_sources(task), own, tokenizer)
            else:
                corpus = read_corpus(own)
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    if not signature.columns and corpus.signature.shape != signature.shape:
        raise BadInputError(
            f"the examples in {path} have shape {corpus.signature.shape}, not {signature.shape}"
        )
    if isinstance(task, schema.UsersData | schema.Generate | schema.CustomTask):
        corpus = with_copies(replace(corpus, splits={"train": corpus.splits["train"]}))
    show_notes(corpus.notes, path)
    classes = spelt_as(corpus.signature.classes, signature.classes)
    return corpus.splits["train"], corpus.signature.model_copy(update={"classes": classes})


def _read_new_file(
    task: schema.Task,
    path: Path,
    signature: Signature,
    tokenizer: str | None,
    site_column: str | None,
) -> NewRows:
    match task:
        case schema.Regression() | schema.CustomTask():
            from task.readers import custom

            return NewRows(custom.read_array(path, signature))
        case schema.Digits():
            from task.readers.builtin import digits

            return NewRows(digits.read_new_digits(path))
        case schema.AgNews():
            from task.readers import text
            from task.readers.builtin import ag_news

            return NewRows(text.TextEncoder(str(tokenizer)).encode(ag_news.read_new_articles(path)))
        case schema.Pictures() if path.suffix.lower() != ".parquet":
            from task.readers import images

            examples, files = images.read_new_images(task, path)
            return NewRows(examples, {"file": files} if files else {})
        case _:
            return _read_new_sheet(task, path, signature, tokenizer, site_column)


def _read_new_sheet(
    task: schema.Task,
    source: Any,
    signature: Signature,
    tokenizer: str | None,
    site_column: str | None = None,
) -> NewRows:
    from task.readers.tables import cautions, series, table
    from task.readers.tables.harmonizing import harmonized
    from task.readers.tables.sheet import Reading
    from task.readers.tables.sheets import read_sheet

    if not isinstance(task, schema.OwnFiles | schema.Pictures):
        raise BadInputError(f"task={task.name} has no named columns, so it predicts from a file")
    wanted = task.text if isinstance(task, schema.Text) else [c.name for c in signature.columns]
    if isinstance(task, schema.Generate):
        from task.readers import conversations

        sheet = conversations.open_texts(task, source, is_new=True)
    else:
        sheet = read_sheet(source, Reading.of(task, wanted, is_new=True))
        [sheet] = harmonized([sheet], schema.rules_of(task), site_column, None)
    match task:
        case schema.Generate():
            new = NewRows(conversations.read_prompts(task, sheet, str(tokenizer)))
        case schema.Series():
            new = series.read_latest(task, sheet, signature)
        case schema.Table():
            new = table.read_new_features(task, sheet, signature)
        case schema.Text():
            from task.readers import text

            examples = text.TextEncoder(str(tokenizer)).encode(text.joined(sheet, task.text))
            marks = cautions.text_marks(sheet, task.text)
            new = NewRows(examples, cautions=cautions.in_words(marks, len(sheet)))
        case _:
            from task.readers import images

            new = NewRows(images.read_new_image_column(task, sheet))
    if (title := getattr(task, "id", None)) and key(title) not in sheet.columns:
        sheet.notes.append(f"The file has no column '{title}' (task.id) to copy")
        title = None
    show_notes(sheet.notes, sheet.source)
    return replace(new, copied={title: sheet.texts(title).to_pylist()}) if title else new
