"""Simulated attackers. Forgeries replace honest replies as they arrive, so they can collude."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from conf import schema
from strategies.base.replies import Reply
from task.data.examples import Examples
from task.seeds import stream
from task.vectors import square


def draw_attackers(attack: schema.Attack, seed: int, clients: Sequence[int]) -> set[int]:
    if isinstance(attack, schema.Off) or not attack.fraction:
        return set()
    count = max(1, round(attack.fraction * len(clients)))
    return set(stream(seed, "attackers").permutation(clients)[:count].tolist())


def flip_labels(examples: Examples, classes: int) -> Examples:
    return replace(examples, labels=classes - 1 - examples.labels)


def forge(
    attack: schema.UpdateAttack,
    attackers: Mapping[int, np.random.Generator],
    replies: Sequence[Reply],
    names: Collection[str],
) -> list[Reply]:
    """Return `replies` with the attackers' sections `names` forged, variates too."""
    honest = [reply for reply in replies if reply.client in attackers]
    forged = {reply.client: dict(reply.sections) for reply in honest}
    for name in names if honest else ():
        if attack.name == "lie":
            stack = np.stack([reply[name] for reply in honest])
            lie = stack.mean(0) - attack.scale * stack.std(0)
        for reply in honest:
            if attack.name == "sign_flip":
                lie = -attack.scale * reply[name]
            elif attack.name == "gaussian":
                lie = attackers[reply.client].normal(size=len(reply[name]))
                lie *= attack.scale * np.sqrt(square(reply[name]) / square(lie))
            forged[reply.client][name] = lie.astype(np.float32)
    return [replace(reply, sections=forged.get(reply.client, reply.sections)) for reply in replies]
