"""Read one of R's formulas. Formulaic expands its terms, and nothing in it is ever evaluated.

Each name and text first becomes a placeholder, and R's operators become Python's, so that Python's
parser can read the calls.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser

from conf.errors import BadInputError
from task.data.signature import key

MOST_CHARACTERS, MOST_EXPANDED = 20_000, 10**6
_TOKEN = re.compile(
    r"""`(?P<quoted>[^`]+)`|"(?P<double>[^"]*)"|'(?P<single>[^']*)'
    |(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.]))|(?P<name>[\w.]+)
    |(?P<sign>%in%|\*\*|[<>=!]=|&&?|\|\|?|[-+*/:^~(),<>=!\[\]])|(?P<other>\S)""",
    re.VERBOSE,
)
_MARKED = re.compile(r"(.*)⧛(?:\x1b\[[\d;]*m)*(.*?)(?:\x1b\[[\d;]*m)*⧚.*")
"""How formulaic's messages point at a token."""
_IN_CALLS = {"%in%": " in ", "!": " not ", "&": " and ", "&&": " and ", "|": " or ", "||": " or "}
_BETWEEN_TERMS = ("+", "-", "*", "/", ":", "^", "**", "%in%", "(", ")")
_CONSTANTS = {"TRUE": "1", "FALSE": "0", "True": "1", "False": "0"}

Span = tuple[int, int]


class FormulaError(BadInputError):
    """Points at a word. The study adds the columns that there are."""

    def __init__(self, text: str, span: Span, problem: str) -> None:
        marks = " " * span[0] + "^" * max(1, span[1] - span[0])
        super().__init__(f"{problem}\n    {text}\n    {marks}")


class Word(NamedTuple):
    text: str
    kind: Literal["column", "function", "argument", "text"]
    span: Span
    """Where it first stands."""


class Factor(NamedTuple):
    """A column, or a call such as `log(crp)`."""

    tree: ast.expr
    label: str
    span: Span


@dataclass(frozen=True)
class Formula:
    text: str
    words: dict[str, Word]
    """By placeholder."""
    outcome: Factor
    terms: list[tuple[Factor, ...]]
    has_intercept: bool

    @property
    def columns(self) -> list[Word]:
        """Those that it uses, and not those that it only takes away."""
        factors = [self.outcome, *(factor for term in self.terms for factor in term)]
        used = {name for factor in factors for name in placeholders(factor.tree)}
        return [w for name, w in self.words.items() if name in used and w.kind == "column"]

    def error(self, span: Span, problem: str) -> FormulaError:
        return FormulaError(self.text, span, problem)


def placeholders(tree: ast.AST) -> Iterator[str]:
    return (node.id for node in ast.walk(tree) if isinstance(node, ast.Name))


def has_dot(text: str) -> bool:
    return any(token["name"] == "." for token in _TOKEN.finditer(text))


def parse(text: str, all_columns: Sequence[str] = ()) -> Formula:
    """A dot stands for `all_columns` but those of the outcome."""
    if len(text := " ".join(text.splitlines()).replace("\t", " ").strip()) > MOST_CHARACTERS:
        raise BadInputError(f"a formula may have {MOST_CHARACTERS:,} characters")
    tokens, reader = [*_TOKEN.finditer(text)], _Reader(text, all_columns)
    tildes = [n for n, token in enumerate(tokens) if token[0] == "~"]
    if len(tildes) != 1 or tildes[0] in (0, len(tokens) - 1):
        span = tokens[tildes[-1]].span() if tildes else (0, len(text))
        raise FormulaError(text, span, "a formula is OUTCOME ~ TERMS, as in 'died ~ age + sex'")
    outcome = reader.variable(tokens[: tildes[0]])
    terms, has_intercept = reader.terms(tokens[tildes[0] + 1 :])
    return Formula(text, reader.words, outcome, terms, has_intercept)


def parse_variable(text: str) -> Formula:
    """Read what may stand on the left of a formula."""
    reader = _Reader(text, ())
    if not (tokens := [*_TOKEN.finditer(text)]):
        raise BadInputError("by needs a value")
    return Formula(text, reader.words, reader.variable(tokens), [], False)


class _Code(NamedTuple):
    text: str
    spans: list[Span]
    """For each character, the place of the token that it came from."""

    def span(self, first: int, last: int) -> Span:
        first, last = (min(max(0, place), len(self.spans) - 1) for place in (first, last))
        return self.spans[first][0], self.spans[last][1]


class _Reader:
    def __init__(self, text: str, all_columns: Sequence[str]) -> None:
        self._text, self._all_columns = text, all_columns
        self.words: dict[str, Word] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._of_outcome: set[str] = set()

    def variable(self, tokens: Sequence[re.Match[str]]) -> Factor:
        code = self._translated(tokens, is_variable=True)
        self._of_outcome = {key(word.text) for word in self.words.values() if word.kind == "column"}
        return self._factor(code, 0, len(code.text) - 1)

    def terms(self, tokens: Sequence[re.Match[str]]) -> tuple[list[tuple[Factor, ...]], bool]:
        code = self._translated(tokens, is_variable=False)
        try:
            found = DefaultFormulaParser(feature_flags=set()).get_terms(code.text).root
        except SyntaxError as error:  # within a call
            start = code.text.find((error.text or "").strip())
            raise self._unreadable(code, start + (error.offset or 1) - 1) from None
        except (FormulaicError, RecursionError) as error:
            marked = _MARKED.fullmatch(str(error).rpartition("\n")[2])
            start = len(marked[1]) if marked else len(code.text)
            raise self._unreadable(code, start, len(marked[2]) if marked else 1) from None
        terms, factors = [], dict[str, Factor]()
        for term in sorted((t for t in found if str(t) != "1"), key=lambda t: len(t.factors)):
            for each in (each for each in term.factors if each.expr not in factors):
                assert each.token
                first, last = each.token.source_start or 0, each.token.source_end or 0
                factors[each.expr] = self._factor(code, first, last)
            terms.append(tuple(factors[each.expr] for each in term.factors))
        return terms, len(terms) < len(found)

    def _factor(self, code: _Code, first: int, last: int) -> Factor:
        source = code.text[first : last + 1]
        first += len(source) - len(source.lstrip())
        try:
            tree = ast.parse(source.strip(), mode="eval").body
        except (SyntaxError, RecursionError, MemoryError) as error:
            raise self._unreadable(
                code, first + (getattr(error, "offset", 0) or len(source)) - 1
            ) from None
        span = code.span(first, last)
        return Factor(tree, " ".join(self._text[slice(*span)].split()), span)

    def _unreadable(self, code: _Code, place: int, length: int = 1) -> FormulaError:
        span = code.span(place, place + length - 1)
        problem = f"the formula cannot be read at '{self._text[slice(*span)]}'"
        return FormulaError(self._text, span, f"{problem}; a name with spaces goes in `backticks`")

    def _translated(self, tokens: Sequence[re.Match[str]], is_variable: bool) -> _Code:
        pieces, opened = list[str](), list[tuple[re.Match[str], bool]]()
        for place, token in enumerate(tokens):
            before, after = (
                tokens[n][0] if 0 <= n < len(tokens) else "" for n in (place - 1, place + 1)
            )
            is_in_call = is_variable or any(is_call for _, is_call in opened)
            if token[0] in ("(", "["):
                opened.append((token, bool(place and tokens[place - 1]["name"])))
            elif token[0] in (")", "]") and not (opened and opened.pop()):
                raise self._error(token, "this bracket was never opened")
            if token["other"] or (token["sign"] and not is_in_call):
                self._check_sign(token, before, after, len(tokens))
            piece = self._piece(token, after, is_in_call)
            is_joined = place and (token["sign"] or tokens[place - 1]["sign"])
            pieces.append(piece if is_joined else f" {piece}")
        for token, _ in opened:
            raise self._error(token, "this bracket is never closed")
        spans = [token.span() for token, piece in zip(tokens, pieces, strict=True) for _ in piece]
        return _Code("".join(pieces), spans)

    def _check_sign(self, token: re.Match[str], before: str, after: str, tokens: int) -> None:
        if token["other"]:
            raise self._error(
                token,
                f"a name with a sign such as {token[0]} goes in `backticks`",
            )
        if token[0] in ("|", "||"):
            raise self._error(
                token,
                "there are no random effects; each site has its own intercept, and strata(COLUMN) "
                "gives more",
            )
        if token[0] not in _BETWEEN_TERMS:
            raise self._error(
                token, f"'{token[0]}' cannot join terms; write a condition as I(age > 65)"
            )
        if token[0] in ("^", "**"):
            if before not in (")", "."):
                raise self._error(
                    token,
                    f"between terms, ^ means interactions; for a power write I({before}^{after})",
                )
            count = tokens // 2 + len(self._all_columns)
            if not after.isdecimal() or min(count, 100) ** min(int(after), 20) > MOST_EXPANDED:
                raise self._error(
                    token, "^ needs a small whole number after it, as in (a + b + c)^2"
                )

    def _piece(self, token: re.Match[str], after: str, is_in_call: bool) -> str:
        if token["sign"]:
            sign = "**" if token[0] == "^" else token[0]
            return _IN_CALLS.get(sign, sign) if is_in_call else sign
        if token["number"]:
            return token[0].lstrip("0") or "0" if token[0].isdecimal() else token[0]
        if token["name"] in _CONSTANTS and is_in_call:
            return _CONSTANTS[token[0]]
        if token["name"] == ".":
            others = [title for title in self._all_columns if key(title) not in self._of_outcome]
            names = [self._placeholder(Word(title, "column", token.span())) for title in others]
            return f"({'+'.join(names)})"
        if token["name"] and after in ("(", "="):
            kind: Literal["function", "argument"] = "function" if after == "(" else "argument"
            return self._placeholder(Word(token[0], kind, token.span()))
        if name := token["name"] or token["quoted"]:
            return self._placeholder(Word(name, "column", token.span()))
        return self._placeholder(Word(token[0][1:-1], "text", token.span()))

    def _placeholder(self, word: Word) -> str:
        text = key(word.text) if word.kind == "column" else word.text
        name = self._names.setdefault((word.kind, text), f"w{len(self._names)}")
        self.words.setdefault(name, word)
        return name

    def _error(self, token: re.Match[str], problem: str) -> FormulaError:
        return FormulaError(self._text, token.span(), problem)
