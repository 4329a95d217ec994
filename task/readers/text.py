"""`task=text`, and tokenising with a Hugging Face tokenizer."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import tokenizers

from conf import schema
from conf.errors import BadInputError
from conf.validation import counted
from task import hub
from task.data.examples import Corpus, Examples, unlabelled
from task.data.signature import Signature, key
from task.readers.locations import Sources
from task.readers.tables.labels import labelled
from task.readers.tables.marks import NOT_COMPUTED, SPREADSHEET_ERRORS
from task.readers.tables.preparing import read_prepared
from task.readers.tables.sheet import Sheet, is_among

# The tokenizer's own records are far larger than the ids, so only this many exist at once.
CHUNK = 2048


class TextEncoder:
    def __init__(self, description: str) -> None:
        """`description` is the text of a tokenizer.json."""
        self.description = description
        self._tokenizer = tokenizers.Tokenizer.from_str(description)

    @classmethod
    def for_task(cls, task: schema.Tokenised, revision: str | None = None) -> Self:
        backend = load_tokenizer(task.tokenizer, revision).backend_tokenizer
        backend.no_padding()
        backend.enable_truncation(task.max_tokens)
        return cls(backend.to_str())

    def signature(self, classes: list[str]) -> Signature:
        digest = hashlib.sha256(self.description.encode()).hexdigest()
        return Signature(classes=classes, shape=[self._tokenizer.get_vocab_size()], encoding=digest)

    def encode(self, texts: Sequence[str]) -> Examples:
        tokens = [
            # A text that the tokenizer cleans away entirely still needs one token to average.
            np.array(encoding.ids or [0], dtype=np.int32)
            for start in range(0, len(texts), CHUNK)
            for encoding in self._tokenizer.encode_batch_fast(texts[start : start + CHUNK])
        ]
        return unlabelled(np.concatenate(tokens), np.cumsum([0, *map(len, tokens)]))


def load_tokenizer(name: str, revision: str | None) -> Any:
    offline = (
        "put its tokenizer.json and tokenizer_config.json in a folder, and pass "
        "task.tokenizer=FOLDER"
    )
    with hub.explained("the tokenizer", name, offline):
        loaded = hub.library().AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )
        # From a config.json alone, transformers makes one that reads every word as unknown.
        words = loaded.backend_tokenizer.get_vocab().keys() - {*loaded.all_special_tokens, "▁"}
    if not words:
        raise BadInputError(
            f"{name} has no tokenizer files; add them, or name a tokenizer with task.tokenizer"
        )
    return loaded


def read_text(task: schema.Text, sources: Sources, settings: schema.DataSettings) -> Corpus:
    sheets = read_prepared(sources, settings, [*task.labels, *task.text])
    texts = {
        split: [text for sheet in parts for text in joined(sheet, task.text)]
        for split, parts in sheets.items()
    }
    encoder = TextEncoder.for_task(task, settings.revision)
    corpus = labelled(
        {split: encoder.encode(split_texts) for split, split_texts in texts.items()},
        sheets,
        encoder.signature([]),
        settings,
        task.labels,
    )
    return replace(corpus, tokenizer=encoder.description)


def joined(sheet: Sheet, titles: Sequence[str]) -> list[str]:
    """Rows to predict may lack some of the columns."""
    columns = []
    for title in titles:
        if sheet.reading.is_new and key(title) not in sheet.columns and len(titles) > 1:
            sheet.notes.append(f"The file has no column '{title}', so it is empty in every row")
            continue
        sheet.refuse_errors(title, [NOT_COMPUTED])
        cells = sheet.texts(title)
        if count := is_among(cells, SPREADSHEET_ERRORS).true_count:
            sheet.notes.append(
                f"Column '{title}' has a spreadsheet's error, such as #NAME?, in place of "
                + counted(count, "text")
            )
        columns.append(cells.to_pylist())
    if not any(map(any, columns)):
        raise BadInputError(f"{sheet.source} has no text in column '{titles[0]}'")
    return [" ".join(cells).strip().replace("\r\n", "\n") for cells in zip(*columns, strict=True)]
