"""A choice in words and tables, from choice.json and nothing else."""

import textwrap
from collections.abc import Mapping
from typing import Any

from conf.overrides import as_arguments
from conf.validation import counted
from task.cells import aligned
from undrift.report.units import Unit, listed, ratio, title

Choice = Mapping[str, Any]

NAMED_SITES, LISTED_SITES, WIDTH = 6, 30, 100
_CALLED = {
    "alone": "training alone",
    "pooled": "pooling the rows",
    "pooled_trees": "boosted trees on pooled rows",
    "constant": "a constant",
}


def called(name: str) -> str:
    return _CALLED.get(name, name)


def sentences(choice: Choice) -> list[str]:
    parts = (_warnings, _advice, _comparisons, _sites, _cost, _certainty)
    return [sentence for part in parts for sentence in part(choice, Unit(choice["metric"]))]


def _warnings(choice: Choice, unit: Unit) -> list[str]:
    constant, alone = (
        choice["versus"].get(name, {}).get("verdict") for name in ("constant", "alone")
    )
    if constant in ("equivalent", "worse"):
        return [f"Nothing beats a constant, which has {_score(choice, 'constant', unit)}."]
    if alone == "worse":
        return ["Federating costs you: the sites do better alone."]
    high = choice["versus"]["alone"]["high"] if alone else None
    if high is not None and high <= choice["margin"]:
        return [f"Federating gains you little: at most {unit.number(max(high, 0))}{unit.points}."]
    return []


def _score(choice: Choice, name: str, unit: Unit) -> str:
    return f"{title(choice['metric'])} {unit.amount(choice['scores'][name])}"


def _advice(choice: Choice, unit: Unit) -> list[str]:
    winner, leader = choice["winner"]["name"], choice["leader"]
    lead = "Use" if choice["is_decided"] else "On the evidence so far, use"
    lead = "If you federate, use" if _warnings(choice, unit) else lead
    sites = sum(site["winner"] is not None for site in choice["sites"].values())
    where = "on each client's own test rows"
    if choice["has_real_sites"]:
        where = f"as a mean over {counted(sites, 'site') if sites else 'the sites'}"
    advice = [f"{lead} {winner}, which has {_score(choice, winner, unit)} {where}."]
    if leader != winner:
        margin = f"{unit.number(choice['margin'])}{unit.points}"
        advice.append(f"It is simpler or cheaper than {leader}, and scored within {margin} of it.")
    return advice


def _comparisons(choice: Choice, unit: Unit) -> list[str]:
    winner, versus = choice["winner"]["name"], choice["versus"]
    others = {
        versus[key].get("name", key): versus[key]
        for key in ("fedavg", "runner_up", *_CALLED)
        if key in versus
        and key != winner
        and (key, versus[key]["verdict"]) != ("constant", "better")
    }
    openings = {
        "better": "It beats",
        "worse": "It loses to",
        "equivalent": "It is equivalent to",
        "undecided": "It cannot be told apart from",
    }
    found, is_first = [], True
    for verdict, opening in openings.items():
        clauses = []
        for name, each in others.items():
            if each["verdict"] == verdict:
                clauses.append(f"{called(name)} {_gap(each, unit, is_first)}")
                is_first = False
        if clauses:
            last = "or" if verdict == "undecided" else "and"
            found.append(f"{opening} {listed(clauses, last, len(clauses))}.")
    return found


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


def _sites(choice: Choice, unit: Unit) -> list[str]:
    sites = {name: site for name, site in choice["sites"].items() if site["gain"] is not None}
    if not sites:
        return []
    gain = [name for name, site in sites.items() if site["gain"] > 0]
    lose = [name for name, site in sites.items() if site["gain"] < 0]
    sure = [name for name in (*gain, *lose) if sites[name]["verdict"] in ("better", "worse")]
    if not choice["has_real_sites"]:
        return [
            f"On the first split, {len(gain)} of {len(sites)} clients score higher than alone, "
            f"and {len(lose)} lower."
        ]
    each = [f"{name} {unit.number(site['gain'], '+')}" for name, site in sites.items()]
    spread = f"the sites gain: {', '.join(each)}"
    if len(sites) > NAMED_SITES:
        spread = f"{len(gain)} of {len(sites)} sites score higher, and {len(lose)} lower"
    beyond = f"That is beyond chance for {listed(sure, most=NAMED_SITES)}" if sure else ""
    return [f"Over training alone, {spread}.", f"{beyond or 'None of those is beyond chance'}."]


