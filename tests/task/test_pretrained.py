"""Pretrained models: what is pinned, what is refused, their defaults, and frozen features."""

import contextlib
import json
import shutil
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
import transformers
from helpers import metrics_of, run_on, summary_of
from huggingface_hub import constants, errors
from safetensors.torch import load_file
from tiny_models import tiny

import undrift
from conf.compose import compose
from conf.errors import BadInputError
from conf.schema import ServerSgd
from server_app.storage.run_folder import RunFolder
from strategies.parts.server_opt import ServerOptimiser
from task import hub
from task.loading.data import load_data
from task.models.pretrained.base import Pretrained
from task.training.fast import features
from task.training.sgd import Correction
from task.training.trainer import Trainer, Turn
from undrift.engines.local import LocalGrid

SMALLEST = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def articles(news):
    return f"task=ag_news task.path={news} partition=iid clients=2 local.batch_size=64"


def trainer_for(settings):
    config = compose(settings.split())
    data = load_data(config.data)
    return Trainer.for_run(config.training, data.signature, "cpu"), data


def test_a_real_sentence_encoder_is_pinned_and_learns_from_a_few_rows(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    try:
        commit = hub.find_commit(SMALLEST, None)
    except OSError:
        pytest.skip("the Hugging Face hub cannot be reached")
    topics = {
        "animal": "dog cat horse rabbit sheep goat tiger lion wolf bear",
        "city": "paris london berlin madrid rome vienna tokyo oslo lisbon dublin",
    }
    rows = [f"{word},{topic}" for topic, words in topics.items() for word in words.split()]
    Path("words.csv").write_text("\n".join(["text,label", *rows]))
    Path("new.csv").write_text("text\na zebra\nwarsaw\n")
    run = undrift.run(
        *f"task=text task.path=words.csv model=transformer model.pretrained={SMALLEST}".split(),
        *["model.train=head", "refit=ridge", "rounds=0", "clients=2", "task.validation=0"],
    )
    origin = json.loads((run.path / "model.json").read_text())["signature"]["origin"]
    assert (origin["revision"], origin["pooling"]) == (commit, "mean")
    assert run.predict("new.csv")["label"].tolist() == ["animal", "city"]


def test_a_changed_body_is_refused_at_join_resume_and_predict(cli, articles, tokenizer):
    settings = f"{articles} {tiny('bert', tokenizer)} model.train=lora rounds=1"
    run_on(f"{settings} out=r")
    tiny("bert", tokenizer, "other", seed=1)
    shutil.copytree("tiny", "copy")

    def sites(second):
        own = [{"pretrained": "copy"}, {"pretrained": second}]
        return LocalGrid([{"partition-id": n, "state": f"s{n}", **own[n]} for n in range(2)])

    assert run_on(f"{settings} out=same", sites("copy"))["status"] == "completed"
    with pytest.raises(BadInputError, match=r"client 1: the frozen weights of .*other differ"):
        run_on(f"{settings} out=joined", sites("other"))

    shutil.copy("other/model.safetensors", "tiny/changed")
    Path("tiny/changed").replace("tiny/model.safetensors")
    status, printed = cli("resume", "r", "rounds=2")
    assert (status, "frozen weights" in printed) == (2, True)
    Path("r/summary.json").unlink()  # as in a killed run, whose model is only in its checkpoint
    with pytest.raises(BadInputError, match="frozen weights"):
        undrift.load_run("r").model()


def test_a_folder_with_a_part_missing_is_refused(articles, tokenizer):
    with pytest.raises(BadInputError, match="has no tokenizer files"):
        run_on(f"{articles} {tiny('bert', folder='bare')}")
    settings = f"{articles} {tiny('bert', tokenizer)}"
    config = json.loads(Path("tiny/config.json").read_text())
    Path("tiny/config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    with pytest.raises(BadInputError, match=r"encoder\.layer\.1\..* is missing"):
        run_on(settings)
    Path("tiny/model.safetensors").rename("tiny/pytorch_model.bin")
    with pytest.raises(BadInputError, match="no safetensors weights"):
        run_on(settings)
    own_code = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    Path("tiny/config.json").write_text(json.dumps(own_code))
    with pytest.raises(BadInputError, match="Python code from its own repository"):
        run_on(f"{settings} task.tokenizer={tokenizer}")


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (errors.GatedRepoError, "is gated"),
        (errors.RepositoryNotFoundError, "has no such model. Check its spelling"),
        (errors.RevisionNotFoundError, "no such model.revision"),
        (errors.LocalEntryNotFoundError, "cannot be reached"),
    ],
)
def test_each_failure_of_the_hub_has_its_own_message(monkeypatch, articles, tokenizer, kind, cause):
    response = httpx.Response(404, request=httpx.Request("GET", "/"))

    def download(*_, **__):
        raise kind("", response=response) if issubclass(kind, errors.HfHubHTTPError) else kind("")

    monkeypatch.setattr(transformers.utils.hub, "hf_hub_download", download)
    with pytest.raises(BadInputError, match=cause):
        run_on(f"{articles} model=transformer model.pretrained=a/b task.tokenizer={tokenizer}")


