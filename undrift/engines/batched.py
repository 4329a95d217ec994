"""`engine=batched`: a round's clients run as coroutines, each of which is paused where it trains.

Those that can be stacked wait for all the others, and then take their steps together. On a GPU
the rest take turns to queue steps on their own streams.
"""

import contextvars
import functools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

from task.training.fast.replica import PAUSE
from task.training.fast.stacking import STACKED_TRAINING, fallback_reason, train_stacked
from task.training.passes import Passes
from task.training.request import Request, Trained

Result = TypeVar("Result")

MAX_STREAMS = 10
_HAS_MORE_STEPS = object()


def run_interleaved(calls: Sequence[Callable[[], Result]]) -> tuple[list[Result], set[str]]:
    """Return each call's result, and why any had to train alone on a CPU.

    Only one call runs at a time, so they need no locks.
    """
    scheduler, reasons, results = getcurrent(), set[str](), dict[int, Result]()
    stacked: dict[Passes, dict[int, Request]] = defaultdict(dict)

    def stack(n: int, passes: Passes, request: Request) -> Trained | None:
        if reason := fallback_reason(passes, request):
            if passes.device.type == "cpu":
                reasons.add(reason)
            return None
        stacked[passes][n] = request
        return scheduler.switch()

    def play(n: int) -> None:
        PAUSE.set(functools.partial(scheduler.switch, _HAS_MORE_STEPS))
        STACKED_TRAINING.set(functools.partial(stack, n))
        results[n] = calls[n]()

    clients: list[Any] = [greenlet(play) for _ in calls]
    for client in clients:
        client.gr_context = contextvars.copy_context()
    ready: deque[tuple[Any, object]] = deque((client, n) for n, client in enumerate(clients))
    stepping: list[tuple[Any, object]] = []
    try:
        while ready or stepping or stacked:
            if ready and len(stepping) < MAX_STREAMS:
                stepping.append(ready.popleft())
            if stepping:
                stepping = [
                    (c, None) for c, given in stepping if c.switch(given) is _HAS_MORE_STEPS
                ]
                continue
            passes, requests = stacked.popitem()
            trained = train_stacked(passes, [*requests.values()])
            ready.extend((clients[n], each) for n, each in zip(requests, trained, strict=True))
    finally:
        for client in filter(None, clients):  # those that are still paused
            client.throw()
    return [results[n] for n in range(len(calls))], reasons
