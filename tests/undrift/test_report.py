"""The statistics against SciPy, the answer's wording, and the page in a real browser."""

import csv
import json
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import REPOSITORY, odd_and_even_sites, run_on, write_digits
from playwright.sync_api import sync_playwright
from scipy import stats

import undrift
from conf.compose import compose, compose_jobs
from conf.overrides import parse
from undrift.engines.local import LocalGrid
from undrift.report import drawing, plots, sweep_plots, tables
from undrift.report.commands import to_settle
from undrift.report.history import AXES
from undrift.report.latex import table_latex
from undrift.report.units import Unit
from undrift.statistics.gains import RowVariance, mean_gain, paired_tests
from undrift.statistics.intervals import estimate, holm

HOSTILE = "<img src=x onerror=alert(1)></script><b>&_%$"


def drawn(menus, title):
    return next(menu for menu in menus if menu["title"] == title)["figures"][0]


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


def test_a_sites_gain_is_widened_for_the_rows_that_seeds_share():
    # Mean 2 and variance 1, so the variance of the mean is 1/3 + 1/4; t(0.975, 2) is 4.3027.
    gain = mean_gain([1, 2, 3], RowVariance(overlap=1 / 4), limit=5)
    assert (gain.mean, gain.low, gain.high) == pytest.approx((2, -1.2862, 5), abs=1e-4)


def test_one_run_gives_no_bounds_and_no_verdict():
    gain = mean_gain([0.3], limit=1)
    assert (gain.low, gain.high, gain.p, gain.verdict(0.01)) == (-1, 1, 1, "undecided")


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
        ([0.9, 0.8, 0.7], [0.79, 0.7, 0.61], "winning on 3 of 3 seeds, for about the same bytes"),
        ([0.9, 0.8, 0.9, 0.8], [0.1], "is not tested"),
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
    [box] = drawn(plots.site_plots(problem), "What each client gains")["data"]
    gains = [100 * (own["fedavg"][client] - own["local"][client]) for client in own["fedavg"]]
    assert box["x"] == pytest.approx(gains, abs=1e-3)
    assert f"and {worse / 5:.0%} worse" in problem.answer
    assert (
        "add the strategy local" in undrift.compare("d/fedavg", metric="personal_accuracy").answer
    )
    menus = plots.problem_plots(problem, 0.01)
    assert (
        "scored only at"
        in drawn(menus, "Learning")["data"][problem.methods[0].name != "local"]["name"]
    )
    bars = dict(
        zip(problem.legend, drawn(menus, "Rounds to a target")["data"][0]["x"], strict=True)
    )
    assert bars == {"local": None, "fedavg": 1}


def test_a_refit_ends_its_learning_curve():
    final = run_on("rounds=2 clients=3 refit=ridge out=d")["test_accuracy"]
    line, star = drawn(plots.problem_plots(*undrift.compare("d").problems, None), "Learning")[
        "data"
    ]
    assert (line["x"], star["name"]) == ([1, 2, 2], "fedavg, final fit")
    assert line["y"][-1:] == star["y"] == [pytest.approx(100 * final, 1e-4)]


def test_a_method_keeps_its_colour_and_the_clean_problem_is_named():
    for attack, scores in (("none", (0.9, 0.8)), ("label_flip", (0.1, 0.7))):
        changes = {"attack": {"name": attack, "fraction": 0.2}} if attack != "none" else {}
        for name, score in zip("ab", scores, strict=True):
            fake(f"{name}@{attack}", [score], **changes)
    problems = undrift.compare("d").problems
    one, other = (
        {
            t["legendgroup"]: t["line"]
            for t in drawn(plots.problem_plots(p, None), "Learning")["data"]
        }
        for p in problems
    )
    assert (one, {p.methods[0].name for p in problems}) == (other, {"a", "b"})
    assert ["clean" in p.label for p in problems] == ["attack" not in p.label for p in problems]


def test_an_unbounded_interval_is_not_drawn():
    rows = {"a": {"gain": 0.1, "low": -1, "high": 1}, "b": {"gain": 0.1, "low": 0, "high": 0.3}}
    first, second = drawing.gains(rows, Unit("accuracy"), "gain")["data"]
    assert (first["text"], first["error_x"]["array"], second["error_x"]["array"]) == (
        "unbounded",
        [0],
        [20],
    )


def test_a_deployed_run_has_no_partition_and_a_scored_model_keeps_its_name(cli):
    run_on("strategy=scaffold rounds=1 out=d/trained", LocalGrid(odd_and_even_sites()))
    assert undrift.compare("d").problems[0].label == "task=digits partition=natural clients=2"
    printed = cli("run", "init=d/trained", "rounds=0", "out=scored")[1]
    assert "Scoring the scaffold model" in printed
    assert undrift.compare("scored").problems[0].methods[0].label == "scaffold (scored)"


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
    assert r"=a\_1\&\% & 2/2 & 85.0 $\pm$ 7.1" in Path("d/comparison.tex").read_text()
    assert Path("d/curves.pdf").read_bytes().startswith(b"%PDF")
    assert "=a_1&amp;%" in Path("d/curves.svg").read_text()
    [problem] = json.loads(Path("d/comparison.json").read_text())["problems"]
    assert problem["methods"][0]["scores"]["test_accuracy"]["count"] == 2