def test_weights_are_asked_for_by_commit_and_never_by_branch(monkeypatch, articles, tokenizer):
    tiny("bert", tokenizer, "snapshots/abc")
    monkeypatch.setattr(
        transformers.utils, "cached_file", lambda *_, **__: "snapshots/abc/config.json"
    )
    loader, asked = transformers.AutoModelForSequenceClassification, []

    def load(name, revision, load=loader.from_pretrained, **options):
        asked.append(revision)
        return load("snapshots/abc", **options)

    monkeypatch.setattr(loader, "from_pretrained", load)
    trainer_for(f"{articles} model=transformer model.pretrained=a/b task.tokenizer={tokenizer}")
    assert asked == ["abc"]


@pytest.mark.parametrize("is_known_absent", [False, True])
def test_offline_a_pooling_file_that_is_not_cached_is_not_taken_for_absent(
    monkeypatch, articles, tokenizer, is_known_absent
):
    home, commit = Path("cache/models--a--b").resolve(), "c" * 40
    tiny("bert", tokenizer, home / "snapshots" / commit)
    if is_known_absent:
        (home / ".no_exist" / commit / "1_Pooling").mkdir(parents=True)
        (home / ".no_exist" / commit / "1_Pooling/config.json").touch()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home.parent))
    settings = f"{articles} model=transformer model.pretrained=a/b model.revision={commit}"
    settings += f" task.tokenizer={tokenizer}"
    if not is_known_absent:
        with pytest.raises(BadInputError, match=r"cannot be reached.*model\.pooling=mean"):
            trainer_for(settings)
        settings += " model.pooling=cls"
    assert trainer_for(settings)[0].model.pooling == "cls"


@pytest.mark.parametrize("status", [404, 503])
def test_a_mirror_that_lacks_a_file_is_told_from_one_that_fails(monkeypatch, status):
    def download(*_, **__):
        response = httpx.Response(status, request=httpx.Request("GET", "/"))
        raise errors.LocalEntryNotFoundError("") from errors.HfHubHTTPError("", response=response)

    monkeypatch.setattr(transformers.utils.hub, "hf_hub_download", download)
    with contextlib.nullcontext() if status == 404 else pytest.raises(OSError, match="connect"):
        assert hub.read_json("a/b", "c" * 40, "1_Pooling/config.json") == {}


def has_bf16(monkeypatch, *answers):
    """Each look at a device gets the next answer, and the last one stays."""
    left = [*answers]
    monkeypatch.setattr(
        torch.cpu,
        "get_capabilities",
        lambda: {"amx_bf16": left.pop(0) if len(left) > 1 else left[0]},
    )


