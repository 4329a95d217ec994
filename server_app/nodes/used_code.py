"""The modules of Undrift that decide what a site computes in one run, which it must have too.

`PROTOCOL` stands for the rest of the runtime. Readers and the policy are each site's own affair.
"""

import ast
import functools
from collections.abc import Iterable
from pathlib import Path

from conf import schema
from strategies.runtime.lookup import find_strategy
from strategies.transport.versions import module_digest, source_of
from task.objectives.lookup import objective_kind

_MODELS: dict[type, str] = {
    schema.Linear: "task.models.dense",
    schema.Mlp: "task.models.dense",
    schema.Bag: "task.models.text",
    schema.Gru: "task.models.text",
    schema.Convolutional: "task.models.vision",
    schema.Transformer: "task.models.pretrained",
}
_REGRESSION = [
    f"strategies.queries.regression.{name}"
    for name in ("pooled", "by_site", "screening", "life_tables")
]
_NOT_FOLLOWED = (
    *("strategies.runtime", "strategies.transport", "strategies.parts", "strategies.privacy"),
    *("task.objectives.lookup", "task.training.fast"),  # a fast path gives the same bits
)


def used_code(config: schema.Config) -> dict[str, str]:
    """Return a digest of each module, by its name."""
    models = [module for kind, module in _MODELS.items() if isinstance(config.model, kind)]
    modules = _within("strategies", _defining(find_strategy(config)[0]))
    modules |= _within("task.objectives", _defining(objective_kind(config.task)))
    modules |= _within("task.models", models) | _within("task.training", ["task.training.trainer"])
    if getattr(config.task, "labels", None) == []:  # a survey, which may be a regression
        modules |= _within("strategies.queries.regression", _REGRESSION)
    imported = [name for path in filter(None, map(source_of, modules)) for name in _imports(path)]
    modules |= _within("task.regression", imported)
    if config.codec.name != "none":
        modules.add("strategies.parts.codecs")
    if config.egress.is_masked:
        modules |= {"strategies.parts.masking", "strategies.privacy.masking"}
    if config.egress.has_ledger:  # from which both sides derive the noise
        modules |= {"strategies.privacy.terms", "strategies.privacy.accountant"}
    return {name: digest for name in sorted(modules) if (digest := module_digest(name))}


def _defining(kind: type) -> list[str]:
    return [base.__module__ for base in kind.__mro__]


def _within(package: str, roots: Iterable[str]) -> set[str]:
    """Return those of `roots` that lie in `package`, with all that they import from it."""
    found, waiting = set[str](), [*roots]
    while waiting:
        name = waiting.pop()
        is_followed = name.startswith(f"{package}.") and not name.startswith(_NOT_FOLLOWED)
        if is_followed and name not in found and (path := source_of(name)):
            found.add(name)
            waiting += _imports(path)
    return found


@functools.cache
def _imports(path: Path) -> list[str]:
    """What follows `import` may be a module too."""
    lines = (n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.ImportFrom))
    return [
        name
        for line in lines
        for name in (str(line.module), *(f"{line.module}.{alias.name}" for alias in line.names))
    ]
