"""A choice in words and tables, from choice.json and nothing else."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any

from conf.overrides import as_arguments
from conf.validation import counted
from task.cells import aligned
from task.left_out import worded_sites
from undrift.report.units import Unit, listed, title

Choice = Mapping[str, Any]

LISTED_SITES, WIDTH = 30, 100
_RISK = Unit("accuracy")
"""Any share."""
_CALLED = {
    "alone": "training alone",
    "pooled": "pooling the rows",
    "pooled_trees": "boosted trees on pooled rows",
    "constant": "a constant",
}


def called(name: str) -> str:
    return _CALLED.get(name, name)


def sentences(choice: Choice) -> list[str]:
    """What to use, what it gains, and how far to trust it."""
    unit = Unit(choice["metric"])
    return [text for part in (_advice, _gains, _trust) if (text := part(choice, unit))]


def _warning(choice: Choice, unit: Unit) -> str | None:
    constant, alone = (choice["versus"].get(name, {}) for name in ("constant", "alone"))
    if constant.get("verdict") in ("equivalent", "worse"):
        return "Nothing beats a constant"
    if alone.get("verdict") == "worse":
        return "Federating costs you, since the sites do better alone"
    if alone.get("high") is not None and alone["high"] <= choice["margin"]:
        return "Federating gains you little"
    return None


def _advice(choice: Choice, unit: Unit) -> str:
    winner = choice["winner"]
    lead = "Use" if choice["is_decided"] else "On the evidence so far, use"
    if warning := _warning(choice, unit):
        lead = f"{warning}; if you federate, use"
    where = "over the sites" if choice["has_real_sites"] else "on the clients' own test rows"
    unscored = [name for name, site in choice["sites"].items() if site["winner"] is None]
    if unscored and choice["has_real_sites"]:
        where += f", without {worded_sites(unscored)}, whose test rows are too few to give it"
    score = f"{title(choice['metric'])} {unit.amount(winner['score'])}"
    return f"{lead} {winner['name']}, which has {score} {where}."


def _gains(choice: Choice, unit: Unit) -> str | None:
    winner, methods = choice["winner"]["name"], choice["methods"]
    verbs = {
        "better": "beats",
        "worse": "loses to",
        "equivalent": "is equivalent to",
        "undecided": "cannot be told apart from",
    }
    clauses, last = list[str](), None
    for name in ("fedavg", "alone"):
        if name == winner or name not in methods:
            continue
        each, words = choice["versus"][name], [called(name)]
        if "epsilon" in methods[winner] and "epsilon" not in methods[name]:
            words.append("without privacy")
        if each["verdict"] == "better" and methods[name].get("is_improving"):
            words.append("(stopped while still improving)")
        elif name == "fedavg" and _is_off(methods[name]) and not _is_off(methods[winner]):
            words.insert(0, "the badly calibrated")
        verb = [verbs[each["verdict"]]] if each["verdict"] != last else []
        joint = "and" if verb or last != "undecided" else "or"
        clauses.append(" ".join([*verb, *words, _gap(each, unit, not clauses)]))
        last = each["verdict"]
    return f"It {f' {joint} '.join(clauses)}." if clauses else None


def _gap(each: Mapping[str, Any], unit: Unit, is_first: bool) -> str:
    gain, low, high = each["gain"], each["low"], each["high"]
    if each["verdict"] == "worse":
        gain, low, high = -gain, -high, -low
    points, interval, name = "", unit.interval(low, high), ""
    if is_first:
        points, interval, name = unit.points, f"95% interval {interval}", "gain "
    if each["verdict"] in ("better", "worse"):
        return f"by {unit.number(gain)}{points} ({interval})"
    bounds = f", {interval}" if unit.is_bounded(low, high) else ""
    return f"({name}{unit.number(gain, '+')}{points}{bounds})"


def _trust(choice: Choice, unit: Unit) -> str:
    trust = "The choice is decided"
    if not choice["is_decided"]:
        needs = "more data" if choice["would_help"] == "data" else "more time"
        others = listed([*map(called, choice["unsettled"])])
        trust = f"The choice is undecided against {others}, and needs {needs}"
        if "privacy" in choice:
            trust = "A private study has one split, which ranks the methods but proves no gain"
    if not (worst := choice["methods"][choice["winner"]["name"]].get("calibration")):
        return f"{trust}."
    if worst["is_off"]:
        return f"{trust}; beware that it {_miscalibration(worst)}."
    gap = math.ceil(1000 * abs(worst["expected"] - worst["observed"])) / 10
    where = " at every site" if worst["site"] else ""
    return f"{trust}; expected risk is within {gap} points of the observed{where}."


def _is_off(method: Mapping[str, Any]) -> bool:
    return bool(method.get("calibration", {}).get("is_off"))


def _miscalibration(worst: Mapping[str, Any]) -> str:
    where = f" at {worst['site']}" if worst["site"] else ""
    expected, observed = worst["expected"], worst["observed"]
    return f"expects a risk of {expected:.0%}{where}, where {observed:.0%} is observed"


def notes(choice: Choice) -> list[str]:
    """What the table of methods does not show."""
    winner, leader, methods = choice["winner"]["name"], choice["leader"], choice["methods"]
    found = []
    for name in dict.fromkeys((leader, "fedavg")):
        if name != winner and _is_off(methods.get(name, {})):
            found.append(f"{name} {_miscalibration(methods[name]['calibration'])}.")
    if leader != winner and not _is_off(methods[leader]):
        found.append(f"{winner} is simpler or cheaper than {leader}, and scores about the same.")
    if methods[winner]["is_personal"]:
        found.append(f"{winner} leaves each site a model of its own.")
    if short := [called(name) for name, method in methods.items() if method.get("is_improving")]:
        found.append(f"More rounds might help {listed(short, most=len(short))}.")
    if plan := choice.get("privacy"):
        each = f"{counted(plan['runs'], 'run')} at {plan['each']:g} each"
        found.append(f"The study spends up to ε = {plan['epsilon']:.3g} at a site, in {each}.")
    elif "epsilon" in methods[winner]:
        found.append(f"A run spends ε = {methods[winner]['epsilon']:.3g}.")
        if plain := [called(name) for name in _CALLED if name in methods and name != "constant"]:
            found.append(f"The scores of {listed(plain)} are without privacy.")
    return found


def method_table(choice: Choice) -> list[list[str]]:
    unit, winner, methods = Unit(choice["metric"]), choice["winner"]["name"], choice["methods"]
    has_risks = "calibration" in methods[winner]
    header = ["method", unit.heading, "winner's gain", "95% interval", "winner is"]
    header += ["worst risk gap"] if has_risks else []
    rows = [[*header, "splits", "rounds", "MB", "tuned to"]]
    sign = 1 if choice["is_lower_better"] else -1
    for name, method in sorted(
        methods.items(),
        key=lambda m: (m[0] != winner, not m[1]["is_candidate"], sign * choice["scores"][m[0]]),
    ):
        gain = [unit.number(method["gain"], "+"), unit.interval(method["low"], method["high"])]
        gain.append("far ahead" if name in choice.get("set_aside", ()) else method["verdict"])
        usual = max(method["trials"], key=lambda trial: trial["picked"])["settings"]
        if name == winner:  # whose run broke any tie
            typed = [a for a in choice["winner"]["overrides"] if a.partition("=")[0] in usual]
        is_sent, worst = "bytes" in method and name not in _CALLED, method.get("calibration")
        gap = _RISK.number(worst and worst["expected"] - worst["observed"], "+")
        rows.append(
            [
                name,
                unit.number(choice["scores"][name]),
                *(["", "", ""] if name == winner else gain),
                *([gap] if has_risks else []),
                str(method["splits"]),
                str(method.get("rounds", "-")),
                f"{method['bytes'] / 1e6:,.2f}" if is_sent else "-",
                " ".join(typed if name == winner else as_arguments(usual)) or "-",
            ]
        )
    return rows


def site_table(choice: Choice) -> list[list[str]]:
    unit, kind = Unit(choice["metric"]), "site" if choice["has_real_sites"] else "client"
    percent = " (%)" if unit.is_share else ""
    has_risks = any(site.get("observed") is not None for site in choice["sites"].values())
    risks = ["observed", "expected"] if has_risks else []
    header = [kind, "rows", f"winner{percent}", f"alone{percent}", "gain", "95% interval"]
    rows = [[*header, *(f"{key} (%)" for key in risks)]]
    for name, site in choice["sites"].items():
        scores = [unit.number(site["winner"]), unit.number(site["alone"])]
        interval = "-" if site["gain"] is None else unit.interval(site["low"], site["high"])
        rows.append([name, f"{site['rows']:,}", *scores, unit.number(site["gain"], "+"), interval])
        rows[-1] += [_RISK.number(site[key]) for key in risks]
    return rows


def next_command(choice: Choice) -> str:
    if choice["would_help"] == "time" and (command := choice.get("command")):
        return str(command)
    return str(choice["commands"]["predict"])


def as_text(choice: Choice) -> str:
    blocks = [aligned(method_table(choice))]
    if choice["has_real_sites"] and 0 < len(choice["sites"]) <= LISTED_SITES:
        blocks.append(aligned(site_table(choice)))
    later = [text for name, text in choice["commands"].items() if name != "predict"]
    uses = "export and deploy" if "deploy_run" in choice["commands"] else "export"
    blocks += [
        _filled(notes(choice)),
        "\n  ".join([f"To {uses} the winner:", *later]) if later else "",
    ]
    answer = f"{_filled(choice['answer'])}\nNext: {next_command(choice)}"
    return "\n\n".join([*filter(None, blocks), answer])


def _filled(texts: list[str]) -> str:
    return textwrap.fill(" ".join(texts), WIDTH, break_long_words=False, break_on_hyphens=False)
