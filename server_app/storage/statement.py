"""A private run's statement: what is guaranteed, and all that left outside the guarantee."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from conf import schema
from conf.validation import counted
from server_app.storage.run_folder import StoredRun
from strategies.base.strategy import Strategy
from strategies.privacy.accountant import Releases, epsilon_of
from strategies.runtime.coordinator import Coordinator
from task.files import write_atomically, write_json

STATEMENT = "privacy.md"

_WORDS = {
    "record": {
        "guarantee": "Record-level differential privacy. It holds against the server, the other "
        "sites, and anyone who sees their messages or the models.",
        "unit": "One row of one site's data. Whoever has several rows is less well hidden.",
        "neighbouring_relation": "Add or remove. Two data sets are neighbours if one row counts in "
        "the first and is blank in the second, so that it adds nothing to any sum. The number of "
        "rows is public. The last column of the table is for a row that is replaced by any other.",
        "mechanism": "DP-SGD at each site. Each step takes each row with the sampling rate, cuts "
        "each row's gradient to a norm of {clip:g}, and adds Gaussian noise to their sum. The "
        "noise's standard deviation is that norm times the noise multiplier.",
    },
    "client": {
        "guarantee": "Client-level differential privacy. It holds against anyone who sees only "
        "the global models. It does not hold against the server, which adds the noise.",
        "unit": "All the data of one client.",
        "neighbouring_relation": "Add or remove. Two federations are neighbours if one client's "
        "update counts in the first and is zero in the second. The number of clients is public. "
        "The last column of the table is for a client whose data are replaced by any others.",
        "mechanism": "Each round takes each client with the sampling rate. The server cuts each "
        "update to a norm of {clip:g}, and adds Gaussian noise to their sum. The noise's standard "
        "deviation is that norm times the noise multiplier.",
    },
    "masking": {
        "guarantee": "Secure aggregation alone. There is no differential privacy, so no epsilon "
        "bounds what the sums or the model reveal of a row or a site.",
        "unit": "What one site sends.",
    },
}
_MASKING = (
    "Updates and the answers to queries are masked by SecAgg+. A server that follows the protocol "
    "learns only their sums over the sites that replied."
)
_ACCOUNTANT = (
    "The privacy loss distribution accountant of dp-accounting, or its Renyi accountant for very "
    "small noise or delta, or millions of steps. Both give upper bounds. "
    "Floating-point sampling and timing are not accounted for."
)
_COLUMNS = {
    "rows": "Training rows",
    "sampling_rate": "Sampling rate",
    "noise": "Noise multiplier",
    "steps": "Noisy steps",
    "score_releases": "Releases of scores",
    "delta": "δ",
    "epsilon": "ε",
    "epsilon_if_replaced": "ε if replaced",
}


def write_statement(folder: Path, run: StoredRun, strategy: Strategy, rounds: int) -> None:
    privacy, is_real = run.config.privacy, strategy.plan.has_real_sites
    words = _WORDS[privacy.unit if privacy.is_noised else "masking"]
    facts: dict[str, Any] = {"run": run.run_id, "rounds": rounds, "is_simulation": not is_real}
    facts |= {name: text.format(clip=privacy.clip) for name, text in words.items()}
    if privacy.hides_records and (group := getattr(run.config.task, "group", None)):
        facts["unit"] += f" It is not one {group}."
    facts |= {"secure_aggregation": _MASKING} if privacy.secure_aggregation else {}
    facts |= {"accountant": _ACCOUNTANT} if privacy.is_noised else {}
    facts["sites"] = dict(_sites(strategy, rounds))
    facts["outside_the_guarantee"] = [*_outside(run.config, is_real)]
    write_json(folder / "privacy.json", facts)
    write_atomically(folder / STATEMENT, _as_markdown(facts))


def _sites(strategy: Strategy, rounds: int) -> Iterator[tuple[str, dict[str, Any]]]:
    plan, accounts = strategy.plan, Coordinator.of(strategy).accounts
    delta = plan.config.privacy.delta
    if plan.privacy:
        yield "every client", _spending(plan.privacy.releases(rounds), delta)
    for client in accounts.terms if accounts else ():
        assert accounts
        spending = _spending(accounts.releases(client), delta)
        yield plan.name_of(client), {"rows": plan.rows[client], **spending}


def _spending(releases: list[Releases], delta: float) -> dict[str, Any]:
    training, *scores = releases
    return {
        "sampling_rate": training.rate,
        "noise": training.noise,
        "steps": training.times,
        **({"score_releases": scores[0].times, "score_noise": scores[0].noise} if scores else {}),
        "delta": delta,
        "epsilon": epsilon_of(releases, delta),
        "epsilon_if_replaced": epsilon_of(releases, delta, is_replaced=True),
    }


def _outside(config: schema.Config, is_real: bool) -> Iterator[str]:
    privacy, task = config.privacy, config.task
    is_rounded = is_real and config.egress.has_ledger
    rows = "its size as a round number" if is_rounded else "numbers of rows"
    yield f"The settings, with any schema, and each site's name and {rows}."
    if not schema.schema_of(task) and isinstance(task, schema.OwnFiles | schema.CustomTask):
        is_spared = config.data.is_discreet and isinstance(task, schema.UsersData)
        shared = "even one that " + ("only two rows have" if is_spared else "a single row has")
        if isinstance(task, schema.UsersData) and (is_real or config.data.min_rows > 1):
            shared = "but for those that fewer than policy.min_rows people share"
        yield (
            f"The names of the labels, columns and categories, {shared}. "
            "The server and every site learn them, and model.json holds them."
        )
        if getattr(task, "standardize", False) and not (is_real and privacy.is_noised):
            yield "Any column's exact mean and standard deviation over all sites, in model.json."
    if not is_real:
        yield (
            "This is a simulation, which holds all the data in one place. Every score, the label "
            "counts in partition.json, the digests of the data, and how the rows were split and "
            "dealt out come straight from those data."
        )
    elif privacy.hides_records:
        yield (
            "Which columns a site's file lacks, and that it cannot be read at all. Which rows are "
            "held out follows from the seed, the number of rows, any task.group, task.id or "
            "task.time, and which rows are copies, so those are not hidden. Nor are a site's "
            "findings about its columns, unless it has policy.max_epsilon."
        )
    else:
        yield "A digest of each site's data, which would confirm a guess at all of them."
    if privacy.hides_clients or (privacy.hides_records and not is_real):
        yield "Everything, to whoever holds the run's privacy.key."
    if privacy.hides_clients:
        seen = (
            "The exact sum of the clipped updates"
            if privacy.secure_aggregation
            else "Each client's clipped update"
        )
        yield f"{seen}, to the server."
    if not privacy.is_noised:
        yield (
            "Every sum over the sites: of updates, losses, label counts, column statistics and "
            "score tallies, and so every model and score. Sums over different sets of sites can "
            "be subtracted."
        )
    if config.local.class_weights != "none" or config.early_stopping.patience:
        yield "The class weights and the round that early stopping chose, which shape the model."
    if config.init:
        yield "Whatever the initial model (init), with its labels and scaling, already reveals."
    if not config.egress.shows_cohorts:
        yield "The bytes and seconds in the run folder, which show how many clients took part."
    else:
        yield "Which sites replied in each round, how long they took, and any error or refusal."
    if privacy.is_noised:
        others = (
            "Other runs on the same data, with those that tuned these settings, and other copies "
            "of this run. Each adds to epsilon."
        )
        if is_real and privacy.hides_records:
            others += " A site's ledger.jsonl counts all its record-level runs."
        yield others


def _as_markdown(facts: dict[str, Any]) -> str:
    kind = "a simulation" if facts["is_simulation"] else "real sites"
    lines = [
        "# Privacy statement",
        f"Run {facts['run']} on {kind}, after {counted(facts['rounds'], 'round')}.",
    ]
    for key in (*_WORDS["record"], "secure_aggregation", "accountant"):
        if key in facts:
            lines.append(f"**{key.replace('_', ' ').capitalize()}.** {_text(facts[key])}")
    if sites := facts["sites"]:
        keys = [key for key in _COLUMNS if key in next(iter(sites.values()))]
        rows = [["Site", *(_COLUMNS[key] for key in keys)], ["---"] * (1 + len(keys))]
        rows += [[_text(n), *(_figure(k, site[k]) for k in keys)] for n, site in sites.items()]
        lines += [
            "## Epsilon and delta",
            "Between two neighbours, the chance of any outcome is at most exp(ε) times as large, "
            "plus δ. Smaller is more private.",
            "\n".join(f"| {' | '.join(row)} |" for row in rows),
        ]
        if "score_releases" in keys:
            lines.append(
                "A release of scores is a histogram of the held-out rows with Gaussian noise on "
                "each count. It is counted in ε."
            )
    lines.append("## Released outside the guarantee")
    lines.append("\n".join(f"- {each}" for each in facts["outside_the_guarantee"]))
    return "\n\n".join(lines) + "\n"


def _figure(key: str, value: float) -> str:
    if key.startswith("epsilon"):
        return f"{math.ceil(value * 1000) / 1000:.3f}"  # never in its own favour
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def _text(words: str) -> str:
    """A site's or a column's name must not become markup."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(words.split()))
