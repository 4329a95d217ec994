"""`undrift export --format huggingface` answers as `undrift predict` does."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas
import pytest
import transformers
from conftest import TOPICS
from PIL import Image
from tiny_models import tiny

import undrift

TEXTS = ["treaty", "the goal of the league", "shares of a big robot after a merger"]


def trained(settings, target="class"):
    labels = {"class": "topic {}", "labels": "any,topic {}", "number": "1{}0"}[target]
    rows = [(word, labels.format(n)) for n, topic in enumerate(TOPICS) for word in topic]
    if "class_weights" in settings:
        rows += [(f"the {word}", labels.format(0)) for word in TOPICS[0]]
    pandas.DataFrame(rows, columns=["text", "label"]).to_csv("rows.csv", index=False)
    given = f"task=text task.path=rows.csv task.target={target} {settings}"
    return undrift.run(
        *given.split(), "local.lr=0.02", "local.steps=2", clients=1, rounds=1, out="r"
    )


@pytest.mark.parametrize(
    ("kind", "settings", "target"),
    [
        ("distilbert", "model.train=lora local.class_weights=balanced", "class"),
        ("bert", "model.train=lora model.pooling=mean", "class"),
        ("roberta", "model.pooling=mean", "labels"),
        ("mpnet", "model.pooling=mean model.train=head", "number"),
        ("bert", "model.train=lora --adapter", "labels"),
    ],
)
def test_a_text_classifier_opens_as_a_pipeline(cli, monkeypatch, tokenizer, kind, settings, target):
    flags = ["--adapter"] * ("--adapter" in settings)
    run = trained(f"{tiny(kind, tokenizer)} {settings.removesuffix('--adapter')}", target)
    if not flags:
        Path("tiny").rename("gone")
    status, printed = cli("export", "r", "out", "--format", "huggingface", *flags)
    assert (status, "trust_remote_code" in printed) == (0, kind == "mpnet")

    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", "modules")
    classify = eval(printed.partition("Open it with ")[2])
    found = [
        {e["label"]: e["score"] for e in row} for row in classify(TEXTS, top_k=None, batch_size=3)
    ]
    expected = run.predict(pandas.DataFrame({"text": TEXTS}), probabilities=target != "number")
    expected = expected.filter(regex="probability_|prediction")
    expected.columns = [
        name.replace("prediction", "label").removeprefix("probability_") for name in expected
    ]
    assert np.allclose(pandas.DataFrame(found)[expected.columns], expected, atol=1e-5, rtol=1e-4)


def test_an_image_classifier_opens_as_a_pipeline_and_in_onnx(cli, pictures):
    settings = f"task=image task.path={pictures} task.size=32 {tiny('resnet')} model.train=lora"
    run = undrift.run(*settings.split(), "local.lr=0.05", clients=1, rounds=1, out="r")
    picture = Image.open(pictures / "red/1.png").resize((32, 32))
    picture.save("new.png")
    expected = run.predict("new.png", probabilities=True).filter(like="probability_").iloc[0]
    assert cli("export", "r", "out", "--format", "huggingface")[0] == 0
    found = transformers.pipeline("image-classification", "out")("new.png")
    assert {f"probability_{e['label']}": e["score"] for e in found} == pytest.approx(
        dict(expected), abs=1e-3
    )
    assert cli("export", "r", "r.onnx")[0] == 0
    session = onnxruntime.InferenceSession("r.onnx")
    assert np.allclose(
        session.run(None, {"image": np.asarray(picture)[None]})[0], [expected], atol=1e-3
    )


def test_what_a_folder_cannot_hold_is_refused_and_nothing_is_left(cli, tokenizer):
    trained(f"{tiny('bert', tokenizer)} model.train=lora")
    undrift.run(rounds=0, out="digits")
    tiny("bert", tokenizer, "other", seed=1)
    Path("other/model.safetensors").replace("tiny/model.safetensors")
    for arguments, cause in {
        "r out --format huggingface --adapter": "lacks this run's frozen weights",
        "r tiny --format huggingface": "already exists",
        "r out --adapter": "needs --format huggingface",
        "r out": "Try --format huggingface",
        "digits out --format huggingface": "only model=transformer",
    }.items():
        status, printed = cli("export", *arguments.split())
        assert (status, cause in printed, Path("out").exists()) == (2, True, False), printed
