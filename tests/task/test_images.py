"""Image readers, augmentation and the convolutional models."""

import csv
import gzip
import io
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from helpers import data_for, run_on
from PIL import Image

from conf.compose import compose
from conf.errors import BadInputError
from task.data.signature import Signature
from task.models import build_model
from task.readers.builtin.corruptions import KINDS
from task.training.pixels import Pixels

RANDOM = np.random.default_rng(0)
GREY, COLOUR = (
    RANDOM.integers(256, size=s, dtype=np.uint8) for s in [(40, 28, 28), (40, 32, 32, 3)]
)
LABELS = (np.arange(40) % 4).astype(np.uint8)


def write_parquet(folder, images, image="image", label="label"):
    def png(pixels):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "png")
        return {"bytes": buffer.getvalue(), "path": None}

    table = pa.table({image: [*map(png, images)], label: LABELS})
    Path(folder).mkdir()
    for name, part in (("train-00000", table[:25]), ("train-00001", table[25:]), ("test", table)):
        pyarrow.parquet.write_table(part, f"{folder}/{name}.parquet")


def write_idx(folder, prefixes=("train", "t10k")):
    Path(folder).mkdir()
    for prefix in prefixes:
        for kind, array in (("images", GREY), ("labels", LABELS)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            path = Path(folder, f"{prefix}-{kind}-idx{array.ndim}-ubyte.gz")
            path.write_bytes(gzip.compress(header + array.tobytes()))


def test_idx_and_parquet_give_the_same_memory_mapped_images():
    write_idx("idx"), write_parquet("parquet", GREY)
    first, second = (data_for("task=mnist", f"task.path={path}") for path in ("idx", "parquet"))
    assert first.fingerprint == second.fingerprint
    assert np.array_equal(first.test.take().inputs[:, 0], GREY)
    assert isinstance(first.train.inputs.base, np.memmap)


@pytest.mark.parametrize("pixels", [np.float32([0, 1]), np.float32([-9, 99]), np.int32([0, 200])])
def test_pixels_of_no_known_scale_are_refused(pixels):
    for name in "ab":
        Path("scans", name).mkdir(parents=True)
        Image.fromarray(np.tile(pixels, (4, 2))).save(f"scans/{name}/0.tiff")
    with pytest.raises(BadInputError, match=r"0.tiff has 32-bit pixels"):
        data_for("task=image", "task.path=scans")


def test_emnist_is_turned_upright():
    write_idx("idx", ("emnist-letters-train", "emnist-letters-test"))
    images = data_for("task=emnist", "task.path=idx").test.take().inputs
    assert np.array_equal(images[:, 0], GREY.swapaxes(1, 2))


def test_a_cut_off_idx_file_is_named():
    write_idx("idx")
    path = Path("idx/train-images-idx3-ubyte.gz")
    path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes())[:-9]))
    with pytest.raises(BadInputError, match=r"train-images.* not a readable IDX file"):
        data_for("task=mnist", "task.path=idx")


def test_svhn_asks_the_hub_for_its_cropped_digits(monkeypatch):
    import datasets

    def hub(name, subset):
        assert (name, subset) == ("ufldl-stanford/svhn", "cropped_digits")
        part = datasets.Dataset.from_dict(
            {"image": [*map(Image.fromarray, COLOUR)], "label": LABELS}
        )
        return {"train": part, "test": part, "extra": None}

    monkeypatch.setattr(datasets, "load_dataset", hub)
    assert np.array_equal(data_for("task=svhn").test.take().inputs, COLOUR.transpose(0, 3, 1, 2))


def test_corrupted_clients_each_have_one_kind_and_some_kinds_are_unseen():
    write_parquet("p", COLOUR, "img", "fine_label")
    data = data_for("task=cifar100_c", "task.path=p", "task.validation=0")
    assert set(data.train.sites) == set(range(8))
    assert set(data.held_out["unseen"].sites) == {8, 9} == set(range(8, len(KINDS)))
    for examples in (data.train, data.held_out["unseen"]):
        change = np.abs(examples.take().inputs.astype(int) - COLOUR.transpose(0, 3, 1, 2))
        assert (change.mean((1, 2, 3)) > 2).all()
    assert "unseen_accuracy" in run_on(
        "task=cifar100_c task.path=p model=linear clients=8 rounds=1"
    )