@pytest.mark.slow
def test_auto_precision_is_settled_once_and_a_multirun_finds_its_run_again(
    cli, monkeypatch, articles, tokenizer
):
    given = f"{articles} {tiny('bert', tokenizer)} model.train=head device=cpu rounds=1"
    has_bf16(monkeypatch, True)
    multirun = ["run", "-m", *given.split(), "precision=auto", "out=m"]
    assert "emulated" not in cli(*multirun)[1]
    [folder] = (path.parent for path in Path("m").glob("*/config.yaml"))
    has_bf16(monkeypatch, False)
    (folder / "summary.json").unlink()
    assert cli(*multirun)[0] == 0
    assert "bf16 is only emulated on this device" in cli("resume", folder, "rounds=2")[1]
    ends = [
        run_on(f"{given} rounds=2 precision={p}")["weights_sha256"]
        for p in ("bf16", "fp32", "auto")
    ]
    assert summary_of(folder)["weights_sha256"] == ends[0] != ends[1] == ends[2]


def test_one_site_without_bf16_decides_auto_and_is_named_otherwise(
    monkeypatch, caplog, articles, tokenizer
):
    given = f"{articles} {tiny('bert', tokenizer)} device=cpu rounds=0"
    sites = [{"partition-id": n, "state": f"s{n}"} for n in range(2)]
    for precision in ("auto", "bf16"):
        has_bf16(monkeypatch, True, False, True)
        run_on(f"{given} precision={precision} out={precision}", LocalGrid(sites))
    assert RunFolder("auto").read().config.training.precision == "fp32"
    assert caplog.text.count("only emulated on the device of client") == 1


def test_texts_are_cut_to_the_positions_that_the_model_has(cli, tokenizer):
    Path("long.csv").write_text("text,label\n" + f"{'goal ' * 40},a\n{'bank ' * 40},b\n" * 5)
    settings = f"task=text task.path=long.csv {tiny('bert', tokenizer)} clients=1 rounds=1"
    status, printed = cli("run", *settings.split())
    assert (status, "more than the 24 positions" in printed) == (0, True)


def test_a_decoder_with_several_end_tokens_classifies(articles, tokenizer):
    settings, config = f"{articles} {tiny('llama', tokenizer)}", Path("tiny/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token_id": [0, 1]}))
    trainer, data = trainer_for(settings)
    assert np.isfinite(trainer.predict(trainer.initial, data.train)).all()


def test_mean_pooling_ignores_padding_and_a_stored_run_keeps_its_own_head(articles, tokenizer):
    settings = f"{articles} {tiny('bert', tokenizer, is_sentence_encoder=True)}"
    trainer, data = trainer_for(settings)
    rows = data.train.select(np.array([np.argmin(data.train.lengths()), 8]))
    found = next(trainer.batches(trainer.initial, rows)).features[0]
    alone = torch.tensor(rows.take(np.array([0])).inputs)[None].long()
    mean = transformers.AutoModel.from_pretrained("tiny")(alone).last_hidden_state[0].mean(0)
    assert torch.allclose(found, (mean - mean.mean()) / mean.std(correction=0), atol=1e-4)

    stored = compose(settings.split()).model_dump()
    del stored["model"]["pooling"]
    training = type(compose([])).model_validate(stored).training
    assert Trainer.for_run(training, data.signature, "cpu").layout.head == "network.classifier"


@pytest.mark.parametrize(
    ("given", "optimizer", "lr"),
    [
        ("", "adamw", 5e-5),
        ("model.train=lora strategy=fedprox", "adamw", 5e-4),
        ("local.lr=0.01", "sgd", 0.01),
        ("local.momentum=0.9", "sgd", 0.003),
        ("local.optimizer=adamw", "adamw", 5e-5),
        ("server_opt=adam", "sgd", 0.1),
        ("strategy=scaffold", "sgd", 0.003),
        ("strategy=scaffold model.train=lora", "sgd", 0.1),
        ("experiment=ag_news", "sgd", 0.2),
    ],
)
def test_a_transformer_has_its_own_optimiser_only_where_nothing_else_decides(given, optimizer, lr):
    local = compose(f"task=ag_news model=transformer {given}".split()).local
    assert (local.optimizer, local.lr) == (optimizer, lr)


