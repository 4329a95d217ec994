"""The rows of all of `task.sites` in one place, each site split and scaled as in a federation."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from conf import schema
from conf.errors import BadInputError, TooSmallError
from task.data import features, public
from task.data.agreement import agree
from task.data.examples import Examples
from task.data.signature import Signature
from task.data.splitting import units_of
from task.files import Arrays
from task.loading import suppression
from task.loading.data import Data, load_data, with_strata
from task.loading.sites import site_paths


def load_all(settings: schema.DataSettings, agreed: Signature | None = None) -> Data:
    """Return the run's data, whether they come from one source or from a file for each site."""
    if not (given := schema.site_files_of(settings.task)):
        return load_data(settings, agreed)
    paths = site_paths(given)
    sites = load_sites(settings, paths)
    agreed = agreed or _agreed(settings, sites)
    parts = list(load_sites(settings, paths, agreed).values())
    splits = {split: _joined([part.held_out[split] for part in parts]) for split in ("test", "val")}
    splits = with_strata(
        {"train": _joined([part.train for part in parts]), **splits}, settings.task, agreed
    )
    notes = [f"site {name}: {note}" for name, site in sites.items() for note in site.raw.notes]
    no_outcome = {name: count for name, s in sites.items() for count in s.raw.no_outcome.values()}
    return replace(
        parts[0],
        train=splits.pop("train"),
        held_out=splits,
        fingerprint=joint_digest(part.fingerprint for part in parts),
        source=joint_digest(part.source for part in parts),
        raw=replace(parts[0].raw, site_names=list(sites), notes=notes, no_outcome=no_outcome),
    )


def load_sites(
    settings: schema.DataSettings, paths: Mapping[str, Path], agreed: Signature | None = None
) -> dict[str, Data]:
    sites = {}
    for name, path in paths.items():
        with _at_site(name), suppress(TooSmallError):  # it sits out
            task = schema.with_rules_of(schema.with_path(settings.task, str(path)), name)
            sites[name] = load_data(replace(settings, task=task, is_site=True), agreed)
    if not sites:
        raise BadInputError(
            f"every site has fewer than policy.min_rows={settings.min_rows} people to train on"
        )
    return sites


def joint_digest(digests: Iterable[str]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()


@contextmanager
def _at_site(name: str) -> Iterator[None]:
    try:
        yield
    except BadInputError as error:
        error.args = (f"site {name}: {error}",)
        raise


def _agreed(settings: schema.DataSettings, sites: Mapping[str, Data]) -> Signature:
    agreed = agree({f"site {name}": data.named for name, data in sites.items()})
    if suppression.has_other(agreed):
        folded = np.sum([site.folded_rows(agreed) for site in sites.values()], 0)
        agreed = suppression.without_empty_other(agreed, folded)
    if schema.schema_of(settings.task):
        return public.with_schema(agreed, settings)

    def sums(centres: np.ndarray) -> Arrays:
        each = [site.sums(agreed, centres) for site in sites.values()]
        return {name: np.sum([own[name] for own in each], 0) for name in each[0]}

    return features.with_statistics(agreed, sums)


def _joined(parts: Sequence[Examples]) -> Examples:
    offsets = None
    if parts[0].offsets is not None:
        offsets = np.concatenate([[0], *(part.lengths() for part in parts)]).cumsum()
    is_grouped = any(part.groups is not None for part in parts)
    groups = np.concatenate([*map(units_of, parts)]) if is_grouped else None
    people = [np.arange(len(part)) if part.people is None else part.people for part in parts]
    has_people = any(part.people is not None for part in parts)
    return Examples(
        features.concatenated(block for part in parts for block in _inputs(part)),
        np.concatenate([part.labels for part in parts]),
        offsets,
        sites=(sites := np.arange(len(parts)).repeat([*map(len, parts)])),
        groups=None if groups is None else groups * len(parts) + sites,
        people=np.concatenate(people) * len(parts) + sites if has_people else None,
        times=_all_or_none([part.times for part in parts]),
    )


def _inputs(part: Examples) -> Iterable[np.ndarray]:
    if part.rows is None:
        return [part.inputs]
    is_plain = part.offsets is None and isinstance(part.inputs, np.ndarray)
    return part.blocks() if is_plain else [part.take().inputs]


def _all_or_none(columns: Sequence[np.ndarray | None]) -> np.ndarray | None:
    present = [column for column in columns if column is not None]
    return np.concatenate(present) if len(present) == len(columns) else None
