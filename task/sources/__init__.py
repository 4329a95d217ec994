"""Readers that turn each task's files into a `Corpus`, and new files into a model's inputs."""

from pathlib import Path

from conf import schema
from task.examples import Corpus, Examples
from task.signature import Signature

# The readers are imported on use: a process that finds the cache filled needs none of them.


def read_corpus(config: schema.Config) -> Corpus:
    from task.sources import ag_news, custom, digits, images, regression, table, text
    from task.sources.locations import find_sources

    task, site = config.task, config.site_column
    match task:
        case schema.Regression():
            return regression.make_regression(task, config.seed)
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
    from task.sources import ag_news, custom, digits, images, table, text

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
