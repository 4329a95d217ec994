"""Tables for a paper. They need no package, and fit the text's width."""

import itertools
import re
import textwrap
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from undrift.report.findings import Method, Problem, short_settings
from undrift.report.tables import table
from undrift.report.units import title
from undrift.statistics.intervals import ERROR_RATE

MOST_ROWS, LONGEST_WORD = 20, 10
MOST_FLOATS = 12
"""LaTeX stops if too many tables wait for a page."""
# In points, at \footnotesize, for the 345 of LaTeX's article class.
COLUMNS_WIDTH, CHARACTER_WIDTH, GAPS = 270, 4.4, 6

_ESCAPED = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "[": "{[}",
    "*": "{*}",
    "≥": r"$\geq$",
    "\N{MINUS SIGN}": "$-$",
    "±": r"$\pm$",
    "≤": r"$\leq$",
    "≠": r"$\neq$",
    "≈": r"$\approx$",
    '"': r"\texttt{\char34}",
}
# pdfLaTeX has these only in mathematics.
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
for _name in _GREEK.split():
    _case = "SMALL" if _name.islower() else "CAPITAL"
    _letter = unicodedata.lookup(f"GREEK {_case} LETTER {_name.upper().replace('MBD', 'MD')}")
    _ESCAPED[_letter] = f"$\\{_name}$"
_ESCAPED |= {chr(ord("₀") + n): f"$_{n}$" for n in range(10)}


class _Cell(NamedTuple):
    text: str
    is_best: bool = False
    differs: bool = False

    def latex(self) -> str:
        mean, sign, sd = self.text.partition(" ± ")
        mean = rf"\textbf{{{_escaped(mean)}}}" if self.is_best else _escaped(mean)
        return mean + _escaped(sign + sd) + (r"\rlap{$^\dagger$}" if self.differs else "")


def table_latex(problems: Sequence[Problem], baseline: str | None) -> str:
    """Several problems get a table of methods by setting. Each gets its own, with every score."""
    shared, headings = short_settings(problems)
    tables = []
    for metric in dict.fromkeys(p.metric for p in problems) if len(problems) > 1 else ():
        columns = [(h, p) for h, p in zip(headings, problems, strict=True) if p.metric == metric]
        tables.append(_by_setting(columns, shared, baseline))
    for heading, problem in zip(headings, problems, strict=True):
        where = f"{shared} {heading}" if len(problems) > 1 else shared
        header, *rows = table(problem)
        cells = [[*map(_Cell, row)] for row in rows]
        if (name := problem.unit().heading) in header:
            for row, method in zip(cells, problem.methods, strict=False):  # a constant may follow
                row[header.index(name)] = _score(problem, method, baseline)
        tables.append(_tables(_caption("scores", where, problem, baseline), header, cells))
    return "\n".join(tables)


def plain_latex(caption: str, rows: Sequence[Sequence[str]]) -> str:
    """The first of the `rows` is the header."""
    return _tables(_text(caption), rows[0], [[*map(_Cell, row)] for row in rows[1:]])


def _by_setting(columns: Sequence[tuple[str, Problem]], shared: str, baseline: str | None) -> str:
    names, rows = dict.fromkeys(m.name for _, p in columns for m in p.methods), []
    for name in sorted(names, key=lambda name: name != baseline):
        methods = [method for _, problem in columns if (method := problem.named(name))]
        runs = f"{sum(len(m.seeds) for m in methods)}/{sum(len(m.runs) for m in methods)}"
        scores = [_score(problem, problem.named(name), baseline) for _, problem in columns]
        rows.append([_Cell(name), _Cell(runs), *scores])
    first = columns[0][1]
    caption = _caption(first.unit().heading, shared, first, baseline)
    return _tables(caption, ["method", "runs", *(heading for heading, _ in columns)], rows)


