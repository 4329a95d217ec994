"""Write the folders of `stored/format-2`: `python write_stored.py /tmp/study`.

This is right only with the release on the path that is to be frozen. `expected.json` has what that
release then made of them. TLS and node keys and the report's large files are left out, and the
secrets behind noise are zeros.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas
from guarded import GuardedGrid, add_lines
from helpers import run_on
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import undrift
from undrift.cli import main
from undrift.deploy.folder import Deployment

SITES = ["east", "north", "west"]
TABLE = "task=table task.label=outcome model.hidden=4 rounds=2"
SPLIT = f"{TABLE} task.sites=hospitals"
PRIVATE = "task.schema=schema.yaml privacy.unit=record privacy.noise=2 privacy.planned_rounds=4"
TEXT = "task=text task.path=notes.csv task.label=outcome task.tokenizer=tokenizer model=bag"
RUNS = {
    "table": f"{SPLIT} task.positive=ill",
    "blanks": f"{TABLE} task.path=blanks.csv task.id=patient clients=3 partition=iid",
    "scaffold": f"{SPLIT} strategy=scaffold",
    "ditto": f"{SPLIT} strategy=ditto",
    "finetuned": f"{SPLIT} refit=ridge personal.finetune=true",
    "private": f"{SPLIT} {PRIVATE}",
    "text": f"{TEXT} model.embedding=4 clients=2 partition=iid rounds=2",
}
COMMANDS = {
    "sweep": f"sweep {SPLIT} strategy=scaffold local.lr=interval(0.05,0.5) out=sweep",
    "choice": f"choose {SPLIT} strategy=fedavg,scaffold workers=1 out=choice --trials=1",
    "comparison": f"run -m {SPLIT} strategy=fedavg,scaffold seed=0,1 out=comparison",
}
DEPLOYED = {"deployed": f"{TABLE} strategy=scaffold", "deployed_private": f"{TABLE} {PRIVATE}"}
SCHEMA = """\
labels: [ill, well]
columns:
  age: {min: 18, max: 90}
  dose: {min: 0, max: 8}
  ward: {categories: [a, b, c]}
"""
LEFT_OUT = ["node.key", "server.key", "ca.key", "*.lock", "*.html", "*.png", "*.pdf", "*.svg"]


def patients(seed, rows=60):
    random = np.random.default_rng(seed)
    age, dose = random.integers(20, 80, rows), random.normal(3 + seed / 3, 1, rows).round(2)
    ward = random.choice([*"abc"], rows, p=[0.5, 0.3, 0.2])
    risk = (age - 50) / 20 + dose - 3.5 + (ward == "b") + random.normal(0, 1, rows)
    outcome = np.where(risk > 0, "ill", "well")
    return pandas.DataFrame({"age": age, "dose": dose, "ward": ward, "outcome": outcome})


def write_data():
    Path("hospitals").mkdir()
    for seed, site in enumerate(SITES):
        patients(seed).to_csv(f"hospitals/{site}.csv", index=False)
    patients(3, 4).to_csv("new.csv", index=False)
    patients(4, 30).to_csv("newcomer.csv", index=False)
    blanks = patients(5, 90)
    blanks.loc[::7, "ward"], blanks.loc[::11, "dose"] = None, None
    blanks.to_csv("blanks.csv", index_label="patient")
    Path("schema.yaml").write_text(SCHEMA)
    words, random = ["[UNK]", "cough", "fever", "calm", "rested", "a"], np.random.default_rng(0)
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained("tokenizer")
    texts = [" ".join(random.choice(words[1 + n % 2 : 5 + n % 2], 8)) for n in range(40)]
    notes = pandas.DataFrame({"text": texts, "outcome": ["ill", "well"] * 20})
    notes.to_csv("notes.csv", index=False)
    notes[:4].to_csv("new_notes.csv", index=False)


def write_folders():
    deployment = Deployment.create(Path("federation"), "127.0.0.1", 9092, SITES)
    for client, site in enumerate(SITES):
        add_lines(deployment.site(client), f'data = "../../hospitals/{site}.csv"')
        (deployment.site(client) / "privacy.key").write_bytes(bytes(32))
    for name in ("private", "deployed_private"):
        Path(name).mkdir()
        Path(name, "privacy.key").write_bytes(bytes(32))
    for name, words in RUNS.items():
        undrift.run(*words.split(), out=name)
    for name, words in DEPLOYED.items():
        run_on(f"{words} out={name}", GuardedGrid(deployment))
    assert main(["personalize", "table", "newcomer.csv", "out=personal"]) == 0
    more = {"sweep": "--trials=2 --seeds=1", "choice": "--budget=1s", "comparison": ""}
    for name, words in COMMANDS.items():
        assert main(f"{words} {more[name]}".split()) == 0


def expected_of(name):
    run, client = undrift.load_run(name), "east" if name in ("ditto", "finetuned") else None
    new = "new_notes.csv" if name == "text" else "new.csv"
    chances = run.predict(new, client=client, probabilities=True).iloc[:, -1].tolist()
    if name in DEPLOYED:
        run_on(f"resume={name} rounds=4", GuardedGrid(Deployment.open(Path("federation"))))
    else:
        undrift.run(resume=name, rounds=4)
    summary = undrift.load_run(name).summary
    is_repeatable = name != "deployed_private"  # a real site's noise is secret
    scores = ("epsilon", *("test_loss", "personal_accuracy") * is_repeatable)
    resumed = {key: summary[key] for key in scores if summary.get(key) is not None}
    return {"file": new, "client": client, "chances": chances, "resumed": resumed}


if __name__ == "__main__":
    target = Path(__file__).resolve().parent / "stored/format-2"
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write_data()
    write_folders()
    shutil.copytree(".", target, ignore=shutil.ignore_patterns(*LEFT_OUT))
    for script in target.glob("federation/*/start.sh"):
        script.write_text(script.read_text().replace(sys.prefix, "/opt/undrift"))
    expected = {name: expected_of(name) for name in RUNS | DEPLOYED}
    expected |= {name: words.split() for name, words in COMMANDS.items()}
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
