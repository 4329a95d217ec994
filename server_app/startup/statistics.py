"""Learn the label counts and the columns' scaling of sites that keep their data, by queries."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from conf.schema import Config, schema_of
from conf.schema.policy import MIN_ROWS
from conf.validation import listed
from server_app.nodes.federation import Federation
from server_app.nodes.participants import WITHHELD, Participants
from strategies.base.replies import EVERYONE
from strategies.queries.statistics import FoldedRows, Statistics
from strategies.runtime.composition import refuse_too_few_to_mask
from strategies.transport.protocol import Introduction
from task.data import features
from task.data.signature import OTHER
from task.files import Arrays
from task.loading.suppression import has_other, without_empty_other
from task.objectives.lookup import objective_for
from task.objectives.scoring import dummy_labels

log = logging.getLogger("undrift")

_SPLITS = ("train", "test")


def with_folding_settled(
    participants: Participants, federation: Federation, nodes: Mapping[int, Introduction]
) -> Participants:
    """A site offers `OTHER` for its rare names, which other sites may turn out to have named."""
    if not has_other(signature := participants.signature):
        return participants
    folded = federation.sum(FoldedRows(columns=len(signature.columns)))["folded"]
    signature = without_empty_other(signature, folded)
    if titles := [column.title or column.name for column in signature.columns if column.is_folded]:
        log.info(
            'Categories of %s that are rare at every site are folded into "%s" (policy.min_rows)',
            *(listed(titles), OTHER),
        )
    if OTHER in signature.classes:
        log.info('The class "%s" has any label that is rare at every site (policy.min_rows)', OTHER)
    participants = participants.model_copy(update={"signature": signature})
    federation.revise(participants, nodes)
    return participants


def with_statistics(
    participants: Participants, federation: Federation, config: Config
) -> Participants:
    if config.egress.is_masked:
        refuse_too_few_to_mask(len(participants.clients))
    signature, by_client = participants.signature, dict[int, Arrays]()
    objective = objective_for(config.task, signature)
    labels = objective.label_counts(dummy_labels(objective)).shape
    shapes: dict[str, Any] = {"train": labels, "test": labels, "sizes": 2}
    shapes["merged"] = len(signature.columns) + 1
    if not schema_of(config.task):
        shapes |= {"categories": features.category_total(signature), "rows": 1}

    def sums(centres: np.ndarray) -> Arrays:
        query = Statistics(sizes=shapes | {"moments": (3, len(centres))}, centres=centres)
        if config.egress.is_masked:
            by_client[EVERYONE] = federation.sum(query, partial=True)
        else:
            by_client.update(federation.each(query))
        return {n: np.nansum([own[n] for own in by_client.values()], 0) for n in query.shapes()}

    if schema_of(config.task):
        sums(np.zeros(0))  # for the label counts alone
    else:
        signature = features.with_statistics(signature, sums)
    participants = participants.model_copy(update={"signature": signature})
    return _with_label_counts(participants, by_client)


def _with_label_counts(participants: Participants, answers: Mapping[int, Arrays]) -> Participants:
    tables = []
    for place, split in enumerate(_SPLITS):
        told = np.nan_to_num([answer[split] for answer in answers.values()]).clip(0, 1e12)
        sizes = np.array([answer["sizes"][place] for answer in answers.values()]).clip(0, 1e12)
        tables.append(np.column_stack([told, (sizes - told.sum(1)).clip(0)]).astype(np.int64))
    _note_small_cells(participants, answers, tables[0][:, -1])
    has_withheld = any(table[:, -1].any() for table in tables)
    changes: dict[str, Any] = {}
    if has_withheld or EVERYONE in answers:
        # A class has been named by a site, so it has rows, though their counts may be withheld.
        pooled = [table.sum(0) for table in tables]
        floors = [MIN_ROWS if counts[-1] else 0 for counts in pooled]
        changes["pooled_counts"] = [
            np.maximum(counts[:-1], floor).tolist()
            for counts, floor in zip(pooled, floors, strict=True)
        ]
    if EVERYONE not in answers:
        width = None if has_withheld else -1
        changes["label_counts"], changes["test_label_counts"] = (
            table[:, :width].tolist() for table in tables
        )
        if has_withheld:
            changes["strata"] = [*participants.signature.classes, WITHHELD]
    return participants.model_copy(update=changes)


def _note_small_cells(
    participants: Participants, answers: Mapping[int, Arrays], withheld: np.ndarray
) -> None:
    def where(flags: np.ndarray) -> str:
        if EVERYONE in answers:
            return "some sites"
        return listed([participants.name_of(c) for c, f in zip(answers, flags, strict=True) if f])

    columns, merged = (
        participants.signature.columns,
        np.array([a["merged"] for a in answers.values()]),
    )
    merged, has_rare_tokens = merged[:, :-1], merged[:, -1]
    if has_rare_tokens.any():
        log.info(
            "Tokens that too few people have are left out of the training texts at %s "
            "(policy.min_rows). A model whose embeddings are frozen reads them all",
            where(has_rare_tokens),
        )
    if merged.any():
        log.info(
            "Too few people have some values of %s, at %s (policy.min_rows). Those are withheld "
            "from that site's statistics and updates, where they count as its usual value",
            listed([c.title or c.name for c, f in zip(columns, merged.max(0), strict=True) if f]),
            where(merged.max(1)),
        )
    if titles := [column.title or column.name for column in columns if column.has_untrained_other]:
        log.info('In %s, "%s" is itself that small, so it counts as missing', listed(titles), OTHER)
    if withheld.any():
        log.info(
            "Too few people have one of the labels at %s (policy.min_rows). Its count is withheld, "
            "and its rows train %s",
            where(withheld),
            "on features averaged with others'" if columns else "no model",
        )
