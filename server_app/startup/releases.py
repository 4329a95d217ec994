"""Say what a run takes from the data outside its noise, and when its numbers go unscaled."""

import logging

from conf import schema
from conf.validation import listed
from task.data.signature import Signature

log = logging.getLogger("undrift")

LARGE = 30
"""Inputs of this size make SGD diverge, or drown the other columns, at the usual rates."""


def warn_of_names(config: schema.Config, signature: Signature) -> None:
    task = config.task
    if not (config.data.is_discreet and isinstance(task, schema.OwnFiles)):
        return
    is_public = getattr(task, "positive", None) or len(task.labels) > 1
    names = ["the labels"] if signature.classes and not is_public else []
    if columns := [c.title or c.name for c in signature.columns if c.categories is not None]:
        names.append(f"the categories of {listed(columns, 5)}")
    if names:
        log.warning(
            "Outside epsilon, model.json and every site get %s. A name that only one row has, or "
            "fewer than a site's policy.min_rows, is left out, with its rows if it is a class%s",
            " and ".join(names),
            ". To release none, give task.schema" if isinstance(task, schema.UsersData) else "",
        )


def warn_of_unscaled(config: schema.Config, signature: Signature) -> None:
    numbers = [c for c in (*signature.columns, *signature.targets) if c.categories is None]
    if getattr(config.task, "standardize", True) or not numbers:
        return
    if not any(column.count or column.bounds for column in numbers):
        log.warning(
            "With task.standardize=false and privacy's noise, numbers are used as they are, and a "
            "missing one counts as 0. Unless they are all near 1 in size, the model may learn "
            "nothing. %s",
            "To scale them by public ranges, give task.schema and leave task.standardize on"
            if isinstance(config.task, schema.UsersData)
            else "Scale them in the files, by public ranges",
        )
    elif large := [c.title or c.name for c in numbers if abs(c.mean) + c.sd > LARGE]:
        log.warning(
            "With task.standardize=false, the model may learn nothing from numbers as large as "
            "those of %s",
            listed(large, 5),
        )
