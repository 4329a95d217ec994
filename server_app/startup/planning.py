"""Build a run's strategy from its config and its participants."""

import functools
from pathlib import Path

from conf.errors import BadInputError
from conf.schema import Regression
from server_app.scoring import ServerScoring
from server_app.storage.run_folder import StoredRun
from strategies.base.plan import Plan
from strategies.runtime.lookup import find_aggregator
from task.data.examples import Examples
from task.loading.data import Data
from task.loading.shares import Shares
from task.readers import read_new
from task.seeds import stream
from task.training.trainer import Trainer


def make_plan(run: StoredRun, trainer: Trainer, shares: Shares | None) -> Plan:
    config, rows, names = run.config, run.participants.rows(), run.participants.all_names()
    holders = [client for client, count in rows.items() if count]
    if (count := config.personal.new_clients) and count >= len(holders):
        raise BadInputError(
            f"personal.new_clients={count} leaves none of the {len(holders)} clients with data "
            "to train"
        )
    newcomers = sorted(stream(config.seed, "newcomers").permutation(holders)[:count].tolist())
    return Plan(
        config,
        {client: rows[client] for client in sorted(rows.keys() - newcomers)},
        trainer,
        find_aggregator(config),
        ServerScoring(
            trainer, shares, run.participants.clients, names, isinstance(config.task, Regression)
        )
        if shares
        else None,
        functools.partial(_server_examples, run, shares.data if shares else None),
        newcomers,
        run.privacy_key,
        names,
        run.participants.class_counts(),
        run.participants.signature,
        bool(run.participants.sites) and not shares,
    )


def _server_examples(run: StoredRun, data: Data | None, path: str | None) -> Examples | None:
    if path is None:
        return data.validation if data else None
    return read_new(run.config.task, Path(path), run.participants.signature, run.tokenizer).examples
