import csv
import gc
import os
import random
import sys

import pytest
from hypothesis import HealthCheck, settings

# Set before Flower, Hugging Face and ONNX Runtime are imported, which is when they read these.
os.environ |= {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",  # idle threads spin, which is dear beside other test workers
    "WANDB_ERROR_REPORTING": "false",
    "SUBMITIT_LOG_LEVEL": "NOCONFIG",  # or importing it closes the streams that pytest captures
}
os.environ.pop("RAY_ADDRESS", None)  # tests use no cluster but their own

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

TOPICS = [
    ["treaty", "minister", "border", "election"],
    ["match", "goal", "coach", "league"],
    ["shares", "profit", "merger", "bank"],
    ["software", "chip", "orbit", "robot"],
]
FILLERS = ["the", "a", "of", "today", "new", "says", "after", "big"]


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that the imports made


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["UNDRIFT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _work_in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(os, "fsync", lambda _: None)  # only a power cut could tell


@pytest.fixture
def cli(capsys):
    """Call `undrift` in this process. Returns the exit status and what it printed.

    `cli.out` is then its standard output alone.
    """
    from undrift.cli import main

    def call(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        call.out = printed.out
        return status, printed.out + printed.err

    return call


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["[UNK]", *FILLERS, *(word for topic in TOPICS for word in topic)]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    folder = tmp_path_factory.mktemp("tokenizer")
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def news(tmp_path_factory):
    """A folder in AG News's layout, whose made-up texts give their class away."""
    folder, draw = tmp_path_factory.mktemp("news"), random.Random(0)
    for split, count in (("train", 400), ("test", 100)):
        with (folder / f"{split}.csv").open("w", newline="") as file:
            for row in range(count):
                words = draw.choices(TOPICS[row % 4], k=4) + draw.choices(FILLERS, k=row % 9 + 1)
                draw.shuffle(words)
                cells = [row % 4 + 1, " ".join(words[:2]), " ".join(words[2:])]
                csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow(cells)
    return folder


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Class folders of noisy pictures, each class in its own colour."""
    import numpy as np
    from PIL import Image

    folder, draw = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "blue"]):
        (folder / name).mkdir()
        for n in range(20):
            pixels = draw.integers(100, size=(20 + n, 24, 3), dtype=np.uint8)
            pixels[..., channel] += 120
            Image.fromarray(pixels).save(folder / name / f"{n}.{'png' if n % 2 else 'jpg'}")
    return folder


@pytest.fixture
def one_split(monkeypatch):
    """End a choice after every method's first split, as a budget might."""
    from undrift.studies.choose.sequential import SequentialComparison

    wanted = SequentialComparison.wanted
    monkeypatch.setattr(
        SequentialComparison, "wanted", lambda self: (job for job in wanted(self) if not job[1])
    )
