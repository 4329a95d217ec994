"""The sums from which a regression is solved exactly, such as a Hessian or a Gram matrix."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import numpy as np

from conf.validation import listed
from strategies.queries.base import Query, Shapes, Site
from task.data.examples import Examples
from task.data.people import count_people, is_small, people_apart
from task.files import Arrays

PEOPLE_PER_TERM = 3


class Design(NamedTuple):
    """The rows that a site fits."""

    terms: np.ndarray
    """A column for each of the query's `terms`."""
    outcomes: np.ndarray
    """A column for each class or event, as 0 or 1, or for each number that is predicted."""
    persons: np.ndarray | None


class ExactFit(Query):
    """Its sums leave whole or not at all, and only masked from a site where they are thin.

    A term rests on the people who differ from its commonest value. The sums also hold the product
    of every two terms, so a site counts the cells of each pair that has up to three values each.
    """

    is_whole: ClassVar[bool] = True

    terms: list[str]
    """Their names, without the intercept."""

    @abstractmethod
    def design(self, site: Site) -> Design: ...

    def support_shapes(self) -> Shapes:
        return {"terms": len(self.terms), "people": 1}

    def support(self, site: Site) -> Mapping[str, np.ndarray]:
        terms, _, persons = self.design(site)
        people = count_people(persons, np.ones(len(terms), bool))
        return {"terms": _people_apart(terms, persons), "people": np.array([people])}

    def needs_masking(self, site: Site) -> bool:
        return is_thin(self.design(site), site.min_rows)

    def refusal(self, thin: Arrays) -> str:
        if "terms" in thin:
            names = listed([self.terms[n] for n in np.flatnonzero(thin["terms"])])
            return f"too few people stand behind these terms: {names}"
        return (
            f"an exact fit of {len(self.terms) + 1} terms needs {PEOPLE_PER_TERM} people for each, "
            "and policy.min_rows in each class and each combination of two categories"
        )


def is_thin(design: Design, min_rows: int) -> bool:
    """Whether its sums may leave only masked."""
    terms, outcomes, persons = design
    if not (people := count_people(persons, np.ones(len(terms), bool))):
        return False
    if PEOPLE_PER_TERM * (1 + np.count_nonzero(np.ptp(terms, axis=0))) > people:
        return True
    table = np.column_stack([terms, outcomes])
    cells = np.append(_people_apart(table, persons), _pair_cells(table, persons))
    return bool(is_small(cells, min_rows).any())


def design_of(site: Site, examples: Examples | None = None) -> Design:
    """Return the features that enter the model's head, for the training rows or `examples`."""
    examples = site.examples if examples is None else examples
    batches = [batch.features.cpu().numpy() for batch in site.batches(examples)]
    labels = np.asarray(examples.labels)
    if not batches or batches[0].ndim != 2:  # a sequence's places are no terms of one person
        width = batches[0].shape[-1] if batches else 0
        batches = [np.broadcast_to(np.arange(len(labels))[:, None], (len(labels), width))]
        labels = np.zeros((len(labels), 0))
    if labels.ndim == 1:
        labels = labels[:, None] == np.unique(labels)
    return Design(np.vstack(batches), labels.astype(np.float32), examples.people)


def _people_apart(table: np.ndarray, persons: np.ndarray | None) -> np.ndarray:
    return np.array([people_apart(persons, values) for values in table.T])


def _pair_cells(table: np.ndarray, persons: np.ndarray | None) -> np.ndarray:
    is_low, is_high = table == table.min(0), table == table.max(0)
    is_between = ~(is_low | is_high)  # as where a missing category is filled in
    between = table[is_between.argmax(0), np.arange(table.shape[1])]
    is_discrete = (~is_between | (table == between)).all(0)
    sides = np.hstack([side[:, is_discrete] for side in (is_low, is_high, is_between)])
    return people_in_both(sides[:, sides.any(0) & ~sides.all(0)], persons).ravel()


def people_in_both(sides: np.ndarray, persons: np.ndarray | None) -> np.ndarray:
    """Count, for each two columns of flags, the people who have a row with both."""
    if persons is None:
        return (sides.T.astype(np.float32) @ sides.astype(np.float32)).astype(np.int64)
    order = np.argsort(persons, kind="stable")
    starts, sides = np.unique(persons[order], return_index=True)[1], sides[order]
    each = [np.logical_or.reduceat(sides & side[:, None], starts).sum(0) for side in sides.T]
    return np.array(each, np.int64).reshape(len(each), len(each))