def _caption(what: str, where: str, problem: Problem, baseline: str | None) -> str:
    words = f"Final {_text(what)} on {_text(where)}" if where else f"Final {_text(what)}"
    words += r", as mean $\pm$ standard deviation over seeds."
    if len(problem.legend) > 1:
        words += f" The best {_text(title(problem.metric))} is in bold."
    if len(problem.legend) > 1 and baseline:
        words += (
            rf" $\dagger$ marks a difference from {_text(baseline)} at the 5\% level, by a $t$-test"
            " paired by seed, with Holm's correction."
        )
    return words


def _score(problem: Problem, method: Method | None, baseline: str | None) -> _Cell:
    if method is None or (score := method.scores.get(problem.metric)) is None:
        return _Cell("--")
    number, best = problem.unit().number, problem.methods[0].scores[problem.metric]
    test = problem.test(method, other) if (other := problem.named(baseline)) else None
    return _Cell(
        number(score.mean) + ("" if score.sd is None else f" ± {number(score.sd)}"),
        number(score.mean) == number(best.mean) and len(problem.methods) > 1,
        bool(test and test.p_corrected < ERROR_RATE),
    )


def _tables(caption: str, header: Sequence[str], rows: Sequence[Sequence[_Cell]]) -> str:
    """Columns or rows that one table cannot hold go on in the next."""
    pages: list[dict[int, float]] = [{}]
    for place, heading in list(enumerate(header))[1:]:
        words = (min(LONGEST_WORD, len(word)) + 2 for word in heading.split())
        width = CHARACTER_WIDTH * max([*words, *(len(row[place].text) for row in rows)])
        if pages[-1] and sum(w + GAPS for w in [*pages[-1].values(), width]) > COLUMNS_WIDTH:
            pages.append({})
        pages[-1][place] = width
    lines: list[str] = []
    parts = itertools.product(range(0, len(rows), MOST_ROWS), pages)
    for count, (top, widths) in enumerate(parts):
        if count and not count % MOST_FLOATS:
            lines.append(r"\clearpage")
        words_above = "Continued." if lines else caption
        lines += [r"\begin{table}", r"\centering", rf"\caption{{{words_above}}}", r"\smallskip"]
        lines += [r"\footnotesize", r"\setlength{\tabcolsep}{3pt}"]
        lines += [*_tabular(header, rows[top : top + MOST_ROWS], widths), r"\end{table}", ""]
    return "\n".join(lines)


def _tabular(
    header: Sequence[str], rows: Sequence[Sequence[_Cell]], widths: dict[int, float]
) -> list[str]:
    left = rf"\dimexpr\linewidth-{sum(w + GAPS for w in widths.values()) + GAPS + 1:.0f}pt\relax"
    is_short = max(len(row[0].text) for row in rows) <= LONGEST_WORD + 2
    heads = [
        rf"\parbox[b]{{{w:.0f}pt}}{{\centering {_text(header[n])}}}" for n, w in widths.items()
    ]
    lines = [rf"\begin{{tabular}}{{l{'c' * len(widths)}}}", r"\hline"]
    lines += [" & ".join([_text(header[0]), *heads]) + r" \\", r"\hline"]
    for row in rows:
        name = _text(row[0].text)
        label = name if is_short else rf"\parbox[t]{{{left}}}{{\raggedright {name}\strut}}"
        lines.append(" & ".join([label, *(row[place].latex() for place in widths)]) + r" \\")
    return [*lines, r"\hline", r"\end{tabular}"]


def _text(text: str) -> str:
    """Escape a user's text, and let a long word break."""
    words = (textwrap.wrap(word, LONGEST_WORD) for word in text.split())
    return " ".join(r"\allowbreak{}".join(map(_escaped, pieces)) for pieces in words)


def _escaped(text: str) -> str:
    special = f"[{re.escape(''.join(_ESCAPED))}&%$#_{{}}]"
    return re.sub(special, lambda found: _ESCAPED.get(found[0], f"\\{found[0]}"), text)
