"""Whether a node can serve a server whose Undrift is of another release."""

import ast
import functools
import hashlib
import re
from pathlib import Path

from flwr.app import ConfigRecord
from pydantic import ValidationError

from conf.errors import BadInputError
from conf.validation import listed, printable
from strategies.transport.protocol import NODE_PACKAGES, PROTOCOL, Hello, code_digest

ROOT = Path(__file__).parents[2]


def refuse_other_protocol(note: ConfigRecord) -> None:
    if (theirs := note.get("protocol")) != PROTOCOL:
        older = "server" if not isinstance(theirs, int) or theirs < PROTOCOL else "site"
        raise BadInputError(
            f"it speaks protocol {PROTOCOL}, and the server {theirs or 0!s:.20}; "
            f"upgrade Undrift at the {older}"
        )


def refuse_other_code(hello: ConfigRecord) -> None:
    """Another release will do if it knows the run's settings, and has the code that they use."""
    refuse_other_protocol(hello)
    if (theirs := hello.get("code")) == code_digest():
        return
    try:
        modules = Hello.model_validate_json(str(hello.get("json"))).modules
    except ValidationError as error:
        keys = dict.fromkeys(str(fault["loc"][-1]) for fault in error.errors() if fault["loc"])
        raise BadInputError(
            f"its Undrift is of another release, which cannot take these settings as the run has "
            f"them: {printable(listed([*keys]))}"
        ) from None
    if not modules:  # as in a simulation, whose nodes must all be alike
        raise BadInputError(
            f"its code version ({code_digest()}) differs from the server's ({theirs!s:.20})"
        )
    if other := [name for name, digest in modules.items() if module_digest(name) != digest]:
        raise BadInputError(
            "its Undrift differs from the server's in code that this run uses: "
            f"{printable(listed(other))}; install the same release at both"
        )


def source_of(module: str) -> Path | None:
    """Find one of the modules that a node runs, and import nothing."""
    if not re.fullmatch(rf"({'|'.join(NODE_PACKAGES)})(\.\w{{1,50}}){{0,5}}", module, re.ASCII):
        return None
    stem = ROOT.joinpath(*module.split("."))
    return next((p for p in (stem.with_suffix(".py"), stem / "__init__.py") if p.is_file()), None)


def module_digest(module: str) -> str | None:
    return _digest(path) if (path := source_of(module)) else None


@functools.cache
def _digest(path: Path) -> str:
    return hashlib.sha256(ascii(_code(ast.parse(path.read_bytes()))).encode()).hexdigest()[:12]


def _code(node: object) -> object:
    """Leave out docstrings, and the empty fields that each Python adds to its syntax trees."""
    if isinstance(node, list):
        return [_code(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _code(value) for name, value in ast.iter_fields(node)}
    return type(node).__name__, {k: v for k, v in fields.items() if v is not None and v != []}


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