@pytest.mark.parametrize(
    "kind", ["bert", "mean", "distilbert", "roberta", "gpt2", "dinov2", "resnet"]
)
def test_a_head_trains_on_kept_features_as_it_would_under_its_body(
    monkeypatch, articles, pictures, tokenizer, kind
):
    if kind in ("dinov2", "resnet"):
        settings = f"task=image task.path={pictures} task.size=16 {tiny(kind)}"
    else:
        is_mean = kind == "mean"
        settings = f"{articles} {tiny('bert' if is_mean else kind, tokenizer, 'tiny', 0, is_mean)}"
    settings += " model.train=head local.lr=0.05 local.steps=3"

    def trained(trainer, data):
        return trainer.train(trainer.initial, data.train, Turn(0, 1, 0), Correction()).update

    plain, data = trainer_for(settings)
    calls = []
    plain.model.network.register_forward_hook(lambda *_: calls.append(1))
    expected = trained(plain, data)
    assert len(calls) == 3  # no hook is passed over
    assert np.allclose(trained(*trainer_for(settings)), expected, atol=1e-5)
    assert not plain.initial.buffers.size

    monkeypatch.setattr(features.FeatureFeeder, "_computed", None)  # another process finds them
    later = trainer_for(settings)
    assert np.allclose(trained(*later), expected, atol=1e-5)
    assert later[0].passes.feeder._tables[0].is_known.all()


def test_kept_features_are_not_those_of_another_body(articles, tokenizer):
    outputs = []
    for seed in (0, 1):
        model = tiny("bert", tokenizer, f"body{seed}", seed)
        trainer, data = trainer_for(f"{articles} {model} model.train=head")
        outputs.append(trainer.predict(trainer.initial, data.test))
    assert not np.allclose(*outputs, atol=1e-3)


def test_what_is_frozen_neither_moves_nor_travels_and_is_held_once(articles, tokenizer):
    settings = f"{articles} {tiny('bert', tokenizer)} model.freeze=[embeddings,layer.0.attention]"
    run_on(f"{settings} rounds=1 out=r")
    before, after = load_file("tiny/model.safetensors"), load_file("r/model.safetensors")
    moved = [n for n in before if not torch.equal(before[n], after[f"network.bert.{n}"])]
    assert moved == [n for n in before if "embeddings" not in n and "attention" not in n]
    floats = sum(before[name].numel() for name in moved) + 68
    assert 4 * floats < metrics_of("r")[0]["bytes_down"] / 2 < 4 * floats + 400

    first, second = (trainer_for(settings)[0].model for _ in range(2))
    assert isinstance(first, Pretrained)
    for one, other in zip(first.parameters(), second.parameters(), strict=True):
        assert (one.data_ptr() == other.data_ptr()) != one.requires_grad
    with pytest.raises(BadInputError, match=r"model\.freeze=embedding matches none"):
        trainer_for(f"{settings} model.freeze=embedding")


@pytest.mark.parametrize(
    ("kind", "train"), [("resnet", "all"), ("resnet", "lora"), ("vit", "lora")]
)
def test_an_image_model_reads_pictures_as_its_own_processor_does(pictures, kind, train):
    settings = f"task=image task.path={pictures} task.size=16 {tiny(kind)} model.train={train}"
    trainer, data = trainer_for(f"{settings} local.lr=0.01")
    given, rows = [], data.train.select(np.arange(2))
    trainer.model.network.register_forward_pre_hook(
        lambda _, __, named: given.append(named["pixel_values"]), with_kwargs=True
    )
    trainer.predict(trainer.initial, rows)
    processor = transformers.AutoImageProcessor.from_pretrained("tiny", resample=3)
    expected = processor(list(rows.take().inputs), return_tensors="pt").pixel_values
    assert (given[0] - expected).abs().max() < 2.1 / 255 / 0.2  # two levels of grey

    trained = trainer.train(trainer.initial, data.train, Turn(0, 1, 0), Correction())
    assert bool(trained.weights.buffers.size) == (train == "all")  # BatchNorm is frozen whole
    assert np.count_nonzero(trained.update) > len(trained.update) / 2


def test_the_server_rate_warms_up_and_decays():
    rule, state = ServerSgd(name="sgd", lr=6.0, warmup_rounds=2, decay_rounds=5), {}
    steps = [ServerOptimiser(rule).step(np.ones(1), state)[0] for _ in range(7)]
    assert steps == pytest.approx([3, 6, 6, 4, 2, 0, 0])