def test_the_csv_has_p_values_and_no_impossible_bound():
    fake("fedavg", [0.99, 0.6])
    fake("b", [0.5, 0.3])
    table = tables.table_csv(undrift.compare("d").problems, "fedavg")
    first, second = csv.DictReader(table.splitlines())
    assert (float(first["test_accuracy_high"]), float(second["test_accuracy_low"])) == (1, 0)
    expected = stats.ttest_rel([0.99, 0.6], [0.5, 0.3]).pvalue
    assert float(second["p_vs_baseline"]) == pytest.approx(expected)


def test_a_damaged_run_is_listed_and_the_next_command_settles_a_tie():
    fake("fedavg", [0.9, 0.8, 0.7], strategy={"_target_": "strategies.fedavg.FedAvg"})
    fake("scaffold", [0.7, 0.85])
    Path("d/fedavg-2/summary.json").write_text('{"status": "completed", "seconds": "x"}')
    comparison = undrift.compare("d")
    [problem], [line] = comparison.problems, comparison.left_out
    assert ("fedavg-2" in line, problem.methods[0].seeds) == (True, [0, 1])
    assert problem.next_command.startswith("undrift choose ")
    assert problem.next_command.endswith(" strategy=fedavg,scaffold")


@pytest.mark.parametrize("change", ["local.lr=0.5", "local.steps=5", "strategy.mu=1", "codec=topk"])
def test_the_next_command_repeats_a_method_that_has_the_default(change):
    configs = [compose(["strategy=fedprox"]), compose(["strategy=fedprox", change])]
    jobs = parse(shlex.split(to_settle(configs, 2))[3:], multirun=True)
    assert [config for _, config in compose_jobs(jobs) if config.seed == 0] == configs


def test_the_next_command_does_not_cross_settings_that_go_together():
    private = ["privacy.clip=1", "privacy.epsilon=3"]
    configs = [compose(["strategy=fedprox", *own]) for own in (["aggregator=median"], private)]
    *runs, report = map(shlex.split, to_settle(configs, 2).split(" && "))
    firsts = [compose_jobs(parse(run[3:], multirun=True))[0][1] for run in runs]
    assert [first.model_copy(update={"out": None}) for first in firsts] == configs
    assert {Path(first.out).parent for first in firsts} == {Path(report[2]).resolve()}


def test_the_next_command_keeps_adamws_rate():
    assert "local.lr=5e-05" in to_settle([compose(["task=ag_news", "model=transformer"])], 1)


def test_a_class_given_over_a_shipped_strategy_goes_by_its_own_name():
    fake("fedavg", [0.9])
    fake("fedavg@own", [0.8], strategy={"_target_": "my.Mine"})
    [problem] = undrift.compare("d").problems
    assert [(m.label, m.name) for m in problem.methods] == [("fedavg",) * 2, ("Mine",) * 2]
    first, second, _ = problem.next_command.split(" && ")
    assert "strategy._target_=strategies.scaffold.Scaffold +strategy.option" in first
    assert "strategy._target_=my.Mine clients" in second


def test_a_sweep_is_ranked_in_the_direction_that_it_was_tuned():
    best = [
        {"strategy": name, "problem": "", "value": value, "command": name}
        for name, value in (("a", 2.0), ("b", 1.0))
    ]
    sweep = {"metric": "val_pinball", "is_lower_better": True, "trials": [], "importance": {}}
    Path("sweep.json").write_text(json.dumps(sweep | {"best": best}))
    [(_, command)] = sweep_plots.winners(*undrift.compare(".").sweeps, [])
    assert command == "b"


def test_a_method_that_never_reached_the_target_has_no_bar():
    fake("a", [0.9])
    [problem] = undrift.compare("d").problems
    [figure] = next(c for c in plots.problem_plots(problem, 2) if "target" in c["title"])["figures"]
    assert figure["data"][0]["x"] == [None]
    assert figure["layout"]["annotations"][0]["text"] == "never reached"


def test_runs_that_differ_in_epsilon_are_plotted_against_it():
    runs = [run_on(f"rounds=1 privacy.noise={n} privacy.min_signal=0 out=d/{n}") for n in (4, 1)]
    plain = run_on("rounds=1 out=d/plain")
    [chooser] = plots.privacy_plots(*undrift.compare("d").problems)
    private, level = chooser["figures"][0]["data"]
    assert (private["name"], level["name"]) == ("fedavg", "fedavg, no privacy")
    assert private["x"] == pytest.approx([run["epsilon"] for run in runs], 1e-4)
    scores = [100 * run["test_accuracy"] for run in (*runs, plain, plain)]
    assert private["y"] + level["y"] == pytest.approx(scores, 1e-4)
    assert plots.privacy_plots(*undrift.compare("d/1").problems) == []


