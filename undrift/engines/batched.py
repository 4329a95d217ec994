"""`engine=batched`: each client runs its own code up to its steps, and all take those together."""

import contextvars
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

from task.training.cohort import obstacle, train_together
from task.training.request import Request, Trained
from task.training.trainer import SHARED_STEPS, Trainer

Result = TypeVar("Result")


def in_lockstep(calls: Sequence[Callable[[], Result]]) -> tuple[list[Result], set[str]]:
    """Return each call's result, and why any had to train alone.

    A call is paused where it trains. Only one runs at a time, so they need no locks.
    """
    conductor, reasons, results = getcurrent(), set[str](), dict[int, Result]()
    paused: dict[Trainer, dict[int, Request]] = defaultdict(dict)

    def pause(n: int, trainer: Trainer, request: Request) -> Trained | None:
        if reason := obstacle(trainer, request):
            reasons.add(reason)
            return None
        paused[trainer][n] = request
        return conductor.switch()

    def play(n: int) -> None:
        SHARED_STEPS.set(functools.partial(pause, n))
        results[n] = calls[n]()

    players: list[Any] = [greenlet(play) for _ in calls]
    try:
        for n, player in enumerate(players):
            player.gr_context = contextvars.copy_context()
            player.switch(n)
        while paused:
            trainer, requests = paused.popitem()
            for n, trained in zip(
                requests, train_together(trainer, [*requests.values()]), strict=True
            ):
                players[n].switch(trained)
    finally:
        for player in filter(None, players):  # those that are still paused
            player.throw()
    return [results[n] for n in range(len(calls))], reasons