def _cost(choice: Choice, unit: Unit) -> list[str]:
    name, methods = choice["winner"]["name"], choice["methods"]
    own, plain = methods[name], methods.get("fedavg")
    size = own["bytes"]
    costs = [f"sends {size / 1e6:,.2f} MB" if size >= 1e5 else f"sends {size / 1e3:.1f} kB"]
    if plain and name != "fedavg":
        costs[0] += f" ({ratio(own['bytes'], plain['bytes'])} bytes {_as_or_of(own, plain)} fedavg)"
    costs.append(f"takes {own['seconds']:,.1f} s to simulate")
    costs += [f"spends ε = {own['epsilon']:.3g}"] if "epsilon" in own else []
    if own["is_personal"]:
        costs.append("leaves each site a model of its own")
    open_ones = [called(other) for other in _CALLED if other in methods and other != "constant"]
    privacy = (
        [f"The scores of {listed(open_ones)} are without privacy."]
        if open_ones and "epsilon" in own
        else []
    )
    return [f"A run {listed(costs, most=len(costs))}.", *privacy]


def _as_or_of(own: Mapping[str, Any], plain: Mapping[str, Any]) -> str:
    return "as" if "same" in ratio(own["bytes"], plain["bytes"]) else "of"


def _certainty(choice: Choice, unit: Unit) -> list[str]:
    splits = counted(choice["splits"], "split")
    if choice["is_decided"]:
        return [f"The choice is decided, after {splits}."]
    remedy = "More time would help: repeat the command to go on."
    if choice["would_help"] == "data":
        remedy = "More time is unlikely to settle that; it takes more data."
    others = listed([*map(called, choice["unsettled"])], most=5)
    return [f"After {splits} the choice is undecided against {others}.", remedy]


def method_table(choice: Choice) -> list[list[str]]:
    unit, winner = Unit(choice["metric"]), choice["winner"]["name"]
    header = ["method", unit.heading, "winner's gain", "95% interval", "winner is", "splits", "MB"]
    rows, sign = [[*header, "tuned to"]], 1 if choice["is_lower_better"] else -1
    for name, method in sorted(
        choice["methods"].items(),
        key=lambda m: (m[0] != winner, not m[1]["is_candidate"], sign * choice["scores"][m[0]]),
    ):
        gain = [unit.number(method["gain"], "+"), unit.interval(method["low"], method["high"])]
        usual = max(method["trials"], key=lambda trial: trial["picked"])["settings"]
        if name == winner:  # whose run broke any tie
            typed = [a for a in choice["winner"]["overrides"] if a.partition("=")[0] in usual]
        is_sent = "bytes" in method and name not in _CALLED
        rows.append(
            [
                name,
                unit.number(choice["scores"][name]),
                *(["", "", ""] if name == winner else [*gain, method["verdict"]]),
                str(method["splits"]),
                f"{method['bytes'] / 1e6:,.2f}" if is_sent else "-",
                " ".join(typed if name == winner else as_arguments(usual)) or "-",
            ]
        )
    return rows


def site_table(choice: Choice) -> list[list[str]]:
    unit, kind = Unit(choice["metric"]), "site" if choice["has_real_sites"] else "client"
    percent = " (%)" if unit.is_share else ""
    rows = [[kind, "rows", f"winner{percent}", f"alone{percent}", "gain", "95% interval"]]
    for name, site in choice["sites"].items():
        scores = [unit.number(site["winner"]), unit.number(site["alone"])]
        interval = "-" if site["gain"] is None else unit.interval(site["low"], site["high"])
        rows.append([name, f"{site['rows']:,}", *scores, unit.number(site["gain"], "+"), interval])
    return rows


def as_text(choice: Choice) -> str:
    blocks = [aligned(method_table(choice))]
    if choice["has_real_sites"] and 0 < len(choice["sites"]) <= LISTED_SITES:
        blocks.append(aligned(site_table(choice)))
    words = " ".join(sentences(choice))
    blocks.append(textwrap.fill(words, WIDTH, break_long_words=False, break_on_hyphens=False))
    commands = "\n  ".join(["To use, export and deploy it:", *choice["commands"].values()])
    return "\n\n".join([*blocks, commands])
