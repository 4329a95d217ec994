import csv
import json
from pathlib import Path

import numpy as np
import pandas
import pytest
from federated import without_network
from guarded import audit_of, federation, offer
from hospitals import ARGUMENTS, FAULTS, patients, write_sites
from PIL import Image

import undrift
from conf.errors import BadInputError
from task.data.profile import Profile, Variable
from undrift.report.latex import plain_latex
from undrift.studies.describe.pooling import pooled, standardised_difference


def table1(folder):
    with Path(folder, "table1.csv").open(newline="", encoding="utf-8-sig") as file:
        return {row[0]: row[1:] for row in csv.reader(file)}


def test_each_site_and_the_total_are_what_pandas_gives():
    tables = write_sites(lambda t: t.assign(age=t.age.mask(t.index < 40) + 9), rows=400)
    found = undrift.describe("task=table", "task.sites=data", out="seen")
    assert found == json.loads(Path("seen/description.json").read_text())
    everyone = pandas.concat(tables.values())
    for own, table in [
        *((found["sites"][n], tables[n]) for n in tables),
        (found["pooled"], everyone),
    ]:
        age = own["columns"]["age"]
        assert own["rows"] == own["people"] == len(table)
        assert age["missing"] == table.age.isna().mean()
        assert [age["mean"], age["sd"]] == pytest.approx([table.age.mean(), table.age.std()])
        quartiles = table.age.quantile([0.25, 0.5, 0.75]).tolist()
        assert age["quartiles"] == pytest.approx(quartiles, abs=1 if table is everyone else 1e-9)
        assert own["columns"]["sex"]["counts"] == table.sex.value_counts().to_dict()
    own, rest = tables["c"].age, pandas.concat([tables["a"], tables["b"]]).age
    gap = (own.mean() - rest.mean()) / np.sqrt((own.var() + rest.var()) / 2)
    assert found["sites"]["c"]["columns"]["age"]["standardised_difference"] == pytest.approx(gap)
    assert found["findings"] == []
    rows = table1("seen")
    assert rows[""] == ["Total", "a", "b", "c", "SMD"]
    assert rows["age: missing, n (%)"] == ["40 (3.3)", "0", "0", "40 (10.0)", ""]
    assert r"40 (10.0)" in Path("seen/table1.tex").read_text()


def test_the_difference_in_categories_is_the_mahalanobis_distance():
    def site(*cells):
        variable = Variable("x", False, 100, 0, dict(zip("pqr", cells, strict=True)))
        return Profile(100, 100, {"x": variable})

    own, other = site(50, 30, 20), site(20, 30, 50)
    a, b = np.array([0.5, 0.3]), np.array([0.2, 0.3])
    covariance = (np.diag(a) - np.outer(a, a) + np.diag(b) - np.outer(b, b)) / 2
    found = standardised_difference(own.variables["x"], pooled([own, other]).variables["x"])
    assert found**2 == pytest.approx((a - b) @ np.linalg.solve(covariance, a - b))


def test_small_cells_and_extremes_stay_at_the_site():
    def change(table):
        age = table.age.mask(table.index == 0, 17.125).mask(table.index == 1, 104.375)
        glucose, is_rare = table.glucose.mask(table.index < 2), table.index < 3
        return table.assign(age=age, glucose=glucose, outcome=is_rare * 1, flag=is_rare * 1)

    tables = write_sites(change)
    found = undrift.describe(*ARGUMENTS, "task.accept=all", out="seen")
    own, total = found["sites"]["c"]["columns"], found["pooled"]["columns"]
    assert own["glucose"]["missing"] is own["flag"]["mean"] is total["flag"]["mean"] is None
    assert own["glucose"]["mean"] == pytest.approx(tables["c"].glucose.mean(), abs=0.005)
    assert 3 not in own["outcome"]["counts"].values()
    assert 97 not in own["outcome"]["counts"].values()
    # The total leaves the three out, so subtraction cannot give them.
    assert total["outcome"]["counts"]["1"] == tables["a"].outcome.sum() + tables["b"].outcome.sum()
    assert table1("seen")["outcome: 1, n (%)"][0].startswith("≥")
    for name in ("description.json", "table1.csv", "report.html"):
        assert "104.375" not in Path("seen", name).read_text()


def test_a_flags_count_is_not_guessed_from_its_share():
    for name, table in write_sites().items():
        flags = [*[np.nan] * 4, *[0, 1] * 48] if name == "c" else [0, 1] * 50
        table.assign(flag=flags).to_csv(f"data/{name}.csv", index=False)
    undrift.describe(*ARGUMENTS, out="seen")
    cells = table1("seen")["flag: 1, n (%)"][:4]
    assert cells == ["≥100 (50.0)", "50 (50.0)", "50 (50.0)", "* (50.0)"]


