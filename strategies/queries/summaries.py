"""Each column's counts, mean, deviation and quantiles. No minimum or maximum is among them."""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PrivateAttr

from conf.schema import Task
from conf.schema.public import MAX_COLUMNS, MAX_LABELS
from strategies.queries.base import Query, Shapes, Site
from strategies.queries.columns import Columns, Heading, headings_of
from strategies.queries.suppression import withheld
from strategies.transport import fixed_point
from task.data.people import is_small
from task.data.profile import LEVELS, STEPS, Profile, Variable
from task.data.signature import Signature, key
from task.data.spellings import same_number
from task.files import Arrays
from task.findings.codes import CODES, codes_in

MOST_LEVELS = 6
_SETS = "label sets"
_UNTOLD = -np.finfo(np.float64).max
"""An answer holds no NaN but what the door withholds."""
_Width = Annotated[int, Field(ge=0, le=MAX_LABELS)]


class Summaries(Query):
    """Each site answers in the order of its own categories, so none learns another's."""

    kind: ClassVar[str] = "summaries"
    independent: ClassVar = ("sizes", "averages", "quantiles", "levels", "codes", _SETS)

    numbers: Annotated[list[str], Field(max_length=2 * MAX_COLUMNS)]
    categories: Annotated[dict[str, _Width], Field(max_length=2 * MAX_COLUMNS)]
    """The most that any site has, by column."""
    has_sets: bool = False
    """Whether the last of the `categories` is a label of which a row may have several."""
    steps: Literal[4, 40] = 4
    """Into how many equal parts the quantiles divide a column."""
    centres: np.ndarray | None = None
    """Makes every answer a sum, for masking: the moments are then taken around these."""
    _found: tuple[Arrays, Arrays] | None = PrivateAttr(None)

    @classmethod
    def covering(
        cls, signatures: Iterable[Signature], task: Task, steps: Literal[4, 40] = 4
    ) -> Self:
        numbers, widths, sets = dict[str, None](), dict[str, int](), dict[str, int]()
        for signature in signatures:
            for name, heading in headings_of(signature, task).items():
                if heading.categories is None:
                    numbers[name] = None
                else:
                    held = sets if heading.is_set else widths
                    held[name] = max(held.get(name, 0), len(heading.categories))
        return cls(numbers=[*numbers], categories=widths | sets, has_sets=bool(sets), steps=steps)

    def shapes(self) -> Shapes:
        count, names = len(self.numbers), self._arrays()
        shapes: dict[str, int | tuple[int, ...]] = {"sizes": 2, "averages": (count, 2)}
        shapes |= {f"filled {place}": 2 for place in range(count)}
        shapes |= {names[name]: width + 2 for name, width in self.categories.items()}
        if self.centres is not None:
            return shapes
        sizes = {"quantiles": (count, self.steps - 1), "codes": (count, len(CODES))}
        return shapes | sizes | {"levels": (count + 1, len(LEVELS))}  # the last are the label's

    def compute(self, site: Site) -> Arrays:
        return self._at(site)[0]

    def support(self, site: Site) -> Arrays:
        return self._at(site)[1]

    def describe(self) -> str:
        return "summaries of its columns"

    def span(self, name: str) -> fixed_point.Span:
        return fixed_point.SQUARES if name == "averages" else fixed_point.COUNTS

    def _arrays(self) -> dict[str, str]:
        names = {name: f"counts {place}" for place, name in enumerate(self.categories)}
        return names | dict.fromkeys([*names][-1:] if self.has_sets else (), _SETS)

    def _at(self, site: Site) -> tuple[Arrays, Arrays]:
        if self._found is None:  # a site builds the query anew for each message
            self._found = self.summarise(Columns.at(site), site.min_rows)
        return self._found

    def summarise(self, columns: Columns, min_rows: int) -> tuple[Arrays, Arrays]:
        """Return the answer, and its support."""
        answer = {name: np.zeros(shape) for name, shape in self.shapes().items()}
        support = {name: np.zeros(shape) for name, shape in self.shapes().items()}
        answer["sizes"][:] = support["sizes"][:] = columns.people(), columns.no_outcome
        if (persons := columns.rows.people) is not None:  # those left out may be as few people's
            support["sizes"][1] /= np.unique(persons, return_counts=True)[1].max(initial=1)
        places, arrays = {name: place for place, name in enumerate(self.numbers)}, self._arrays()
        for name, heading, values in columns:
            if heading.categories is None and (place := places.get(name)) is not None:
                array = f"filled {place}"
                answer[array], support[array] = columns.tally(heading, values, 0)
                if answer[array][0]:
                    found = self._of_numbers(columns, values, place, min_rows)
                    for part, (told, people) in found.items():
                        answer[part][place], support[part][place] = told, people
            elif heading.categories is not None and name in arrays:
                width = self.categories[name]
                if width >= len(heading.categories):
                    answer[arrays[name]], support[arrays[name]] = columns.tally(
                        heading, values, width
                    )
                written = columns.corpus.as_written.get(name, {})
                if self.centres is None and heading.is_label and len(written) == 2:
                    answer["levels"][-1] = _levels(written, min_rows)
        return answer, support

    def _of_numbers(
        self, columns: Columns, values: np.ndarray, place: int, min_rows: int
    ) -> dict[str, tuple[np.ndarray, np.ndarray | float]]:
        is_filled = ~np.isnan(values)
        known, people = np.sort(values[is_filled]), columns.people(is_filled)
        starts = np.flatnonzero(np.diff(known, prepend=-np.inf))
        distinct, rows = known[starts], np.diff(starts, append=len(known))
        # The mean of a column that is nearly constant tells of the few who differ.
        differing = columns.people(is_filled & (values != distinct[rows.argmax()]))
        behind = min(people, differing if len(distinct) <= MOST_LEVELS else people)
        if self.centres is not None:
            gaps = known - self.centres[place]
            behind = people if people < min_rows else behind
            return {"averages": (np.array([gaps.sum(), gaps @ gaps]), behind)}
        moments = (known.mean(), known.std(ddof=1)) if differing else (known[0], 0.0)
        is_code = codes_in(known)
        if differing and is_small(columns.people(~is_filled), min_rows):
            # A mean of whole numbers shows their count, and so does a quantile between two.
            moments = _as_if_full(moments[0], moments[1], distinct, len(values))
            known = known[np.linspace(0, len(known) - 1, len(values)).round().astype(np.int64)]
        codes, holders = np.zeros((2, len(CODES)))
        for code in np.flatnonzero(is_code):
            has = values == CODES[code]
            codes[code], holders[code] = has.sum(), columns.people(has)
        levels = np.zeros(len(LEVELS))
        if 1 < len(distinct) <= MOST_LEVELS:
            levels = _levels({f"{v:g}": columns.people(values == v) for v in distinct}, min_rows)
        return {
            "averages": (np.array(moments), behind or people),
            "quantiles": self._quantiles(columns, values, known, people),
            "codes": (codes, holders),
            "levels": (levels, 0),
        }

    def _quantiles(
        self, columns: Columns, values: np.ndarray, known: np.ndarray, people: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The third of 40 steps needs 40 groups of people, and the median only two."""
        ranks = np.arange(1, self.steps)
        quantiles = np.interp(ranks / self.steps * (len(known) - 1), np.arange(len(known)), known)
        groups = np.select([ranks * n % self.steps == 0 for n in (2, 4, 8, 20)], [2, 4, 8, 20], 40)
        support = people / groups
        if columns.rows.people is not None:
            beyond = [
                min(columns.people(values <= q), columns.people(values >= q)) for q in quantiles
            ]
            support = np.minimum(support, beyond)
        # Under any threshold, none is so near an end that it would tell the end.
        is_inner = np.minimum(ranks, self.steps - ranks) * (len(known) - 1) >= self.steps
        return np.where(is_inner, quantiles, _UNTOLD), support

    def profile(self, answer: Arrays, signature: Signature, task: Task, rows: float) -> Profile:
        """Read a site's answer, or the masked sum. `signature` is the one that it follows."""
        places, arrays = {name: place for place, name in enumerate(self.numbers)}, self._arrays()
        variables = {
            name: self._number(answer, heading, places[name], rows)
            if heading.categories is None
            else self._category(answer, heading, answer[arrays[name]], rows, task)
            for name, heading in headings_of(signature, task).items()
        }
        people, no_outcome = answer["sizes"].tolist()
        return Profile(rows, people, variables, no_outcome)

    def told_profile(self, columns: Columns, min_rows: int) -> Profile:
        """Return what the server would read of these rows."""
        answer, support = self.summarise(columns, min_rows)
        flags = withheld(self, {name: people / min_rows for name, people in support.items()})
        answer |= {name: np.where(is_out, np.nan, answer[name]) for name, is_out in flags.items()}
        return self.profile(answer, columns.signature, columns.task, len(columns))

    def _number(self, answer: Arrays, heading: Heading, place: int, rows: float) -> Variable:
        (filled, missing), (mean, sd) = answer[f"filled {place}"], answer["averages"][place]
        if math.isnan(filled) and not math.isnan(mean):
            filled = max(1, rows - 2)  # so it is the missing ones that are few
        if filled == 0:
            return Variable(heading.title, heading.is_label, 0, rows)
        if self.centres is not None:
            variance = (sd - mean**2 / filled) / max(1, filled - 1)
            mean = self.centres[place] + mean / filled
            sd = 0.0 if variance <= (1e-14 * mean) ** 2 else math.sqrt(variance)
            return Variable(heading.title, heading.is_label, filled, missing, None, mean, sd)
        quantiles, told = np.full(STEPS - 1, np.nan), answer["quantiles"][place]
        quantiles[STEPS // self.steps - 1 :: STEPS // self.steps] = np.where(
            told == _UNTOLD, np.nan, told
        )
        codes = {
            code: count
            for code, count in zip(CODES.tolist(), answer["codes"][place], strict=True)
            if count
        }
        levels = _named(answer["levels"][place])
        return Variable(
            heading.title,
            heading.is_label,
            filled,
            missing,
            None,
            mean,
            sd,
            quantiles,
            levels,
            codes,
        )

    def _category(
        self, answer: Arrays, heading: Heading, cells: np.ndarray, rows: float, task: Task
    ) -> Variable:
        *counts, _, missing = cells.tolist()
        named = {n: c for n, c in zip(heading.categories or (), counts, strict=False) if c}
        filled = rows - missing
        if math.isnan(missing) and np.nansum(cells):
            filled = rows - 2
        events = tuple(getattr(task, "positive", None) or ()) if heading.is_label else ()
        levels = _named(answer["levels"][-1]) if events and self.centres is None else ()
        return Variable(
            heading.title,
            heading.is_label,
            filled,
            missing,
            named,
            is_set=heading.is_set,
            levels=levels,
            events=events,
        )


def _as_if_full(mean: float, sd: float, distinct: np.ndarray, rows: int) -> tuple[float, float]:
    """Round the moments to what a column with a value in every row could have."""
    step = np.diff(distinct).min() / rows
    mean = np.round(mean / step) * step
    if len(distinct) == 2:
        return mean, math.sqrt(max(0, -np.prod(distinct - mean)) * rows / (rows - 1))
    return mean, np.round(sd / step) * step


def _levels(people: Mapping[str, int], min_rows: int) -> np.ndarray:
    """Flag the values, if all are among `LEVELS` and enough people have each."""
    names = {same_number(key(name)) for name in people}
    is_told = names <= {*LEVELS} and min(people.values()) >= min_rows
    return np.array([is_told and level in names for level in LEVELS], np.float64)


def _named(flags: np.ndarray) -> tuple[str, ...]:
    return tuple(level for level, flag in zip(LEVELS, flags, strict=True) if flag == 1)


def exact_profile(columns: Columns, min_rows: int = 1) -> Profile:
    """Return a profile with nothing withheld, which is for the machine that holds the rows."""
    query = Summaries.covering([columns.signature], columns.task)
    answer = query.summarise(columns, min_rows)[0]
    return query.profile(answer, columns.signature, columns.task, len(columns))