def study(alphas, names):
    for alpha in alphas:
        partition = {"name": "dirichlet", "alpha": alpha, "balanced": False}
        for place, name in enumerate(names):
            scores = [0.5 + place / 10 + seed * (1 + place) / 1000 for seed in range(2)]
            fake(f"{name}@{alpha}", scores, partition=partition)
    return undrift.compare("d").problems


def test_the_papers_table_has_methods_by_setting_with_the_best_in_bold():
    lines = table_latex(study([0.1, 1.0], ["fedavg", "b"]), "fedavg").splitlines()
    header, baseline, best, *_ = (line for line in lines if " & " in line)
    assert [cell.count(r"$\alpha$") for cell in header.split(" & ")] == [0, 0, 1, 1]
    assert (baseline.startswith("fedavg & 4/4 & 50."), "textbf" in baseline) == (True, False)
    assert (best.count(r"\textbf{60.1}"), best.count("dagger")) == (2, 2)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_the_papers_table_compiles_and_fits_the_page():
    names = ["fedavg", "=a_1&%#$~^{}\\input", "[a_very_long_name_for_a_strategy_of_my_own" * 2]
    problems = study([0.001, 0.01, 0.1, 0.5, 1.0, 10.0, 100.0], names)
    Path("table.tex").write_text(table_latex(problems, "fedavg"))
    Path("paper.tex").write_text(
        r"\documentclass{article}\begin{document}\input{table.tex}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    log = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    assert ("Output written" in log, "Overfull" in log, "too large" in log) == (
        True,
        False,
        False,
    ), log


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
        buttons = page.locator(".modebar-btn").evaluate_all("all => all.map(b => b.ariaLabel)")
        assert {label.split()[0] for label in buttons} == {"Download", "Zoom", "Pan", "Reset"}
        learning = page.locator(".plots > div", has=page.get_by_label("Learning")).first
        bar, legend = (learning.locator(c).first.bounding_box() for c in (".modebar", ".legend"))
        assert bar["y"] + bar["height"] <= legend["y"]
        plot, hidden = learning.locator(".plot"), "p => p.data.at(-1).visible"
        plot.evaluate("p => Plotly.restyle(p, {visible: 'legendonly'})")
        learning.locator("select").nth(1).select_option("by bytes")
        assert learning.locator(".xtitle").text_content() == "MB sent, both ways"
        assert plot.evaluate(hidden) == "legendonly"
        for place in ("td", ".legendtext", ".ytick"):
            assert HOSTILE in " ".join(page.locator(place).all_text_contents())
        with page.expect_download() as plotted:
            learning.locator(".modebar-btn").first.click()
        assert plotted.value.suggested_filename == "learning-personal-accuracy-by-bytes.svg"
        with page.expect_download() as saved:
            page.get_by_role("link", name="curves.pdf").click()
        assert saved.value.path().read_bytes() == Path("d/curves.pdf").read_bytes()
        assert page.locator("table.cards").count()
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        widths = page.locator("table").evaluate_all(
            "a => a.map(t => t.getBoundingClientRect().width)"
        )
        assert (page.locator("table.cards").count(), max(widths) <= 681) == (0, True)
        assert (surprises, page.locator("img, b").count()) == ([], 0)
        page.goto("about:blank")
        page.go_back()
        shown = learning.locator("select").nth(1).evaluate("s => s.selectedOptions[0].text")
        assert learning.locator(".xtitle").text_content() == AXES[shown.removeprefix("by ")]


def test_a_run_written_into_a_multiruns_folder_hides_none_of_its_jobs():
    for seed, out in enumerate(["m/0", "m/1", "m"]):
        undrift.run(rounds=0, seed=seed, out=out)
    [problem] = undrift.compare("m").problems
    assert problem.methods[0].seeds == [0, 1, 2]


def test_a_choices_page_names_its_data_and_methods_and_has_its_tables(cli):
    words = "choose clients=3 rounds=2 strategy=fedavg_ridge out=c --budget=0.1s --trials=1"
    assert cli(*words.split())[0] == 0
    page, choice = Path("c/report.html").read_text(), json.loads(Path("c/choice.json").read_text())
    for text in (f"undrift {words}", "digits: 1,797 rows at 3", "ridge regression", '"gains.pdf"'):
        assert text in page
    rows = csv.DictReader(Path("c/choice.csv").read_text().splitlines())
    assert {row["method"]: float(row["accuracy"]) for row in rows} == choice["scores"]
    assert f"{100 * choice['winner']['score']:.1f}" in Path("c/choice.tex").read_text()
    assert [point[0] for point in choice["curves"]["learning"]["fedavg_ridge"]] == [1, 2, 2]
