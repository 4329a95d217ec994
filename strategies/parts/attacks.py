"""Simulated attackers. Forgeries replace honest replies as they arrive, so they can collude."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from flwr.common import Scalar

from conf import schema
from strategies.base.replies import DIRECTIONS, Reply, Role
from strategies.parts.chain import Part, Round
from strategies.transport.keys import PREFIX
from task.data.examples import Examples
from task.objectives.base import Objective
from task.seeds import stream
from task.vectors import square

FLIP = f"{PREFIX}flip labels"


def draw_attackers(attack: schema.Attack, seed: int, clients: Sequence[int]) -> set[int]:
    if isinstance(attack, schema.Off) or not attack.fraction:
        return set()
    count = max(1, round(attack.fraction * len(clients)))
    return set(stream(seed, "attackers").permutation(clients)[:count].tolist())


@dataclass(frozen=True)
class LabelFlip(Part):
    attackers: Collection[int]

    name = "attack"

    def instruct(self, round_: Round, client: int) -> dict[str, Scalar]:
        return {FLIP: True} if client in self.attackers else {}

    def prepare(self, examples: Examples, objective: Objective, round_: Round) -> Examples:
        if FLIP not in round_.orders:
            return examples
        return replace(examples, labels=objective.flipped(examples.labels))


@dataclass(frozen=True)
class Forgery(Part):
    settings: schema.UpdateAttack
    attackers: Collection[int]
    roles: Mapping[str, Role]
    seed: int

    name = "attack"

    def combine(self, replies: Sequence[Reply], round_: Round) -> Sequence[Reply]:
        present = [reply for reply in replies if reply.client in self.attackers]
        draws = {r.client: stream(self.seed, "attack", round_.number, r.client) for r in present}
        directions = (name for name, role in self.roles.items() if role in DIRECTIONS)
        names = [name for name in directions if present and present[0][name].size]
        return forge(self.settings, draws, replies, names)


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
