from pathlib import Path

import numpy as np
import pandas
import pytest
from federated import on_loopback, without_network
from guarded import TABLE, audit_of, federation

from conf.errors import BadInputError
from server_app.storage.run_folder import RunFolder
from strategies.queries.base import Query
from task.loading import data as loading
from undrift.studies.conducting import conduct

FILES = [*TABLE.split(), "task.sites=data"]


class Totals(Query):
    column: str

    def shapes(self):
        return {"rows": (), "sum": ()}

    def compute(self, site):
        return {"rows": len(site.table()), "sum": np.nansum(site.table()[self.column])}


class Outputs(Query):
    def shapes(self):
        return {"rows": (), "size": ()}

    def compute(self, site):
        size = sum(np.abs(array).sum() for array in site.weights.sections().values())
        return {"rows": len(site.examples), "size": size}


def write(name, **columns):
    Path(name).parent.mkdir(exist_ok=True)
    pandas.DataFrame(columns).to_csv(name, index=False)


def surveyed(arguments, query, **options):
    def study(backend, arguments):
        sites = backend.survey(backend.compose(arguments, needs_label=False), **options)
        return sites, {n: [a["rows"], a["sum"]] for n, a in sites.each(query).items()}

    return conduct(study, [*arguments, "policy.min_rows=1"])


def test_a_survey_reads_every_row_with_no_label_and_no_agreement():
    write("data/a.csv", dose=[1.5, 2, 4], sex=["F", "M", "F"])
    write("data/b/train.csv", dose=[10.5, 20], sex=[1, 2])
    write("data/b/test.csv", dose=[40], sex=[1])
    arguments = ["task=table", "task.sites=data"]
    sites, totals = surveyed(arguments, Totals(column="dose"), is_agreed=False)
    assert totals == {"a": [3, 7.5], "b": [3, 70.5]}
    assert [bool(sites.told[n].signature.columns[1].categories) for n in "ab"] == [True, False]
    with pytest.raises(BadInputError, match="sex"):
        surveyed(arguments, Totals(column="dose"))


def test_a_column_of_sites_gives_each_its_rows_even_a_site_of_one():
    write("all.csv", dose=[*np.arange(30) * 0.5, 100], site=[*"xy"] * 15 + ["z"])
    arguments = ["task=table", "task.path=all.csv", "partition=natural", "partition.column=site"]
    totals = surveyed(arguments, Totals(column="dose"))[1]
    assert totals == {"x": [15, 105], "y": [15, 112.5], "z": [1, 100]}
    assert surveyed(arguments, Totals(column="dose"), only=["y"])[1] == {"y": [15, 112.5]}


def test_a_partition_is_surveyed_as_a_run_deals_it():
    def study(backend, arguments):
        config = backend.compose(arguments)
        backend.train(config)
        return backend.survey(config).rows, RunFolder("r").read().participants

    rows, run = conduct(study, ["clients=4", "rounds=0", "task.validation=0", "out=r"])
    dealt = np.sum(run.label_counts, 1) + np.sum(run.test_label_counts, 1)
    assert (list(rows.values()), dealt.sum()) == (dealt.tolist(), 1797)


def test_training_needs_a_label(cli):
    write("a.csv", dose=range(30))
    status, printed = cli("run", "task=table", "task.path=a.csv", "task.label=null", "clients=2")
    assert (status, "task.label needs a value" in printed) == (2, True)


@pytest.mark.parametrize("holdout", ["true", "false"])
def test_nothing_of_a_site_that_is_left_out_enters(holdout):
    def weights(shift, out):
        dose = np.random.default_rng(0).normal(size=90).round(3) + np.repeat([0, shift, 0], 30)
        write("all.csv", dose=dose, site=np.repeat([*"xyz"], 30), label=[0, 1, 1] * 30)
        arguments = f"task=table task.path=all.csv partition=natural partition.column=site rounds=2 holdout={holdout} out={out} policy.min_rows=1"
        return conduct(lambda b, a: b.train(b.compose(a), ["x", "z"]), arguments.split())

    assert weights(0, "a")["weights_sha256"] == weights(50, "b")["weights_sha256"]
    assert RunFolder("a").read().participants.all_names() == {0: "x", 2: "z"}


def whole_study(backend, arguments):
    """Survey, train on all and on two, and ask the third about the second model."""
    config = backend.compose(arguments)
    out, found = backend.folder(config.out, "study"), {}
    found["sum"] = backend.survey(config).sum(Totals(column="dose"))
    for name, only in (("all", None), ("two", ["a", "c"]), ("two", ["a", "c"])):
        summary = backend.train(config.model_copy(update={"out": str(out / name)}), only)
        found[name] = summary["weights_sha256"]
    scoring = backend.compose([*arguments, f"init={out / 'two'}", "rounds=0", "holdout=false"])
    return found | backend.prepare(scoring, ["b"]).each(Outputs())


def test_a_federation_gives_what_its_files_do_in_one_run_that_reads_each_once(monkeypatch):
    deployment = federation([*"abc"], 'policy.modules = ["test_backend"]')
    settings = ["strategy=scaffold", "rounds=2"]
    local = conduct(whole_study, [*FILES, *settings, "out=local"])
    assert local["sum"]["rows"] == 180
    assert local["b"]["rows"] == 60
    assert local["all"] != local["two"]

    reads, load = [], loading.load_corpus
    monkeypatch.setattr(loading, "load_corpus", lambda s: reads.append(s.task.path) or load(s))
    with on_loopback(deployment) as flower:
        assert conduct(whole_study, [*TABLE.split(), *settings, "out=real"], Path("fed")) == local
        assert len(flower.runs) == 1
    assert sorted(Path(path).stem for path in reads) == [*"abc"]
    assert sum(e["asked"] == "update" for e in audit_of(deployment.site(1))) == 2


def test_each_config_of_a_study_meets_the_policy():
    deployment = federation([*"abc"], 'policy.labels = ["outcome"]')

    def study(backend, arguments):
        backend.train(backend.compose([*arguments, "out=first"]))
        backend.survey(backend.compose([*arguments, "task.label=ward"]))

    with without_network(deployment), pytest.raises(BadInputError, match="ward"):
        conduct(study, [*TABLE.split(), "rounds=1"], Path("fed"))
    assert RunFolder("first").summary()["status"] == "completed"


def test_a_folder_with_another_run_is_refused():
    federation([*"ab"])
    conduct(lambda b, a: b.train(b.compose(a)), [*FILES, "rounds=1", "out=r"])
    with pytest.raises(BadInputError, match="other settings"):
        conduct(lambda b, a: b.train(b.compose(a)), [*FILES, "rounds=1", "seed=1", "out=r"])