def test_no_statistic_shows_how_many_of_a_few_values_are_missing():
    tables, told = write_sites(), []
    for missing, ones in ((1, 30), (3, 29)):  # 30 of 99 and 29 of 97 are both 30 of 100
        flags = [*[np.nan] * missing, *[1] * ones, *[0] * (100 - missing - ones)]
        tables["c"].assign(flag=flags).to_csv("data/c.csv", index=False)
        found = undrift.describe(*ARGUMENTS, "task.accept=all", out=f"seen{missing}")
        told.append(found["sites"]["c"]["columns"]["flag"])
    assert told[0] == told[1]
    assert (told[0]["missing"], told[0]["mean"]) == (None, pytest.approx(0.3))
    assert table1("seen3")["flag: 1, n (%)"][3] == "* (30.0)"


def test_under_secure_aggregation_there_is_only_the_total():
    everyone = pandas.concat(write_sites(FAULTS["units"][0], rows=200).values())
    found = undrift.describe(*ARGUMENTS, "privacy.secure_aggregation=true", out="seen")
    age = found["pooled"]["columns"]["age"]
    assert found["sites"] == {}
    assert table1("seen")[""] == ["Total"]
    assert [age["mean"], age["sd"]] == pytest.approx([everyone.age.mean(), everyone.age.std()])
    assert age["quartiles"] == pytest.approx(everyone.age.quantile([0.25, 0.5, 0.75]), abs=0.6)
    assert [finding["fix"] for finding in found["findings"]] == ["c: {scale: {glucose: 18}}"]


def test_a_site_of_two_people_tells_nothing_and_a_rare_name_stays():
    write_sites(lambda table: table.assign(job=["mayor", *["clerk", "nurse", "nurse"] * 33]))
    patients(9, 2).to_csv("data/tiny.csv", index=False)
    found = undrift.describe(*ARGUMENTS, out="seen")
    assert (found["sites"]["tiny"]["rows"], found["pooled"]["rows"]) == (None, 300)
    assert found["sites"]["tiny"]["columns"]["age"]["mean"] is None
    assert found["sites"]["c"]["columns"]["job"]["counts"] == {
        "clerk": None,
        "nurse": 66,
        "other": None,
    }
    assert "mayor" not in Path("seen/report.html").read_text()


def test_spellings_that_a_run_reads_alike_are_one_category():
    for name, table in write_sites().items():
        smoker = ["Y", "N"] if name == "c" else ["yes", "no"]
        table.assign(smoker=smoker * 50).to_csv(f"data/{name}.csv", index=False)
    found = undrift.describe(*ARGUMENTS)
    assert found["pooled"]["columns"]["smoker"]["counts"] == {"N": 150, "Y": 150}


def test_noise_allows_no_description(cli):
    write_sites()
    status, text = cli("describe", *ARGUMENTS, "privacy.noise=1", "privacy.clip=1")
    assert (status, "differential privacy" in text) == (2, True)


@pytest.mark.parametrize("kind", FAULTS)
def test_a_finding_has_its_kind_site_column_and_fix(cli, kind):
    change, column, rule = FAULTS[kind]
    write_sites(change)
    assert cli("describe", *ARGUMENTS, "out=seen")[0] == 0
    [finding] = json.loads(Path("seen/description.json").read_text())["findings"]
    assert [finding[n] for n in ("kind", "site", "column")] == [kind, "c", column]
    assert finding["fix"].lower() == f"c: {rule}"
    assert not undrift.describe(*ARGUMENTS, "task.harmonize=seen/harmonize.yaml")["findings"]


def test_names_stay_text():
    title, name = "<img src=x>$_", "=cmd()"
    write_sites(lambda table: table.assign(**{title: ["</script>", "b"] * 50}), names=["a", name])
    undrift.describe(*ARGUMENTS, out="seen")
    page = Path("seen/report.html").read_text()
    assert "<img src=x>" not in page
    assert "'=cmd()" in table1("seen")[""]
    assert "$_" not in Path("seen/table1.tex").read_text()


def test_texts_and_images_have_labels_and_sizes(tokenizer):
    for site, words in (("a", 3), ("b", 30)):
        Path("texts").mkdir(exist_ok=True)
        rows = {"text": [" ".join(["goal"] * words)] * 20, "label": ["x", "y"] * 10}
        pandas.DataFrame(rows).to_csv(f"texts/{site}.csv", index=False)
        for n in range(12):
            (folder := Path("images", site, "xy"[n % 2])).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (8, 8), (n, words, 0)).save(folder / f"{n}.png")
    texts = undrift.describe("task=text", "task.sites=texts", f"task.tokenizer={tokenizer}")
    lengths = [site["columns"]["length in tokens"]["mean"] for site in texts["sites"].values()]
    assert (lengths, texts["findings"]) == ([3, 30], [])
    assert texts["pooled"]["columns"]["label"]["counts"] == {"x": 20, "y": 20}
    images = undrift.describe("task=image", "task.sites=images", "task.size=16")
    assert images["sites"]["b"]["columns"]["label"]["counts"] == {"x": 6, "y": 6}
    assert sorted(images["image_shape"]) == [3, 16, 16]


