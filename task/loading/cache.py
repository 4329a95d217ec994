"""Decode and tokenise each data set once, into files that every later process maps into memory."""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock

from conf import schema
from conf.errors import BadInputError
from conf.formats import NewerFormatError
from conf.settings import keys
from task import mapped
from task.data.copies import with_copies
from task.data.examples import Corpus, Examples
from task.data.signature import Signature
from task.documents import read_document, write_document
from task.files import DamagedError, checksum
from task.loading.leaks import refuse_leaks
from task.objectives.lookup import objective_kind
from task.readers import read_corpus
from task.readers.custom import with_site_codes
from task.readers.locations import Sources, find_sources, format_of

# Raise this when a reader starts to give other arrays for the same files.
READER_VERSION = 23


def load_corpus(settings: schema.DataSettings) -> Corpus:
    # One is made from the seed in no time, and the other by code that may have changed.
    if isinstance(settings.task, schema.Regression):
        return _with_digest(read_corpus(settings))
    if isinstance(settings.task, schema.CustomTask):
        # Stored runs' digests are of the sites as the loader gave them.
        return with_site_codes(_with_digest(_screened(settings)))
    try:
        sources = find_sources(settings.task)
        entry = mapped.cache_folder() / f"{settings.task.name}-{_key(settings, sources)}"
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{entry}.lock"):
            try:
                corpus = _load(entry)
            except (FileNotFoundError, EOFError, ValueError, DamagedError, NewerFormatError):
                _save(entry, _with_digest(_screened(settings), _salt(settings)))
                corpus = _load(entry)
    except OSError as error:
        raise BadInputError(f"cannot load the data: {error}") from None
    return replace(corpus, notes=[*(f"Not using {path}" for path in sources.unused), *corpus.notes])


def _screened(settings: schema.DataSettings) -> Corpus:
    """Built-in benchmarks stay as they are published, so that their scores compare with others'."""
    corpus, task = read_corpus(settings), settings.task
    if isinstance(task, schema.Table) and not task.labels:  # a survey, which holds no row out
        return corpus
    if isinstance(task, schema.UsersData | schema.Generate | schema.CustomTask):
        corpus = with_copies(corpus)
    if isinstance(task, schema.Table):
        refuse_leaks(corpus, task)
    return corpus


def _key(settings: schema.DataSettings, sources: Sources) -> str:
    """Hash the contents of the files, so an edit is noticed and a move is not."""
    task, kind = settings.task, objective_kind(settings.task)
    later = {key.removeprefix("task.") for key in keys(schema.Is.AFTER_CACHE)}
    described = [READER_VERSION, task.model_dump(exclude=later), settings.site_column]
    described += [kind.reads_text, kind.reads_lists, settings.is_site]
    described += [settings.min_rows, settings.person, settings.offered, bool(settings.secret)]
    digest = hashlib.sha256(json.dumps([*described, sources.hub, settings.revision]).encode())
    files = dict(sources.files)
    if isinstance(task, schema.Tokenised):
        folder = Path(task.tokenizer)
        files["tokenizer"] = sorted([*folder.glob("tokenizer*.json"), *folder.glob("vocab.*")])
        files["template"] = sorted(folder.glob("chat_template.*"))
    for split, paths in files.items():
        digest.update(split.encode())
        for path in paths:
            if sources.is_class_folders:  # too many files to read in every process
                status = path.stat()
                digest.update(os.fsencode(f"{path}{status.st_size}:{status.st_mtime_ns}"))
                continue
            with path.open("rb") as file:
                digest.update(os.fsencode(format_of(path) + path.suffix))
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def _arrays(examples: Examples) -> dict[str, np.ndarray]:
    return {field: array for field, array in vars(examples).items() if array is not None}


def _salt(settings: schema.DataSettings) -> str:
    """Without it, a site's equal digests would show that a rule has found no cell."""
    rules = schema.rules_of(settings.task)
    return rules.text() if rules.blocks and settings.min_rows > 1 else ""


def _with_digest(corpus: Corpus, salt: str = "") -> Corpus:
    digest = hashlib.sha256((salt + corpus.signature.identity()).encode())
    for split in sorted(corpus.splits):
        for array in _arrays(replace(corpus.splits[split], people=None)).values():
            for piece in mapped.bytes_of(array):
                digest.update(piece)
    return replace(corpus, digest=digest.hexdigest())


def _checksum(splits: dict[str, Examples]) -> str:
    return checksum({f"{s}.{f}": a for s in splits for f, a in _arrays(splits[s]).items()})


def _save(entry: Path, corpus: Corpus) -> None:
    entry.mkdir(exist_ok=True)
    fields = {split: _arrays(examples) for split, examples in corpus.splits.items()}
    for split, arrays in fields.items():
        for field, array in arrays.items():
            with (entry / f"{split}.{field}.npy").open("wb") as file:
                header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
                np.lib.format.write_array_header_1_0(file, header)
                file.writelines(mapped.bytes_of(array))
                file.flush()
                os.fsync(file.fileno())
    index = {
        "splits": {split: list(arrays) for split, arrays in fields.items()},
        "signature": corpus.signature.model_dump(),
        "tokenizer": corpus.tokenizer,
        "digest": corpus.digest,
        "site_names": corpus.site_names,
        "notes": corpus.notes,
        "has_repeated_ids": corpus.has_repeated_ids,
        "lengths": corpus.lengths,
        "no_outcome": corpus.no_outcome,
        "as_written": corpus.as_written,
        "arrays": _checksum(corpus.splits),
    }
    write_document(entry / "index.json", index, 1)  # last, as it marks the entry whole


def _load(entry: Path) -> Corpus:
    index = read_document(entry / "index.json", 1)
    splits = {
        split: Examples(**{f: mapped.load(entry / f"{split}.{f}.npy") for f in fields})
        for split, fields in index["splits"].items()
    }
    if index.get("arrays") != _checksum(splits):
        raise ValueError("the entry is damaged")
    names = ("tokenizer", "digest", "site_names", "notes", "has_repeated_ids", "no_outcome")
    facts = {name: index[name] for name in (*names, "lengths", "as_written")}
    return Corpus(splits, Signature(**index["signature"]), **facts)
