"""Readers that turn each task's files into a `Corpus`, and new files into a model's inputs."""

import tempfile
from dataclasses import replace
from pathlib import Path

from conf import schema
from conf.errors import BadInputError
from task.data.examples import Corpus, Examples
from task.data.readers.locations import checked, find_sources
from task.data.signature import Signature

# The readers are imported on use: a process that finds the cache filled needs none of them.


def read_corpus(settings: schema.DataSettings) -> Corpus:
    from task.data.readers import ag_news, custom, digits, images, regression, table, text

    task, site = settings.task, settings.site_column
    match task:
        case schema.Regression():
            return regression.make_regression(task, settings.seed)
        case schema.CustomTask():
            return custom.read_custom(task)
        case schema.Digits():
            return digits.read_digits(find_sources(task))
        case schema.AgNews():
            return ag_news.read_ag_news(task, find_sources(task))
        case schema.Text():
            return text.read_text(task, find_sources(task), site)
        case schema.Table():
            return table.read_features(task, find_sources(task), site)
        case _:
            return images.read_images(task, find_sources(task), site)


def read_new(
    task: schema.Task, path: Path, signature: Signature, tokenizer: str | None
) -> tuple[Examples, list[str] | None]:
    """Return the examples in `path` for a trained model, and their file names if they have any."""
    try:
        return _read_new(task, checked(path), signature, tokenizer)
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None


def read_labelled(
    settings: schema.DataSettings, path: Path, signature: Signature, tokenizer: str | None
) -> tuple[Examples, Signature]:
    """Return a new user's examples as their source gives them, for the model of `signature`."""
    from task.data.readers import table

    task = settings.task
    if isinstance(task, schema.Regression):
        raise BadInputError("task=regression makes up its data, and reads no file")
    changes = {"path": str(path.resolve()), "group": None, "subset": None}
    try:
        with tempfile.TemporaryDirectory() as folder:
            if tokenizer:  # the run's own, which needs no hub
                Path(folder, "tokenizer.json").write_text(tokenizer, "utf-8")
                changes["tokenizer"] = folder
            task = task.model_copy(update={k: v for k, v in changes.items() if hasattr(task, k)})
            own = replace(settings, task=task, site_column=None)
            if isinstance(task, schema.Table):
                corpus = table.read_features(task, find_sources(task), None, signature.columns)
            else:
                corpus = read_corpus(own)
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    if not signature.columns and corpus.signature.shape != signature.shape:
        raise BadInputError(
            f"the examples in {path} have shape {corpus.signature.shape}, not {signature.shape}"
        )
    return corpus.splits["train"], corpus.signature


def _read_new(
    task: schema.Task, path: Path, signature: Signature, tokenizer: str | None
) -> tuple[Examples, list[str] | None]:
    from task.data.readers import ag_news, custom, digits, images, table, text

    match task:
        case schema.Regression() | schema.CustomTask():
            return custom.read_array(path, signature), None
        case schema.Digits():
            return digits.read_new_digits(path), None
        case schema.AgNews():
            return text.TextEncoder(str(tokenizer)).encode(ag_news.read_new_articles(path)), None
        case schema.Text():
            return text.TextEncoder(str(tokenizer)).encode(text.read_new_texts(task, path)), None
        case schema.Table():
            return table.read_new_features(task, path, signature), None
        case _:
            return images.read_new_images(task, path)
