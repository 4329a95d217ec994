"""Tell which hooks an algorithm has written, so that no fast path skips one."""

import functools

from strategies.base.strategy import Strategy


@functools.cache
def overrides(kind: type, *hooks: str) -> bool:
    return any(sum(hook in vars(base) for base in kind.__mro__) > 1 for hook in hooks)


def asks(kind: type[Strategy], *moments: str) -> bool:
    """Whether it queries its clients at any of these moments, or at all."""
    return overrides(kind, *(f"{m}_rounds" for m in moments or ("before", "between", "after")))


def handles_messages(kind: type[Strategy]) -> bool:
    """Whether either half overrides a method of Flower's that a round's messages go through."""
    halves = (
        (kind, Strategy, ("configure_fit", "aggregate_fit")),
        (kind.client, Strategy.client, ("fit", "to_client")),
    )
    return any(
        getattr(own, n) is not getattr(base, n) for own, base, names in halves for n in names
    )
