"""A user's own tables and texts, as people really save them."""

import csv
import gzip
import io
import json
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import data_for, metrics_of, run_on, summary_of
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from conf.compose import compose, compose_jobs
from conf.errors import BadInputError
from conf.overrides import parse
from task.data import features
from task.data.signature import Column
from task.loading.data import load_data
from undrift.engines.local import LocalGrid

HEADER = ["age", "dose", "ward", "site", "label"]


def patients(count=120):
    random = np.random.default_rng(0)
    rows = []
    for n in range(count):
        dose, ward = round(float(random.normal(3, 1)), 2), ["a, east", "b", "c"][n % 3]
        label = "ill" if dose + (ward == "b") > 3.3 else "well"
        rows.append([None if n % 11 == 5 else 20 + n % 50, dose, ward, f"s{n % 4}", label])
    return rows


def delimited(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **{"lineterminator": "\n"} | options).writerows(rows)
    return text.getvalue()


def save(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes((content if isinstance(content, str) else delimited(content)).encode())
    return Path(name).resolve()


def save_bytes(name, content):
    Path(name).write_bytes(content)
    return name


def table(path, *more):
    return data_for("task=table", f"task.path={path}", *more)


def with_commas(rows):
    return [
        [str(cell).replace(".", ",") if isinstance(cell, float) else cell for cell in row]
        for row in rows
    ]


def workbook(rows):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the study"])
    sheet = book.create_sheet("Data")
    for row in [["Patients"], [], *rows]:
        sheet.append([None, *row])
    book.save("t.xlsx")
    return "t.xlsx"


def parquet(rows):
    pyarrow.parquet.write_table(pa.Table.from_pylist(records(rows)), "t.parquet")
    return "t.parquet"


def records(rows):
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


FORMS = {
    "bom and crlf": lambda r: save("t.csv", "\ufeff" + delimited(r, lineterminator="\r\n")),
    "tabs": lambda r: save("t.tsv", delimited(r, "\t")),
    "semicolons and decimal commas": lambda r: save("t.csv", delimited(with_commas(r), ";")),
    "quoted decimal commas": lambda r: save("t.csv", with_commas(r)),
    "title": lambda r: save("t.csv", "Patients, 2024\n\n" + delimited(r, ";")),
    "padded title": lambda r: save("t.csv", "Label,,,,\n,,,,\n" + delimited(r)),
    "empty rows": lambda r: save("t.csv", delimited(r).replace("\n", "\n\n,,,,\n")),
    "trailing separators": lambda r: save("t.csv", delimited(r).replace("\n", ",,\n")),
    "loose header": lambda r: save("t [1].csv", [[f" {title.upper()} " for title in r[0]], *r[1:]]),
    "NA": lambda r: save("t.csv", [["NA" if cell is None else cell for cell in row] for row in r]),
    "json lines": lambda r: save("t.jsonl", "\n\n".join(map(json.dumps, records(r)))),
    "parquet": parquet,
    "xlsx": workbook,
    "xlsm": lambda r: Path(workbook(r)).rename("t.xlsm"),
    "json": lambda r: save("t.json", json.dumps(records(r), indent=1)),
    "gzip": lambda r: save_bytes("t.csv.gz", gzip.compress(delimited(r).encode())),
    "utf-16": lambda r: save_bytes("t.txt", delimited(r, "\t").encode("utf-16")),
    "old mac": lambda r: save("t.csv", delimited(r, lineterminator="\r")),
    "spaces before quotes": lambda r: save("t.csv", delimited(r).replace(',"', ', "')),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_gives_the_same_data(form):
    rows = [HEADER, *patients()]
    assert table(FORMS[form](rows)).fingerprint == table(save("clean.csv", rows)).fingerprint


@given(st.lists(st.floats(-1e9, 1e9), min_size=2, max_size=8), st.booleans())
def test_any_numbers_are_read_exactly_with_either_decimal_mark(values, commas):
    rows = [["x", "label"], *([value, n % 2] for n, value in enumerate([0.5, *values]))]
    text = delimited(with_commas(rows), ";") if commas else delimited(rows)
    save("d/train.csv", text), save("d/test.csv", text)
    read = table("d", "task.standardize=false", "task.validation=0").train.take().inputs
    assert read.ravel().tolist() == np.float32([0.5, *values]).tolist()


@pytest.mark.parametrize("delimiter", ";\t")
def test_commas_in_every_cell_do_not_pass_for_the_separator(delimiter):
    rows = [["x, cm", "y, cm", "label"], *([n + 0.5, n + 0.25, n % 2] for n in range(60))]
    saved = save("t.csv", delimited(with_commas(rows), delimiter))
    assert table(saved).fingerprint == table(save("clean.csv", rows)).fingerprint


def test_the_features_show_the_targets_decimal_mark():
    data = table(save("t.tsv", "x\tlabel\n1,5\t1.250\n2,5\t1.250\n"), "task.target=number")
    assert data.signature.targets[0].mean == 1250


def test_a_faulty_second_sheet_is_not_passed_over():
    book = openpyxl.load_workbook(workbook([HEADER, *patients()]))
    more = book.create_sheet("More")
    for row in (HEADER, patients()[0], HEADER):
        more.append(row)
    book.save("t.xlsx")
    with pytest.raises(BadInputError, match="repeats the header"):
        table("t.xlsx")


def test_test_labels_must_occur_in_training_and_unused_files_are_named(cli):
    save("d/train.csv", "x,label\n1,low\n2,high\n"), save("d/test.csv", "x,label\n1,low.\n")
    save("d/train_2023_backup.csv", "x,label\n1,low.\n")
    status, printed = cli("run", "task=table", "task.path=d")
    assert status == 2
    assert "no test label ('low.') occurs" in printed
    assert "Not using" in printed


def test_the_site_is_no_feature_in_any_job_of_a_multirun():
    words = "task=table task.path=t.csv task.ignore=[Größe,a(b)] partition=natural,iid"
    jobs = compose_jobs(parse([*words.split(), "partition.column=site"], multirun=True))
    assert [job.task.ignore for _, job in jobs] == [["Größe", "a(b)"], ["Größe", "a(b)", "site"]]


def test_grouped_digits_are_read_as_one_number():
    data = table(save("t.csv", "x;label\n1 234 567,5;a\n1.234.567,5;b\n"))
    assert (data.signature.columns[0].mean, data.signature.columns[0].sd) == (1234567.5, 0)


def test_features_by_hand():
    save("d/train.csv", "id,x,kind,k,label\n1,1,B,7,10\n2,,a,7,9\n3,5,b ,7,2.0\n")
    save("d/test.csv", "label,kind,x,k,id\n9,new,7,8,4\n2,,3,7,5\n")
    data = table("d", "task.ignore=id", "task.validation=0")
    assert data.signature.classes == ["2", "9", "10"]
    assert data.train.take().inputs.tolist() == [[-1, 0, 1, 0], [0, 1, 0, 0], [1, 0, 1, 0]]
    np.testing.assert_allclose(
        data.test.take().inputs, [[2, 1 / 3, 2 / 3, 1], [0, 1 / 3, 2 / 3, 0]]
    )
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([2, 1, 0], [1, 0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,kind\n1,a\n", "has no column 'label'; it has x, kind"),
        ("x,y,label\n1,2,a\n1,b\n3,4,b\n", "row 3: it has 2 cells, but the header has 3"),
        ("x,label\n1,a\n1,2,b\n", "row 3: it has 3 cells"),
        ("x,label\n1,a\n2,b\n3 kg,b\n", "row 4: column 'x' must hold plain numbers"),
        ("x,label\n$1,a\n$2,b\n", "row 2: column 'x' must hold plain numbers"),
        ("x,label\n1,a\n1e999,b\n", "row 3: column 'x' must hold plain numbers"),
        ("x;label\n1,234;a\n2,500;b\n", "row 2: column 'x' could have .* task.decimal"),
        ("x,label\n1,a\nx,label\n2,b\n", "row 3: it repeats the header"),
        ("1,2,a\nx,y,label\n3,4,b\n", "row 1: this looks like data"),
        ("x,X,label\n1,2,a\n", "two columns named"),
        (",x,label\n0,1,a\n1,2,b\n", "a column with no name"),
        ("x,label\n1,Cat\n2,cat\n", "differ only in case"),
        ("who,label\n" + "".join(f"p{n},{n % 2}\n" for n in range(40)), "like an identifier"),
        ("1,a\nx,label\n3,b\n", "row 1: this looks like data"),
        ("label\na\nb\n", "no column left"),
        ("x,label\n", "has no rows"),
        ("", "has no rows"),
        ("x,label\n1,a\n2,a\n", "only one class"),
    ],
)
def test_a_fault_is_named_and_no_row_is_dropped(content, message):
    with pytest.raises(BadInputError) as caught:
        run_on(f"task=table task.path={save('t.csv', content)}")
    assert caught.match(message.replace("; ", "\n"))


@pytest.mark.parametrize(("decimal", "value"), [("comma", 1.25), ("point", 1250)])
def test_the_decimal_setting_settles_an_ambiguous_file(decimal, value):
    data = table(save("t.csv", "x;label\n1,250;a\n1,250;b\n"), f"task.decimal={decimal}")
    assert data.signature.columns[0].mean == value


def test_a_group_stays_on_one_side_and_neither_it_nor_the_site_is_a_feature(cli):
    path = save(
        "t.csv", [[*HEADER, "person"], *([*row, n // 5] for n, row in enumerate(patients()))]
    )
    settings = ["task.group=person", "partition=natural", "partition.column=Site"]
    data = table(path, *settings)
    people = [set(examples.groups) for examples in (data.train, data.validation, data.test)]
    assert sum(map(len, people)) == len(set.union(*people)) == 24
    assert [column.name for column in data.signature.columns] == ["age", "dose", "ward"]
    cli("run", "task=table", f"task.path={path}", *settings, "rounds=1", "out=r")
    assert metrics_of("r")[0]["clients"] == [0, 1, 2, 3]


def test_scaffold_regresses_to_the_least_squares_solution(cli):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(90, 2)) + np.arange(90)[:, None] // 30
    targets = inputs @ [2, -1] + 5 + random.normal(size=90) + np.arange(90) // 30 % 2
    rows = [
        ["a", "b", "y", "site"],
        *np.column_stack([inputs, targets, np.arange(90) // 30]).tolist(),
    ]
    save("d/train.csv", rows), save("d/test.csv", rows)
    design = np.column_stack([inputs, np.ones(90)])
    solution = np.linalg.lstsq(design, targets)[0]
    settings = (
        "task=table task.path=d task.label=y task.target=number task.validation=0 model=linear "
        "partition=natural partition.column=site clients=3 strategy=scaffold rounds=60 "
        "local.steps=5 local.batch_size=30"
    )
    run_on(f"{settings} task.standardize=false out=raw")
    weights = load_file("raw/model.safetensors")
    np.testing.assert_allclose([*weights["weight"][0], *weights["bias"]], solution, atol=1e-3)

    save("d/test.csv", [rows[0], *([a + 1, *rest] for a, *rest in rows[1:])])
    rmse, errors = run_on(f"{settings} out=scaled")["test_rmse"], design @ solution - targets
    assert rmse == pytest.approx(np.sqrt(np.mean((errors + solution[0]) ** 2)), rel=1e-3)
    cli("predict", "scaled", "d/train.csv")
    header, *predicted = (line.partition(",")[0] for line in cli.out.splitlines())
    assert header == "prediction"
    np.testing.assert_allclose(np.float64(predicted), design @ solution, atol=1e-3)


def test_class_weights_raise_the_recall_of_a_rare_class():
    random = np.random.default_rng(0)
    rows = [
        [random.normal(1.5 * (n % 15 == 0)), "rare" if n % 15 == 0 else "usual"] for n in range(900)
    ]
    path = save("t.csv", [["x", "label"], *rows])
    settings = f"task=table task.path={path} model=linear experiment=centralized rounds=3"
    plain, weighted = (run_on(f"{settings} local.class_weights={w}") for w in ("none", "balanced"))
    assert weighted["test_recall"]["rare"] > plain["test_recall"]["rare"] + 0.3


@given(
    st.lists(st.lists(st.floats(-1e6, 1e6) | st.just(np.nan), max_size=6), min_size=1, max_size=4)
)
def test_pooled_summaries_are_those_of_the_pooled_rows(sites):
    cells, pooled = [np.array(values, float).reshape(-1, 1) for values in sites], Column(name="x")
    [whole] = features.summarise(np.concatenate(cells).T, [pooled])
    for _ in range(2):
        [pooled] = features.with_moments(
            [pooled], sum(features.moments(c, pooled.mean) for c in cells)
        )
    assert (pooled.count, pooled.mean, pooled.sd) == pytest.approx(
        (whole.count, whole.mean, whole.sd), abs=1e-6
    )


def test_sites_agree_on_scaling_and_categories_and_a_sites_copy_predicts(cli, capsys):
    rows = patients(240)
    east = [HEADER, *(row for row in rows if row[2] != "b")]
    west = [row[::-1] for row in [HEADER, *(row for row in rows if row[2] == "b")]]
    paths = [save("east.csv", east), save("west.csv", delimited(with_commas(west), ";"))]
    sites = [{"partition-id": n, "state": f"s{n}", "data": str(p)} for n, p in enumerate(paths)]
    settings = "task=table task.path=unused.csv task.ignore=site model=linear local.lr=0.5"
    assert run_on(f"{settings} out=r", LocalGrid(sites))["test_accuracy"] > 0.9

    _, dose, ward = json.loads(Path("r/model.json").read_text())["signature"]["columns"]
    doses = [
        rows[1 + n][at]
        for rows, at, p in ((east, 1, paths[0]), (west, 3, paths[1]))
        for n in train_rows(p)
    ]
    assert (dose["mean"], dose["sd"]) == pytest.approx((np.mean(doses), np.std(doses)))
    assert ward["categories"] == ["a, east", "b", "c"]
    assert cli("predict", next(Path("s1").glob("*/model")), paths[0]) == cli(
        "predict", "r", paths[0]
    )

    save("west.csv", [west[0], *([row[0].upper(), *row[1:]] for row in west[1:])])
    with pytest.raises(BadInputError, match="site 1: column 'label' has 'ILL', 'WELL' where"):
        run_on(settings, LocalGrid(sites))
    save("west.csv", [row[:-1] for row in west])
    run_on(f"{settings} rounds=1", LocalGrid(sites))
    assert "client 1 lacks the columns age, which count as missing there" in capsys.readouterr().err
    save("west.csv", [west[0], *([*row[:-1], "old"] for row in west[1:])])
    with pytest.raises(BadInputError, match="site 1: column 'age' has text, and numbers"):
        run_on(settings, LocalGrid(sites))


def train_rows(path):
    return load_data(compose(["task=table", f"task.path={path}"]).data).raw.splits["train"].rows


def test_predictions_reproduce_the_runs_accuracy_and_formulas_stay_text(cli):
    names = {"ill": "=HYPERLINK(1)", "well": "-1"}
    rows = [[*row[:-1], names[row[-1]]] for row in patients(300)]
    save("d/train.csv", [HEADER, *rows[:200]]), save("d/test.csv", [HEADER, *rows[200:]])
    cli("run", "task=table", "task.path=d", "rounds=3", "out=r")
    save("new.csv", [row[:-1][::-1] for row in [HEADER, *rows[200:]]])
    status, _ = cli("predict", "r", "new.csv")
    header, *lines = (line[:2] for line in csv.reader(io.StringIO(cli.out)))
    assert (status, header) == (0, ["label", "probability"])
    assert {label for label, _ in lines} == {"'=HYPERLINK(1)", "-1"}
    assert all(0.5 <= float(chance) <= 1 for _, chance in lines)
    hits = [line[0].lstrip("'") == row[-1] for line, row in zip(lines, rows[200:], strict=True)]
    assert np.mean(hits) == summary_of("r")["test_accuracy"]
    assert "has no column 'age'" in cli("predict", "r", save("short.csv", "dose,ward\n1,b\n"))[1]
    save("vague.csv", "age;dose;ward;site\n30;1,250;b;s1\n;;;\n31;1,250;b;s1\n")
    assert "task.decimal=comma" in cli("predict", "r", "vague.csv")[1]
    printed = cli("predict", "r", "vague.csv", "task.decimal=comma")[1]
    assert (cli.out.count("\n"), "1 empty row, from row 3" in printed) == (4, True)
    assert cli("predict", "r", "nothing.csv")[0] == cli("predict", "d", "new.csv")[0] == 2


def test_texts_from_two_columns_train_and_predict_without_the_tokenizers_source(
    cli, news, tokenizer
):
    for split in ("train", "test"):
        save(f"d/{split}.csv", "Topic,Title,Body\n" + (news / f"{split}.csv").read_text())
    shutil.copytree(tokenizer, "words")
    summary = run_on(
        "task=text task.path=d task.label=topic task.text=[title,body] task.tokenizer=words "
        "model.embedding_scale=10 partition=length clients=2 rounds=2 out=r"
    )
    shutil.rmtree("words")
    predicted = [line[0] for line in cli("predict", "r", "d/test.csv")[1].splitlines()[1:]]
    truth = [line[1] for line in (news / "test.csv").read_text().splitlines()]
    assert np.mean(np.equal(predicted, truth)) == summary["test_accuracy"] > 0.9


@pytest.mark.parametrize("middle", ['"big" goal, 5" chip', "goal"])
def test_unescaped_quotes_in_tab_separated_text_lose_no_row(tokenizer, middle):
    text = f'text\tlabel\n"the bank\ta\n{middle}\tb\nof 15"\ta\n'
    save("d/train.tsv", text), save("d/test.tsv", text)
    data = data_for("task=text", "task.path=d", f"task.tokenizer={tokenizer}", "task.validation=0")
    assert data.train.labels.tolist() == [0, 1, 0]
