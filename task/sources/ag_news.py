"""AG News, from the Hugging Face hub or from the original CSV files."""

from pathlib import Path

from conf.errors import BadInputError
from conf.schema import AgNews
from task.examples import Corpus, Signature
from task.sources.csv_files import read_rows
from task.sources.text import TextEncoder

HUB_ID = "fancyzhx/ag_news"
CLASSES = ["World", "Sports", "Business", "Sci/Tech"]
_LABELS = {f"{place + 1}{tail}": place for place in range(len(CLASSES)) for tail in ("", ".0")}

Articles = tuple[list[str], list[int]]


def read_ag_news(settings: AgNews, files: dict[str, Path]) -> Corpus:
    articles = {split: _read_file(path) for split, path in files.items()} or _download()
    encoder = TextEncoder(settings.tokenizer, settings.max_tokens)
    splits = {split: encoder.encode(*columns) for split, columns in articles.items()}
    signature = Signature(classes=CLASSES, width=encoder.vocabulary, encoding=encoder.digest)
    return Corpus(splits["train"], splits.get("test"), signature, encoder.json)


def _read_file(path: Path) -> Articles:
    rows = read_rows(path, 3, "class, title, description")
    # Copies in circulation often add a header, such as "Class Index,Title,Description".
    if len(rows) > 1 and [cell.lower() for cell in rows[0].cells[1:]] == ["title", "description"]:
        del rows[0]
    for row in rows:
        if row.cells[0] not in _LABELS:
            raise row.fault("the class must be 1, 2, 3 or 4", row.cells[0])
    texts = [" ".join(row.cells[1:]).strip() for row in rows]
    return texts, [_LABELS[row.cells[0]] for row in rows]


def _download() -> dict[str, Articles]:
    import datasets  # slow to import, and not needed once the cache is filled

    try:
        splits = datasets.load_dataset(HUB_ID)
    except Exception as error:  # the hub's client has no one base class for its failures
        raise BadInputError(
            f"cannot load {HUB_ID} from the Hugging Face hub ({type(error).__name__}). "
            "Put AG News's train.csv and test.csv (class, title, description) in a folder, "
            "and pass task.path=FOLDER"
        ) from None
    return {name: (list(split["text"]), list(split["label"])) for name, split in splits.items()}
