"""The two examples that add a task through the public API alone."""

import ast
import importlib
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
from helpers import REPOSITORY
from tiny_models import tiny

import undrift


@pytest.fixture(autouse=True)
def _examples():
    sys.path.append(str(REPOSITORY / "examples"))


@pytest.mark.parametrize("name", ["tagging", "recommender"])
def test_an_example_imports_only_the_public_api(name):
    nodes = list(ast.walk(ast.parse((REPOSITORY / f"examples/{name}.py").read_text())))
    modules = {alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names}
    modules |= {n.module for n in nodes if isinstance(n, ast.ImportFrom)}
    ours = ("client_app", "conf", "server_app", "strategies", "task", "undrift")
    assert {module for module in modules if module.startswith(ours)} == {"undrift"}


def test_tagging_finds_whole_entities(tokenizer):
    tiny("distilbert", tokenizer)
    sentences = ["the O\nbig B-group\nleague I-group\nsays O", "coach B-person\nof O\nbank B-group"]
    Path("words.conll").write_text("\n\n".join(sentences * 15))
    run = undrift.run(
        *["task._target_=tagging.load", "task.path=words.conll", "+task.tokenizer=tiny"],
        *[
            "model._target_=tagging.Tagger",
            "+model.pretrained=tiny",
            "task.target=tagging.Entities",
        ],
        *[
            "partition=iid",
            "clients=2",
            "rounds=3",
            "local.steps=8",
            "local.optimizer=adamw",
            "local.lr=0.02",
        ],
    )
    assert run.summary["test_f1"] == 1
    tagging = importlib.import_module("tagging")
    np.save(
        "new.npy",
        tagging.encode([["the", "big", "league", "says"], ["coach", "of", "bank"]], "tiny"),
    )
    assert run.predict("new.npy")["entities"].tolist() == ["group 1-2", "person 0-0;group 2-2"]


def test_a_recommender_learns_opposite_tastes_that_it_never_sends():
    rows = [(u, i, 3.5 + (-1) ** (u + i)) for u in range(4) for i in range(6)] * 5
    pandas.DataFrame(rows, columns=["userId", "movieId", "rating"]).to_csv("ratings.csv")
    run = undrift.run(
        *["task._target_=recommender.load", "task.path=ratings.csv", "task.target=number"],
        *["model._target_=recommender.Factors", "+model.items=6", "partition=natural"],
        *[
            "strategy._target_=recommender.PrivateUsers",
            "local.lr=0.5",
            "local.epochs=3",
            "rounds=8",
        ],
        "eval_every=8",
    )
    assert run.summary["personal_rmse"] < 0.2  # any one model for all has 1
    assert not run.model().user.any()
    np.save("items.npy", np.array([[0], [1]]))
    for user, expected in enumerate(([4.5, 2.5], [2.5, 4.5])):
        found = run.predict("items.npy", client=user)["prediction"]
        assert found.tolist() == pytest.approx(expected, abs=0.3)
