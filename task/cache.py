"""Read and tokenise each data set once, and keep the result on disk for every later process."""

import hashlib
import json
import os
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from conf.errors import BadInputError
from conf.schema import AgNews, Task
from task.examples import Corpus, Examples, Signature
from task.files import load_state, save_state
from task.sources.ag_news import read_ag_news
from task.sources.csv_files import find_files
from task.sources.digits import read_digits

# Raise this when a reader starts to give other arrays for the same files.
READER_VERSION = 1


def cache_folder() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("UNDRIFT_CACHE") or user_cache / "undrift").resolve()


def load_corpus(task: Task) -> Corpus:
    files = find_files(task.path) if task.path else {}
    try:
        entry = cache_folder() / f"{task.name}-{_key(task, files)}.safetensors"
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            try:
                return _load(entry)
            except (FileNotFoundError, SafetensorError):
                _save(entry, _read(task, files))
                return _load(entry)
    except OSError as error:
        raise BadInputError(f"cannot load the data: {error}") from None


def _read(task: Task, files: dict[str, Path]) -> Corpus:
    return read_ag_news(task, files) if isinstance(task, AgNews) else read_digits(files)


def _key(task: Task, files: dict[str, Path]) -> str:
    """Hash the contents of the files, so an edit is noticed and a move is not."""
    settings = task.model_dump(exclude={"path", "validation"})
    digest = hashlib.sha256(json.dumps([READER_VERSION, settings, list(files)]).encode())
    sources = list(files.values())
    if isinstance(task, AgNews):
        sources += sorted(Path(task.tokenizer).glob("tokenizer*.json"))
        sources += sorted(Path(task.tokenizer).glob("vocab.*"))
    for path in sources:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def _save(entry: Path, corpus: Corpus) -> None:
    arrays = {
        f"{split}.{field}": array
        for split, examples in (("train", corpus.train), ("test", corpus.test))
        if examples is not None
        for field, array in vars(examples).items()
        if array is not None
    }
    described = {"signature": corpus.signature.model_dump(), "tokenizer": corpus.tokenizer}
    save_state(entry, arrays | described)


def _load(entry: Path) -> Corpus:
    stored = load_state(entry)

    def split(name: str) -> Examples:
        return Examples(
            stored[f"{name}.inputs"], stored[f"{name}.labels"], stored.get(f"{name}.offsets")
        )

    test = split("test") if "test.labels" in stored else None
    return Corpus(split("train"), test, Signature(**stored["signature"]), stored["tokenizer"])
