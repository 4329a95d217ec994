"""Each kind of target under every strategy: it trains, resumes and predicts, or is refused."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
import transformers
from conftest import TOPICS
from safetensors.numpy import load_file
from tiny_models import tiny

import undrift
from conf.groups import shipped

pytestmark = pytest.mark.slow
REFUSED = {
    "labels": {"fedlc", "fedntd", "fedrod"},
    "survival": {"fedlc", "fedntd", "fedrod"},
    "series": {"fedlc", "fedntd", "fedrod"},
    "generate": {"fedbe", "newton", "fedlc", "fedntd", "fedrod", "moon", "feddecorr", "fedrep"},
}


def sites_for(kind, tokenizer):
    """Write four sites' files, and return the settings that read them."""
    random = np.random.default_rng(0)
    Path("sites").mkdir()
    for site in range(4):
        frame = pandas.DataFrame({"day": range(60), "x": random.normal(size=60)})
        frame["label"] = np.where(frame.x > 0, "a,b", "c")
        topics = [TOPICS[n % 4] for n in range(60)]
        frame["prompt"], frame["response"] = [t[0] for t in topics], [t[1] for t in topics]
        frame[: 10 if kind == "generate" else 60].to_csv(f"sites/{site}.csv", index=False)
    if kind == "labels":
        return "task=table task.target=labels"
    if kind == "survival":
        return "task=table task.target=survival task.duration=day task.positive=c task.accept=all"
    if kind == "series":
        return "task=series task.label=x task.time=day task.window=3 task.horizon=2 model=mlp"
    model = tiny("gpt2")
    loaded = transformers.PreTrainedTokenizerFast.from_pretrained(tokenizer, eos_token="after")
    loaded.save_pretrained("tiny")
    return f"task=generate {model} task.max_new_tokens=2 policy.min_rows=1"


@pytest.mark.parametrize("strategy", shipped("strategy"))
@pytest.mark.parametrize("kind", REFUSED)
def test_it_resumes_to_the_same_weights_and_predicts(tokenizer, kind, strategy):
    settings = (
        f"{sites_for(kind, tokenizer)} task.sites=sites strategy={strategy} personal.epochs=1"
    )
    settings += " model=linear" * (strategy == "newton" and kind != "generate")
    settings += " strategy.server_data=sites/0.csv" * (strategy == "fedbe")
    try:
        whole = undrift.run(*settings.split(), rounds=2, out="whole")
    except undrift.BadInputError as error:
        assert strategy in REFUSED[kind] or "strategy.routing" in str(error), error  # noqa: PT017
        assert not Path("whole").exists()
        return
    undrift.run(*settings.split(), rounds=1, out="parts")
    parts = undrift.run(resume="parts", rounds=2)
    assert parts.summary["weights_sha256"] == whole.summary["weights_sha256"]
    assert (
        len(whole.predict("sites/0.csv", client=0))
        == {"labels": 60, "survival": 60, "series": 1, "generate": 10}[kind]
    )


@pytest.mark.parametrize("kind", REFUSED)
def test_workers_change_nothing_and_a_new_client_adapts(cli, tokenizer, kind):
    settings = f"{sites_for(kind, tokenizer)} task.sites=sites rounds=2".split()
    alone, pooled = (undrift.run(*settings, workers=n, out=f"r{n}") for n in (1, 2))
    assert alone.summary["weights_sha256"] == pooled.summary["weights_sha256"]
    assert cli("personalize", "r1", "sites/1.csv", "out=own")[0] == 0
    assert json.loads(Path("own/model.json").read_text())["has_model"]
    assert cli("predict", "own", "sites/1.csv")[0] == 0
    own, shared = (load_file(f"{folder}/model.safetensors") for folder in ("own", "r1"))
    assert any((own[name] != shared[name]).any() for name in shared)
    policy = [word for word in settings if word.startswith("policy.")]
    assert undrift.run(*policy, init="r1", rounds=0).summary["test_loss"] == pytest.approx(
        alone.summary["test_loss"]
    )
    assert (
        undrift.run(*settings, clients=1).summary["sites"].keys() == alone.summary["sites"].keys()
    )
    assert cli("report", ".")[0] == 0
