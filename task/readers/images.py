"""Images, from class folders, Parquet, IDX files or the hub, decoded to bytes of one shape."""

import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image, ImageOps

from conf import schema
from conf.errors import BadInputError
from task import mapped
from task.data.examples import Corpus, Examples, unlabelled
from task.data.signature import Signature, key
from task.readers.builtin.corruptions import corrupt_corpus
from task.readers.idx import is_idx, read_idx, read_idx_pair
from task.readers.locations import Sources, files_below
from task.readers.tables.labels import labelled
from task.readers.tables.preparing import read_prepared
from task.readers.tables.sheet import Reading, Sheet

_WHITE = {"F": 255, "I": 65_535}
MAX_DECODED_BYTES = 512 * 2**30


@dataclass(frozen=True)
class _Form:
    channels: int
    size: int
    image: str = "image"
    labels: Sequence[str] = ("label",)
    transposed: bool = False
    """EMNIST is published mirrored across its diagonal."""


_FORMS = {
    "mnist": _Form(1, 28),
    "fashion_mnist": _Form(1, 28),
    "emnist": _Form(1, 28, transposed=True),
    "svhn": _Form(3, 32),
    "cifar10": _Form(3, 32, "img"),
    "cifar100": _Form(3, 32, "img", ["fine_label"]),
    "cifar100_c": _Form(3, 32, "img", ["fine_label"]),
}


def read_images(task: schema.Pictures, sources: Sources, settings: schema.DataSettings) -> Corpus:
    form = _form(task)
    pixels, sheets = {}, {}
    reading = Reading.of(settings.task, form.labels)
    if sources.is_class_folders:
        for split, root in sources.class_roots.items():
            files = sources.files[split]
            pixels[split] = _decode(((str(file), file) for file in files), len(files), form)
            sheets[split] = _labels(root, reading, [f.relative_to(root).parts[0] for f in files])
    elif sources.files and is_idx(sources.files["train"][0]):
        for split, paths in sources.files.items():
            images, labels = read_idx_pair(paths)
            pixels[split] = _from_idx(images, form)
            sheets[split] = _labels(paths[1], reading, labels)
    else:
        sheets = read_prepared(sources, settings, form.labels)
        pixels = {split: _from_sheets(parts, form) for split, parts in sheets.items()}

    corpus = labelled(
        {split: unlabelled(images) for split, images in pixels.items()},
        sheets,
        Signature(classes=[], shape=[form.channels, form.size, form.size]),
        settings,
        form.labels,
    )
    return corrupt_corpus(corpus, task) if isinstance(task, schema.Corrupted) else corpus


def read_new_images(task: schema.Pictures, path: Path) -> tuple[Examples, list[str] | None]:
    form = _form(task)
    if is_idx(path):
        return unlabelled(_from_idx(read_idx(path, 3), form)), None
    files = files_below(path) if path.is_dir() else [path]
    if not files:
        raise BadInputError(f"{path} has no images")
    pixels = _decode(((str(file), file) for file in files), len(files), form)
    return unlabelled(pixels), [str(file) for file in files]


def read_new_image_column(task: schema.Pictures, sheet: Sheet) -> Examples:
    return unlabelled(_from_sheets([sheet], _form(task)))


def is_transposed(task: schema.Pictures) -> bool:
    return _form(task).transposed


def _form(task: schema.Pictures) -> _Form:
    if isinstance(task, schema.Image):
        return _Form(task.channels, task.size, task.image, task.labels)
    return _FORMS[task.name]


def _labels(source: Path, reading: Reading, labels: Sequence[str] | np.ndarray) -> list[Sheet]:
    columns = {key(reading.wanted[0]): pa.array(labels)}
    return [Sheet(str(source), columns, np.arange(len(labels)) + 1, reading)]


def _from_idx(images: np.ndarray, form: _Form) -> np.ndarray:
    if (1, *images.shape[1:]) != (form.channels, form.size, form.size):
        raise BadInputError(f"the IDX images are {images.shape[1:]} and grey, unlike this task's")
    return np.ascontiguousarray((images.swapaxes(1, 2) if form.transposed else images)[:, None])


def _from_sheets(sheets: Sequence[Sheet], form: _Form) -> np.ndarray:
    def contents() -> Iterator[tuple[str, io.BytesIO]]:
        for sheet in sheets:
            for number, cell in zip(sheet.numbers, sheet.column(form.image), strict=True):
                value = cell.as_py()
                content = value.get("bytes") if isinstance(value, dict) else value
                where = f"{sheet.source}, row {number}"
                if not isinstance(content, bytes):
                    raise BadInputError(f"{where}: column '{form.image}' holds no image bytes")
                yield where, io.BytesIO(content)

    return _decode(contents(), sum(len(sheet.numbers) for sheet in sheets), form)


def _decode(files: Iterable[tuple[str, Path | io.BytesIO]], count: int, form: _Form) -> np.ndarray:
    if count * form.channels * form.size**2 > MAX_DECODED_BYTES:
        raise BadInputError(
            f"{count:,} images of size {form.size} are over the limit of "
            f"{MAX_DECODED_BYTES >> 30} GiB decoded; lower task.size"
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # twice that is an error
        return mapped.joined(_pixels(where, file, form)[None] for where, file in files)


def _pixels(where: str, file: Path | io.BytesIO, form: _Form) -> np.ndarray:
    try:
        with Image.open(file) as image:
            _check_range(image, where)
            plane = np.atleast_3d(np.asarray(_fitted(image, form)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadInputError(f"{where} is not a readable image ({type(error).__name__})") from None
    return np.array(plane.transpose((2, 1, 0) if form.transposed else (2, 0, 1)), order="C")


def _check_range(image: Image.Image, where: str) -> None:
    """Pixels of 32 bits do not say what white is, and a wrong guess leaves nothing to see."""
    if image.mode in _WHITE:
        pixels, white = np.asarray(image), _WHITE[image.mode]
        least, most = pixels.min(), pixels.max()
        if not 0 <= least <= most <= white or 0 < most <= white / 255:
            raise BadInputError(
                f"{where} has 32-bit pixels from {least:g} to {most:g}, and does not say which "
                "value is white; save the images with 8 or 16 bits"
            )


def _fitted(image: Image.Image, form: _Form) -> Image.Image:
    """Return the picture as a viewer shows it, at the task's size."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which converting would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if form.channels == 1 else "RGB").resize((form.size, form.size))
