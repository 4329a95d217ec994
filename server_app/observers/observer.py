"""Watchers of a run. They never steer it, and their failures cost no training."""

import logging
from collections.abc import Callable, Iterable

from conf.schema import Config
from server_app.observers.console import headline
from server_app.storage.progress import Record
from task.objectives.lookup import objective_kind

log = logging.getLogger("undrift")

Observer = Callable[[Config, Record], None]
"""Called after each round's checkpoint."""


def notify(observers: Iterable[Observer], config: Config, record: Record) -> None:
    for observer in observers:
        try:
            observer(config, record)
        except Exception as error:
            log.warning("An observer failed in round %d: %r", record["round"], error)


def log_round(config: Config, record: Record) -> None:
    loss = [] if record["train_loss"] is None else [f"loss {record['train_loss']:.4f}"]
    words = "  ".join(
        [
            *loss,
            *headline(
                record, ("val", "test"), config.metric or objective_kind(config.task).headline
            ),
        ]
    )
    log.info("round %d/%d  %s  %.2f s", record["round"], config.rounds, words, record["seconds"])
