"""Rows put together again for `holdout=false`, and one simulated site's rows of a shared set."""

from collections.abc import Mapping
from dataclasses import fields, replace

import numpy as np

from conf import schema
from conf.errors import BadInputError
from task.data.examples import Examples
from task.data.partitions import split_alike, split_rows
from task.data.parts import Parts

Splits = dict[str, Examples]
_WITHIN_A_SPLIT = ("groups", "stretches")
"""Codes that each split numbers for itself."""


def all_for_training(splits: Mapping[str, Examples]) -> Splits:
    """Return `train` with the rows of `val` and `test` added, and those two empty."""
    parts = [splits[name] for name in ("train", "val", "test") if len(splits.get(name, ()))]
    whole = _concatenated(parts) if parts[1:] else (parts or [splits["train"]])[0]
    nothing = whole.select(np.arange(0))
    return {"train": whole.select(np.arange(len(whole))), "val": nothing, "test": nothing}


def _concatenated(parts: list[Examples]) -> Examples:
    batches, joined = [part.take() for part in parts], dict[str, np.ndarray]()
    for name in {field.name for field in fields(Examples)} - {"offsets", "rows"}:
        arrays = [getattr(each, name) for each in (batches if name == "inputs" else parts)]
        if any(array is None for array in arrays):
            continue
        if name in _WITHIN_A_SPLIT:
            arrays = [codes * len(parts) + place for place, codes in enumerate(arrays)]
        joined[name] = np.concatenate(arrays)
    if batches[0].offsets is not None:
        joined["offsets"] = np.concatenate([[0], *(batch.lengths() for batch in batches)]).cumsum()
    return Examples(**joined)


def by_site(splits: Mapping[str, Examples], part: schema.Part) -> dict[str, Parts] | None:
    """Return each client's rows of each split, if each client is one of the data's own sites."""
    if not isinstance(part.partition, schema.Natural) or splits["train"].sites is None:
        return None
    codes = {name: np.asarray(examples.sites) for name, examples in splits.items()}
    known = np.unique(np.concatenate([*codes.values()]))
    if len(known) != part.clients:
        return None
    return {name: Parts(np.searchsorted(known, own), part.clients) for name, own in codes.items()}


def as_dealt(splits: Splits, strata: Mapping[str, Examples], part: schema.Part) -> dict[str, Parts]:
    """Return each client's rows of each split, as a run deals them. `strata` are its examples."""
    if any(len(splits[name]) != len(strata[name]) for name in ("train", "val", "test")):
        raise BadInputError("a series can be divided into sites only by partition=natural")
    train = strata["train"]
    parts = split_rows(part.partition, train, part.clients, part.seed)
    return {"train": parts} | {
        name: split_alike(part.partition, train, parts, strata[name], part.seed)
        for name in ("val", "test")
    }


def rows_of(splits: Splits, parts: Mapping[str, Parts], client: int) -> Splits:
    """As in a file of its own, the rows no longer say whose they are."""
    return {n: replace(splits[n].select(own[client]), sites=None) for n, own in parts.items()}
