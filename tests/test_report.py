"""The statistics against SciPy, the answer's wording, and the page in a real browser."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import REPOSITORY, run_on, write_digits
from playwright.sync_api import sync_playwright
from scipy import stats

import undrift
from undrift.report.statistics import estimate, holm, paired_tests

HOSTILE = "<img src=x onerror=alert(1)></script><b>&_%$"


def fake(name, scores, **changes):
    """Copy a stored run once for each seed, with the given accuracy; None is a diverged run."""
    for seed, score in enumerate(scores):
        folder = Path(
            shutil.copytree(REPOSITORY / "tests/stored/format-1/scaffold", f"d/{name}-{seed}")
        )
        config = yaml.safe_load((folder / "config.yaml").read_text()) | {"seed": seed} | changes
        config["strategy"]["name"] = name.partition("@")[0]
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        outcome = {"test_accuracy": score} if score else {"status": "failed", "reason": "diverged"}
        summary = json.loads((folder / "summary.json").read_text()) | outcome
        (folder / "summary.json").write_text(json.dumps(summary))


def test_the_interval_and_the_paired_test_match_scipy():
    first, second = [0.91, 0.88, 0.95, 0.90, 0.93], [0.89, 0.87, 0.90, 0.91, 0.88]
    expected = stats.ttest_rel(first, second)
    [test] = paired_tests({"a": dict(enumerate(first)), "b": dict(enumerate([*second, 0.1]))})
    assert (test.p, test.difference.count) == (pytest.approx(expected.pvalue), 5)
    assert (test.difference.low, test.difference.high) == pytest.approx(
        expected.confidence_interval()
    )
    interval = stats.t.interval(0.95, 4, np.mean(first), stats.sem(first))
    assert (estimate(first).low, estimate(first).high) == pytest.approx(interval)


def test_holm_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert holm([]) == []


def test_equal_differences_are_no_certainty():
    tests = paired_tests({"a": {0: 0.9, 1: 0.8}, "b": {0: 0.8, 1: 0.7}, "c": {0: 0.9, 1: 0.8}})
    assert [test.p for test in tests] == [0.5, 1, 0.5]


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (
            [0.9, 0.8, 0.7],
            [0.79, 0.7, 0.61],
            "a is best, with test accuracy 80.0%. It leads b by 10.0 points (95% interval 7.5 to 12.5",
        ),
        (
            [0.9, 0.8, 0.7],
            [0.7, 0.85, 0.7],
            "These 3 seeds cannot tell a (test accuracy 80.0%) apart from b (75.0%).",
        ),
        ([0.9], [0.1], "one seed cannot tell them apart"),
        ([0.5, 0.51], [None, 0.99], "b did not complete on 1 of 2 seeds"),
        ([0.1, 0.2, 0.1, 0.1], [None, 0.9, 0.91, 0.9], "and loses to b (90.3%)"),
        ([None], [None], "No run has a test accuracy"),
    ],
)
def test_the_answer(first, second, words):
    fake("a", first)
    fake("b", second)
    comparison = undrift.compare("d")
    assert words in comparison.answer
    assert comparison.problems[0].methods[0].label == "a"
    assert ("diverged" in str(comparison)) == (None in second)


def test_only_runs_of_one_problem_are_pooled_and_a_repeat_counts_once():
    fake("a", [0.9, 0.8])
    fake("a@again", [0.9], engine="flower")
    fake("a@longer", [0.9], rounds=9)
    fake("a@skewed", [0.1], partition={"name": "dirichlet", "alpha": 0.01, "balanced": False})
    fake("a@attacked", [0.1], attack={"name": "label_flip", "fraction": 0.2})
    fake("a@broken", [0.1], format_version=99)
    comparison = undrift.compare("d")
    seeds = [{m.label: m.seeds for m in problem.methods} for problem in comparison.problems]
    assert seeds == [{"a rounds=9": [0], "a rounds=2": [0, 1]}, {"a": [0]}, {"a": [0]}]
    assert ["has format 99" in line or "repeats" in line for line in comparison.left_out] == [
        True
    ] * 2


def test_runs_on_an_edited_file_are_another_problem():
    for seed in (0, 1, 2):
        write_digits("mine.csv", lambda row, _, seed=seed: row > seed // 2)
        run_on(f"task.path=mine.csv rounds=0 seed={seed} out=d/{seed}")
    assert [problem.methods[0].seeds for problem in undrift.compare("d").problems] == [[0, 1], [2]]


def test_personal_methods_are_ranked_by_personal_accuracy_and_against_local():
    own = {
        name: run_on(f"strategy={name} rounds=2 clients=5 out=d/{name}")["personal_by_client"]
        for name in ("local", "fedavg")
    }
    [problem] = undrift.compare("d").problems
    worse = sum(own["fedavg"][client] < own["local"][client] for client in own["local"])
    assert problem.metric == "personal_accuracy"
    assert {m.label: m.worse_than_local for m in problem.methods} == {
        "local": None,
        "fedavg": worse,
    }
    assert "no model" in str(undrift.compare("d"))


def test_an_error_is_best_when_lowest():
    for rate in (0.004, 0.0001):
        run_on(f"task=regression rounds=2 local.lr={rate} out=d/{rate}")
    assert undrift.compare("d").answer.startswith(
        "fedavg local.lr=0.004 scored best, with distance"
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [("none", "not a folder"), ("d/a-0/clients", "no run"), ("d --metric x", "have no x")],
)
def test_bad_input(cli, arguments, words):
    fake("a", [0.9])
    status, printed = cli("report", *arguments.split())
    assert (status, words in printed) == (2, True)


def test_the_exports_keep_names_as_text(cli):
    fake("=a_1&%", [0.9, 0.8])
    assert cli("report", "d")[0] == 0
    [row] = csv.DictReader(Path("d/comparison.csv").read_text().splitlines())
    assert (row["method"], float(row["test_accuracy"])) == ("'=a_1&%", pytest.approx(0.85))
    assert r"=a\_1\&\% & 2/2 & 0.850 $\pm$ 0.071" in Path("d/comparison.tex").read_text()
    [problem] = json.loads(Path("d/comparison.json").read_text())["problems"]
    assert problem["methods"][0]["scores"]["test_accuracy"]["count"] == 2


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_draws_offline_at_any_width_and_labels_stay_text(cli):
    rows = [[n % 3 + n % 11 / 4, n % 5, ["plain", HOSTILE, "=1+1"][n % 3]] for n in range(150)]
    with Path("t.csv").open("w") as file:
        csv.writer(file).writerows([["a", "b", "y"], *rows])
    table = [
        "task=table",
        "task.path=t.csv",
        "task.label=y",
        "clients=5",
        "rounds=3",
        "partition=iid",
    ]
    cli(
        "sweep",
        *table,
        "local.lr=tag(log,interval(0.001,1))",
        "aggregator=crf",
        "--trials=3",
        "--seeds=2",
        "out=d",
    )
    cli("run", *table, "strategy=fedprism", f"strategy.name='{HOSTILE}'", "out=d/prism")
    assert cli("report", "d")[0] == 0

    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page, surprises = browser.new_page(offline=True), []
        page.on("pageerror", lambda error: surprises.append(error))
        page.on("dialog", lambda dialog: surprises.append(dialog))
        page.on("request", lambda r: r.url.startswith("http") and surprises.append(r.url))
        for width in (1300, 380):
            page.set_viewport_size({"width": width, "height": 900})
            page.goto(Path("d/report.html").resolve().as_uri())
            titles = page.locator("h3").all_inner_texts()
            assert {"Learning", "Reliability", "Clusters", "Trials", "What mattered"} <= set(titles)
            assert page.locator(".js-plotly-plot").count() == len(titles)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.locator("select").nth(1).select_option("by bytes")
        assert page.locator(".xtitle").first.text_content() == "MB sent, both ways"
        for place in ("td", ".legendtext", ".ytick"):
            assert HOSTILE in " ".join(page.locator(place).all_text_contents())
        assert (surprises, page.locator("img, b").count()) == ([], 0)


def test_a_run_written_into_a_multiruns_folder_hides_none_of_its_jobs():
    for seed, out in enumerate(["m/0", "m/1", "m"]):
        undrift.run(rounds=0, seed=seed, out=out)
    [problem] = undrift.compare("m").problems
    assert problem.methods[0].seeds == [0, 1, 2]