def test_pictures_are_read_as_a_viewer_shows_them():
    Path("p/train/a").mkdir(parents=True)
    upright = np.zeros((4, 4), np.uint8)
    upright[0] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # stored a quarter turn anticlockwise
    Image.fromarray(np.rot90(upright)).save("p/train/a/turned.png", exif=exif)
    Image.fromarray(upright.astype(np.uint16) * 256).save("p/train/a/deep.png")
    Image.fromarray(np.dstack([0 * upright, 255 - upright])).save("p/train/a/clear.png")
    Path("p/train/a/.DS_Store").touch()
    shutil.copytree("p/train", "p/test")
    for path in Path("p/train/a").glob("*.png"):  # or the test images would be copies
        Image.new("L", (4, 4), len(path.name)).save(path)
    images = (
        data_for("task=image", "task.path=p", "task.size=4", "task.channels=1").test.take().inputs
    )
    assert np.array_equal(images[:, 0], [upright] * 3)


@pytest.mark.parametrize(
    ("name", "message"),
    [("red/bad.png", "is not a readable image"), ("loose.png", "is in no class folder")],
)
def test_a_file_that_is_no_labelled_image_is_named(pictures, name, message):
    Path(shutil.copytree(pictures, "p"), name).write_text("nothing")
    with pytest.raises(BadInputError, match=f"{name} {message}"):
        data_for("task=image", "task.path=p")


def test_folders_of_splits_are_not_taken_for_classes(pictures):
    shutil.copytree(pictures, "p/Training"), shutil.copytree(pictures, "p/Testing")
    with pytest.raises(BadInputError, match="the classes are unclear"):
        data_for("task=image", "task.path=p")


def test_class_folders_train_and_predict(cli, pictures):
    summary = run_on(
        f"task=image task.path={pictures} model=lenet task.augment=crop_flip "
        "clients=1 local.epochs=9 rounds=2 out=r"
    )
    rows = list(csv.DictReader(io.StringIO(cli("predict", "r", pictures)[1])))
    assert summary["test_accuracy"] == 1
    assert [row["label"] for row in rows] == [Path(row["file"]).parent.name for row in rows]
    assert len(rows) == 60


def test_augmentation_shifts_and_mirrors_each_image_by_the_stream():
    images = torch.zeros((200, 1, 16, 16), dtype=torch.uint8)
    images[:, 0, 8, 3] = 255
    pixels = Pixels(augment="crop_flip")
    first, again = (
        pixels(images, *map(torch.from_numpy, pixels.draw(len(images), images.shape[-1], random)))
        for random in map(np.random.default_rng, [0, 0])
    )
    _, _, rows, columns = np.nonzero(first.numpy())
    assert np.array_equal(first, again)
    assert (set(rows), set(columns)) == (set(range(6, 11)), {*range(1, 6), *range(10, 15)})
    assert np.array_equal(pixels(images, None), images / 255)
    assert Pixels(center=True)(images, None).min() == -1


@pytest.mark.parametrize(
    ("settings", "shape", "classes", "weights"),
    [
        ("experiment=niid_bench", [1, 28, 28], 10, 44_426),
        ("task=mnist model=cnn", [1, 28, 28], 10, 1_663_370),
        ("task=cifar10 model=resnet20", [3, 32, 32], 10, 272_474),
        ("task=cifar10 model=resnet110 model.norm=group", [3, 32, 32], 10, 1_730_714),
        ("task=cifar100 model=mobilenet", [3, 32, 32], 100, 3_309_476),
    ],
)
def test_models_have_their_usual_sizes(settings, shape, classes, weights):
    signature = Signature(classes=[*map(str, range(classes))], shape=shape)
    model = build_model(compose(settings.split()).training, signature, classes)
    assert sum(weight.numel() for weight in model.parameters()) == weights
    assert model(torch.zeros(2, *shape)).shape == (2, classes)
