"""The table for a paper: methods by setting. It needs no package, and fits the text's width."""

import itertools
import re
import textwrap
from collections.abc import Sequence

from undrift.report.findings import Method, Problem, short_settings
from undrift.report.units import title
from undrift.statistics.intervals import LEVEL

MOST_ROWS, LONGEST_WORD = 20, 10
# In points, at \footnotesize, for the 345 of LaTeX's article class.
SCORES_WIDTH, CHARACTER_WIDTH, GAPS, RUNS_WIDTH = 244, 4.2, 6, 32

_ESCAPED = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "[": "{[}",
    "*": "{*}",
    "\N{GREEK SMALL LETTER ALPHA}": r"$\alpha$",
}


def table_latex(problems: Sequence[Problem], baseline: str | None) -> str:
    """Settings or methods that one table cannot hold go on in the next."""
    shared, headings = short_settings(problems)
    names = dict.fromkeys(method.name for problem in problems for method in problem.methods)
    rows, tables = sorted(names, key=lambda name: name != baseline), []
    for metric in dict.fromkeys(problem.metric for problem in problems):
        columns = [(h, p) for h, p in zip(headings, problems, strict=True) if p.metric == metric]
        longest = max(len(_plain(p, m)) for _, p in columns for m in p.methods)
        width = max(longest, LONGEST_WORD + 3) * CHARACTER_WIDTH
        each = max(1, int(SCORES_WIDTH // (width + GAPS)))
        caption = _caption(columns[0][1], shared, baseline if len(rows) > 1 else None)
        for top, left in itertools.product(
            range(0, len(rows), MOST_ROWS), range(0, len(columns), each)
        ):
            block = _tabular(
                rows[top : top + MOST_ROWS], columns[left : left + each], width, baseline
            )
            words = "Continued." if top or left else caption
            tables += [r"\begin{table}", r"\centering", rf"\caption{{{words}}}", r"\smallskip"]
            tables += [r"\footnotesize", r"\setlength{\tabcolsep}{3pt}", *block, r"\end{table}", ""]
    return "\n".join(tables)


def _caption(problem: Problem, shared: str, baseline: str | None) -> str:
    words = f"Final {_text(title(problem.metric))}"
    if shared:
        words += f" on {_text(shared)}"
    words += r", as mean $\pm$ standard deviation over seeds. The best mean is in bold."
    if baseline:
        words += (
            rf" $\dagger$ marks a difference from {_text(baseline)} at the 5\% level, by a $t$-test"
            " paired by seed, with Holm's correction."
        )
    return words


def _tabular(
    names: Sequence[str], columns: Sequence[tuple[str, Problem]], width: float, baseline: str | None
) -> list[str]:
    left = rf"\dimexpr\linewidth-{len(columns) * (width + GAPS) + RUNS_WIDTH + GAPS:.0f}pt\relax"
    is_short = len(max(names, key=len)) <= LONGEST_WORD
    heads = [rf"\parbox[b]{{{width:.0f}pt}}{{\centering {_text(h)}}}" for h, _ in columns]
    lines = [rf"\begin{{tabular}}{{lr{'c' * len(columns)}}}", r"\hline"]
    lines += [" & ".join(["Method", "Runs", *heads]) + r" \\", r"\hline"]
    for name in names:
        found = [(problem, problem.named(name)) for _, problem in columns]
        if not (methods := [method for _, method in found if method]):
            continue
        runs = f"{sum(len(m.seeds) for m in methods)}/{sum(len(m.runs) for m in methods)}"
        label = (
            _text(name)
            if is_short
            else rf"\parbox[t]{{{left}}}{{\raggedright {_text(name)}\strut}}"
        )
        cells = [_cell(problem, method, problem.named(baseline)) for problem, method in found]
        lines.append(" & ".join([label, runs, *cells]) + r" \\")
    return [*lines, r"\hline", r"\end{tabular}"]


def _plain(problem: Problem, method: Method) -> str:
    if (score := method.scores.get(problem.metric)) is None:
        return "--"
    number = problem.unit().fraction
    return number(score.mean) + ("" if score.sd is None else f" ± {number(score.sd)}")


def _cell(problem: Problem, method: Method | None, baseline: Method | None) -> str:
    if method is None:
        return "--"
    mean, sign, sd = _plain(problem, method).partition(" ± ")
    best = _plain(problem, problem.methods[0]).partition(" ± ")[0]
    if mean == best != "--" and len(problem.methods) > 1:
        mean = rf"\textbf{{{mean}}}"
    test = problem.test(method, baseline) if baseline else None
    mark = r"\rlap{$^\dagger$}" if test and test.p_corrected < LEVEL else ""
    return rf"{mean} $\pm$ {sd}{mark}" if sign else mean + mark


def _text(text: str) -> str:
    """Escape a user's text, and let a long word break."""
    words = (textwrap.wrap(word, LONGEST_WORD) for word in text.split())
    return " ".join(r"\allowbreak{}".join(map(_escaped, pieces)) for pieces in words)


def _escaped(text: str) -> str:
    special = f"[{re.escape(''.join(_ESCAPED))}&%$#_{{}}]"
    return re.sub(special, lambda found: _ESCAPED.get(found[0], f"\\{found[0]}"), text)
