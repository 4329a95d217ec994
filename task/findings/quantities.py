"""Quantities that are measured in more than one unit, and the names that their columns have."""

import re
from typing import NamedTuple


class Unit(NamedTuple):
    """A value in it, times `times` and plus `plus`, is in its quantity's first unit."""

    name: str
    times: float = 1.0
    plus: float = 0.0


class Quantity(NamedTuple):
    pattern: str
    """Searched for in a title's words."""
    units: tuple[Unit, ...]
    usual: tuple[float, float] = (0, 0)
    """Where the median of any group of adults lies, in the first unit."""
    varies_widely: bool = False
    """Whether groups of patients can differ in it severalfold, as children do from adults."""


QUANTITIES = (
    Quantity(
        r"\b(age|alter|edad|eta|leeftijd|idade)\b",
        (
            Unit("years"),
            Unit("months", 1 / 12),
            Unit("weeks", 7 / 365.25),
            Unit("days", 1 / 365.25),
        ),
        (12, 110),
        varies_widely=True,
    ),
    Quantity(
        r"weight|gewicht|\b(wt|wgt|mass|poids|peso|kg|lbs?)\b",
        (Unit("kilograms"), Unit("pounds", 0.45359237), Unit("grams", 0.001)),
        (48, 140),
        varies_widely=True,
    ),
    Quantity(
        r"height|stature|\b(ht|hgt|taille|altura|cm)\b",
        (Unit("centimetres"), Unit("inches", 2.54), Unit("metres", 100)),
        (140, 195),
        varies_widely=True,
    ),
    Quantity(
        r"pressure|systol|diastol|bps?\b|\b(map|mmhg|kpa|pa?c?o)\b",
        (Unit("mmHg"), Unit("kPa", 7.50062)),
        (25, 220),
    ),
    Quantity(r"\btemp|fever", (Unit("°C"), Unit("°F", 5 / 9, -160 / 9)), (33, 41)),
    Quantity(r"gluc|glyc|sugar|\bglu\b", (Unit("mg/dL"), Unit("mmol/L", 18)), (60, 450)),
    Quantity(r"chol|\b[hl]dl\b", (Unit("mg/dL"), Unit("mmol/L", 38.67)), (25, 350)),
    Quantity(r"triglyc|\b(tg|trig)\b", (Unit("mg/dL"), Unit("mmol/L", 88.57)), (50, 500)),
    Quantity(r"ha?emoglobin|\b(hb|hgb)\b|albumin", (Unit("g/L"), Unit("g/dL", 10)), (20, 180)),
    Quantity(r"\bcreat(in|\b)", (Unit("µmol/L"), Unit("mg/dL", 88.42)), (40, 900), True),
    Quantity(r"\bbili", (Unit("µmol/L"), Unit("mg/dL", 17.1)), varies_widely=True),
    # Illness raises these by as much as a change of unit would.
    Quantity(
        r"tropon|procalc|bnp|lactat|ferritin|dimer|viral|stay|score|sever"
        r"|\b(crp|pct|ck|alt|ast|psa|esr|wbc|los|sofa|apache)\b",
        (),
        varies_widely=True,
    ),
)
FACTORS = (7, 7.5, 10, 12, 18, 24, 60, 100, 365.25, 1000, 3600, 1e4, 1e6, 1e9)
"""Common ratios between units, for a column whose title says nothing."""


def words_of(title: str) -> list[str]:
    """Split at capitals too, as in bodyWeight."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", title).casefold())


def quantity_of(title: str) -> Quantity | None:
    """The longest match wins, so that triglycerides are not taken for glycaemia."""
    words = " ".join(words_of(title))
    matches = [(len(m[0]), q) for q in QUANTITIES if (m := re.search(q.pattern, words))]
    return max(matches, key=lambda match: match[0])[1] if matches else None