def test_a_row_may_have_several_labels():
    write_sites(lambda table: table, names="ab")
    for path in Path("data").iterdir():
        pandas.read_csv(path).assign(outcome=["p,q", "p", "q", "p"] * 25).to_csv(path, index=False)
    found = undrift.describe(*ARGUMENTS, "task.target=labels")
    assert found["pooled"]["columns"]["outcome"]["counts"] == {"p": 150, "q": 100}


def test_a_federation_gives_what_its_files_do_and_its_run_stops(cli):
    deployment = federation([*"abc"])
    write_sites(FAULTS["units"][0])
    offer(deployment, "task.label=outcome")
    table = ["task=table", "task.label=outcome"]
    with without_network(deployment):
        assert cli("deploy", "describe", "fed", *table, "out=seen")[0] == 0
        status, text = cli("deploy", "run", "fed", *table)
    assert json.loads(Path("seen/description.json").read_text()) == undrift.describe(*ARGUMENTS)
    assert (status, "c: {scale: {glucose: 18}}" in text) == (2, True)
    assert "summaries" in [e["sent"] for e in audit_of(deployment.site(2))]


def test_partition_writes_the_same_description_of_its_labels(cli):
    assert cli("partition", "clients=3", "out=split")[0] == 0
    stored = json.loads(Path("split/partition.json").read_text())["label_counts"]
    found = json.loads(Path("split/description.json").read_text())
    assert [site["rows"] for site in found["sites"].values()] == [*map(sum, stored)]
    assert f"Label skew {found['label_skew']:.3f}" in cli.out


def test_one_file_is_one_site_and_loses_no_row():
    table = patients(0, 60)
    table.to_csv("t.csv", index=False)
    found = undrift.describe("task.path=t.csv", out="seen")
    assert (len(found["sites"]), found["pooled"]["rows"]) == (1, 60)
    assert found["pooled"]["columns"]["age"]["mean"] == pytest.approx(table.age.mean())
    assert table1("seen")[""] == ["Total"]


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_column_that_one_site_cannot_read_is_named_and_the_rest_described(is_masked):
    for name, table in write_sites(lambda table: table).items():
        table["code"], table["remark"] = [*map(str, table.index % 7)], "none"
        if name == "b":
            table.loc[3, "code"] = "13a"
            table["remark"] = [
                f"seen by {chr(97 + n % 26)}{chr(97 + n // 26)}" for n in table.index
            ]
        table.to_csv(f"data/{name}.csv", index=False)
    found = undrift.describe("task.sites=data", f"privacy.secure_aggregation={is_masked}", out="a")
    assert found["not_described"] == [
        {"column": name, "reason": "unreadable", "sites": ["b"]} for name in ("code", "remark")
    ]
    assert ({"age", "code", "remark"} & {*found["pooled"]["columns"]}) == {"age"}
    assert found["findings"] == []
    with pytest.raises(BadInputError, match="row 5: column 'code'"):
        undrift.describe("task.sites=data", "task.use=[code]", out="b")
    with pytest.raises(BadInputError, match="use=agee occurs in no site"):
        undrift.describe("task.sites=data", "task.use=[sex,agee]", out="b")


def test_a_masked_description_reports_numbers_where_other_sites_have_words():
    write_sites(lambda table: table.assign(sex=1 + (table.sex == "F")))
    found = undrift.describe(*ARGUMENTS, "privacy.secure_aggregation=true", out="seen")
    assert [(each["site"], each["column"]) for each in found["findings"]] == [("c", "sex")]
    assert ("age" in found["pooled"]["columns"], "sex" in found["pooled"]["columns"]) == (1, 0)


def test_the_latex_has_no_sign_that_pdflatex_lacks():
    text = plain_latex("", [["", "a"], ["β₂ ≤ 5%", "Δ"]])
    assert r"$\beta$$_2$ $\leq$ 5\% & $\Delta$" in text


def test_a_long_table_does_not_leave_latex_more_floats_than_it_holds():
    pages = plain_latex("", [["a", "1"]] * 1000).split(r"\clearpage")
    assert max(page.count(r"\begin{table}") for page in pages) <= 18
