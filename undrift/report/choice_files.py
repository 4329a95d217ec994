"""What a choice's page says of its data and methods, and its tables as files."""

from pathlib import PurePath

from task.cells import as_text
from undrift.report.decision import Choice, method_table, site_table
from undrift.report.latex import plain_latex
from undrift.report.tables import as_csv

_GAIN = ("gain", "low", "high", "verdict")
_REFERENCES = {
    "alone": "Each site trains on its own rows only.",
    "pooled": "The same model, trained on all rows in one place.",
    "pooled_trees": "scikit-learn's boosted trees, on all rows in one place.",
    "constant": "The same prediction for every row.",
}


def subject(choice: Choice) -> str:
    """Name the data."""
    given = dict(argument.partition("=")[::2] for argument in choice["winner"]["overrides"])
    files = given.get("task.sites") or given.get("task.path")
    name = PurePath(files.strip("'[]")).name if files and "," not in files else None
    name = name or given.get("experiment") or given.get("task", "digits")
    label = f", to predict {given['task.label']}" if "task.label" in given else ""
    kind = "sites" if choice["has_real_sites"] else "simulated clients"
    return f"{name}{label}: {choice['data']['rows']:,} rows at {choice['data']['clients']:,} {kind}"


def glossary(choice: Choice) -> dict[str, str]:
    about = {name: _REFERENCES.get(name) or m.get("about") for name, m in choice["methods"].items()}
    return {name: words for name, words in about.items() if words}


def exports(choice: Choice) -> dict[str, str]:
    """The CSV files hold fractions, and the LaTeX what the page shows."""
    methods = [
        {"method": as_text(name), "is_winner": name == choice["winner"]["name"]}
        | {choice["metric"]: choice["scores"][name]}
        | {key: method.get(key) for key in (*_GAIN, "splits", "bytes", "seconds", "epsilon")}
        for name, method in choice["methods"].items()
    ]
    caption = f"Methods on {subject(choice)}. The winner is in the first row."
    files = {"choice.csv": as_csv(methods)}
    latex = plain_latex(caption, [row[:-1] for row in method_table(choice)])  # without the settings
    if choice["sites"]:
        sites = [{"site": as_text(name)} | site for name, site in choice["sites"].items()]
        files["sites.csv"] = as_csv(sites)
    if choice["sites"] and choice["has_real_sites"]:
        latex += plain_latex("The winner against training alone.", site_table(choice))
    return files | {"choice.tex": latex}
